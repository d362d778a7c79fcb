"""Gradient accumulation ahead of surgery."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers
from optax_surgery._core.arrays import keep_rows, scale_rows
from optax_surgery._core.numerics import divide, per_row, wide, widen
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._core.transformation import transformation
from optax_surgery._multitask.wrappers import probes
from optax_surgery._rows.reading import read_counts, read_rows
from optax_surgery._rows.trees import as_update, refill_grads


class MultiStepsState(NamedTuple):
    """`accumulated` sums the gradients over `every_k`; `row_counts` says how many.

    A count that int32 can't hold is kept as the bits of a negative float32.
    """

    microbatch: jax.Array
    accumulated: PyTree
    row_counts: jax.Array
    inner_state: Any


def multi_steps(
    tx: optax.GradientTransformation,
    num_tasks: NumTasks,
    *,
    every_k: int,
    all_boxes: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Averages stacked gradients over `every_k` calls, then runs `tx` once on the mean.

    The other calls return zeros. Surgery isn't linear, so accumulating after it, with
    `optax.MultiSteps`, gives another result than one large batch would.

    Each task is averaged over the calls in which `row_mask` kept it, and is masked for
    `tx` if there were none. With `row_counts`, each call's rows are weighted by it, so
    the mean is that of one large batch. `tx` gets the last call's other extra
    arguments. With `task_losses` it also gets `loss_mask`, that call's own mask.

    Args:
      tx: The whole optimizer, starting with an aggregator.
      num_tasks: The number of rows, or a dict with the tasks' keys.
      every_k: The number of microbatches in a step.
      all_boxes: Keep every kind of linen box in the state, as those of
        `nnx.bridge.to_linen`, and not only `Partitioned` ones.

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
        accumulated = buffers.stacked_zeros(
            params, count, lambda x: wide(jnp.result_type(x)), all_boxes
        )
        microbatch, row_counts = jnp.zeros((), "int32"), jnp.zeros(count, "int32")
        return MultiStepsState(microbatch, accumulated, row_counts, inner.init(params))

    def update(
        updates: PyTree,
        state: MultiStepsState,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, MultiStepsState]:
        rows = read_rows(updates, params, extra_args, task_set=task_set).stored()
        arrays, before = rows.arrays(), jax.tree.leaves(state.accumulated)
        terms = [widen(keep_rows(x, rows.mask)) / period for x in arrays]
        given = read_counts(extra_args, count, rows.row_axes)
        if given is not None:
            terms = [scale_rows(x, given.astype(rows.dtype)) for x in terms]
        added = jnp.where(rows.live, 1 if given is None else given, 0)
        totals = _unpack(state.row_counts, rows.dtype) + added.astype(rows.dtype)
        counts = _pack(totals)
        masks = {"row_mask": totals != 0}
        if given is not None:
            is_float = jnp.issubdtype(given.dtype, jnp.floating)
            masks["row_counts"] = totals if is_float else totals.astype("int32")
        if extra_args.get("task_losses") is not None:
            masks["loss_mask"] = rows.live
        sums = buffers.add(before, terms)

        def emit() -> Any:
            stretch = divide(period, totals)
            means = [
                (total * per_row(stretch, total).astype(total.dtype)).astype(x.dtype)
                for total, x in zip(sums, arrays)
            ]
            grads, extra = refill_grads(updates, means), extra_args | masks
            run = functools.partial(
                inner.update, grads, state.inner_state, params, **extra
            )
            probes.check_task_keys(task_set.check_call(extra_args), run)
            result, inner_state = run()
            vector = jax.tree.leaves(
                as_update(jax.tree.leaves(result), updates, params)
            )
            return vector, buffers.cast_like(inner_state, state.inner_state)

        def wait() -> Any:
            zeros = [jnp.zeros_like(total[0]) for total in sums]
            return jax.tree.leaves(as_update(zeros, updates, params)), state.inner_state

        emits = state.microbatch + 1 >= period
        if arguments.is_traced(emits):
            vector, inner_state = lax.cond(emits, emit, wait)
        else:  # outside `jit`, `cond` would compile its branches at every call
            vector, inner_state = optax.tree.where(emits, emit(), wait())
        microbatch, sums, counts = jax.tree.map(
            lambda x: jnp.where(emits, 0, x), (state.microbatch + 1, sums, counts)
        )
        accumulated = refill(state.accumulated, buffers.cast_like(sums, before))
        new_state = MultiStepsState(microbatch, accumulated, counts, inner_state)
        return refill_grads(updates, vector), new_state

    return transformation(init, update)


def _pack(totals: jax.Array) -> jax.Array:
    """As int32, which is the dtype in every checkpoint."""
    whole = (totals == jnp.floor(totals)) & (totals < 2.0**31)
    bits = lax.bitcast_convert_type(totals.astype("float32"), "int32")
    return jnp.where(whole, totals.astype("int32"), bits | jnp.int32(-(2**31)))


def _unpack(counts: jax.Array, dtype: jnp.dtype) -> jax.Array:
    floats = -lax.bitcast_convert_type(jnp.minimum(counts, 0), "float32")
    return jnp.where(counts < 0, floats.astype(dtype), counts.astype(dtype))
