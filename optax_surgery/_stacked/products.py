"""The public operations on stacked gradients."""

import jax
import jax.numpy as jnp

from optax_surgery import _arguments, _mesh
from optax_surgery._paths import PyTree
from optax_surgery._stacked.geometry import TaskStats, measure
from optax_surgery._stacked.reading import read_rows
from optax_surgery._stacked.trees import as_update, is_factored_leaf


def gram(grads: PyTree) -> jax.Array:
    """The inner products between rows, `[rows, rows]`, in at least float32.

    A complex entry counts as two real ones. The result overflows for norms past 1e19
    in float32; `task_stats` doesn't.

    Examples:
      >>> surgery.gram({"w": jnp.array([[1.0, 0.0], [-1.0, 1.0]])}).tolist()
      [[1.0, -1.0], [-1.0, 2.0]]
    """
    return read_rows(grads).gram()


def inner(grads: PyTree, vector: PyTree) -> jax.Array:
    """The inner product of each row with `vector`, a tree shaped like `params`.

    Examples:
      >>> surgery.inner(jnp.array([[1.0, 0.0], [-1.0, 1.0]]), jnp.ones(2)).tolist()
      [1.0, 0.0]
    """
    if vector is None:
        raise TypeError("vector must be a tree shaped like params, got None.")
    rows = read_rows(grads, vector, like="vector")
    products = rows.inner([jnp.asarray(part) for part in jax.tree.leaves(vector)])
    return rows.local_rows(products)


def combine(grads: PyTree, weights: _arguments.PerTask) -> PyTree:
    """The sum of `weights[i]` times row i, in the gradients' dtypes.

    Examples:
      >>> surgery.combine(jnp.array([[1.0, 0.0], [-1.0, 1.0]]), [2.0, 1.0]).tolist()
      [1.0, 1.0]
    """
    rows = read_rows(grads)
    vector = _arguments.vector("weights", weights, rows.count)
    if jnp.iscomplexobj(vector):
        raise TypeError(f"weights must be real, got {vector.dtype}.")
    return as_update(rows.combine(_mesh.replicate(vector)), grads, None)


def task_stats(grads: PyTree) -> TaskStats:
    """The rows' `.norms`, `[rows]`, and `.cosines`, `[rows, rows]`, at any scale.

    A zero row has cosine 0 with every row, itself included.

    Examples:
      >>> stats = surgery.task_stats(jnp.array([[2.0, 0.0], [-1.0, 0.0]]))
      >>> stats.norms.tolist(), stats.cosines.tolist()
      ([2.0, 1.0], [[1.0, -1.0], [-1.0, 1.0]])
    """
    return measure(read_rows(grads)).stats


def is_factored(grads: PyTree) -> PyTree:
    """A tree shaped like `params`: True where the gradient is held as factors."""
    return jax.tree.map(is_factored_leaf, grads, is_leaf=is_factored_leaf)
