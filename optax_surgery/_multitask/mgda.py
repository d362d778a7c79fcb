"""The multiple-gradient descent algorithm."""

import jax
import jax.numpy as jnp

from optax_surgery._multitask import lift, solvers
from optax_surgery._numerics import divide
from optax_surgery._roster import NumTasks
from optax_surgery._stacked.geometry import Geometry


def mgda(num_tasks: NumTasks) -> lift.Aggregator:
    """MGDA: the shortest weighted mean of the gradients, which harms no task.

    It conflicts with no task: `g_i . d >= |d|^2`. It is never longer than the shortest
    gradient, so one zero row gives a zero update; mask a task that is absent. Identical
    gradients g give g. The problem is solved exactly, where Sener and Koltun's code
    stops its Frank-Wolfe steps early, and the rows aren't normalised first.

    References:
      Desideri, Multiple-gradient descent algorithm (MGDA), 2012.
      Sener and Koltun, Multi-Task Learning as Multi-Objective Optimization, 2018.
    """
    return lift.stateless(num_tasks, _weigh)


@jax.jit
def _weigh(tasks: Geometry) -> jax.Array:
    # The answer points along the shortest z with g_i . z >= the least norm.
    shortest = jnp.min(jnp.where(tasks.live, tasks.relative_norms, 1))
    bounds = jnp.where(
        tasks.live, divide(shortest, tasks.relative_norms, otherwise=1), 0
    )
    weights = solvers.least_distance(tasks.cosines, bounds)[0] * bounds
    return divide(weights, weights.sum())
