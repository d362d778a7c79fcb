"""From a trainer's losses for each example or token to the tasks', and back."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._autodiff import batches
from optax_surgery._core import arguments, meshes, numerics
from optax_surgery._core.numerics import divide, nan_where, promoting, wide, widen
from optax_surgery._core.tasks import NumTasks, TaskSet


@promoting
def task_means(
    losses: Any, task_ids: Any, num_tasks: NumTasks, *, weights: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Each task's mean loss, from a loss and an id for each example or token.

    An id of -1 or a weight of 0 is padding. It has no effect even if its loss is NaN,
    and its derivative is 0. Any other id out of range, or a negative weight, is an
    error, or under `jit` makes the means NaN. In `shard_map`, the result covers all
    devices' parts of the batch.

    Args:
      losses: `[batch]` or `[batch, length]`.
      task_ids: Integers shaped like `losses`, or `[batch]` for one to each sequence.
      num_tasks: As for `value_and_mixed_grads`.
      weights: Shaped like `losses`: a mask, counts or floats. By default 1.

    Returns:
      `(means, row_counts)`, each `[tasks]`. They are the weighted means, in at least
      float32, and the total weights. Both are 0 for an absent task. A function that
      returns this pair can go into `value_and_task_grads` with `has_aux=True`.

    Examples:
      >>> losses, ids = jnp.array([1.0, 5.0, 3.0, jnp.nan]), jnp.array([0, 2, 0, -1])
      >>> means, row_counts = surgery.task_means(losses, ids, 3)
      >>> means.tolist(), row_counts.tolist()
      ([2.0, 0.0, 5.0], [2, 0, 1])
    """
    count = TaskSet.of(num_tasks, limited=False).count
    _check_keys("num_tasks", num_tasks)
    if isinstance(losses, Mapping):
        raise TypeError("losses must be one array, got a dict. Pass each in turn.")
    losses = jnp.asarray(losses)
    if not losses.ndim or jnp.iscomplexobj(losses):
        raise ValueError(
            "losses must be real, and [batch] or [batch, length], got "
            f"{jax.typeof(losses)}. Pass them before any mean is taken."
        )
    if weights is not None and np.shape(weights) != losses.shape:
        raise ValueError(
            f"weights must have the shape of losses, {losses.shape}, got "
            f"{np.shape(weights)}. Broadcast them first, if that is what you mean."
        )
    _check(task_ids, weights, losses.shape, count)
    weights = jnp.ones(losses.shape, bool) if weights is None else _as_array(weights)
    batch = batches.read(jnp.asarray(task_ids), weights, count, losses)
    losses = jnp.where(batch.live, meshes.replicate(widen(losses)), 0)
    terms = losses * batch.shares.astype(losses.dtype)
    means = batch.finish(batches.sum_by_task(terms, batch.ids, count))
    return means, batch.row_counts


@promoting
def example_weights(
    task_weights: arguments.PerTask, task_ids: Any, *, weights: Any = None
) -> Any:
    """A weight for each example or token, to take the place of a trainer's mask.

    Under these weights, each task in the batch adds its mean loss to the total in
    proportion to `task_weights[t]`. Their absolute values have the same sum as
    `weights` has outside padding, so the trainer may divide by either. It may divide by
    their signed sum only if no task's weight is negative. They are all 0 if every task
    in the batch has weight 0. To accumulate gradients, call this on the whole batch,
    and then cut that up.

    Args:
      task_weights: One for each task, such as a `gradient_balancer`'s.
      task_ids: As for `task_means`.
      weights: The trainer's own mask or weights, `[batch]` or `[batch, length]`.

    Returns:
      An array shaped like `weights`, or else like `task_ids`, in at least float32. If
      those two are on the host, so is the result, and no device is needed.

    Examples:
      >>> surgery.example_weights([0.5, 0.5], [0, 0, 0, 0, 1, -1]).tolist()
      [0.625, 0.625, 0.625, 0.625, 2.5, 0.0]
    """
    _check_keys("task_weights", task_weights)
    by_task = arguments.in_task_order(task_weights)
    shape = (len(by_task),) if isinstance(by_task, list | tuple) else np.shape(by_task)
    if len(shape) != 1 or not shape[0] or hasattr(by_task, "task_weights"):
        raise ValueError(
            "task_weights must have one number for each task, got a "
            f"{type(task_weights).__name__} of shape {shape}. From a balancer's state, "
            "pass state.task_weights."
        )
    batch_shape = np.shape(task_ids if weights is None else weights)
    _check(task_ids, weights, batch_shape, *shape)
    on_device = any(isinstance(x, jax.Array) for x in (task_ids, weights))
    if not on_device and arguments.on_host(by_task) is not None:
        return _on_host(np.asarray(by_task, float), np.asarray(task_ids), weights)
    ids = jnp.asarray(task_ids)
    weights = jnp.ones_like(ids, bool) if weights is None else _as_array(weights)
    return _on_device(jnp.asarray(by_task), ids, weights)


@jax.jit
def _on_device(by_task: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    batch = batches.read(ids, weights, len(by_task))
    by_task = meshes.replicate(lax.stop_gradient(by_task)).astype(float)
    by_task = jnp.where(batch.totals > 0, by_task, 0)
    by_task *= numerics.inverse_scale(jnp.abs(by_task).max())
    amounts = divide(by_task, jnp.abs(by_task).sum()) * batch.totals.sum()
    result = jnp.where(batch.live, amounts[batch.ids] * batch.shares, 0)
    result = nan_where(~batch.is_valid, result).astype(wide(weights.dtype))
    return meshes.reshard(result, meshes.spec(weights), like=weights)


def _on_host(by_task: np.ndarray, ids: np.ndarray, weights: Any) -> np.ndarray:
    given = np.ones(ids.shape, bool) if weights is None else np.asarray(weights)
    ids = np.expand_dims(ids.astype(int), tuple(range(ids.ndim, given.ndim)))
    amounts = np.where(ids == -1, 0, given.astype(float))
    ids = np.where(amounts > 0, ids, 0)
    totals = np.bincount(ids.ravel(), amounts.ravel(), len(by_task))
    by_task = np.where(totals > 0, by_task, 0)
    by_task = by_task / (np.abs(by_task).sum() or 1) * totals.sum()
    result = by_task[ids] * amounts / np.where(totals > 0, totals, 1)[ids]
    return result if given.dtype == np.float64 else result.astype(np.float32)


def _check(task_ids: Any, weights: Any, shape: tuple[int, ...], count: int) -> None:
    if not shape or np.shape(task_ids) not in (shape, shape[:1]):
        raise ValueError(
            f"task_ids must have an id for each sequence or token of a batch of shape "
            f"{shape}, got shape {np.shape(task_ids)}."
        )
    arguments.check_integers("task_ids", task_ids)
    batches.check(task_ids, weights, count, "weights")


def _check_keys(name: str, tasks: Any) -> None:
    """Keys that look like ids must be the ids."""
    keys = arguments.task_keys(tasks) if isinstance(tasks, Mapping) else []
    if all(isinstance(x, Integral) for x in keys) and keys != list(range(len(keys))):
        raise ValueError(
            f"{name} has the keys {keys}, but a task's id is its place in that order. "
            f"Number the tasks from 0 to {len(keys) - 1}."
        )


def _as_array(weights: Any) -> jax.Array:
    return jnp.asarray(arguments.unwrapped(weights))
