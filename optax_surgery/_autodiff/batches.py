"""Reads a batch whose examples or tokens each carry a task id and a weight."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import arguments, meshes
from optax_surgery._core.numerics import divide, nan_where, per_row


class Batch(NamedTuple):
    """Sums cover all devices.

    Attributes:
      ids: Each entry's task, or `num_tasks` for padding.
      shares: Each entry's part of its task's total weight.
      totals: Each task's total weight, as a float.
      row_counts: The same for the user, as int32 unless the weights were floats.
      is_valid: Whether all ids and weights are in range.
      axes: The axes of `shard_map` that divide the batch.
    """

    ids: jax.Array
    shares: jax.Array
    totals: jax.Array
    row_counts: jax.Array
    is_valid: jax.Array
    axes: meshes.Axes

    @property
    def live(self) -> jax.Array:
        return self.ids < len(self.totals)

    def finish(self, local_sum: jax.Array) -> jax.Array:
        """The sum over all devices, or NaN if the batch is wrong."""
        total = lax.psum(local_sum, self.axes) if self.axes else local_sum
        return nan_where(~self.is_valid, total)


def check(task_ids: Any, weights: Any, num_tasks: int, name: str) -> None:
    """Refuses what is out of range, unless it is traced. `name` is for `weights`."""
    ids = arguments.on_host(task_ids)
    amounts = np.ones(()) if weights is None else arguments.on_host(weights)
    if amounts is None:
        return
    arguments.check_entries(name, amounts.astype(float), minimum=0)
    if ids is not None:
        counted = (amounts != 0).any(axis=tuple(range(ids.ndim, amounts.ndim)))
        ids = ids[np.broadcast_to(counted, ids.shape)]
        arguments.check_entries("task_ids", ids, minimum=-1, maximum=num_tasks - 1)


def read(ids: jax.Array, weights: jax.Array, num_tasks: int, *data: Any) -> Batch:
    """`ids` has the leading axes of `weights`. Only the types of `data` are read."""
    axes = meshes.varying(ids, weights, *data)
    ids, weights = (meshes.vary(meshes.replicate(x), axes) for x in (ids, weights))
    ids = jnp.broadcast_to(per_row(ids.astype(int), weights), weights.shape)
    # Floats, since integers wrap around, and half precision overflows.
    amounts = weights.astype(float)

    wrong = (amounts != 0) & ((ids < -1) | (ids >= num_tasks))
    wrong |= (amounts < 0) | ~jnp.isfinite(amounts)
    ids = jnp.where(wrong | (ids == -1) | (amounts == 0), num_tasks, ids)
    is_valid = meshes.psum(wrong.sum()) == 0

    totals = counts = meshes.psum(sum_by_task(amounts, ids, num_tasks))
    shares = jnp.where(ids < num_tasks, divide(amounts, totals[ids]), 0)
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        counts = meshes.psum(sum_by_task(weights.astype("int32"), ids, num_tasks))
        wrapped = jnp.abs(totals - counts.astype(float)) > 2.0**30
        counts = jnp.where(wrapped, jnp.iinfo(counts.dtype).max, counts)
    # No task may be masked in a batch that is wrong, or its NaN might go unseen.
    counts = jnp.where(is_valid, counts, jnp.maximum(counts, 1))
    return Batch(ids, shares, totals, counts, is_valid, axes)


def sum_by_task(terms: jax.Array, ids: jax.Array, num_tasks: int) -> jax.Array:
    """A sequence at a time: a float32 that took a million terms in turn drifts."""
    if terms.ndim == 1:
        return jax.ops.segment_sum(terms, ids, num_tasks)
    by_sequence = jax.vmap(sum_by_task, (0, 0, None))(terms, ids, num_tasks)
    return by_sequence.sum(axis=0, dtype=terms.dtype)
