"""Measuring the tasks' geometry now and then, and not at every step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers
from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import divide, inverse_scale, nan_where, saturate
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.task_record import Record
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method, Rule
from optax_surgery._multitask.wrappers import average_gram
from optax_surgery._multitask.wrappers.average_gram import FAR, AverageGram
from optax_surgery._rows.geometry import Geometry, from_gram
from optax_surgery._rows.rows import Rows


class AmortizedState(NamedTuple):
    """The aggregator's state, when to measure, and what has been measured.

    Attributes:
      calls: Counts them. A call measures if this is a multiple of `every_k`.
      measures_next: Whether the next call measures in any case.
      is_confirming: Whether that is because the last measurement was a jump.
    """

    inner_state: Any
    calls: jax.Array
    measures_next: jax.Array
    is_confirming: jax.Array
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

    A call also measures if it has a task that the average lacks, or has long missed. A
    measurement with a norm over 10 times from the average's replaces it, and the next
    call measures again. An update over 10 times as long as the average predicts is cut
    to that prediction, and the next call measures.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `measure_on` of
        one. `shared_only` goes around `amortized`.
      every_k: Calls 0, k, 2k, ... measure.
      decay: The weight of the past in the average. The first matrix is taken whole.
      sketch_size: As for `gradient_balancer`.

    Returns:
      An aggregator, whose diagnostics are those of the running average.

    Examples:
      >>> tx = surgery.amortized(surgery.mgda(2), every_k=10)
      >>> _, state = tx.update(jnp.eye(2), tx.init(jnp.zeros(2)))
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
        when = jnp.zeros((), "int32"), jnp.zeros((), bool), jnp.zeros((), bool)
        return AmortizedState(inner.init(params), *when, average)

    def refresh(rows: Rows, old: AverageGram, due: jax.Array) -> average_gram.Updated:
        def keep() -> average_gram.Updated:
            return average_gram.Updated(old, jnp.zeros(rows.count, bool), jnp.bool(0))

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
        average, broken, jumped = refresh(rows.subset(leaves), state.average, due)
        average = rows.replicate(average, axes=2)
        gram = nan_where(jnp.diag(broken), average.gram)
        tasks = from_gram(average_gram.scaled(average)._replace(value=gram), rows.live)
        weights, inner_state = rule.solve(tasks, state.inner_state, call.extra_args)
        vector = _without_overflow(weights).apply(rows)

        (length,) = vector_norms([lax.stop_gradient([vector[i] for i in leaves])], 0)
        expected = _expected_length(*lax.stop_gradient((tasks, weights)))
        stale = ~due & (length / FAR > expected)
        cut = jnp.where(stale, divide(expected, length), 1)
        # A confirmation asks for no other, or wild rows would be measured at each call.
        confirm = jumped & ~state.is_confirming
        when = (state.calls + 1) % period, confirm | stale, confirm
        vector = [x * cut.astype(x.dtype) for x in vector]
        return vector, AmortizedState(inner_state, *when, average)

    def around(rule: Rule) -> Method:
        own_step = functools.partial(step, rule)
        return Method(init, own_step, task_set, on_leaves=lambda x: around(rule.on(x)))

    return around(rule).as_aggregator()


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
