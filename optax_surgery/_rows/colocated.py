"""Rows placed so that each device holds the same part of every one.

Only then can one row be multiplied by another, or taken from it, with no exchange.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes, numerics
from optax_surgery._core.paths import Vector
from optax_surgery._core.scaling import Scaled, in_range
from optax_surgery._rows.dense import AllToAll, Dense
from optax_surgery._rows.factored import cancellation
from optax_surgery._rows.factored.leaf import Factored

# A leaf that is held in memory. Both kinds have the methods that `Dense` documents.
Leaf = Dense | Factored


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Colocated:
    """Vectors going in and coming out are divided as a row is: see `shard`."""

    leaves: list[Leaf]
    exchanges: tuple[AllToAll | None, ...] = field(metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        return numerics.real_dtype(self.leaves)

    def shard(self, vector: Vector) -> Vector:
        """Divides a vector that is placed like the parameters as each row is."""
        return list(map(_shard, vector, self.leaves, self.exchanges))

    def unshard(self, vector: Vector) -> Vector:
        return list(map(_unshard, vector, self.exchanges))

    def gram(self, multipliers: jax.Array | None = None) -> jax.Array:
        def terms(leaves: list[Leaf]) -> Vector:
            by_kind: dict[type[Leaf], list[Any]] = {}
            for leaf in leaves:
                by_kind.setdefault(type(leaf), []).append(leaf)
            each = (kind.gram_terms(own, multipliers) for kind, own in by_kind.items())
            return [term for own in each for term in own]

        total = sum_products(terms, self.leaves, multipliers)
        return meshes.replicate_leading(total, 2)

    def scaled_gram(self, live: jax.Array, by_leaf: bool) -> Scaled:
        def grams(multipliers: jax.Array | None) -> jax.Array:
            if multipliers is None:
                return jnp.stack([x.gram() for x in alone])
            return jnp.stack(list(map(Colocated.gram, alone, jnp.unstack(multipliers))))

        def peaks() -> jax.Array:
            return jnp.stack([x.peaks() for x in alone]) if by_leaf else self.peaks()

        alone = [Colocated([leaf], (None,)) for leaf in self.leaves]
        # A square can't tell which way to scale if it overflowed on the way, or in a
        # leaf with a narrower range than the others'.
        needs_peaks = len({x.dtype for x in alone}) > 1
        needs_peaks |= any(leaf.overflows_in_parts for leaf in self.leaves)
        return in_range(
            grams if by_leaf else self.gram,
            lambda gram: jnp.where(live, jnp.diagonal(gram, 0, -2, -1), 1),
            peaks if needs_peaks else None,
        )

    def inner(self, vector: Vector) -> jax.Array:
        parts = [leaf.inner(part) for leaf, part in zip(self.leaves, vector)]
        return sum_over_leaves(parts, self.dtype)

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> Vector:
        return [leaf.combine(weights, mask) for leaf in self.leaves]

    def peaks(self, shows_nan: bool = True) -> jax.Array:
        """As for a `Leaf`, over all leaves and devices."""
        leaves = map(lax.stop_gradient, self.leaves)
        peaks = [meshes.pmax(x.peaks(shows_nan)) for x in leaves]
        return numerics.by_halves(jnp.maximum, peaks).astype(self.dtype)

    def scaled(self, multipliers: jax.Array) -> Self:
        return self._map(lambda leaf: leaf.scaled(multipliers))

    def take(self, indices: jax.Array) -> Self:
        return self._map(lambda leaf: leaf.take(indices))

    def minus(self, other: Self) -> Self:
        return self._map(lambda a, b: a.minus(b), other.leaves)

    def minus_vector(self, vector: Vector) -> Self:
        return self._map(lambda leaf, part: leaf.minus_vector(part), vector)

    def _map(self, fn: Callable[..., Leaf], *others: Sequence[Any]) -> Self:
        return replace(self, leaves=list(map(fn, self.leaves, *others)))


def sum_products(
    terms: Callable[[list[Leaf]], Vector],
    leaves: Sequence[Leaf],
    multipliers: jax.Array | None,
) -> jax.Array:
    """The leaves' Gram matrix or its diagonal, from the `terms` of any of them."""
    add_up = functools.partial(sum_over_leaves, dtype=numerics.real_dtype(leaves))
    sure = terms([x for x in leaves if not x.may_cancel])
    doubtful: list[Any] = [x for x in leaves if x.may_cancel]
    total = add_up(sure + terms(doubtful))
    return cancellation.checked(total, doubtful, multipliers, add_up, sure)


def sum_over_leaves(parts: Sequence[jax.Array], dtype: jnp.dtype) -> jax.Array:
    """Adds up products, each of this device's part of a leaf."""
    # Leaves that vary over the same axes share one exchange between devices.
    groups: dict[meshes.Axes, list[jax.Array]] = {}
    for part in parts:
        group = groups.setdefault(meshes.varying(part), [])
        group.append(meshes.replicate(part).astype(dtype))
    sums = [meshes.psum(numerics.by_halves(jnp.add, x)) for x in groups.values()]
    return functools.reduce(jnp.add, sums)


def _shard(part: jax.Array, leaf: Leaf, exchange: AllToAll | None) -> jax.Array:
    if exchange and exchange.manual:
        part = meshes.local_shard(part, exchange.axes, exchange.dimension)
    return leaf.like_a_row(part)


def _unshard(part: jax.Array, exchange: AllToAll | None) -> jax.Array:
    if exchange is None:
        return part
    dimension, axes, manual = exchange
    if manual:
        return meshes.all_gather(part, axes, dimension)
    spec = list(meshes.spec(part))
    spec[dimension] = spec[dimension][: -len(axes)]
    return meshes.reshard(part, spec)
