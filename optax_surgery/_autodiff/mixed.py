"""A row for each task, from a batch whose examples each carry a task id."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._autodiff import batches, by_task, differentiation, one_row, passes
from optax_surgery._autodiff.binding import Examples
from optax_surgery._autodiff.mapping import not_empty
from optax_surgery._core import arguments, meshes
from optax_surgery._core.arrays import spread, take_rows
from optax_surgery._core.numerics import per_row
from optax_surgery._core.paths import PyTree, Vector, is_fp8
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._rows.lazy.leaf import Backward
from optax_surgery._rows.named import labelled
from optax_surgery._rows.products import to_dense

Params = TypeVar("Params", contravariant=True)
Positional = TypeVarTuple("Positional")


class MixedGrads(Protocol[Params, *Positional]):
    def __call__(
        self,
        params: Params,
        task_ids: Any,
        *args: *Positional,
        counts: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, PyTree, jax.Array]: ...


def value_and_mixed_grads(
    fun: Callable[[Params, *Positional], Any],
    num_tasks: NumTasks,
    *,
    has_aux: bool = False,
    in_axes: Any = 0,
    chunk_size: int | None = None,
    lazy: bool = False,
) -> MixedGrads[Params, *Positional]:
    """Takes a gradient for each task, from a batch whose examples carry task ids.

    Task t's loss is the mean over the examples whose id is t, weighted by `counts`:
    each example's number of labels or tokens, or any other weight, by default 1.
    `row_counts[t]` is their total, which for integers stops at 2^31 - 1. The rows carry
    it, so an aggregator leaves out an absent task, whose loss and row are 0.
    Other keyword arguments are as for `value_and_example_grads`.

    An id of -1, or any id with a count of 0, marks padding, which has no effect even if
    it holds NaN. Any other id out of range, or a count that is negative by more than
    rounding, is an error, or under `jit` makes the losses and rows NaN.

    Rounding is up to 1e-6 of the largest count, or of 1. The work doesn't grow with the
    number of tasks. If a device has fewer than four examples for each task, each gets a
    gradient of its own. Otherwise they are sorted into at most four blocks for each
    task, unless `fun` draws from `rbg` keys, whose draws that would change.

    Args:
      fun: `fun(params, *args)` sees one example and returns its mean loss.
      num_tasks: A count, or the tasks' names. An id is a place in a list of them, or
        among a dict's sorted keys.
      has_aux: `fun` returns `(loss, aux)`, and `losses` becomes `(losses, aux)`, with
        `aux` for each example. Padding's is 0.
      in_axes: As for `jax.vmap`, for the arguments after `task_ids`.
      chunk_size: How many examples to run at once. 1 uses no `vmap`.
      lazy: As for `value_and_task_grads`.

    Returns:
      `f(params, task_ids, *args, counts=None) -> (losses, grads, row_counts)`, each
      with an entry or a row for each task.

    Examples:
      >>> f = surgery.value_and_mixed_grads(lambda w, x: w * x, 3)
      >>> ids, x = jnp.array([0, 2, 0, -1]), jnp.array([1.0, 5.0, 3.0, jnp.nan])
      >>> losses, grads, row_counts = f(1.0, ids, x)
      >>> grads.tolist(), row_counts.tolist()
      ([2.0, 0.0, 5.0], [2, 0, 1])
    """
    differentiation.check_options(fun, chunk_size)
    # An id is a place among the names, so arrays beside these rows have that order too.
    given = TaskSet.of(num_tasks, limited=False)
    task_set = TaskSet(count := given.count, given.names, source="the mixed batch")

    def differentiate(
        params: PyTree, task_ids: Any, *args: Any, counts: Any = None, **kwargs: Any
    ) -> Any:
        examples = Examples(fun, has_aux, in_axes, params, (args, kwargs))
        params, size = examples.params, len(examples.data[0])
        differentiation.check_differentiable(params)
        if is_fp8(params):
            raise TypeError(
                "Flax's fp8 layers return maxima as gradients, which a mean over each "
                "task's examples would shrink. Give each task a batch of its own, with "
                "value_and_task_grads."
            )
        ids, counts = _read_ids(task_ids, counts, size, count)
        # An empty batch becomes one example of padding.
        ids, counts, *data = map(not_empty, [ids, counts, *examples.data])
        batch = batches.read(ids, counts, count, *data)
        tasks, places = _renumbered(batch)
        _check_whole(params, batch.axes)
        examples.data = [_fill_padding(x, batch.live) for x in data]
        varied = jax.tree.map(lambda x: meshes.vary(jnp.asarray(x), batch.axes), params)
        examples.params = varied
        with one_row.taking(examples, chunk_size, is_example=True) as chunk:
            (own_losses, extras), backward = passes.of_mixed(examples, tasks, chunk)
        losses = batch.means(own_losses).astype(own_losses.dtype)
        grads = _across_batch(backward, batch, places, params).as_grads(params)
        grads = labelled(grads if lazy else to_dense(grads), task_set, batch.row_counts)
        extras = jax.tree.map(lambda x: _zero_padding(x, batch.live)[:size], extras)
        aux = examples.settle(extras)
        return ((losses, aux) if has_aux else losses), grads, batch.row_counts

    return cast(Any, differentiate)


def _read_ids(
    task_ids: Any, counts: Any, size: int, num_tasks: int
) -> tuple[jax.Array, jax.Array]:
    ids = arguments.vector("task_ids", task_ids, size)
    arguments.check_integers("task_ids", task_ids)
    given = np.ones(size, int) if counts is None else counts
    given = arguments.flattened(given)
    amounts = arguments.vector("counts", arguments.unwrapped(given), size)
    if jnp.iscomplexobj(amounts):
        raise TypeError(f"counts must be real, got {amounts.dtype}.")
    batches.check(task_ids, given, num_tasks, "counts")
    return ids, amounts


def _renumbered(batch: batches.Batch) -> tuple[by_task.Assignment, jax.Array | None]:
    """A batch holds no more tasks than examples, so only that many rows need making.

    Also gives the task of each such row, if they aren't all.
    """
    count = len(batch.totals)
    most = len(batch.ids) * (lax.axis_size(batch.axes) if batch.axes else 1)
    if count <= most:
        return by_task.Assignment(batch.ids, batch.shares, count), None
    order = jnp.argsort(batch.totals == 0)
    ids = jnp.where(batch.live, jnp.argsort(order)[batch.ids], most)
    return by_task.Assignment(ids, batch.shares, most), order[:most]


def _check_whole(params: PyTree, axes: meshes.Axes) -> None:
    if shared := [x for x in meshes.varying(*jax.tree.leaves(params)) if x in axes]:
        raise ValueError(
            f"In shard_map, the batch and the parameters both vary over {shared}, so "
            "the gradients of different tasks' examples would be added up. Give each "
            "device the whole parameters, with no pcast, or use jit with a mesh."
        )


def _fill_padding(x: jax.Array, live: jax.Array) -> jax.Array:
    """With a live example's data, since a weight of 0 doesn't stop a NaN."""
    return jnp.where(per_row(live, x), x, take_rows(x, jnp.argmax(live)[None]))


def _zero_padding(x: jax.Array, live: jax.Array) -> jax.Array:
    return jnp.where(per_row(live, x), x, meshes.zeros_like(x))


def _across_batch(
    examples: Backward, batch: batches.Batch, places: jax.Array | None, params: PyTree
) -> Backward:
    """`examples` is weighted by the example, and has the rows of this device's."""

    def weighted(weights: jax.Array, _: Any) -> Vector:
        shares = weights[batch.ids] * batch.shares
        sums = examples.weighted(shares, None)
        return [batch.finish(jnp.where(batch.live.any(), x, 0)) for x in sums]

    def row(index: jax.Array) -> Vector:
        return list(map(batch.finish, examples.row(index)))  # type: ignore[misc]

    count = len(batch.totals)
    made = dataclasses.replace(
        examples,
        count=count if places is None else len(places),
        params=jax.tree.leaves(params),
        weighted=weighted,
        to_rows=lambda terms: batch.finish(examples.to_rows(terms)),
        row=examples.row and row,
        # An absent task has no examples to run, and the branch would take scratch.
        skips_masked=False,
    )
    if places is None:
        return made
    return dataclasses.replace(
        made,
        count=count,
        to_rows=lambda terms: spread(made.to_rows(terms), places, count),
        present=(made, places),
    )
