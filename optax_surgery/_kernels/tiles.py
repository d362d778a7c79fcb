"""Loops over a leaf a tile at a time, so that no copy of the whole leaf is made.

Each dimension of a row is read as `[groups, length]`, with at least a group for every
device that may divide it. A tile takes the same stretch of every group. So taking it
moves nothing between devices, whichever dimension turns out to be the sharded one.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.paths import PyTree


class _Dimension(NamedTuple):
    groups: int
    length: int
    stretch: int  # how much of each group's length a tile takes

    @property
    def steps(self) -> int:
        return -(-self.length // self.stretch)


def fold_tiles(
    fn: Callable[[jax.Array], jax.Array],
    arrays: list[jax.Array],
    count: int,
    *,
    min_groups: int = 1,
    op: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add,
) -> jax.Array:
    """From 0, folds in `fn` of about `count` tiles, `[rows, groups, stretch, ...]`.

    The arrays are of one type, and share the loop.
    """
    dimensions = _divide(arrays[0], count, min_groups)

    @jax.jit
    def term(x: jax.Array, starts: list[jax.Array]) -> jax.Array:
        tile = _take(x, dimensions, starts)
        for i, (dimension, start) in enumerate(zip(dimensions, starts)):
            if dimension.length % dimension.stretch:
                # The last tile is moved back to fit, over entries already counted.
                repeated = jnp.maximum(start + dimension.stretch - dimension.length, 0)
                fresh = jnp.arange(dimension.stretch) >= repeated
                others = [axis for axis in range(tile.ndim) if axis != 2 * i + 2]
                tile = jnp.where(jnp.expand_dims(fresh, others), tile, 0)
        return fn(tile)

    def step(index: jax.Array, total: jax.Array) -> jax.Array:
        starts = _starts(dimensions, index)
        terms = (term(x, starts) for x in in_loop(arrays, index))
        return functools.reduce(op, terms, total)

    zeros = meshes.zeros_like(term(arrays[0], _starts(dimensions, jnp.zeros((), int))))
    steps = math.prod(dimension.steps for dimension in dimensions)
    return lax.fori_loop(0, steps, step, zeros)


def reduce_rows_by_tile(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    count: int,
    *,
    min_groups: int = 1,
) -> jax.Array:
    """`fn(x)`, for a function that reduces axis 0 and treats each coordinate alone."""
    dimensions = _divide(x, count, min_groups)

    def write(index: jax.Array, result: jax.Array) -> jax.Array:
        starts = _starts(dimensions, index)
        part = fn(_take(in_loop(x, index), dimensions, starts))
        return lax.dynamic_update_slice(
            result, part, _start_indices(starts), allow_negative_indices=False
        )

    zeros = meshes.zeros_like(fn(_grouped(x, dimensions)))
    steps = math.prod(dimension.steps for dimension in dimensions)
    result = lax.fori_loop(0, steps, write, zeros)
    where = meshes.sharding(x, meshes.spec(x)[1:])
    return lax.reshape(result, x.shape[1:], out_sharding=where)


def in_loop(x: PyTree, index: jax.Array) -> PyTree:
    """`x`, tied to a loop's index, or XLA casts or reshapes a whole copy beforehand."""
    return lax.optimization_barrier((x, index))[0]


def _divide(x: jax.Array, count: int, min_groups: int) -> list[_Dimension]:
    dimensions = []
    for size, axes in zip(x.shape[1:], meshes.spec(x)[1:]):
        devices = meshes.size(x, (*axes, *meshes.mesh_of(x).auto_axes))
        groups = math.gcd(size, math.lcm(devices, min_groups))
        length = size // groups
        # Equal tiles, if a few more will do, since masking an overlap is slow.
        steps = next((n for n in range(count, 2 * count) if length % n == 0), count)
        dimensions.append(_Dimension(groups, length, -(-length // steps)))
        count = max(round(count / dimensions[-1].steps), 1)
    return dimensions


def _grouped(x: jax.Array, dimensions: list[_Dimension]) -> jax.Array:
    shape = [n for groups, length, _ in dimensions for n in (groups, length)]
    row_axes, *others = meshes.spec(x)
    spec = [row_axes, *(entry for axes in others for entry in (axes, ()))]
    return lax.reshape(x, (len(x), *shape), out_sharding=meshes.sharding(x, spec))


def _starts(dimensions: list[_Dimension], index: jax.Array) -> list[jax.Array]:
    starts = []
    for dimension in reversed(dimensions):
        steps = jnp.asarray(dimension.steps, index.dtype)
        index, step = lax.div(index, steps), lax.rem(index, steps)
        starts.append(step * dimension.stretch)
    return starts[::-1]


def _start_indices(starts: list[jax.Array]) -> list[jax.Array]:
    return [i for start in starts for i in (jnp.zeros_like(start), start)]


def _take(
    x: jax.Array, dimensions: list[_Dimension], starts: list[jax.Array]
) -> jax.Array:
    indices = [jnp.zeros_like(starts[0]), *_start_indices(starts)]
    sizes = [n for groups, _, stretch in dimensions for n in (groups, stretch)]
    return lax.dynamic_slice(
        _grouped(x, dimensions), indices, [len(x), *sizes], allow_negative_indices=False
    )
