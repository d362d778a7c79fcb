"""Multiplicative weights and their mean, which `doremi` and `doge` both learn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery._core.numerics import divide

# Finite, so that a task can come back.
LEAST_LOG = -1e30
_RECENT_STEPS = 1024


class MixtureMemory(NamedTuple):
    """`mean_task_weights` is the mixture for a second run.

    Float32 would round its steps away in a long run. So it is put together from the
    means over the last few steps and over all earlier ones.
    """

    log_weights: jax.Array
    mean_task_weights: jax.Array
    recent_task_weights: jax.Array
    earlier_task_weights: jax.Array
    steps: jax.Array


def uniform(sources: jax.Array, dtype: jnp.dtype) -> MixtureMemory:
    weights = sources.astype(dtype) / sources.sum(dtype=dtype)
    logs = jnp.where(sources, jnp.log(weights.max()), LEAST_LOG)
    means = weights, jnp.copy(weights), jnp.copy(weights)
    return MixtureMemory(logs, *means, jnp.zeros((), "int32"))


def reweight(
    memory: MixtureMemory,
    gains: jax.Array,
    live: jax.Array,
    smoothing: float | jax.Array = 0,
) -> MixtureMemory:
    """The live tasks share out the weight that they have; the rest keep theirs."""
    old, some = memory.log_weights, live | ~live.any()
    logits = jnp.maximum(old + gains.astype(old.dtype), LEAST_LOG)
    logs = jax.nn.log_softmax(jnp.where(some, logits, LEAST_LOG))
    floor = divide(smoothing, live.sum(dtype=old.dtype))
    smoothed = (1 - smoothing) * jnp.exp(logs) + floor
    logs = jnp.where(floor > 0, jnp.log(jnp.where(floor > 0, smoothed, 1)), logs)
    logs += jax.nn.logsumexp(jnp.where(some, old, LEAST_LOG))
    logs = jnp.where(live, jnp.maximum(logs, LEAST_LOG), old)

    steps = optax.safe_increment(memory.steps)
    few = (memory.steps % _RECENT_STEPS + 1).astype(logs.dtype)
    recent, earlier = memory.recent_task_weights, memory.earlier_task_weights
    recent += (jax.nn.softmax(logs) - recent) / few
    mean = earlier + (recent - earlier) * (few / steps.astype(logs.dtype))
    earlier = jnp.where(few == _RECENT_STEPS, mean, earlier)
    stepped = MixtureMemory(logs, mean, recent, earlier, steps)
    return optax.tree.where(live.any(), stepped, memory)
