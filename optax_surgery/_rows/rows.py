"""What stacked gradients can do, however they are held."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import divide
from optax_surgery._core.paths import PyTree
from optax_surgery._core.scaling import Rescued

if TYPE_CHECKING:
    from optax_surgery._rows.stored import StoredRows

# Shaped like one row: an array for each leaf.
Vector = list[jax.Array]
# The index, in a parameter, of the first entry of a part of it.
Corner = Sequence[Any]


class Piece(NamedTuple):
    """All `rows` of a part of leaf number `leaf`, whose parameter has this `shape`."""

    leaf: int
    rows: "StoredRows"
    corner: Corner
    shape: tuple[int, ...]

    def cut(self, like_param: jax.Array) -> jax.Array:
        """The same part of another array."""
        for axis, length in enumerate(self.rows.leaves[0].shape[1:]):
            if length < self.shape[axis]:
                start = self.corner[axis]
                like_param = lax.dynamic_slice_in_dim(like_param, start, length, axis)
        return like_param


class Swept(NamedTuple):
    """What is kept of a piece or, put together, of a leaf.

    Attributes:
      summary: A tree of small arrays. A leaf's has an axis in front, for its pieces.
      part: An array whose last axes are the piece's, or None.
    """

    summary: PyTree
    part: Any = None


class Rows(Protocol):
    """Stacked gradients, checked and flattened: what every aggregator works on.

    Results cover all rows and all devices. Rows needn't be a pytree, so code that takes
    any kind doesn't pass them through `jit`: each kind compiles its own products.
    """

    @property
    def count(self) -> int:
        """The number of rows, masked ones included."""

    @property
    def num_leaves(self) -> int: ...

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of weights and inner products."""

    @property
    def live(self) -> jax.Array:
        """Which rows count."""

    def gram(self) -> jax.Array:
        """The inner products between rows, which may overflow."""

    def rescaled_gram(self, by_leaf: bool = False) -> Rescued:
        """The same for rows times factors that keep them in range.

        `by_leaf` puts an axis in front of both, with an entry for each leaf.
        """

    def inner(self, vector: Vector) -> jax.Array:
        """The inner product of each row with `vector`."""

    def combine(self, weights: jax.Array) -> Vector:
        """The weighted sum of the rows that count, in at least float32."""

    def fold_gain(
        self, weights: jax.Array, gain: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The weights to `combine`, and what is left of `gain` to apply to the sum.

        A backward rule that isn't linear must see the weights at their full size.
        """

    def sweep(self, visit: Callable[[Piece], Swept]) -> list[Swept]:
        """Visits every part of every leaf, in one pass."""

    def each(self, fn: Callable[["Rows"], PyTree]) -> PyTree:
        """`fn(self)`, for a linear or norm-like function of each row alone.

        Its arrays have the rows first, and are 0 for a zero row. So it may be given a
        few rows at a time, and none that is known to be zero.
        """

    def for_products(self, piece: Piece) -> "StoredRows":
        """The rows of a piece, placed to be multiplied by each other."""

    def masked(self, mask: jax.Array | None) -> Self:
        """The same rows, with `mask` in place of their own."""

    def subset(self, leaves: Sequence[int]) -> Self:
        """The same rows, in these leaves alone."""

    def stored(self) -> "StoredRows":
        """The rows in memory, for a method that needs more than their products."""

    def local_rows(self, per_row: jax.Array) -> jax.Array:
        """In `shard_map`, the entries for the rows that this device was given."""

    def replicate(self, state: PyTree, axes: int = 1) -> PyTree:
        """Keeps the rows' sharding off `state`, whose first `axes` are the tasks."""


def mean_weights(live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return divide(live.astype(dtype), live.sum(dtype=dtype))
