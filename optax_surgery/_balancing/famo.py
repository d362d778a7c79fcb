"""Fast adaptive multitask optimization."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery._balancing.balancer import LossBalancer, balancer, descend
from optax_surgery._balancing.scalarizations import check_floors, with_gradient
from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, softmax
from optax_surgery._core.tasks import NumTasks, TaskSet


class FAMOMemory(NamedTuple):
    logits: jax.Array
    optimizer_state: optax.OptState
    steps_at_floor: jax.Array


def famo(
    num_tasks: NumTasks,
    *,
    min_losses: arguments.Scalar | arguments.PerTask = 0.0,
    learning_rate: arguments.Scalar = 0.025,
    weight_decay: arguments.Scalar = 1e-3,
) -> LossBalancer:
    """FAMO: makes all losses fall at the same relative rate. Needs `new_losses`.

    With `z = softmax(logits)` and e each loss above its floor, the weights are `z / e`,
    normalised to sum to 1. After the parameters' step, Adam moves the logits towards
    the tasks whose `log e` fell least on the same batch. The authors' code adds 1e-8 to
    e, decays by 0.01 and clips the gradient; this does none of those.

    A task at or under its floor has no logarithm. It gets the weight z, its logit stays
    still, and `steps_at_floor` in the state counts it. Outside `jit`, a loss under its
    floor is an error.

    As in the paper, the value of `loss` isn't the function whose gradient it gives, and
    may rise while every loss falls. Don't run a line search or L-BFGS on it.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      min_losses: A floor under the losses: one number, or one for each task.
      learning_rate: Adam's step size for the logits.
      weight_decay: An L2 penalty on the logits.

    Returns:
      A `LossBalancer`, whose `update` also needs the losses after the step.

    References:
      Liu et al., FAMO: Fast Adaptive Multitask Optimization, 2023.
      https://arxiv.org/abs/2306.03792
    """
    task_set = TaskSet.of(num_tasks, min_losses=min_losses)
    count = task_set.count
    floors = task_set.option("min_losses", min_losses, shared=True)
    arguments.number("learning_rate", learning_rate, minimum=0)
    arguments.number("weight_decay", weight_decay, minimum=0)
    optimizer = optax.adam(learning_rate)

    def init() -> FAMOMemory:
        logits = jnp.zeros(count)
        return FAMOMemory(logits, optimizer.init(logits), jnp.zeros(count, jnp.int32))

    def log_gaps(losses: jax.Array) -> tuple[jax.Array, jax.Array]:
        gaps = losses - jnp.asarray(floors, losses.dtype)
        return jnp.log(jnp.where(gaps <= 0, 1, gaps)), gaps <= 0

    def scalarize(memory: FAMOMemory, losses: jax.Array, live: jax.Array) -> jax.Array:
        shares, (logs, at_floor) = softmax(memory.logits, live), log_gaps(losses)
        has_log = live & ~at_floor
        above = jnp.sum(shares, where=has_log)
        weights = above * softmax(memory.logits - logs, has_log)
        harmonic = divide(above, jnp.sum(shares / jnp.exp(logs), where=has_log))
        value = harmonic * jnp.sum(shares * logs)
        return with_gradient(value, jnp.where(at_floor, shares, weights), losses)

    def learn(
        memory: FAMOMemory, losses: jax.Array, new_losses: jax.Array, live: jax.Array
    ) -> FAMOMemory:
        before, was_at_floor = log_gaps(losses)
        after, is_at_floor = log_gaps(new_losses)
        at_floor = live & (was_at_floor | is_at_floor)
        learns = live & ~at_floor
        gradient = jax.grad(lambda x: jnp.sum(softmax(x, learns) * (before - after)))
        logits, moments, steps_at_floor = memory
        decayed = gradient(logits) + weight_decay * logits
        logits, moments = descend(optimizer, logits, decayed, moments, learns)
        return FAMOMemory(logits, moments, steps_at_floor + at_floor.astype(jnp.int32))

    check = functools.partial(check_floors, floors)
    return balancer(
        task_set, scalarize, init, learn, check=check, needs_new_losses=True
    )
