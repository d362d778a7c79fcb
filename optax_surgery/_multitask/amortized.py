"""Measuring the tasks' geometry now and then, and not at every step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery import _arguments, _state
from optax_surgery._multitask import lift, measure_on
from optax_surgery._numerics import divide, nan_where, normalizer, saturate
from optax_surgery._paths import PyTree
from optax_surgery._rescaling import Rescued, sum_grams
from optax_surgery._stacked.geometry import from_gram
from optax_surgery._stacked.rows import Rows


class AverageGram(NamedTuple):
    """The running average, of rows times `factors` that keep it in range.

    `presence` is the same average of the masks. It is 0 for a task not yet measured.
    """

    gram: jax.Array
    factors: jax.Array
    presence: jax.Array


class AmortizedState(NamedTuple):
    """`phase` counts calls modulo `every_k`."""

    inner_state: Any
    phase: jax.Array
    average: AverageGram


def amortized(
    aggregator: lift.Aggregator, *, every_k: int, decay: _arguments.Scalar = 0.5
) -> lift.Aggregator:
    """Measures the tasks every `every_k` calls, and weights them by a running average.

    At every call, `aggregator` solves from that average, under the call's own mask and
    losses, and the call's own rows are combined. So between measurements, lazy rows
    take one plain backward pass. A call also measures if it has a live task that the
    average lacks; a zero row doesn't enter the average. The method's guarantee, and any
    limit on the update's length, hold for the average and not for each batch.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `measure_on` of
        one. `shared_only` goes around `amortized`.
      every_k: Calls 0, k, 2k, ... measure.
      decay: The weight of the past in the average. The first matrix is taken whole.

    Examples:
      >>> tx = surgery.amortized(surgery.mgda(2), every_k=10)
      >>> _, state = tx.update(jnp.eye(2), tx.init(jnp.zeros(2)))
      >>> print(tx.update(jnp.array([[4.0, 0.0], [0.0, 2.0]]), state)[0].round(4))
      [2. 1.]
    """
    inner = _arguments.transformation("aggregator", aggregator)
    period = _arguments.integer("every_k", every_k)
    decay = _arguments.decay_rate("decay", decay, below=1)
    if parts := measure_on.parts_of(inner):
        within = amortized(parts.aggregator, every_k=period, decay=decay)
        return measure_on.on_common_leaves(within, parts.selections)
    own = lift.stages_of(inner)
    if own is None or own.rule is None or own.roster is None:
        raise TypeError(
            "aggregator must get its weights from the Gram matrix, as pcgrad(3) does. "
            "One that reads each coordinate or a second batch, as graddrop or modo "
            "does, can't be amortized. "
            "Put chains and shared_only around amortized, not inside it. per_leaf may "
            "go around it too, but then makes lazy rows dense."
        )
    rule, roster, count = own.rule, own.roster, own.roster.count

    def init(params: PyTree) -> AmortizedState:
        dtype = lift.state_dtype(params)
        gram, presence = jnp.zeros((count, count), dtype), jnp.zeros(count, dtype)
        average = AverageGram(gram, jnp.ones(count, dtype), presence)
        return AmortizedState(inner.init(params), jnp.zeros((), "int32"), average)

    def weigh(rows: Rows, state: AmortizedState, extra_args: lift.ExtraArgs) -> Any:
        def measure() -> tuple[AverageGram, jax.Array]:
            result = _update(state.average, rows.rescaled_gram(), rows.live, decay)
            return _state.cast_like(result, keep())

        def keep() -> tuple[AverageGram, jax.Array]:
            return state.average, jnp.zeros(count, bool)

        due = (state.phase == 0) | jnp.any(rows.live & (state.average.presence == 0))
        if _arguments.is_traced(due):
            average, broken = lax.cond(due, measure, keep)
        else:  # outside `jit`, `cond` would compile its branches at every call
            average, broken = measure() if due else keep()
        average = rows.replicate(average, axes=2)
        gram = nan_where(jnp.diag(broken), average.gram)
        tasks = from_gram(gram, average.factors, rows.live)
        weights, inner_state = rule(tasks, state.inner_state, extra_args)
        new_state = AmortizedState(inner_state, (state.phase + 1) % period, average)
        return _bounded(weights), new_state

    stages = lift.Stages.from_weights(roster, weigh, measures_gram=True)
    return lift.aggregator(init, stages)


@jax.jit
def _bounded(weights: lift.Weights) -> lift.Weights:
    """Weights made for earlier rows may overflow with these; a gain saturates."""
    unit = jnp.minimum(normalizer(jnp.abs(weights.values).sum()), 1)
    gain = saturate((1 if weights.gain is None else weights.gain) / unit)
    return weights._replace(values=weights.values * unit, gain=gain)


@jax.jit
def _update(
    average: AverageGram, measured: Rescued, live: jax.Array, decay: jax.Array
) -> tuple[AverageGram, jax.Array]:
    """Also returns the live rows that aren't finite, which count as absent."""
    squares = jnp.diag(measured.products)
    broken = live & ~jnp.isfinite(squares)
    # A zero row says nothing of the task's next ones, which it would leave unweighted.
    present = live & ~broken & (squares != 0)
    decay = jnp.where(average.presence.any(), decay, 0).astype(average.gram.dtype)
    parts = jnp.stack([decay * average.presence, jnp.where(present, 1 - decay, 0)])
    presence = parts.sum(axis=0)
    # Entry (i, j) stays avg(m_i m_j G_ij) / sqrt(avg(m_i) avg(m_j)).
    roots = jnp.sqrt(divide(parts, presence[None]))
    shares = roots[:, :, None] * roots[:, None, :]
    grams = jnp.stack([average.gram, measured.products])
    factors = jnp.stack([average.factors, measured.factors])
    total = sum_grams(Rescued(jnp.where(shares > 0, shares * grams, 0), factors))
    return AverageGram(total.products, total.factors, presence), broken
