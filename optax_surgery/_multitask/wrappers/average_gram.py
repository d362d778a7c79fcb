"""A running average of the Gram matrix, for tasks that come and go, spike and jump."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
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

# The least presence, so that a task that has been measured is never forgotten.
FAINT = 2.0**-50
# A task is overdue once it has missed over this many measurements for each task that is
# behind. So however many tasks there are, at most one measurement in three is for them.
_PATIENCE = 3


class AverageGram(NamedTuple):
    """The running average.

    Attributes:
      gram: That of the rows times `factors`, which keep it in range.
      presence: The same average of the masks. It is 0 for a task not yet measured.
      missed: How many measurements in a row have lacked each task that has been.
    """

    gram: jax.Array
    factors: jax.Array
    presence: jax.Array
    missed: jax.Array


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
    gram, missed = jnp.zeros((count, count), dtype), jnp.zeros(count, "int32")
    return AverageGram(gram, jnp.ones(count, dtype), jnp.zeros(count, dtype), missed)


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
    remembers = (before > 0) & (decay > 0)
    past = jnp.where(remembers, jnp.maximum(before * decay, FAINT), 0)
    parts = jnp.stack([past, jnp.where(present, 1 - decay, 0)])
    presence = parts.sum(axis=0)
    # Entry (i, j) stays avg(m_i m_j G_ij) / sqrt(avg(m_i) avg(m_j)).
    roots = jnp.sqrt(divide(parts, presence[None]))
    shares = roots[:, :, None] * roots[:, None, :]
    grams, scales = map(jnp.stack, zip(scaled(average), measured))
    gram, scale = sum_grams(Scaled(jnp.where(shares > 0, shares * grams, 0), scales))
    # A task that was looked at isn't overdue, even if its row was of no use.
    missed = jnp.where(live | (presence == 0), 0, optax.safe_increment(average.missed))
    return Updated(AverageGram(gram, inverse(scale), presence, missed), broken, jumped)


def overdue(average: AverageGram) -> jax.Array:
    """The tasks that the average lacks, or that too many measurements have missed."""
    behind = jnp.maximum(jnp.sum(average.missed > 0, dtype="int32"), 1)
    return (average.presence == 0) | (average.missed > _PATIENCE * behind)


def _log_norms(gram: Scaled, where: jax.Array) -> jax.Array:
    squares = jnp.where(where, jnp.diag(gram.value), 1)
    scale = jnp.where(where, gram.scale, 1)
    return lax.stop_gradient(jnp.log(squares) / 2 + jnp.log(scale))
