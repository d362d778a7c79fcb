"""The byte-level transformer and the optimizer that the comparisons on text share."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from experiments.transformer import Transformer

BATCH_SIZE, LENGTH = 16, 32
LEARNING_RATES = (2e-3, 1.5e-2)
MODEL = Transformer(
    width=48, layers=2, vocabulary=256, sequences=BATCH_SIZE, length=LENGTH
)


@jax.jit
def init(key: jax.Array) -> Any:
    return MODEL.init(key, jnp.zeros(LENGTH, jnp.int32))


def byte_losses(params: Any, text: jax.Array) -> jax.Array:
    """The loss in nats at each byte of `text`, `[..., LENGTH]`, given those before."""
    labels = text.astype(jnp.int32)
    inputs = jnp.roll(labels, 1, axis=-1).at[..., 0].set(0)
    logits = MODEL.apply(params, inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def loss(params: Any, text: jax.Array) -> jax.Array:
    return byte_losses(params, text).mean()


@jax.jit
def passages_loss(params: Any, passages: jax.Array) -> jax.Array:
    """The mean loss at every byte. A passage at a time stays in the CPU's cache."""
    return jax.lax.map(lambda x: loss(params, x.reshape(-1, LENGTH)), passages).mean()


def schedule(peak: float, total_steps: int) -> optax.Schedule:
    # Optax's can't take a traced peak.
    shape = optax.warmup_cosine_decay_schedule(0, 1, total_steps // 10, total_steps)
    return lambda step: peak * shape(step)


def adam(learning_rate: float, total_steps: int) -> optax.GradientTransformation:
    return optax.adam(schedule(learning_rate, total_steps))
