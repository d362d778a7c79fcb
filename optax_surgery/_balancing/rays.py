"""A preferred ratio of the losses, as a ray, and lengths to measure against it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, inverse_scale, mean_weights
from optax_surgery._core.tasks import TaskSet


def checked_ray(task_set: TaskSet, preference: Any) -> Any:
    if preference is None:
        return None
    ray = arguments.per_task("preference", preference, task_set.count, minimum=0)
    if not arguments.is_traced(ray) and not ray.any():
        raise ValueError("preference is all 0, which is no ratio. Make one positive.")
    return ray


def preferred(ray: Any, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if ray is None:
        return mean_weights(live, dtype)
    return jnp.where(live, jnp.asarray(ray, dtype), 0)


def unit_vector(x: jax.Array) -> jax.Array:
    x *= _near_one(x)
    return divide(x, norm(x))


def norm(x: jax.Array) -> jax.Array:
    """At any scale, with a slope of 0 at 0."""
    square = jnp.sum((x * _near_one(x)) ** 2)
    return jnp.where(
        square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square))
    ) / _near_one(x)


def _near_one(x: jax.Array) -> jax.Array:
    return inverse_scale(jnp.where(x.any(), jnp.abs(lax.stop_gradient(x)).max(), 1))
