"""What the methods that treat each coordinate alone have in common."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import widen


def on_real_parts(fn: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """Reduces `rows` with `fn`, counting a complex entry as two coordinates."""
    if not jnp.iscomplexobj(rows):
        return fn(widen(rows))
    parts = fn(jnp.stack([rows.real, rows.imag], axis=-1))
    return lax.complex(parts[..., 0], parts[..., 1])
