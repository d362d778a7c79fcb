"""Arrays for an optimizer's state, placed on the devices as their models are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from optax_surgery._core import arguments, meshes
from optax_surgery._core.boxes import boxed_rows, is_box, unboxed, with_row_axis
from optax_surgery._core.numerics import wide
from optax_surgery._core.paths import PyTree
from optax_surgery._core.transformation import is_empty


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(meshes.zeros_like, tree)


def zero_sums(tree: PyTree) -> PyTree:
    """Zeros like `tree`, in at least float32."""
    return jax.tree.map(lambda x: meshes.zeros_like(x, wide(jnp.result_type(x))), tree)


def stacked_zeros(
    params: PyTree, rows: int, dtype_of: Callable[[Any], jnp.dtype]
) -> PyTree:
    """Zeros of shape `[rows, *param.shape]`, with each row sharded as `params` is."""

    def stack(param: Any) -> Any:
        zeros = meshes.zeros_like(bare := unboxed(param), dtype_of(bare))
        stacked = jnp.broadcast_to(zeros, (rows, *zeros.shape))
        if not arguments.is_traced(zeros) and isinstance(zeros.sharding, NamedSharding):
            stacked = jax.device_put(stacked, with_row_axis(zeros.sharding))
        return boxed_rows(param, stacked)

    if is_empty(params):
        return jnp.zeros(())
    return jax.tree.map(stack, params, is_leaf=is_box)


def place_like(tree: PyTree, like: PyTree) -> PyTree:
    """Gives `tree` the shardings of `like`. It may hold typed keys."""
    return jax.tree.map(meshes.place_like, tree, like)


def put_like(x: Any, like: Any) -> Any:
    """Puts an array that was read, or made on the side, on the mesh of `like`."""
    where = None if arguments.is_traced(like) else getattr(like, "sharding", None)
    is_on_mesh = isinstance(where, NamedSharding) and isinstance(where.mesh, Mesh)
    is_array = isinstance(x, jax.Array | np.ndarray)
    return jax.device_put(x, where) if is_on_mesh and is_array else x


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """Gives `tree` the dtypes and shardings of `like`."""
    return place_like(jax.tree.map(lambda x, y: x.astype(y.dtype), tree, like), like)


def add(total: PyTree, tree: PyTree) -> PyTree:
    """Adds, keeping the dtypes and shardings of `total`."""
    return jax.tree.map(jnp.add, total, cast_like(tree, total))
