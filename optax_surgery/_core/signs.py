"""Whether a transformation's updates go with the gradient or against it.

`optax.adam` descends and `optax.scale_by_adam` doesn't, and nothing but a trial tells
them apart. A run's own updates can't, since momentum, decay or noise may turn any one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_surgery._core.paths import PyTree

# How far ahead to look at each try. An accumulator gives zeros until it is full, and a
# schedule may stay at 0 for any number of steps.
_STEPS_SKIPPED = [0] * 16 + [2**i for i in range(4, 24)]


def of_updates(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> np.ndarray:
    """For each leaf: -1 if `tx` descends, 1 if it climbs, or 0 if neither shows."""
    try:
        # With `jit`, a loop such as Muon's would be compiled again for each leaf.
        with jax.ensure_compile_time_eval(), jax.disable_jit():
            return _try_out(tx, jax.tree.map(_small_gradient, params))
    except Exception:  # it needs the real shapes, a mesh, a keyword or a traced value
        return np.zeros(len(jax.tree.leaves(params)))


def _small_gradient(param: jax.Array) -> jax.Array:
    """Uneven, or centring it would leave nothing."""
    shape = [min(length, 2) for length in jnp.shape(param)]
    return jnp.asarray(np.arange(1, math.prod(shape) + 1, dtype="f4").reshape(shape))


def _try_out(tx: optax.GradientTransformationExtraArgs, grads: PyTree) -> np.ndarray:
    params = jax.tree.map(jnp.zeros_like, grads)
    state, opposite = tx.init(params), jax.tree.map(jnp.negative, grads)
    for skipped in _STEPS_SKIPPED:
        state = _later(state, skipped)
        # In the difference of the two, whatever ignores the gradient cancels.
        back, _ = tx.update(opposite, state, params, value=1.0)
        forth, state = tx.update(grads, state, params, value=1.0)
        leaves = zip(*map(jax.tree.leaves, (grads, forth, back)), strict=True)
        slopes = [np.vdot(g, np.subtract(x, y, dtype=float)) for g, x, y in leaves]
        if (signs := np.nan_to_num(np.sign(slopes))).any():
            break
    return signs


def _later(state: PyTree, steps: int) -> PyTree:
    def advance(path: Any, x: Any) -> Any:
        return x + steps if path and getattr(path[-1], "name", "") == "count" else x

    return jax.tree.map_with_path(advance, state)
