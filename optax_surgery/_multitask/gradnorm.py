"""GradNorm: learned weights that even out the tasks' training rates."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery import _arguments
from optax_surgery._multitask import lift
from optax_surgery._numerics import divide
from optax_surgery._stacked.geometry import Geometry


class GradNormMemory(NamedTuple):
    learned_weights: jax.Array
    first_losses: jax.Array


def gradnorm(
    num_tasks: int,
    *,
    alpha: _arguments.Scalar = 1.5,
    learning_rate: _arguments.Scalar = 0.025,
) -> lift.Aggregator:
    """Learns weights that give slower tasks larger gradients. Needs `task_losses=`.

    Algorithm 1 of the paper: combine the rows with w, then descend
    `sum_i |w_i n_i - mean(w n) r_i ** alpha|` in w and rescale w to its former sum. n
    are the norms, and r is each loss over its first value, relative to the mean of
    those ratios. Identical gradients g give `num_tasks * g`.

    The paper takes n on the last shared layer and steps w with Adam. Here n covers
    every leaf given, and the step is plain descent with n in units of its mean, at most
    halving a weight. While a loss is negative or not finite, or has never been
    positive, the weights stay as they are.

    Args:
      num_tasks: The number of rows.
      alpha: How strongly to favour slow tasks. 0 evens out the weighted norms.
      learning_rate: The step size for the weights.

    References:
      Chen et al., GradNorm, 2018.
    """
    _arguments.number("alpha", alpha, minimum=0)
    _arguments.number("learning_rate", learning_rate, minimum=0)

    def init(dtype: jnp.dtype) -> GradNormMemory:
        return GradNormMemory(jnp.ones(num_tasks, dtype), jnp.zeros(num_tasks, dtype))

    solve = functools.partial(_solve, alpha=alpha, learning_rate=learning_rate)
    return lift.stateful(num_tasks, solve, init, needs_losses=True)


@jax.jit
def _solve(
    tasks: Geometry,
    memory: GradNormMemory,
    losses: jax.Array,
    alpha: jax.Array,
    learning_rate: jax.Array,
) -> lift.Solution:
    live, weights = tasks.live, memory.learned_weights

    def relative(values: jax.Array) -> jax.Array:
        return divide(values, jnp.mean(values, where=live), otherwise=1)

    usable = live & jnp.isfinite(losses) & (losses >= 0)
    first = jnp.where(usable & (memory.first_losses == 0), losses, memory.first_losses)
    norms = relative(tasks.relative_norms)
    target = jnp.mean(weights * norms, where=live)
    target *= relative(divide(losses, first)) ** alpha
    stepped = weights - learning_rate * jnp.sign(weights * norms - target) * norms
    stepped = jnp.maximum(stepped, weights / 2)
    stepped *= jnp.sum(weights, where=live) / jnp.sum(stepped, where=live)
    learns = jnp.all((usable & (first > 0) & jnp.isfinite(stepped)) | ~live)
    learned = jnp.where(learns & live, stepped, weights)
    return lift.Solution(weights, GradNormMemory(learned, first))
