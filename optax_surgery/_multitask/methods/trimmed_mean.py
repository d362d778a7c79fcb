"""The coordinate-wise trimmed mean."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, per_row
from optax_surgery._core.paths import Vector
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask.call import Call
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._multitask.methods.coordinatewise import on_real_parts
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.stored import StoredRows


class TrimmedMeanState(NamedTuple):
    """It remembers nothing."""


def trimmed_mean(num_tasks: NumTasks, *, trim: int) -> Aggregator:
    """Trimmed mean: averages each coordinate, without `trim` entries at each end.

    A NaN counts as the greatest entry, so up to `trim` of them are outvoted. `trim` is
    a count, where the paper has a fraction, and shrinks to fit when `row_mask` leaves
    few rows.

    Args:
      num_tasks: The number of rows, more than `2 * trim`.
      trim: How many entries to drop at each end.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Yin et al., Byzantine-Robust Distributed Learning, 2018.
      https://arxiv.org/abs/1803.01498
    """
    task_set = TaskSet.of(num_tasks)
    count = task_set.count
    if 2 * arguments.integer("trim", trim, minimum=0) >= count:
        raise ValueError(
            f"trim={trim} leaves none of {count} rows. Use at most {(count - 1) // 2}."
        )

    def step(call: Call, state: TrimmedMeanState) -> Any:
        return _trim(call.rows.stored(), trim), state

    return Method(lambda _: TrimmedMeanState(), step, task_set).as_aggregator()


@jax.jit
def _trim(rows: StoredRows, trim: int) -> Vector:
    live, ranks = rows.live.sum(), jnp.arange(rows.count)
    dropped = jnp.clip((live - 1) // 2, 0, trim)
    kept = (ranks >= dropped) & (ranks < live - dropped)
    weights = divide(kept.astype(rows.dtype), kept.sum(dtype=rows.dtype))

    def average(x: jax.Array) -> jax.Array:
        # Masked rows rank after every finite entry.
        x = jnp.where(per_row(rows.live, x), x, jnp.inf)
        return Dense(jnp.sort(x, axis=0, stable=False)).combine(weights, kept)

    return rows.reduce(lambda x: on_real_parts(average, x))
