"""The methods that treat each coordinate alone: sign dropout and the trimmed mean."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, prng
from optax_surgery._core.numerics import mean_weights, per_row, widen
from optax_surgery._core.paths import Vector
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask.call import Call
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.stored import StoredRows


class GradDropState(NamedTuple):
    key: jax.Array


class TrimmedMeanState(NamedTuple):
    """It remembers nothing."""


def graddrop(
    num_tasks: NumTasks,
    *,
    leak: arguments.Scalar | arguments.PerTask = 0.0,
    key: prng.Key = 0,
) -> Aggregator:
    """GradDrop: keeps each coordinate's positive entries or its negative, at random.

    The positive ones are kept with probability `(1 + sum_i g_i / sum_i |g_i|) / 2`, and
    the kept entries are summed. The paper applies it to the shared features, as
    `feature_surgery` does, and pools the signs over the batch, which this doesn't.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      leak: The fraction of a dropped entry that gets through, for all tasks or each.
      key: An int or a JAX key.

    Returns:
      An aggregator. If every row is g, its update is `num_tasks * g`.

    References:
      Chen et al., Just Pick a Sign, 2020. https://arxiv.org/abs/2010.06808
    """
    task_set = TaskSet.of(num_tasks, leak=leak)
    leaks = task_set.option("leak", leak, shared=True, minimum=0, maximum=1)
    prng.check(key)

    def step(call: Call, state: GradDropState) -> Any:
        return _drop_signs(call.rows.stored(), state, leaks)

    method = Method(lambda _: GradDropState(prng.data(key)), step, task_set)
    return method.as_aggregator()


@jax.jit
def _drop_signs(rows: StoredRows, state: GradDropState, leaks: jax.Array) -> Any:
    def drop(x: jax.Array, key: jax.Array) -> jax.Array:
        leaked = leaks.astype(x.dtype)
        signed = rows.with_arrays([jnp.maximum(x, 0), jnp.minimum(x, 0)])
        up, down = signed.combine(jnp.ones(rows.count))
        draw = prng.uniform_like(key, up)
        positive = draw * -down < (1 - draw) * up
        kept = jnp.where(positive, *signed.combine(1 - leaked))
        # The leaked sum also carries any NaN, whichever sign is kept.
        return kept + rows.with_arrays([x]).combine(leaked)[0]

    kept, used = prng.advance(state.key)
    vector = []
    for i, leaf in enumerate(rows.leaves):
        own = functools.partial(drop, key=jax.random.fold_in(used, i))
        vector.append(_on_real_parts(own, leaf.to_array()))
    return vector, GradDropState(kept)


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
    weights = mean_weights(kept, rows.dtype)

    def average(x: jax.Array) -> jax.Array:
        # Masked rows rank after every finite entry.
        x = jnp.where(per_row(rows.live, x), x, jnp.inf)
        return Dense(jnp.sort(x, axis=0, stable=False)).combine(weights, kept)

    return rows.reduce(lambda x: _on_real_parts(average, x))


def _on_real_parts(fn: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """Reduces `rows` with `fn`, counting a complex entry as two coordinates."""
    if not jnp.iscomplexobj(rows):
        return fn(widen(rows))
    parts = fn(jnp.stack([rows.real, rows.imag], axis=-1))
    return lax.complex(parts[..., 0], parts[..., 1])
