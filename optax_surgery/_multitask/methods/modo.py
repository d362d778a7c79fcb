"""MoDo: MGDA's weights without the bias that one noisy batch gives them."""

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import saturate
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask.call import Call
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.methods.two_batches import (
    Learned,
    cross,
    on_simplex,
    on_two_batches,
)


def modo(
    num_tasks: NumTasks,
    *,
    step_size: arguments.Scalar = 0.1,
    penalty: arguments.Scalar = 0.1,
) -> Aggregator:
    """MoDo: MGDA for noisy gradients, from two batches. Needs `other_grads=`.

    It takes one step towards `mgda`'s weights at each call. With J1 the rows and J2
    `other_grads`, the same tasks' rows from an independent batch, w steps by
    `-step_size * (J1 J2' w + penalty * w)` and is projected on the simplex. The update
    is the mean of `J1' w` and `J2' w`, where the paper uses a third batch.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      step_size: In units of one over a squared gradient, so retune it when the
        gradients' scale changes.
      penalty: Draws the weights towards the mean's.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Chen et al., Three-Way Trade-Off in Multi-Objective Learning, 2023.
      https://arxiv.org/abs/2305.20057
    """
    arguments.number("step_size", step_size, minimum=0)
    arguments.number("penalty", penalty, minimum=0)

    def step(call: Call, weights: jax.Array) -> Learned:
        return _descend(weights, *cross(call, weights), call.live, step_size, penalty)

    return on_two_batches(TaskSet.of(num_tasks), step)


@jax.jit
def _descend(
    weights: jax.Array,
    products: jax.Array,
    scale: jax.Array,
    live: jax.Array,
    step_size: jax.Array,
    penalty: jax.Array,
) -> Learned:
    # The projection ignores a common shift, and without it the product may overflow.
    excess = jnp.where(live, products - products.min(where=live, initial=jnp.inf), 0)
    move = saturate(saturate(step_size * scale) * saturate(excess))
    weights = on_simplex(weights * (1 - step_size * penalty) - move, live)
    return Learned(weights, weights, products)
