"""Loss weights from the tasks' gradients, measured apart from the training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers, task_record
from optax_surgery._core.numerics import divide, mean, promoting
from optax_surgery._core.paths import PyTree, map_nodes
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Weights
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._multitask.wrappers import average_gram
from optax_surgery._rows.geometry import from_gram
from optax_surgery._rows.named import is_leaf
from optax_surgery._rows.reading import read_losses_and_mask


class GradientBalancer(NamedTuple):
    """The three pure functions that `gradient_balancer` returns."""

    init: Callable[[], Any]
    measure: Callable[..., Any]
    loss: Callable[..., jax.Array]


class GradientBalancerState(NamedTuple):
    """The norms and cosines are those of `average`. `memory` is the aggregator's."""

    task_weights: jax.Array
    task_norms: jax.Array
    task_cosines: jax.Array
    average: average_gram.AverageGram
    memory: Any
    tasks: task_record.Record = None


def gradient_balancer(
    aggregator: Aggregator,
    *,
    decay: arguments.Scalar = 0.5,
    sketch_size: int | None = None,
) -> GradientBalancer:
    """Turns an aggregator into loss weights, for a trainer whose step can't change.

    Measure the tasks' gradients whenever you like, in a program of its own. The
    aggregator solves from a running average of their Gram matrices, and
    `state.task_weights` are its weights over the sum of their absolute values. They are
    equal at first, and a task that was never measured gets the mean of the others'.

    A row that is masked, zero or not finite doesn't enter the average. A measurement
    with a norm over 10 times from the average's replaces it. If the aggregator gives no
    task any weight, the last weights stay.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `measure_on` of
        one.
      decay: The weight of the past in the average. The first matrix is taken whole.
      sketch_size: Take the cosines from `sketch`es of this size, such as `2**16`, and
        the norms exactly. Lazy rows with `chunk_size=1` are then made one at a time.

    Returns:
      `init() -> state`; `measure(state, grads, **extra_args) -> state`, for stacked
      gradients and what an aggregator's `update` takes; and
      `loss(state, losses, *, row_mask=None)`, the unmasked tasks' weighted mean. For a
      trainer that takes a weight for each example, use `example_weights` in place of
      `loss`.

    Examples:
      >>> balancer = surgery.gradient_balancer(surgery.equal_norms(2))
      >>> state = balancer.measure(balancer.init(), jnp.array([[3.0, 0.0], [0.0, 1.0]]))
      >>> print(state.task_weights.round(4))
      [0.25 0.75]
    """
    inner = Method.of(aggregator)
    decay = arguments.decay_rate("decay", decay, below=1)
    gram_of = average_gram.measuring(sketch_size)
    rule, task_set = average_gram.rule_of(inner, "gradient_balancer")
    count = task_set.count

    def start() -> Any:
        return inner.init(jnp.zeros(()))

    def init(*params: Any) -> GradientBalancerState:
        if params:
            raise TypeError(
                "A gradient balancer's init takes no parameters. It stands outside "
                "optax.chain; in a chain, use amortized."
            )
        weights = jnp.ones(count) / count
        stats = jnp.zeros(count), jnp.zeros((count, count))
        average = average_gram.empty(count, weights.dtype)
        memory, record = _memory_of(start()), task_record.new(task_set)
        return GradientBalancerState(weights, *stats, average, memory, record)

    @promoting
    def measure(
        state: GradientBalancerState, grads: PyTree, **extra_args: Any
    ) -> GradientBalancerState:
        _check_state(state)
        params = extra_args.pop("params", None)
        if params is None:
            _check_no_losses(grads)
        call = inner.read(grads, params, extra_args)
        record, factor = task_record.checked(state.tasks, call.tasks)
        rows = call.rows.subset(rule.leaves(call))
        old, dtype = state.average, state.task_weights.dtype
        measured = optax.tree.cast(gram_of(rows), dtype)
        average = average_gram.update(old, measured, rows.live, decay).average
        # With no past to keep, the average forgets any task that a measurement lacks.
        known = average.presence > 0
        tasks = from_gram(average_gram.scaled(average), known)
        given = {"loss_mask": rows.live} | call.extra_args
        weights, solved = rule.solve(tasks, _with_memory(start(), state.memory), given)
        shares = _as_shares(weights, known, state.task_weights)
        shares, memory = task_record.times(factor, shares), _memory_of(solved)
        norms, cosines = tasks.stats
        new = GradientBalancerState(shares, norms, cosines, average, memory, record)
        return rows.replicate(buffers.cast_like(new, state), axes=2)

    @promoting
    def loss(
        state: GradientBalancerState, losses: Any, *, row_mask: Any = None
    ) -> jax.Array:
        _check_state(state)
        tasks, live, (vector,) = read_losses_and_mask(task_set, row_mask, losses=losses)
        factor = task_record.checked(state.tasks, tasks)[1]
        vector = task_record.times(factor, jnp.where(live, vector, 0))
        weights = jnp.where(live, lax.stop_gradient(state.task_weights), 0)
        return jnp.sum(divide(weights, jnp.abs(weights).sum()) * vector)

    return GradientBalancer(init, measure, loss)


@jax.jit
def _as_shares(weights: Weights, known: jax.Array, last: jax.Array) -> jax.Array:
    """A scale is positive, and so cancels."""
    values = divide(weights.value, jnp.abs(weights.value).max())
    values = jnp.where(known, values, mean(values, known))
    total = jnp.abs(values).sum()
    return jnp.where(jnp.isfinite(total) & (total > 0), divide(values, total), last)


def _has_diagnostics(node: Any) -> bool:
    return isinstance(node, lift.GramState)


def _memory_of(inner_state: Any) -> Any:
    """Without its weights, norms and cosines, which `metrics` would find twice."""
    return map_nodes(lambda x: x.memory, _has_diagnostics, inner_state)


def _with_memory(fresh: Any, memory: Any) -> Any:
    return map_nodes(lambda x, y: x._replace(memory=y), _has_diagnostics, fresh, memory)


def _check_no_losses(grads: PyTree) -> None:
    first = jax.tree.leaves(grads[0], is_leaf=is_leaf) if type(grads) is tuple else []
    if len(grads if first else ()) in (2, 3) and all(
        not is_leaf(x) and jnp.ndim(x) <= 1 for x in first
    ):
        raise TypeError(
            "grads looks like the pair (losses, grads), whose losses would be measured "
            "as a gradient. Pass its second part, or params= if it is no such pair."
        )


def _check_state(state: Any) -> None:
    arguments.balancer_state(state, GradientBalancerState)
    if jnp.finfo(state.average.gram.dtype).bits < 32:
        raise TypeError(
            f"The balancer's state has been cast to {state.average.gram.dtype}, which "
            "can't hold its average. Leave it out of the cast."
        )
