"""The multiple-gradient descent algorithm."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._core.numerics import divide
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.solvers import active_set
from optax_surgery._rows.geometry import Geometry


def mgda(num_tasks: NumTasks, *, normalize: bool = False) -> Aggregator:
    """MGDA: the shortest weighted mean of the gradients, which harms no task.

    It conflicts with no task: `g_i . d >= |d|^2`. It is never longer than the shortest
    gradient, so one zero row gives a zero update; mask a task that is absent. The
    problem is solved exactly, where Sener and Koltun's code stops its Frank-Wolfe steps
    early.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      normalize: Takes the shortest weighted mean of the unit rows instead, so that the
        shortest gradient isn't favoured. The update is then at most 1 long, and doesn't
        change when a row is rescaled. A zero row still gives a zero update.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Desideri, Multiple-gradient descent algorithm (MGDA), 2012.
      https://doi.org/10.1016/j.crma.2012.03.014

      Sener and Koltun, Multi-Task Learning as Multi-Objective Optimization, 2018.
      https://arxiv.org/abs/1810.04650
    """
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"normalize must be True or False, got {normalize!r}.")
    return lift.stateless(num_tasks, _weigh_units if normalize else _weigh)


@jax.jit
def _weigh_units(tasks: Geometry) -> jax.Array:
    units = tasks._replace(relative_norms=jnp.sign(tasks.relative_norms))
    return divide(_weigh(units), tasks.stats.norms)


@jax.jit
def _weigh(tasks: Geometry) -> jax.Array:
    # The answer points along the shortest z with g_i . z >= the least norm.
    shortest = jnp.min(jnp.where(tasks.live, tasks.relative_norms, 1))
    ratios = divide(shortest, tasks.relative_norms, otherwise=1)
    bounds = jnp.where(tasks.live, ratios, 0)
    weights = active_set.least_distance(tasks.cosines, bounds)[0] * bounds
    return divide(weights, weights.sum())
