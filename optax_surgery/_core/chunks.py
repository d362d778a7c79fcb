"""Maps a function over rows: all at once, or a chunk at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, meshes
from optax_surgery._core.paths import PyTree

Function = Callable[..., Any]

# In place of a chunk size: one row at a time, in a Python loop.
UNROLLED = 0


def map_each(fn: Function, rows: PyTree, chunk_size: int | None) -> Any:
    return map_rows(lambda row: (fn(row), None), rows, chunk_size)[0]


def map_rows(fn: Function, rows: PyTree, chunk_size: int | None) -> Any:
    """Maps `fn(row) -> (stacked, common)`, where `common` is the same for all rows."""
    if chunk_size is None:
        return jax.vmap(fn, out_axes=(0, None))(rows)
    rows = jax.tree.map(lambda x: meshes.gather_rows(x, ()), rows)
    count = len(jax.tree.leaves(rows)[0])
    # Outside `jit`, `lax.map` would compile `fn` again at every call.
    if chunk_size == UNROLLED or not arguments.is_tracing():
        return _map_in_python(fn, rows, count, max(chunk_size, 1))
    batch_size = None if chunk_size == 1 else chunk_size
    has_common = False

    def stacked_only(row: PyTree) -> PyTree:
        nonlocal has_common
        stacked, common = fn(row)
        has_common = bool(jax.tree.leaves(common))
        return stacked

    stacked = lax.map(stacked_only, rows, batch_size=batch_size)
    return stacked, fn(jax.tree.map(lambda x: x[0], rows))[1] if has_common else None


def _map_in_python(fn: Function, rows: PyTree, count: int, chunk_size: int) -> Any:
    def run_chunk(start: int) -> Any:
        if chunk_size > 1:
            chunk = jax.tree.map(lambda x: x[start : start + chunk_size], rows)
            return map_rows(fn, chunk, None)
        stacked, common = fn(jax.tree.map(lambda x: x[start], rows))
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), stacked), common

    chunks, common = zip(*map(run_chunk, range(0, count, chunk_size)))
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *chunks), common[0]
