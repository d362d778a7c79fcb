"""A leaf of stacked gradients held as one `[rows, *shape]` array."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.arrays import scale_rows, take_rows
from optax_surgery._core.numerics import widen
from optax_surgery._core.paths import Vector
from optax_surgery._kernels import contraction, tiles


class AllToAll(NamedTuple):
    """The mesh `axes` that divided the rows now divide this `dimension` of each."""

    dimension: int
    axes: meshes.Axes
    manual: bool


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
        """The multiplications in one entry of the Gram matrix."""
        return math.prod(self.shape[1:])

    # The entries of a row that are held one by one, and that `take` copies.
    dense_width = width
    # Whether a row is a sum of terms, whose products need `cancellation.py`.
    may_cancel = False
    # Whether a row's square may overflow on the way, though the row is short.
    overflows_in_parts = False

    @staticmethod
    def gram_terms(leaves: list["Dense"], multipliers: jax.Array | None) -> Vector:
        """Terms of the Gram matrix of some leaves of this kind, times `multipliers`."""
        return contraction.grams([x.array for x in leaves], multipliers)

    def squares(self, multipliers: jax.Array) -> jax.Array:
        """The squared norms of the rows, times `multipliers`."""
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
        """About the size of each row's largest entry; infinite if one isn't finite.

        Without `shows_nan` it is quicker, and a row with a NaN may get any size.
        """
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

    for_user = to_array  # what stands for the leaf in a user's tree

    def like_a_row(self, vector: jax.Array) -> jax.Array:
        """`vector`, divided over Explicit axes as the products with it need."""
        return meshes.reshard(vector, meshes.spec(self.array)[1:], like=self.array)

    def gathered(self, row_axes: meshes.Axes) -> "Dense":
        """With the rows of all devices of a `shard_map`, if that moves little."""
        return self

    def colocated(self, row_axes: meshes.Axes) -> tuple["Dense", AllToAll | None]:
        """With the same part of every row on each device, and how it got there."""
        # Trades a sharding of the rows for one of a dimension.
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
