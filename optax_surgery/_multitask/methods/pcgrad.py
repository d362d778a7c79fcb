"""PCGrad, and its variant that makes all projections at once."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, prng
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._rows.geometry import Geometry


class PCGradMemory(NamedTuple):
    key: jax.Array


def pcgrad(
    num_tasks: NumTasks,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    key: prng.Key = 0,
) -> Aggregator:
    """PCGrad: projects each task's gradient away from those that it conflicts with.

    Algorithm 1 of the paper: start from `v = g_i`, visit the other tasks in a random
    order, and set `v -= min(v . g_j, 0) g_j / |g_j|^2`. Each task gets a fresh order at
    each step, where the authors' code shuffles once for all. The paper sums the
    results.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      reduction: `"mean"` or `"sum"` of the projected gradients.
      key: An int or a JAX key, for the orders.

    Returns:
      An aggregator. If every row is g, its update is g, or `num_tasks * g` if summed.

    Examples:
      >>> tx, grads = surgery.pcgrad(2), jnp.array([[1.0, 0.0], [-1.0, 1.0]])
      >>> update, state = tx.update(grads, tx.init(grads[0]))
      >>> print(update.round(4))
      [0.25 0.75]

    References:
      Yu et al., Gradient Surgery for Multi-Task Learning, 2020.
      https://arxiv.org/abs/2001.06782
    """
    arguments.choice("reduction", reduction, ("mean", "sum"))
    prng.check(key)
    return lift.stateful(
        num_tasks, _in_turn, lambda _: PCGradMemory(prng.data(key)), reduction=reduction
    )


@jax.jit(static_argnames="reduction")
def _in_turn(tasks: Geometry, memory: PCGradMemory, reduction: str) -> lift.Solution:
    kept, used = prng.advance(memory.key)

    def project(task: jax.Array, order: jax.Array) -> jax.Array:
        """The lengths along each direction that are added to a unit gradient."""

        def visit(added: jax.Array, other: jax.Array) -> tuple[jax.Array, None]:
            overlap = tasks.cosines[other, task] + tasks.cosines[other] @ added
            length = jnp.where(other == task, 0, jnp.maximum(-overlap, 0))
            return added.at[other].set(length), None

        return lax.scan(visit, jnp.zeros_like(tasks.relative_norms), order)[0]

    added = jax.vmap(project)(
        jnp.arange(len(tasks.live)), random_orders(used, tasks.live)
    )
    return lift.Solution(_reduce(tasks, added, reduction), PCGradMemory(kept))


def ppcgrad(
    num_tasks: NumTasks, *, reduction: Literal["mean", "sum"] = "mean"
) -> Aggregator:
    """Parallel PCGrad: makes all projections at once, against the original gradients.

    `w_j = 1 - sum_i min(g_i . g_j, 0) / |g_j|^2`. It is deterministic, equals `pcgrad`
    for two tasks, and may over-correct for more. This variant is NoteDance's.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      reduction: `"mean"` or `"sum"` of the projected gradients.

    Returns:
      An aggregator. If every row is g, its update is g, or `num_tasks * g` if summed.

    References:
      Yu et al., Gradient Surgery for Multi-Task Learning, 2020.
      https://arxiv.org/abs/2001.06782
    """
    arguments.choice("reduction", reduction, ("mean", "sum"))
    return lift.stateless(num_tasks, _at_once, reduction=reduction)


@jax.jit(static_argnames="reduction")
def _at_once(tasks: Geometry, reduction: str) -> jax.Array:
    return _reduce(tasks, jnp.maximum(-tasks.cosines, 0), reduction)


def random_orders(key: jax.Array, live: jax.Array) -> jax.Array:
    """A permutation of the tasks for each task, `[tasks, tasks]`."""
    count, ranks = len(live), prng.ranks(live)
    if count <= 2:  # there is only one other task to visit
        return jnp.tile(jnp.arange(count), (count, 1))
    draws = jax.random.bits(key, (count * count,), jnp.uint32)
    return jnp.argsort(draws[ranks[:, None] * live.sum() + ranks[None, :]], axis=1)


def _reduce(tasks: Geometry, added: jax.Array, reduction: str) -> jax.Array:
    weights = 1 + tasks.to_weights(tasks.relative_norms @ added)
    return weights * tasks.mean_weights if reduction == "mean" else weights
