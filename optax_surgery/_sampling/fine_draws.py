"""Draws for tasks too rare for float32.

A float32 draw has 23 bits, and a running sum about as many, so a task's share of the
draws is a multiple of 1e-7. Here both have 63, as pairs of 32-bit words. The first 23
stay as they were, so a draw moves only if it lies next to the edge between two tasks.
"""

import jax
import jax.numpy as jnp
from jax import lax

# Over this chance, 23 bits are right to about 1%.
_RARE = 2.0**-16

Words = tuple[jax.Array, jax.Array]


@jax.jit
def refine(
    task: jax.Array, chances: jax.Array, draw: jax.Array, key: jax.Array
) -> jax.Array:
    """`task`, which `draw` picked, or the exact pick if any chance is rare."""
    edges = lax.associative_scan(_add, _as_words(chances))
    # The chances don't add up to exactly 1. The likeliest task takes the difference.
    minus_total = ~edges[0][-1], ~edges[1][-1]
    shortfall = _add(minus_total, (jnp.uint32(2**31), jnp.uint32(1)))
    later = jnp.arange(len(chances)) >= chances.argmax()
    high, low = (jnp.where(later, *pair) for pair in zip(_add(edges, shortfall), edges))

    more = jax.random.bits(jax.random.fold_in(key, 1), (2, *draw.shape), jnp.uint32)
    first = (_as_words(draw)[0] + (more[0] >> 24))[..., None]
    second = more[1, ..., None]
    high, low = (jnp.expand_dims(x, range(draw.ndim)) for x in (high, low))
    passed = (high < first) | (high == first) & (low <= second)
    has_rare = jnp.any((chances > 0) & (chances < _RARE))
    return jnp.where(has_rare, passed.sum(-1, dtype=jnp.int32), task)


def _as_words(x: jax.Array) -> Words:
    """In units of 2**-31 and 2**-63."""
    high = jnp.floor(x * 2.0**31)
    return high.astype(jnp.uint32), ((x * 2.0**31 - high) * 2.0**32).astype(jnp.uint32)


def _add(a: Words, b: Words) -> Words:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < a[1]).astype(jnp.uint32), low
