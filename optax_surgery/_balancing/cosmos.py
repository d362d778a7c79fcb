"""COSMOS: a weighted sum that is drawn towards a chosen ratio of the losses."""

import jax
import jax.numpy as jnp

from optax_surgery._balancing.balancer import LossBalancer, balancer
from optax_surgery._balancing.rays import unit_vector
from optax_surgery._core import arguments, preferences
from optax_surgery._core.tasks import NumTasks


def cosmos(
    num_tasks: NumTasks,
    *,
    strength: arguments.Scalar,
    preference: arguments.PerTask | None = None,
) -> LossBalancer:
    """COSMOS: a weighted sum of the losses, drawn towards a preferred ratio.

    It is `p . losses - strength * cos(p, losses)`, for a preference p. The cosine draws
    the losses towards the ratio p, and may give one a negative weight. It is 0 if every
    loss is. The paper also feeds p to the network; that is up to you.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      strength: The weight of the cosine, in the losses' unit.
      preference: Non-negative weights, used as given. The default is the mean.

    Returns:
      A `LossBalancer`, with the functions `init`, `loss` and `update`.

    References:
      Ruchte and Grabocka, Scalable Pareto Front Approximation for Deep Multi-Objective
      Learning, 2021. https://arxiv.org/abs/2103.13392
    """
    task_set, ray = preferences.read(num_tasks, preference)
    arguments.number("strength", strength, minimum=0)

    def scalarize(_: None, losses: jax.Array, live: jax.Array) -> jax.Array:
        weights = preferences.weights(ray, live, losses.dtype)
        losses = jnp.where(live, losses, 0)
        cosine = jnp.sum(unit_vector(weights) * unit_vector(losses))
        return jnp.sum(weights * losses) - strength * cosine

    return balancer(task_set, scalarize)
