"""GradNorm: learned weights that even out the tasks' training rates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, mean
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import ExtraArgs
from optax_surgery._multitask.method import Aggregator
from optax_surgery._rows.geometry import Geometry
from optax_surgery._rows.reading import read_losses

# The paper's step follows the norm, so is out of all proportion to a weight that is
# this far from it.
_SLOWEST, _FASTEST = 0.1, 2


class GradNormMemory(NamedTuple):
    learned_weights: jax.Array
    first_losses: jax.Array


def gradnorm(
    num_tasks: NumTasks,
    *,
    alpha: arguments.Scalar = 1.5,
    learning_rate: arguments.Scalar = 0.025,
    initial_weights: arguments.PerTask | None = None,
) -> Aggregator:
    """GradNorm: learns to give slower tasks larger gradients. Needs `task_losses=`.

    Algorithm 1 of the paper: combine the rows with w, then descend
    `sum_i |w_i n_i - mean(w n) r_i ** alpha|` in w and rescale w to its former sum. n
    are the norms, and r is each loss over its first value, relative to the mean of
    those ratios.

    The paper takes n on the last shared layer and steps w with Adam. Here n covers
    every leaf given, and the step is plain descent with n in units of its mean. A step
    at most halves a weight. If n is over twice w, the step stops at its target. If n is
    under a tenth of w, the step is sized as if n were that tenth.

    A loss that isn't positive and finite has no ratio, and its r counts as 1. A zero
    row's weight stays as it is.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      alpha: How strongly to favour slow tasks. 0 evens out the weighted norms.
      learning_rate: The step size for the weights.
      initial_weights: Positive weights to start from, in place of 1. Their sum is kept.

    Returns:
      An aggregator. If every row is g, its update is `num_tasks * g`.

    References:
      Chen et al., GradNorm, 2018. https://arxiv.org/abs/1711.02257
    """
    task_set = TaskSet.of(num_tasks, initial_weights=initial_weights)
    count = task_set.count
    start = [1] * count if initial_weights is None else initial_weights
    start = task_set.option("initial_weights", start, above=0)
    arguments.number("alpha", alpha, minimum=0)
    arguments.number("learning_rate", learning_rate, minimum=0)

    def init(dtype: jnp.dtype) -> GradNormMemory:
        return GradNormMemory(jnp.array(start, dtype), jnp.zeros(count, dtype))

    def losses(tasks: Geometry, extra_args: ExtraArgs) -> jax.Array:
        return read_losses(extra_args, count, tasks.dtype)

    return lift.stateful(
        task_set, _solve, init, reads=losses, alpha=alpha, learning_rate=learning_rate
    )


@jax.jit
def _solve(
    tasks: Geometry,
    memory: GradNormMemory,
    losses: jax.Array,
    alpha: jax.Array,
    learning_rate: jax.Array,
) -> lift.Solution:
    weights, first = memory
    alpha, learning_rate = (jnp.asarray(x, tasks.dtype) for x in (alpha, learning_rate))

    def relative(values: jax.Array, among: jax.Array) -> jax.Array:
        """Over their mean; 1 for the other tasks."""
        return jnp.where(among, divide(values, mean(values, among), otherwise=1), 1)

    has_rate = tasks.live & jnp.isfinite(losses) & (losses > 0)
    first = jnp.where(has_rate & (first == 0), losses, first)
    # No weight can bring a zero row up to the others, which would chase it down to 0.
    learns = tasks.relative_norms > 0
    norms = relative(tasks.relative_norms, learns)
    rates = relative(divide(jnp.where(has_rate, losses, 0), first), has_rate & learns)
    gaps = mean(weights * norms, learns) * rates**alpha / norms - weights

    sizes = learning_rate * jnp.maximum(norms, _SLOWEST * weights)
    cautious = (norms > _FASTEST * weights) | (norms < _SLOWEST * weights)
    sizes = jnp.where(cautious, jnp.minimum(sizes, jnp.abs(gaps)), sizes)
    stepped = jnp.maximum(weights + jnp.sign(gaps) * sizes, weights / 2)
    stepped *= divide(mean(weights, learns), mean(stepped, learns))
    learned = jnp.where(learns & jnp.isfinite(stepped).all(), stepped, weights)
    return lift.Solution(weights, GradNormMemory(learned, first))
