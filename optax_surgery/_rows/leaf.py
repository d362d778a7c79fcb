"""What a leaf of stacked gradients that is held in memory can do."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.paths import Vector


class AllToAll(NamedTuple):
    """The mesh `axes` that divided the rows now divide this `dimension` of each."""

    dimension: int
    axes: meshes.Axes
    manual: bool


class Leaf(Protocol):
    """Stands for a `[rows, *param.shape]` array. Sums cover this device's part."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> jnp.dtype: ...

    @property
    def width(self) -> int:
        """The multiplications in one entry of the Gram matrix."""

    @property
    def dense_width(self) -> int:
        """The entries of a row that are held one by one, and that `take` copies."""

    @property
    def may_cancel(self) -> bool:
        """Whether a row is a sum of terms, whose products need `cancellation.py`."""

    @property
    def overflows_in_parts(self) -> bool:
        """Whether a row's square may overflow on the way, though the row is short."""

    @staticmethod
    def gram_terms(leaves: Sequence[Any], multipliers: jax.Array | None) -> Vector:
        """Terms of the Gram matrix of some leaves of this kind, times `multipliers`."""

    def squares(self, multipliers: jax.Array) -> jax.Array:
        """The squared norms of the rows, times `multipliers`."""

    def inner(self, vector: jax.Array) -> jax.Array: ...

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> jax.Array: ...

    def peaks(self, shows_nan: bool = True) -> jax.Array:
        """About the size of each row's largest entry; infinite if one isn't finite.

        Without `shows_nan` it is quicker, and a row with a NaN may get any size.
        """

    def scaled(self, multipliers: jax.Array) -> Self: ...

    def take(self, indices: jax.Array) -> Self: ...

    def minus(self, other: Self) -> Self: ...

    def minus_vector(self, vector: jax.Array) -> Self: ...

    def to_array(self) -> jax.Array: ...

    def for_user(self) -> Any:
        """What stands for it in a user's tree."""

    def like_a_row(self, vector: jax.Array) -> jax.Array:
        """`vector`, divided over Explicit axes as the products with it need."""

    def gathered(self, row_axes: meshes.Axes) -> "Leaf":
        """With the rows of all devices of a `shard_map`, if that moves little."""

    def colocated(self, row_axes: meshes.Axes) -> tuple["Leaf", AllToAll | None]:
        """With the same part of every row on each device, and how it got there."""
