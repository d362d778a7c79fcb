"""Lengths and directions among the losses, to measure them against a ray."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import divide, inverse_scale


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
