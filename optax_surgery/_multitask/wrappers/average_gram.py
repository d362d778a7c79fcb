"""A running average of the Gram matrix, for tasks that come and go, spike and jump."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide
from optax_surgery._core.scaling import Scaled, inverse, sum_grams
from optax_surgery._core.tasks import TaskSet
from optax_surgery._multitask.method import Method, Rule
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.summaries import sketched_gram

# Two lengths that differ by more than this factor aren't the same but for noise.
FAR = 10.0

# A presence under `_FAINT` counts for nothing in the average, and only tells how long a
# task has been missed. It then fades slowly, to last for thousands of measurements.
_FAINT, _SLOW_DECAY = 2.0**-50, 0.99
# A task is overdue once it has missed over this many measurements for each task that is
# behind. So however many tasks there are, at most one measurement in three is for them.
_PATIENCE = 3


class AverageGram(NamedTuple):
    """The running average. `factors` is checkpoints' name for one over its scale.

    `presence` is the same average of the masks. It is 0 for a task not yet measured.
    """

    gram: jax.Array
    factors: jax.Array
    presence: jax.Array


class Updated(NamedTuple):
    """The average after a measurement.

    Attributes:
      average: The new average.
      broken: The live rows that weren't finite, and were left out.
      jumped: Whether the measurement was far from the average, and so replaced it.
    """

    average: AverageGram
    broken: jax.Array
    jumped: jax.Array


def rule_of(method: Method, wrapper: str) -> tuple[Rule, TaskSet]:
    """What turns an average into weights, and the tasks that it is for."""
    if method.rule is None or method.task_set is None:
        raise TypeError(
            "aggregator must get its weights from the Gram matrix, as pcgrad(3) does. "
            "One that reads each coordinate or a second batch, as graddrop or modo "
            f"does, can't go in {wrapper}. "
            "Put chains and shared_only around amortized, not inside it. per_leaf may "
            "go around it too, but then makes lazy rows dense."
        )
    return method.rule, method.task_set


def measuring(sketch_size: int | None) -> Callable[[Rows], Scaled]:
    """What takes a Gram matrix from the rows."""
    if sketch_size is None:
        return lambda rows: rows.scaled_gram()
    size = arguments.integer("sketch_size", sketch_size)
    return functools.partial(sketched_gram, size=size)


def scaled(average: AverageGram) -> Scaled:
    return Scaled(average.gram, inverse(average.factors))


def empty(count: int, dtype: jnp.dtype) -> AverageGram:
    gram, presence = jnp.zeros((count, count), dtype), jnp.zeros(count, dtype)
    return AverageGram(gram, jnp.ones(count, dtype), presence)


@jax.jit
def update(
    average: AverageGram, measured: Scaled, live: jax.Array, decay: jax.Array
) -> Updated:
    squares = jnp.diag(measured.value)
    broken = live & ~jnp.isfinite(squares)
    # A zero row says nothing of the task's next ones, which it would leave unweighted.
    present = live & ~broken & (squares != 0)
    known = present & (average.presence > 0)
    change = _log_norms(measured, known) - _log_norms(scaled(average), known)
    jumped = jnp.any(jnp.abs(change) > jnp.log(FAR))
    # All measured tasks start afresh, or their cosines with the one would read low.
    before = jnp.where(jumped & present, 0, average.presence)

    decay = jnp.where(before.any(), decay, 0).astype(average.gram.dtype)
    past = _faded(before, decay)
    # A task that was looked at isn't overdue, even if its row was of no use.
    looked_at = live & ~present & (before > 0)
    past = jnp.where(looked_at, jnp.maximum(past, decay * (1 - decay)), past)
    parts = jnp.stack([past, jnp.where(present, 1 - decay, 0)])
    presence = parts.sum(axis=0)
    # Entry (i, j) stays avg(m_i m_j G_ij) / sqrt(avg(m_i) avg(m_j)).
    roots = jnp.sqrt(divide(parts, presence[None]))
    shares = roots[:, :, None] * roots[:, None, :]
    grams, scales = map(jnp.stack, zip(scaled(average), measured))
    gram, scale = sum_grams(Scaled(jnp.where(shares > 0, shares * grams, 0), scales))
    return Updated(AverageGram(gram, inverse(scale), presence), broken, jumped)


@jax.jit
def overdue(average: AverageGram, decay: jax.Array) -> jax.Array:
    """The tasks that the average lacks, or that too many measurements have missed."""
    presence = average.presence
    decay = lax.stop_gradient(jnp.asarray(decay, presence.dtype))
    decay = jnp.maximum(decay, _FAINT)
    # A measurement leaves a task with at least this presence.
    least = 1 - decay
    known = jnp.where(presence > 0, presence, least)
    missed = jnp.log(jnp.maximum(known, _FAINT) / least) / jnp.log(decay)
    missed += jnp.log(jnp.minimum(known / _FAINT, 1)) / jnp.log(_SLOW_DECAY)
    behind = jnp.maximum(jnp.sum(missed > 0.5, dtype=missed.dtype), 1)
    return (presence == 0) | (missed > _PATIENCE * behind + 0.5)


def _faded(presence: jax.Array, decay: jax.Array) -> jax.Array:
    slowly = jnp.minimum(presence * _SLOW_DECAY, _FAINT)
    return jnp.where(decay > 0, jnp.maximum(presence * decay, slowly), 0)


def _log_norms(gram: Scaled, where: jax.Array) -> jax.Array:
    squares, scale = (
        jnp.where(where, x, 1) for x in (jnp.diag(gram.value), gram.scale)
    )
    return lax.stop_gradient(jnp.log(squares) / 2 + jnp.log(scale))
