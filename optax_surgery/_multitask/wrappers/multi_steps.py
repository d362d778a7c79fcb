"""Gradient accumulation ahead of surgery."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers, task_record
from optax_surgery._core.arrays import keep_rows, scale_rows
from optax_surgery._core.numerics import divide, per_row, real_dtype, wide, widen
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._core.transformation import transformation
from optax_surgery._rows.named import labelled
from optax_surgery._rows.reading import read
from optax_surgery._rows.trees import as_update, refill_grads


class MultiStepsState(NamedTuple):
    """`accumulated` sums the rows times their counts, and `row_totals` the counts."""

    microbatch: jax.Array
    accumulated: PyTree
    row_totals: jax.Array
    inner_state: Any
    tasks: task_record.Record = None


def multi_steps(
    tx: optax.GradientTransformation,
    num_tasks: NumTasks,
    *,
    every_k: int,
) -> optax.GradientTransformationExtraArgs:
    """Averages stacked gradients over `every_k` calls, then runs `tx` once on the mean.

    The other calls return zeros. Surgery isn't linear, so accumulating after it, with
    `optax.MultiSteps`, gives another result than one large batch would.

    Each task is averaged over the calls in which `row_mask` kept it, and is masked for
    `tx` if there were none. Mixed rows are weighted by their counts, and any rows by
    `row_counts`, so the mean is that of one large batch. `tx` gets the last call's
    other extra arguments. With `task_losses` it also gets `loss_mask`, that call's own
    mask.

    Args:
      tx: The whole optimizer, starting with an aggregator.
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      every_k: The number of microbatches in a step.

    Returns:
      An optimizer that takes stacked gradients, to use in place of `tx`.

    Examples:
      >>> tx = surgery.multi_steps(surgery.pcgrad(2, reduction="sum"), 2, every_k=2)
      >>> state = tx.init(jnp.zeros(2))
      >>> _, state = tx.update(jnp.array([[1.0, 0.0], [-1.0, 1.0]]), state)
      >>> tx.update(jnp.array([[1.0, 0.0], [1.0, 1.0]]), state)[0].tolist()
      [1.0, 1.0]
    """
    inner = arguments.transformation("tx", tx)
    task_set = TaskSet.of(num_tasks, limited=False)
    count = task_set.count
    period = arguments.integer("every_k", every_k)

    def init(params: PyTree) -> MultiStepsState:
        sums = buffers.stacked_zeros(params, count, lambda x: wide(jnp.result_type(x)))
        totals = jnp.zeros(count, real_dtype(jax.tree.leaves(params)))
        microbatch, record = jnp.zeros((), "int32"), task_record.new(task_set)
        return MultiStepsState(microbatch, sums, totals, inner.init(params), record)

    def update(
        updates: PyTree,
        state: MultiStepsState,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, MultiStepsState]:
        reading = read(updates, params, extra_args, task_set=task_set)
        rows, given = reading.rows.stored(), reading.counts
        record, factor = task_record.checked(state.tasks, reading.tasks)
        arrays, before = rows.arrays(), jax.tree.leaves(state.accumulated)
        terms = [widen(keep_rows(x, rows.mask)) / period for x in arrays]
        if given is not None:
            terms = [scale_rows(x, given.astype(rows.dtype)) for x in terms]
        added = jnp.where(rows.live, 1 if given is None else given, 0)
        totals = state.row_totals + added.astype(state.row_totals.dtype)
        # These are arrays, since a link of the user's may read them.
        passed = reading.extra_args | {"row_mask": totals != 0}
        if given is not None:
            is_float = jnp.issubdtype(given.dtype, jnp.floating)
            passed["row_counts"] = totals if is_float else totals.astype("int32")
        if passed.get("task_losses") is not None:
            passed["loss_mask"] = rows.live
        sums = buffers.add(before, terms)

        def as_leaves(result: PyTree) -> list[jax.Array]:
            return jax.tree.leaves(as_update(jax.tree.leaves(result), updates, params))

        def emit() -> Any:
            stretch = divide(period, totals)
            means = [x * per_row(stretch, x).astype(x.dtype) for x in sums]
            means = [mean.astype(x.dtype) for mean, x in zip(means, arrays)]
            tasks = dataclasses.replace(reading.tasks, orders_arguments=True)
            grads = labelled(refill_grads(updates, means), tasks)
            result, stepped = inner.update(grads, state.inner_state, params, **passed)
            return as_leaves(result), buffers.cast_like(stepped, state.inner_state)

        def wait() -> Any:
            return as_leaves([jnp.zeros_like(x[0]) for x in sums]), state.inner_state

        emits = state.microbatch + 1 >= period
        if arguments.is_traced(emits):
            vector, inner_state = lax.cond(emits, emit, wait)
        else:  # outside `jit`, `cond` would compile its branches at every call
            vector, inner_state = optax.tree.where(emits, emit(), wait())
        kept = state.microbatch + 1, sums, totals
        microbatch, sums, totals = jax.tree.map(lambda x: jnp.where(emits, 0, x), kept)
        sums = refill(state.accumulated, buffers.cast_like(sums, before))
        new_state = MultiStepsState(microbatch, sums, totals, inner_state, record)
        return refill_grads(updates, task_record.times(factor, vector)), new_state

    return transformation(init, update)
