"""Rows placed so that each device holds the same part of every one.

Only then can one row be multiplied by another, or taken from it, with no exchange.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes, numerics
from optax_surgery._core.scaling import Rescued, rescued
from optax_surgery._kernels import contraction
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.factored import cancellation
from optax_surgery._rows.factored.leaf import Factored
from optax_surgery._rows.leaf import Leaf
from optax_surgery._rows.rows import Vector


class AllToAll(NamedTuple):
    """The mesh `axes` that divided the rows now divide this `dimension` of each."""

    dimension: int
    axes: meshes.Axes
    manual: bool


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["exchanges"]
)
@dataclasses.dataclass(frozen=True)
class Colocated:
    """Vectors going in and coming out are divided as a row is: see `shard`."""

    leaves: list[Leaf]
    exchanges: tuple[AllToAll | None, ...]

    @property
    def dtype(self) -> jnp.dtype:
        return numerics.real_dtype(self.leaves)

    def shard(self, vector: Vector) -> Vector:
        """Divides a vector that is placed like the parameters as each row is."""
        return list(map(_shard, vector, self.leaves, self.exchanges))

    def unshard(self, vector: Vector) -> Vector:
        return list(map(_unshard, vector, self.exchanges))

    def gram(self, factors: jax.Array | None = None) -> jax.Array:
        arrays = [x.array for x in self.leaves if isinstance(x, Dense)]
        others = [x for x in self.leaves if isinstance(x, Factored)]
        parts = contraction.grams(arrays, factors)
        total = sum_products(parts, others, Factored.gram, factors, self.dtype)
        return meshes.replicate_leading(total, 2)

    def rescaled_gram(self, live: jax.Array, by_leaf: bool) -> Rescued:
        def grams(factors: jax.Array | None) -> jax.Array:
            each = [None] * len(alone) if factors is None else jnp.unstack(factors)
            return jnp.stack(list(map(Colocated.gram, alone, each)))

        def peaks() -> jax.Array:
            return jnp.stack([x.peaks() for x in alone]) if by_leaf else self.peaks()

        alone = [Colocated([leaf], (None,)) for leaf in self.leaves]
        # A square can't tell which way to scale if it overflowed in one factor of a
        # product, or in a leaf with a narrower range than the others'.
        needs_peaks = len({x.dtype for x in alone}) > 1
        needs_peaks |= any(isinstance(leaf, Factored) for leaf in self.leaves)
        return rescued(
            grams if by_leaf else self.gram,
            lambda gram: jnp.where(live, jnp.diagonal(gram, 0, -2, -1), 1),
            peaks if needs_peaks else None,
        )

    def inner(self, vector: Vector) -> jax.Array:
        parts = [leaf.inner(part) for leaf, part in zip(self.leaves, vector)]
        return sum_over_leaves(parts, self.dtype)

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> Vector:
        return [leaf.combine(weights, mask) for leaf in self.leaves]

    def peaks(self) -> jax.Array:
        """The size of each row's largest entry; infinite if the row isn't finite."""
        peaks = [meshes.pmax(lax.stop_gradient(x).peaks()) for x in self.leaves]
        return functools.reduce(jnp.maximum, peaks).astype(self.dtype)

    def scaled(self, factors: jax.Array) -> Self:
        return self._map(lambda leaf: leaf.scaled(factors))

    def take(self, indices: jax.Array) -> Self:
        return self._map(lambda leaf: leaf.take(indices))

    def minus(self, other: Self) -> Self:
        return self._map(lambda a, b: a.minus(b), other.leaves)

    def minus_vector(self, vector: Vector) -> Self:
        return self._map(lambda leaf, part: leaf.minus_vector(part), vector)

    def _map(self, fn: Callable[..., Leaf], *others: Sequence[Any]) -> Self:
        return dataclasses.replace(self, leaves=list(map(fn, self.leaves, *others)))


def colocate(leaves: Sequence[Leaf], row_axes: meshes.Axes) -> Colocated:
    """`row_axes` are the `shard_map` axes that divide the rows."""
    pairs = [
        (leaf.gather_rows(row_axes), None)
        if isinstance(leaf, Factored)  # its factors are small
        else _all_to_all(leaf.to_array(), row_axes)
        for leaf in gatherable(leaves, row_axes)
    ]
    return Colocated([leaf for leaf, _ in pairs], tuple(how for _, how in pairs))


def gatherable(leaves: Sequence[Leaf], row_axes: meshes.Axes) -> list[Leaf]:
    """Makes dense a leaf whose rows share a term only within each device."""

    def has_local_term(leaf: Leaf) -> bool:
        vectors = [x.vector for x in leaf.offsets] if isinstance(leaf, Factored) else []
        return any(axis in row_axes for axis in meshes.varying(*vectors))

    return [Dense(x.to_array()) if has_local_term(x) else x for x in leaves]


def sum_products(
    parts: list[jax.Array],
    leaves: Sequence[Factored],
    multiply: Callable[[Factored, Any], jax.Array],
    factors: jax.Array | None,
    dtype: jnp.dtype,
) -> jax.Array:
    """Adds to `parts` the Gram matrices of `leaves`, or their diagonals."""
    add_up = functools.partial(sum_over_leaves, dtype=dtype)
    products = [multiply(x, factors) for x in leaves]
    doubtful = [x for x in leaves if x.may_cancel]
    sure = parts + [product for product, x in zip(products, leaves) if not x.may_cancel]
    return cancellation.checked(
        add_up(parts + products), doubtful, factors, add_up, sure
    )


def sum_over_leaves(parts: Sequence[jax.Array], dtype: jnp.dtype) -> jax.Array:
    """Adds up products, each of this device's part of a leaf."""
    # Leaves that vary over the same axes share one exchange between devices.
    groups: dict[meshes.Axes, list[jax.Array]] = {}
    for part in parts:
        group = groups.setdefault(meshes.varying(part), [])
        group.append(meshes.replicate(part).astype(dtype))
    return functools.reduce(
        jnp.add, [meshes.psum(functools.reduce(jnp.add, x)) for x in groups.values()]
    )


def _all_to_all(x: jax.Array, row_axes: meshes.Axes) -> tuple[Leaf, AllToAll | None]:
    """Trades a sharding of the rows for one of a dimension."""
    spec = list(meshes.spec(x))
    axes = row_axes or spec[0]
    if not axes:
        return Dense(x), None
    for i in range(1, x.ndim):
        if x.shape[i] % meshes.size(x, (*spec[i], *axes)):
            continue
        if row_axes:
            x = lax.all_to_all(meshes.vary(x, axes), axes, i, 0, tiled=True)
            x = meshes.gather_rows(x, ())
        else:
            spec[0], spec[i] = (), (*spec[i], *axes)
            x = meshes.reshard(x, spec)
        return Dense(x), AllToAll(i - 1, axes, manual=bool(row_axes))
    return Dense(meshes.gather_rows(x, row_axes)), None


def _shard(part: jax.Array, leaf: Leaf, exchange: AllToAll | None) -> jax.Array:
    if not isinstance(leaf, Dense):
        return part
    if exchange and exchange.manual:
        part = meshes.local_shard(part, exchange.axes, exchange.dimension)
    return meshes.reshard(part, meshes.spec(leaf.array)[1:], like=leaf.array)


def _unshard(part: jax.Array, exchange: AllToAll | None) -> jax.Array:
    if exchange is None:
        return part
    dimension, axes, manual = exchange
    if manual:
        return meshes.all_gather(part, axes, dimension)
    spec = list(meshes.spec(part))
    spec[dimension] = spec[dimension][: -len(axes)]
    return meshes.reshard(part, spec)
