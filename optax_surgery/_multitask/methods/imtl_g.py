"""Impartial multi-task learning, the gradient half."""

import jax
import jax.numpy as jnp

from optax_surgery._core.numerics import divide, epsilon
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.solvers.spectrum import pseudo_solve
from optax_surgery._rows.geometry import Geometry


def imtl_g(num_tasks: NumTasks) -> Aggregator:
    """IMTL-G: the update with the same projection on every gradient's direction.

    The weights sum to 1 and may be negative. They are `pinv(cosines) @ 1 / norms`,
    normalised: the paper's solution in a better-conditioned form, and the least-squares
    one for dependent rows. Zero rows are left out. Two opposite rows give zero.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Liu et al., Towards Impartial Multi-task Learning, 2021.
      https://openreview.net/forum?id=IMPnRXEWpvr
    """
    return lift.stateless(num_tasks, _weigh)


@jax.jit
def _weigh(tasks: Geometry) -> jax.Array:
    lengths = pseudo_solve(tasks.cosines, jnp.diag(tasks.cosines))
    weights = tasks.to_weights(lengths)
    total = weights.sum()
    noise = 8 * epsilon(weights) * jnp.abs(weights).sum()
    return divide(weights, jnp.where(jnp.abs(total) > noise, total, 0))
