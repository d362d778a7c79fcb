"""A leaf of stacked gradients held as one `[rows, *shape]` array."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.arrays import scale_rows, take_rows
from optax_surgery._core.numerics import widen
from optax_surgery._core.paths import Vector
from optax_surgery._kernels import contraction, tiles
from optax_surgery._rows.leaf import AllToAll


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

    dense_width = width
    may_cancel = overflows_in_parts = False

    @staticmethod
    def gram_terms(leaves: Sequence["Dense"], multipliers: jax.Array | None) -> Vector:
        return contraction.grams([x.array for x in leaves], multipliers)

    def squares(self, multipliers: jax.Array) -> jax.Array:
        return contraction.row_squares(self.array, multipliers)

    @jax.jit
    def inner(self, vector: jax.Array) -> jax.Array:
        vector = jnp.conj(self.like_a_row(vector))
        axes = range(1, self.array.ndim)
        if jnp.finfo(self.dtype).bits < 32:
            # A CPU fuses the cast into a product that adds in turn, and loses digits.
            return jnp.sum(widen(self.array) * vector[None], axis=axes).real
        return contraction.contract(self.array, vector, axes, range(vector.ndim)).real

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> jax.Array:
        return contraction.combine(self.array, weights, mask)

    def peaks(self, shows_nan: bool = True) -> jax.Array:
        return contraction.row_peaks(self.array, shows_nan)

    @jax.jit
    def scaled(self, multipliers: jax.Array) -> "Dense":
        return Dense(scale_rows(self.array, multipliers))

    @jax.jit
    def take(self, indices: jax.Array) -> "Dense":
        return Dense(take_rows(tiles.in_loop(self.array, indices), indices))

    @jax.jit
    def minus(self, other: "Dense") -> "Dense":
        return Dense(widen(self.array) - widen(other.array))

    @jax.jit
    def minus_vector(self, vector: jax.Array) -> "Dense":
        return Dense(widen(self.array) - self.like_a_row(vector)[None])

    def to_array(self) -> jax.Array:
        return self.array

    for_user = to_array

    def like_a_row(self, vector: jax.Array) -> jax.Array:
        return meshes.reshard(vector, meshes.spec(self.array)[1:], like=self.array)

    def gathered(self, row_axes: meshes.Axes) -> "Dense":
        return self

    def colocated(self, row_axes: meshes.Axes) -> tuple["Dense", AllToAll | None]:
        """Trades a sharding of the rows for one of a dimension."""
        x, spec = self.array, list(meshes.spec(self.array))
        axes = row_axes or spec[0]
        if not axes:
            return self, None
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
