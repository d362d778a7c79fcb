"""Measuring the tasks' geometry now and then, and not at every step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers
from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import divide, inverse_scale, saturate
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.task_record import Record
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method, Rule
from optax_surgery._multitask.wrappers import average_gram
from optax_surgery._multitask.wrappers.average_gram import AverageGram
from optax_surgery._rows.geometry import Geometry
from optax_surgery._rows.rows import Rows

# An update this many times as long as predicted shows that the average is out of date.
_TOO_LONG = 10.0
# Extra measurements are rationed, or wild rows would ask for one at every call. One is
# earned in each period, or sooner in a long one, and some may be saved up.
_EARNED_EVERY, _MOST_SPARE = 50, 12


class AmortizedState(NamedTuple):
    """The aggregator's state, when to measure, and what has been measured.

    Attributes:
      calls: Counts them. A call measures if this is a multiple of `every_k`.
      measures_next: Whether the next call measures in any case.
      calls_since_jump: Since some task's average started afresh, up to `every_k`.
      extra_measurements: Those taken to check the average, less those earned since.
    """

    inner_state: Any
    calls: jax.Array
    measures_next: jax.Array
    calls_since_jump: jax.Array
    extra_measurements: jax.Array
    average: AverageGram
    tasks: Record = None


def amortized(
    aggregator: Aggregator,
    *,
    every_k: int,
    decay: arguments.Scalar = 0.5,
    sketch_size: int | None = None,
) -> Aggregator:
    """Measures the tasks every `every_k` calls, and weights them by a running average.

    At every call, `aggregator` solves from that average, under the call's own mask and
    losses, and the call's own rows are combined. So between measurements, lazy rows
    take one plain backward pass. The method's guarantee, and any limit on the update's
    length, hold for the average and not for each batch.

    A norm's logarithm is averaged over the measurements that held its task, and a
    cosine over those that held both. Tasks that never share one count as orthogonal.
    If the cosines fit no set of vectors, all are shrunk until they do.

    A row of zeros never enters the average, so while an unmasked task has had only
    those, every call measures. A task is long missed after three measurements for each
    task that is behind, so at most about a third of all measurements are for that.
    Under `measure_on`, only the measured leaves' length is checked.

    A call also measures if it has a task that the average lacks, or has long missed. A
    norm over 4 times from the average is used for its own call alone, and the next call
    measures again. If that agrees, it replaces the average. A new average is checked 1,
    4, 16, ... calls later. An update over 10 times as long as the average predicts is
    cut to that prediction, and the next call measures. These extra measurements are
    rationed to one for each period or 50 calls, with 12 in hand.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `measure_on` of
        one. `shared_only` goes around `amortized`.
      every_k: Calls 0, k, 2k, ... measure.
      decay: The weight of the past in the average. The first measurement is taken
        whole.
      sketch_size: As for `gradient_balancer`.

    Returns:
      An aggregator, whose diagnostics are those of the running average.

    Examples:
      >>> tx = surgery.amortized(surgery.mgda(2), every_k=10)
      >>> state = tx.init(jnp.zeros(2))
      >>> for _ in range(2):
      ...     _, state = tx.update(jnp.eye(2), state)
      >>> print(tx.update(jnp.array([[4.0, 0.0], [0.0, 2.0]]), state)[0].round(4))
      [2. 1.]
    """
    inner = Method.of(aggregator)
    period = min(arguments.integer("every_k", every_k), 2**31 - 1)
    decay = arguments.decay_rate("decay", decay, below=1)
    gram_of = average_gram.measuring(sketch_size)
    rule, task_set = average_gram.rule_of(inner, "amortized")

    def init(params: PyTree) -> AmortizedState:
        average = average_gram.empty(task_set.count, lift.state_dtype(params))
        calls, since, extra = (jnp.zeros((), "int32") for _ in range(3))
        when = calls, jnp.zeros((), bool), since, extra
        return AmortizedState(inner.init(params), *when, average)

    def refresh(rows: Rows, old: AverageGram, due: jax.Array) -> average_gram.Updated:
        keep = functools.partial(average_gram.unchanged, old)

        def measure() -> average_gram.Updated:
            new = average_gram.update(old, gram_of(rows), rows.live, decay)
            return optax.tree.where(due, buffers.cast_like(new, keep()), keep())

        if arguments.is_traced(due):
            return lax.cond(_in_any_run(due), measure, keep)
        # Outside `jit`, `cond` would compile its branches at every call.
        return measure() if due else keep()

    def step(rule: Rule, call: Call, state: AmortizedState) -> tuple[Vector, Any]:
        rows, leaves = call.rows, rule.leaves(call)
        lacking = rows.live & average_gram.overdue(state.average)
        due = (state.calls % period == 0) | state.measures_next | lacking.any()
        found = refresh(rows.subset(leaves), state.average, due)
        average = rows.replicate(found.average, axes=2)
        # An outlier is no guide to later rows, but it is exact for this call's.
        logs = average.log_norms + jnp.where(found.lone, average.outliers, 0)
        own = average._replace(log_norms=logs)
        tasks = average_gram.geometry(own, rows.live, found.broken)
        weights, inner_state = rule.solve(tasks, state.inner_state, call.extra_args)
        vector = _without_overflow(weights).apply(rows)

        (length,) = vector_norms([lax.stop_gradient([vector[i] for i in leaves])], 0)
        expected = _expected_length(*lax.stop_gradient((tasks, weights)))
        stale = ~due & (length / _TOO_LONG > expected)
        cut = jnp.where(stale, divide(expected, length), 1)
        vector = [x * cut.astype(x.dtype) for x in vector]
        state = _scheduled(state, found.lone.any() | stale, found.jumped.any(), period)
        return vector, state._replace(inner_state=inner_state, average=average)

    def around(rule: Rule) -> Method:
        own_step = functools.partial(step, rule)
        return Method(init, own_step, task_set, on_leaves=lambda x: around(rule.on(x)))

    return around(rule).as_aggregator()


def _scheduled(
    state: AmortizedState,
    in_doubt: jax.Array,
    jumped: jax.Array,
    period: int,
) -> AmortizedState:
    """Decides whether the next call measures out of turn."""
    calls = (state.calls + 1) % period
    since = jnp.where(jumped, 1, jnp.minimum(state.calls_since_jump, period - 1) + 1)
    # A jump may be a spike of a few calls. Checks at growing gaps soon find its end.
    is_power_of_4 = ((since & (since - 1)) == 0) & ((since & 0x55555555) != 0)
    wanted = in_doubt | (is_power_of_4 & (since < period))
    granted = wanted & (calls != 0) & (state.extra_measurements < _MOST_SPARE)
    earned = (calls % _EARNED_EVERY == 0).astype("int32")
    extra = state.extra_measurements + granted - earned
    return state._replace(
        calls=calls,
        measures_next=granted,
        calls_since_jump=since,
        extra_measurements=jnp.maximum(extra, 0),
    )


@jax.custom_batching.custom_vmap
def _in_any_run(flag: jax.Array) -> jax.Array:
    """One flag for all runs under `vmap`, which takes both branches on a mapped one."""
    return flag


@_in_any_run.def_vmap
def _(size: int, is_mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_run(flags.any()), False


@jax.jit
def _without_overflow(weights: Weights) -> Weights:
    """Weights made for earlier rows may overflow with these; a scale saturates."""
    multiplier = jnp.minimum(inverse_scale(jnp.abs(weights.value).sum()), 1)
    scale = saturate((1 if weights.scale is None else weights.scale) / multiplier)
    return weights._replace(value=weights.value * multiplier, scale=scale)


@jax.jit
def _expected_length(tasks: Geometry, weights: Weights) -> jax.Array:
    """How long the update would be, on rows like those of the average."""
    norms = saturate(tasks.stats.norms)
    lengths = saturate(weights.value * norms)
    longest = jnp.abs(lengths).max()
    lengths = divide(lengths, longest)
    scale = saturate(longest * (1 if weights.scale is None else weights.scale))
    square = jnp.sum(lengths[:, None] * tasks.cosines * lengths[None, :])
    apart = jnp.sum(lengths**2)
    together = jnp.sqrt(jnp.maximum(square, jnp.finfo(tasks.dtype).eps * apart))
    # Rows that cancel on average needn't on each batch. That is no sign of a change,
    # and does no harm while the update is about as long as the rows themselves.
    uncancelled = jnp.minimum(scale * jnp.sqrt(apart), norms.sum())
    return jnp.maximum(scale * together, uncancelled)
