"""Gradient vaccine."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, prng
from optax_surgery._core.numerics import divide, epsilon
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.methods.pcgrad import random_orders
from optax_surgery._rows.geometry import Geometry

# The correction is infinite for a target of 1, and corrections multiply.
_MAX_TARGET = 1 - 1e-5
_MAX_GROWTH = 1e6


class GradVacMemory(NamedTuple):
    target_cosines: jax.Array
    key: jax.Array


def gradvac(
    num_tasks: NumTasks, *, beta: arguments.Scalar = 0.5, key: prng.Key = 0
) -> Aggregator:
    """Gradient Vaccine: PCGrad towards each pair's usual cosine, instead of 0.

    Each task's gradient visits the others in a random order. Where its cosine with one
    is under the pair's target, it takes on enough of that one to meet the target. The
    results are summed, so the first step is `pcgrad`'s sum. The targets cover all
    parameters; use `per_leaf` for the paper's targets by layer. A gradient grows by at
    most a factor of 1e6.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      beta: The weight of the newest cosine in the running average.
      key: An int or a JAX key, for the orders.

    Returns:
      An aggregator. If every row is g, its update is `num_tasks * g`.

    References:
      Wang et al., Gradient Vaccine, 2021. https://arxiv.org/abs/2010.05874
    """
    arguments.number("beta", beta, minimum=0, maximum=1)
    prng.check(key)
    count = TaskSet.of(num_tasks).count

    def init(dtype: jnp.dtype) -> GradVacMemory:
        return GradVacMemory(jnp.zeros((count, count), dtype), prng.data(key))

    return lift.stateful(num_tasks, _solve, init, beta=beta)


@jax.jit
def _solve(tasks: Geometry, memory: GradVacMemory, beta: jax.Array) -> lift.Solution:
    num_tasks = len(tasks.live)
    kept, used = prng.advance(memory.key)
    targets = memory.target_cosines.astype(tasks.dtype)
    added, seen = jax.vmap(_vaccinate, (None, 0, 0, 0))(
        tasks.cosines,
        jnp.arange(num_tasks),
        random_orders(used, tasks.live),
        targets,
    )
    met = jnp.outer(tasks.live, tasks.live) & ~jnp.eye(num_tasks, dtype=bool)
    targets = jnp.where(
        met, targets + jnp.asarray(beta, tasks.dtype) * (seen - targets), targets
    )
    weights = 1 + tasks.to_weights(tasks.relative_norms @ added)
    return lift.Solution(weights, GradVacMemory(targets, kept))


def _vaccinate(
    cosines: jax.Array, task: jax.Array, order: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The lengths added to a unit gradient, and its cosine with each task visited."""
    targets = jnp.clip(targets, -_MAX_TARGET, _MAX_TARGET)

    def visit(carry: Any, other: jax.Array) -> Any:
        added, seen, norm = carry
        overlap = cosines[other, task] + cosines[other] @ added
        cosine, target = jnp.clip(divide(overlap, norm), -1, 1), targets[other]
        # The part at right angles to the other task stays; the rest meets the target.
        sine_squared = 1 - cosine**2
        is_noise = sine_squared < 8 * epsilon(norm)
        across = norm * jnp.sqrt(jnp.where(is_noise, 0, sine_squared))
        new_norm = across / jnp.sqrt(1 - target**2)
        corrects = (cosine < target) & (other != task) & (cosines[other, other] > 0)
        corrects &= (norm > 0) & (new_norm < _MAX_GROWTH)
        length = jnp.where(corrects, new_norm * target - overlap, 0)
        norm = jnp.where(corrects, new_norm, norm)
        return (added.at[other].set(length), seen.at[other].set(cosine), norm), None

    zeros = jnp.zeros_like(targets)
    return lax.scan(visit, (zeros, zeros, cosines[task, task]), order)[0][:2]
