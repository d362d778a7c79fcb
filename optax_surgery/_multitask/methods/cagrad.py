"""Conflict-averse gradient descent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, epsilon
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.solvers import active_set
from optax_surgery._rows.geometry import Geometry

_MAX_STEPS = 40


class _Search(NamedTuple):
    level: jax.Array
    move: jax.Array
    done: jax.Array
    steps: jax.Array


def cagrad(num_tasks: NumTasks, *, c: arguments.Scalar = 0.4) -> Aggregator:
    """CAGrad: the update near the mean that does the most for the worst-off task.

    With g0 the mean gradient, `d` maximises `min_i g_i . d` over the ball
    `|d - g0| <= c |g0|`. The authors' code divides by `1 + c` or `1 + c^2` in places,
    and this doesn't. Where many points of the ball are equally good, as with a zero row
    or opposite rows, `d` is the one closest to g0.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      c: The ball's radius as a fraction of `|g0|`. 0 gives the mean.

    Returns:
      An aggregator. If every row is g, its update is `(1 + c) g`.

    References:
      Liu et al., Conflict-Averse Gradient Descent for Multi-task Learning, 2021.
      https://arxiv.org/abs/2110.14048
    """
    arguments.number("c", c, minimum=0)
    return lift.stateless(num_tasks, _weigh, c=c)


@jax.jit
def _weigh(tasks: Geometry, c: jax.Array) -> jax.Array:
    mean = tasks.mean_weights * tasks.relative_norms
    overlaps = tasks.cosines @ mean
    radius = jnp.asarray(c, mean.dtype) * jnp.sqrt(jnp.maximum(mean @ overlaps, 0))
    move = _best_move(tasks, divide(overlaps, radius))
    return tasks.mean_weights + tasks.to_weights(radius * move)


def _best_move(tasks: Geometry, overlaps: jax.Array) -> jax.Array:
    """The z in the unit ball that maximises `min_i n_i (overlaps[i] + u_i . z)`.

    The shortest z that brings every task to a given level grows convexly with the
    level. Newton's method, from above, finds the level at which its length is 1.
    """
    norms = tasks.relative_norms
    present = norms > 0
    rates = divide(jnp.min(jnp.where(present, norms, 1)), norms)
    tolerance = 16 * epsilon(rates)

    def step(search: _Search) -> _Search:
        # A bound under -1 can't bind in the ball, and a huge one would cost digits.
        bounds = jnp.maximum(search.level * rates - overlaps, -2)
        x, slack = active_set.least_distance(tasks.cosines, bounds)
        length = jnp.sqrt(jnp.maximum(x @ tasks.cosines @ x, 0))
        excess = length - bounds @ x
        level = search.level + divide(excess, rates @ x)
        # Where the rows cancel, no level over 0 can be reached, and `length` is noise.
        cancels = (search.level > 0) & (length**2 <= tolerance * (x @ x))
        level = jnp.where(cancels, 0, level)
        done = ~cancels & ((excess >= -tolerance) | (level == search.level))
        move = divide(x, jnp.maximum(slack, length))
        return _Search(level, move, done, search.steps + 1)

    ceilings = jnp.where(present, divide(overlaps + 1, rates), 0)
    level = jnp.min(jnp.where(tasks.live, ceilings, jnp.inf))
    level = jnp.where(present.any(), level, 0)
    start = _Search(level, jnp.zeros_like(rates), jnp.array(False), jnp.array(0))
    return lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), step, start).move
