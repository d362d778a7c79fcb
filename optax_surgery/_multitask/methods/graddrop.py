"""Gradient sign dropout."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments, prng
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask.call import Call
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._multitask.methods.coordinatewise import on_real_parts
from optax_surgery._rows.stored import StoredRows


class GradDropState(NamedTuple):
    key: jax.Array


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
        return _step(call.rows.stored(), state, leaks)

    return Method(
        lambda _: GradDropState(prng.data(key)), step, task_set
    ).as_aggregator()


@jax.jit
def _step(rows: StoredRows, state: GradDropState, leaks: jax.Array) -> Any:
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
    vector = [
        on_real_parts(
            functools.partial(drop, key=jax.random.fold_in(used, i)), leaf.to_array()
        )
        for i, leaf in enumerate(rows.leaves)
    ]
    return vector, GradDropState(kept)
