"""Rows whose leaves stack layers, taken a layer at a time.

`axes` has each leaf's axis of layers, or None for a leaf that is one layer. Results for
all layers come along axis 0, leaf after leaf.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes, scan_axes
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.scaling import Scaled, sum_grams
from optax_surgery._kernels import tiles
from optax_surgery._rows.colocated import Leaf
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.stored import Piece, Reduced, StoredRows

Axes = Sequence[int | None]


def scaled_grams(rows: Rows, axes: Axes) -> Scaled:
    """Each layer's Gram matrix, from one sweep."""
    if all(axis is None for axis in axes):
        return rows.scaled_gram(by_leaf=True)
    counts = {}

    def visit(piece: Piece) -> Reduced:
        held, axis = piece.for_products(), axes[piece.leaf]
        counts[piece.leaf] = 1 if axis is None else piece.shape[axis]
        start = 0 if axis is None else piece.starts[axis]
        return Reduced((_grams(held, axis), jnp.asarray(start, jnp.int32)))

    reduced = rows.sweep(visit)
    sums = [_sum_by_layer(*x.summary, counts[i]) for i, x in enumerate(reduced)]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, dtype=rows.dtype), *sums)


@jax.jit(static_argnums=1)
def _grams(rows: StoredRows, axis: int | None) -> Scaled:
    if axis is None:
        return jax.tree.map(lambda x: x[None], rows.gram_without_branch())
    return rows.replicate(_map_layers(_gram, axis, None, rows), axes=3)


def _gram(_: None, rows: StoredRows) -> Scaled:
    return rows.gram_without_branch()


@jax.jit(static_argnums=2)
def _sum_by_layer(grams: Scaled, starts: jax.Array, count: int) -> Scaled:
    """Pieces hold equal runs of layers, from `starts`, and may hold just parts."""
    order, runs = jnp.argsort(starts), count // grams.scale.shape[1]

    def by_part(x: jax.Array) -> jax.Array:
        x = x[order].reshape(runs, -1, *x.shape[1:]).swapaxes(0, 1)
        return lax.collapse(x, 1, 3)

    return jax.vmap(sum_grams, 1)(jax.tree.map(by_part, grams))


def reduce(
    fn: Callable[[Any, StoredRows], Vector], each: list[PyTree], rows: Rows, axes: Axes
) -> Vector:
    """`fn(each[leaf], rows)` of any part of a layer, in one sweep.

    A stacked leaf's entry of `each` has its layers along axis 0.
    """

    def visit(piece: Piece) -> Reduced:
        own, axis = each[piece.leaf], axes[piece.leaf]
        if axis is None:
            return Reduced(None, *fn(own, piece.rows))
        start, length = piece.starts[axis], piece.rows.leaves[0].shape[axis + 1]
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), own)
        (layers,) = _map_layers(fn, axis, own, piece.rows)
        return Reduced(None, jnp.moveaxis(layers, 0, axis))

    return [x.part for x in rows.sweep(visit)]


@jax.jit(static_argnums=(0, 1))
def _map_layers(
    fn: Callable[[Any, StoredRows], PyTree], axis: int, each: PyTree, rows: StoredRows
) -> PyTree:
    """`fn(each[i], layer i)` for the one leaf of `rows`, along a new axis 0."""
    array = rows.leaves[0].to_array()
    count, divided = array.shape[axis + 1], meshes.spec(array)[axis + 1]

    def one(own: PyTree, layer: jax.Array) -> PyTree:
        return fn(own, rows.with_arrays([layer]))

    def place(x: jax.Array) -> jax.Array:
        return meshes.reshard(x, [divided, *meshes.spec(x)[1:]], like=array)

    def step(taken: Any) -> PyTree:
        index, own = taken
        whole = tiles.in_loop(array, index)
        return one(own, lax.dynamic_index_in_dim(whole, index, axis + 1, False))

    # `vmap` may copy the leaf, but a loop would gather layers that a mesh divides.
    if count == 1 or divided or meshes.mesh_of(array).auto_axes:
        return jax.vmap(one, (0, axis + 1))(jax.tree.map(place, each), array)
    return lax.map(step, (jnp.arange(count, dtype=jnp.int32), each))


def unstacked(rows: Rows, axes: Axes) -> StoredRows:
    """The rows in memory, with a leaf for each layer."""
    stored = rows.stored()
    leaves: list[Leaf] = []
    for leaf, axis in zip(stored.leaves, axes):
        if axis is None:
            leaves.append(leaf)
        else:
            leaves += map(Dense, scan_axes.unstack(leaf.to_array(), axis + 1))
    return dataclasses.replace(stored, leaves=leaves)
