"""How far an order lets the gradients' partial sums stray."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core.arrays import sum_within_rows, take_rows
from optax_surgery._core.numerics import inverse_scale, promoting
from optax_surgery._core.paths import PyTree
from optax_surgery._ordering.state import check_order
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.stored import StoredRows


@promoting
def herding_bound(
    grads: PyTree, order: Any = None, *, params: PyTree = None
) -> jax.Array:
    """How far a running sum of the rows strays from their mean; GraB makes it small.

    It makes factored leaves dense.

    Args:
      grads: Stacked gradients, where row i is example i's.
      order: The order to visit them in; by default, as they stand. With `cd_grab`'s
        `[workers, n / workers]`, each step takes one example from every worker.
      params: As for `gram`.

    Returns:
      The largest Euclidean norm of a prefix sum of the centred rows.

    Examples:
      >>> rows = jnp.array([1.0, 1.0, -1.0, -1.0])
      >>> float(surgery.herding_bound(rows))
      2.0
      >>> float(surgery.herding_bound(rows, [0, 2, 1, 3]))
      1.0
    """
    rows = read_rows(grads, params).stored()
    order = jnp.arange(rows.count) if order is None else jnp.asarray(order)
    workers = len(order) if order.ndim == 2 else 1
    flat = order.reshape(-1) if order.ndim == 2 else order
    flat = check_order("order", flat, (rows.count,))
    return _bound(rows, jnp.asarray(flat).reshape(workers, -1))


@jax.jit
def _bound(rows: StoredRows, order: jax.Array) -> jax.Array:
    multiplier = inverse_scale(rows.colocated().peaks().max())
    squares = jnp.zeros(order.shape[1], rows.dtype)
    for x, mean in zip(rows.arrays(), rows.mean()):
        steps = take_rows((x - mean[None]) * multiplier, order).sum(axis=0)
        prefixes = jnp.abs(jnp.cumsum(steps, axis=0))
        squares += sum_within_rows(prefixes**2)
    return jnp.sqrt(squares.max()) / multiplier
