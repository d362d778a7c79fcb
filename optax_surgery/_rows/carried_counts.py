"""The counts that mixed rows carry, in a form that `jax.tree.map` doesn't spoil.

To cross `jit` they must be an array in the tree, so whatever is done to the rows is
done to them too. Each count therefore goes beside a unit, which is scaled as it is, and
a checksum, which shows any change that isn't linear. All three are too small to be
clipped, or to add to a norm.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_surgery._core.numerics import divide, widen

_UNIT = 2.0**-40
_ROUNDING = 0.05  # well over that of bfloat16


def pack(counts: jax.Array) -> jax.Array:
    counts = widen(counts)
    return _UNIT * jnp.stack([counts, jnp.ones_like(counts), 2 * (counts + 1)], axis=1)


def unpack(copies: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The counts from the first leaf's copy that is whole, and whether none is."""
    distinct = {id(x): x for x in copies}.values()
    counts, units, sums = jnp.unstack(jnp.stack(list(map(widen, distinct))), axis=2)
    adds_up = jnp.abs(sums - 2 * (counts + units)) <= _ROUNDING * jnp.abs(sums)
    is_whole = adds_up.all(axis=1) & units.any(axis=1)
    chosen = divide(counts, units)[is_whole.argmax()]
    return jnp.where(is_whole.any(), chosen, 1), ~is_whole.any()
