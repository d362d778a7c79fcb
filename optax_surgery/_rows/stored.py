"""Rows that are held in memory, as dense or factored leaves."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes, numerics
from optax_surgery._core.numerics import mean_weights
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.scaling import Scaled, inverse, unscaled
from optax_surgery._kernels.contraction import reduce_rows
from optax_surgery._rows.colocated import Colocated, Leaf, sum_over_leaves, sum_products
from optax_surgery._rows.dense import Dense


class Piece(NamedTuple):
    """All rows of a part of a leaf, such as one layer of it.

    Attributes:
      leaf: The leaf's number.
      rows: Those of the part.
      starts: Where in the parameter the part starts, as for `lax.dynamic_slice`.
      shape: That of the whole parameter.
      is_transient: Whether the rows were made for this visit alone.
      by_example: Whether the rows lie where their examples do.
    """

    leaf: int
    rows: "StoredRows"
    starts: Sequence[Any]
    shape: tuple[int, ...]
    is_transient: bool = False
    by_example: bool = False

    def cut(self, like_param: jax.Array) -> jax.Array:
        """The same part of another array."""
        for axis, length in enumerate(self.rows.leaves[0].shape[1:]):
            if length < self.shape[axis]:
                start = self.starts[axis]
                like_param = lax.dynamic_slice_in_dim(like_param, start, length, axis)
        return like_param

    def for_products(self) -> "StoredRows":
        """The rows, placed to be multiplied by each other even on Auto axes."""
        if not self.by_example:
            return self.rows
        array = self.rows.leaves[0].to_array()
        return self.rows.with_arrays([meshes.spread_within_rows(array)])


class Reduced(NamedTuple):
    """What is kept of a piece or, put together, of a leaf.

    Attributes:
      summary: A tree of small arrays. A leaf's has an axis in front, for its pieces.
      part: An array whose last axes are the piece's, or None.
    """

    summary: PyTree
    part: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoredRows:
    """`Rows`, wherever the user's program has put them.

    Attributes:
      leaves: One for each parameter.
      mask: Which rows count, or None for all of them.
      count: The number of rows, over all devices.
      row_axes: The `shard_map` axes over which the rows are divided.
    """

    leaves: list[Leaf]
    mask: jax.Array | None
    count: int = dataclasses.field(metadata={"static": True})
    row_axes: meshes.Axes = dataclasses.field(default=(), metadata={"static": True})

    @property
    def num_leaves(self) -> int:
        return len(self.leaves)

    @property
    def dtype(self) -> jnp.dtype:
        return numerics.real_dtype(self.leaves)

    @property
    def live(self) -> jax.Array:
        return jnp.ones(self.count, bool) if self.mask is None else self.mask

    @jax.jit
    def gram(self) -> jax.Array:
        return self.colocated().gram()

    @jax.jit(static_argnames="by_leaf")
    def scaled_gram(self, by_leaf: bool = False) -> Scaled:
        return self.colocated().scaled_gram(self.live, by_leaf)

    @jax.jit
    def gram_without_branch(self) -> Scaled:
        """With no branch, for which a GPU would wait on the host in every layer."""
        whole = self.colocated()
        peaks = whole.peaks(shows_nan=False)  # the Gram matrix shows it
        # Squared, a zero row's multiplier would overflow and turn its zeros into NaN.
        multipliers = numerics.inverse_scale(jnp.where(peaks == 0, 1, peaks))
        return Scaled(whole.gram(multipliers), inverse(multipliers))

    @jax.jit
    def inner(self, vector: Vector) -> jax.Array:
        if self.row_axes:
            rows = self.colocated()
            return rows.inner(rows.shard(vector))
        parts = [leaf.inner(part) for leaf, part in zip(self.leaves, vector)]
        return sum_over_leaves(parts, self.dtype)

    @jax.jit
    def combine(self, weights: jax.Array, scale: jax.Array | None = None) -> Vector:
        weights, mask = jax.tree.map(self.local_rows, (weights, self.mask))
        parts = [leaf.combine(weights, mask) for leaf in self.leaves]
        parts = lax.psum(parts, self.row_axes) if self.row_axes else parts
        return parts if scale is None else [unscaled(x, scale) for x in parts]

    def sweep(self, visit: Callable[[Piece], Reduced]) -> list[Reduced]:
        def whole(i: int) -> Reduced:
            shape = self.leaves[i].shape[1:]
            summary, part = visit(Piece(i, self.subset([i]), [0] * len(shape), shape))
            return Reduced(jax.tree.map(lambda x: x[None], summary), part)

        return list(map(whole, range(self.num_leaves)))

    def each(self, fn: Callable[[Self], PyTree]) -> PyTree:
        return fn(self)

    def for_user(self) -> list[Any]:
        return [leaf.for_user() for leaf in self.leaves]

    def masked(self, mask: jax.Array | None) -> Self:
        return dataclasses.replace(self, mask=mask)

    def subset(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, leaves=[self.leaves[i] for i in leaves])

    def stored(self) -> Self:
        return self

    def local_rows(self, per_row: jax.Array) -> jax.Array:
        return meshes.local_shard(per_row, self.row_axes) if self.row_axes else per_row

    @jax.jit(static_argnames="axes")
    def replicate(self, state: PyTree, axes: int = 1) -> PyTree:
        like = jax.tree.leaves(self.leaves[0])[0]
        place = functools.partial(meshes.replicate_leading, like=like)
        return jax.tree.map(lambda x: place(x, min(x.ndim, axes)), state)

    def mean(self) -> Vector:
        return self.combine(mean_weights(self.live, self.dtype))

    @jax.jit
    def norms(self) -> jax.Array:
        """The parts of dense rows stay where they are."""
        leaves = [x.gathered(self.row_axes) for x in self.leaves]
        peaks = (self._among_all(lax.stop_gradient(x).peaks()) for x in leaves)
        largest = functools.reduce(jnp.maximum, map(meshes.pmax, peaks))
        multipliers = numerics.inverse_scale(largest)

        def squares(leaf: Leaf) -> jax.Array:
            if leaf.shape[0] == self.count:
                return leaf.squares(multipliers)
            return self._among_all(leaf.squares(self.local_rows(multipliers)))

        total = sum_products(lambda some: list(map(squares, some)), leaves, multipliers)
        return jnp.sqrt(total) / meshes.replicate(multipliers)

    def sum_over_devices(self, per_row: jax.Array) -> jax.Array:
        """From sums over this device's part of some rows, the whole sums of all."""
        parts = tuple(x for x in meshes.varying(per_row) if x not in self.row_axes)
        per_row = lax.psum(per_row, parts) if parts else per_row
        return meshes.replicate(meshes.gather_rows(per_row, self.row_axes))

    def _among_all(self, per_row: jax.Array) -> jax.Array:
        """Undoes `local_rows`, with 0 for other devices' rows."""
        if len(per_row) == self.count:
            return per_row
        is_own = jnp.arange(self.count) // len(per_row) == lax.axis_index(self.row_axes)
        repeated = jnp.tile(meshes.replicate(per_row), self.count // len(per_row))
        return jnp.where(is_own, repeated, 0)

    def colocated(self) -> Colocated:
        pairs = [leaf.colocated(self.row_axes) for leaf in self.leaves]
        return Colocated([leaf for leaf, _ in pairs], tuple(how for _, how in pairs))

    def with_arrays(self, arrays: Sequence[jax.Array]) -> Self:
        """Other dense rows, masked and divided between devices as these are."""
        return dataclasses.replace(self, leaves=list(map(Dense, arrays)))

    def arrays(self) -> list[jax.Array]:
        """Each leaf as an array, with all of its rows on each device."""
        return [meshes.gather_rows(x.to_array(), self.row_axes) for x in self.leaves]

    def reduce(self, fn: Callable[[jax.Array], jax.Array]) -> Vector:
        """`fn` takes all rows of a part of a leaf, and treats each coordinate alone."""
        rows = self.with_arrays([leaf.to_array() for leaf in self.leaves]).colocated()
        return rows.unshard([reduce_rows(fn, x.to_array()) for x in rows.leaves])
