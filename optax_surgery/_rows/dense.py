"""A leaf of stacked gradients held as one `[rows, *shape]` array."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.numerics import per_row, widen
from optax_surgery._kernels import contraction, tiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """A `Leaf`. Its methods are under `jit`, so leaves of one shape are traced once."""

    array: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.array.dtype

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def gram(self, factors: jax.Array | None = None) -> jax.Array:
        (gram,) = contraction.grams([self.array], factors)
        return gram

    def squares(self, factors: jax.Array) -> jax.Array:
        return contraction.row_squares(self.array, factors)

    @jax.jit
    def inner(self, vector: jax.Array) -> jax.Array:
        vector = jnp.conj(self._like_a_row(vector))
        axes = range(1, self.array.ndim)
        if jnp.finfo(self.dtype).bits < 32:
            # A CPU fuses the cast into a product that adds in turn, and loses digits.
            return jnp.sum(widen(self.array) * vector[None], axis=axes).real
        return contraction.contract(self.array, vector, axes, range(vector.ndim)).real

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> jax.Array:
        return contraction.combine(self.array, weights, mask)

    def peaks(self) -> jax.Array:
        return contraction.row_peaks(self.array)

    @jax.jit
    def scaled(self, factors: jax.Array) -> "Dense":
        return Dense(contraction.scale_rows(self.array, factors))

    @jax.jit
    def take(self, indices: jax.Array) -> "Dense":
        return Dense(take_rows(tiles.in_loop(self.array, indices), indices))

    @jax.jit
    def minus(self, other: "Dense") -> "Dense":
        return Dense(widen(self.array) - widen(other.array))

    @jax.jit
    def minus_vector(self, vector: jax.Array) -> "Dense":
        return Dense(widen(self.array) - self._like_a_row(vector)[None])

    def to_array(self) -> jax.Array:
        return self.array

    def _like_a_row(self, vector: jax.Array) -> jax.Array:
        return meshes.reshard(vector, meshes.spec(self.array)[1:], like=self.array)


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    where = meshes.sharding(x, [()] * indices.ndim + list(meshes.spec(x)[1:]))
    return x.at[indices].get(mode="clip", out_sharding=where)


def spread(
    x: jax.Array, places: jax.Array, count: int, axis: int = 0, fill: int = 0
) -> jax.Array:
    """`count` entries along `axis`: those of `x` at `places`, and `fill` elsewhere."""
    sources = jnp.full(count, -1).at[places].set(jnp.arange(len(places)))
    taken = take_rows(jnp.moveaxis(x, axis, 0), jnp.maximum(sources, 0))
    return jnp.moveaxis(jnp.where(per_row(sources >= 0, taken), taken, fill), 0, axis)
