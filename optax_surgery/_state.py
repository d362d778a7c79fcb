"""Arrays for an optimizer's state, placed on the devices as their models are."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from optax_surgery import _arguments, _mesh
from optax_surgery._numerics import wide
from optax_surgery._paths import PyTree


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(_mesh.zeros_like, tree)


def zero_sums(tree: PyTree) -> PyTree:
    """Zeros like `tree`, in at least float32."""
    return jax.tree.map(lambda x: _mesh.zeros_like(x, wide(jnp.result_type(x))), tree)


def stacked_zeros(like: jax.Array, rows: int, dtype: jnp.dtype) -> jax.Array:
    """Zeros of shape `[rows, *like.shape]`, with each row sharded as `like` is."""
    zeros = _mesh.zeros_like(like, dtype)
    stacked = jnp.broadcast_to(zeros, (rows, *zeros.shape))
    if _arguments.is_traced(zeros) or not isinstance(zeros.sharding, NamedSharding):
        return stacked
    where = zeros.sharding
    return jax.device_put(stacked, where.update(spec=PartitionSpec(None, *where.spec)))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """Gives `tree` the dtypes and shardings of `like`."""
    return jax.tree.map(
        lambda new, old: _mesh.place_like(new.astype(old.dtype), old), tree, like
    )


def add(total: PyTree, tree: PyTree) -> PyTree:
    """Adds, keeping the dtypes and shardings of `total`."""
    return jax.tree.map(jnp.add, total, cast_like(tree, total))
