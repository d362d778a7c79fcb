"""Balancers that draw the losses towards a ray: a chosen ratio between them."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._balancing.balancer import LossBalancer, balancer
from optax_surgery._core import arguments, preferences
from optax_surgery._core.numerics import divide, inverse_scale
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
        cosine = jnp.sum(_unit_vector(weights) * _unit_vector(losses))
        return jnp.sum(weights * losses) - strength * cosine

    return balancer(task_set, scalarize)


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
        unit = _unit_vector(preferences.weights(ray, live, losses.dtype))
        along = jnp.sum(gaps * unit)
        across = gaps - along * unit
        # What rounding leaves has a direction too, which would get all of `theta`.
        is_noise = _norm(across) <= 4 * jnp.finfo(gaps.dtype).eps * _norm(gaps)
        return along + theta * jnp.where(is_noise, 0, _norm(across))

    return balancer(task_set, scalarize)


def _unit_vector(x: jax.Array) -> jax.Array:
    x *= _near_one(x)
    return divide(x, _norm(x))


def _norm(x: jax.Array) -> jax.Array:
    """At any scale, with a slope of 0 at 0."""
    square = jnp.sum((x * _near_one(x)) ** 2)
    root = jnp.sqrt(jnp.where(square == 0, 1, square))
    return jnp.where(square == 0, 0, root) / _near_one(x)


def _near_one(x: jax.Array) -> jax.Array:
    return inverse_scale(jnp.where(x.any(), jnp.abs(lax.stop_gradient(x)).max(), 1))
