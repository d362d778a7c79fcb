"""Weights that make every task's gradient equally long."""

import jax

from optax_surgery._core import arguments, preferences
from optax_surgery._core.numerics import mean
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._rows.geometry import Geometry


def equal_norms(
    num_tasks: NumTasks, *, preference: arguments.PerTask | None = None
) -> Aggregator:
    """Norm balancing: brings every row to the mean of the rows' norms, and sums.

    `w_i = mean(n) / n_i`, and 0 for a zero row. This is jaxpi's `grad_norm`, the usual
    weighting for physics-informed networks, and isn't GradNorm.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      preference: Non-negative numbers q, rescaled to a mean of 1 over the unmasked
        tasks. Row i is then brought to `q_i` times the mean norm.

    Returns:
      An aggregator. If every row is g, its update is `num_tasks * g`.

    Examples:
      >>> tx, grads = surgery.equal_norms(2), jnp.array([[3.0, 0.0], [0.0, 1.0]])
      >>> print(tx.update(grads, tx.init(grads[0]))[0].round(4))
      [2. 2.]

    References:
      Wang et al., An Expert's Guide to Training Physics-informed Neural Networks, 2023.
      https://arxiv.org/abs/2308.08468
    """
    task_set, preference = preferences.read_ratios(num_tasks, preference)
    return lift.stateless(task_set, _weigh, preference=preference)


@jax.jit
def _weigh(tasks: Geometry, preference: jax.Array | None) -> jax.Array:
    shares = preferences.ratios(preference, tasks.live, tasks.dtype)
    return tasks.to_weights(shares * mean(tasks.relative_norms, tasks.live))
