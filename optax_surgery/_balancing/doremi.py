"""Domain reweighting with minimax optimization."""

import jax
import jax.numpy as jnp

from optax_surgery._balancing.balancer import LossBalancer, balancer
from optax_surgery._core import arguments
from optax_surgery._core.mixture_weights import MixtureMemory, reweight, uniform
from optax_surgery._core.numerics import saturate, softmax
from optax_surgery._core.tasks import NumTasks, TaskSet


def doremi(
    num_tasks: NumTasks,
    *,
    step_size: arguments.Scalar = 1.0,
    smoothing: arguments.Scalar = 1e-3,
) -> LossBalancer:
    """DoReMi: moves weight to the domains that lag furthest behind a reference model.

    `update(state, excess)` sets `w = softmax(log w + step_size * max(excess, 0))`, and
    mixes in a share `smoothing` of uniform weights. Call it first, and then
    `loss(state, losses)`, which is `w . losses`. A domain's excess is the mean over its
    tokens of `max(loss - the reference model's loss, 0)`.

    `mean_task_weights` in the state, the mean of w over all steps, is the mixture for a
    second run. A masked domain keeps its share.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      step_size: How fast the weights move.
      smoothing: Keeps every weight over `smoothing / num_tasks`.

    Returns:
      A `LossBalancer`, whose `update` takes the excess losses.

    References:
      Xie et al., DoReMi: Optimizing Data Mixtures Speeds Up Language Model Pretraining,
      2023. https://arxiv.org/abs/2305.10429
    """
    task_set = TaskSet.of(num_tasks)
    arguments.number("step_size", step_size, minimum=0)
    arguments.number("smoothing", smoothing, minimum=0, maximum=1)

    def init() -> MixtureMemory:
        return uniform(jnp.ones(task_set.count, bool), jnp.result_type(float))

    def scalarize(
        memory: MixtureMemory, losses: jax.Array, live: jax.Array
    ) -> jax.Array:
        return jnp.sum(softmax(memory.log_weights, live) * losses)

    def learn(
        memory: MixtureMemory, excess: jax.Array, live: jax.Array
    ) -> MixtureMemory:
        excess = jnp.where(live, jnp.maximum(excess, 0), 0)
        gains = saturate(step_size * (excess - excess.max()))
        return reweight(memory, gains, live, smoothing)

    return balancer(task_set, scalarize, init, learn, learns_first=True)
