"""Penalty-based boundary intersection: holds the losses to a chosen ratio."""

import jax
import jax.numpy as jnp

from optax_surgery._balancing.balancer import LossBalancer, balancer
from optax_surgery._balancing.rays import norm, unit_vector
from optax_surgery._core import arguments, preferences
from optax_surgery._core.tasks import NumTasks


def pbi(
    num_tasks: NumTasks,
    *,
    theta: arguments.Scalar,
    preference: arguments.PerTask | None = None,
    ideal_losses: arguments.Scalar | arguments.PerTask = 0.0,
) -> LossBalancer:
    """Penalty-based boundary intersection: holds the losses near a preferred ratio.

    With `f = losses - ideal_losses` and e the unit vector along `preference`, it is
    `f . e + theta * |f - (f . e) e|`. A loss under the ray may get a negative weight,
    and be pushed up. On the ray the second term has no slope.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      theta: How tightly to hold to the ray.
      preference: The ratio that the losses should have. By default they are equal.
      ideal_losses: Where the ray starts: one number, or one for each task.

    Returns:
      A `LossBalancer`, with the functions `init`, `loss` and `update`.

    References:
      Zhang and Li, MOEA/D: A Multiobjective Evolutionary Algorithm Based on
      Decomposition, 2007. https://doi.org/10.1109/TEVC.2007.892759
    """
    task_set, ray = preferences.read(num_tasks, preference, ideal_losses=ideal_losses)
    arguments.number("theta", theta, minimum=0)
    ideal = task_set.option("ideal_losses", ideal_losses, shared=True)

    def scalarize(_: None, losses: jax.Array, live: jax.Array) -> jax.Array:
        gaps = jnp.where(live, losses - jnp.asarray(ideal, losses.dtype), 0)
        unit = unit_vector(preferences.weights(ray, live, losses.dtype))
        along = jnp.sum(gaps * unit)
        across = gaps - along * unit
        # What rounding leaves has a direction too, which would get all of `theta`.
        is_noise = norm(across) <= 4 * jnp.finfo(gaps.dtype).eps * norm(gaps)
        return along + theta * jnp.where(is_noise, 0, norm(across))

    return balancer(task_set, scalarize)
