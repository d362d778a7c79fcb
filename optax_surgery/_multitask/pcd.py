"""Priority-constrained descent: one primary task, and the rest as constraints."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery import _arguments
from optax_surgery._multitask import lift, solvers
from optax_surgery._numerics import divide
from optax_surgery._stacked.geometry import Geometry


class PCDMemory(NamedTuple):
    typical_norms: jax.Array
    steps: jax.Array


def pcd(
    num_tasks: int,
    *,
    tau: _arguments.Scalar | _arguments.PerTask = 0.02,
    beta: _arguments.Scalar = 0.999,
) -> lift.Aggregator:
    """Follows row 0 as closely as it can while every other task still improves.

    With `h_i` the gradient over its running root-mean-square norm, x is the point
    nearest `h_0` with `h_j . x >= tau_j |h_j|^2` for the other tasks, and the update is
    x at the length of `g_0`. Identical gradients g give g. If the constraints can't all
    be met the update is `g_0`, and if row 0 is masked it is the mean. Unlike TorchJD's,
    it has no epsilon, so small gradients are treated as large ones are.

    Args:
      num_tasks: The number of rows. Row 0 is the primary task.
      tau: The least progress for the other tasks: one number, or one for each of them.
      beta: The decay of the running mean of squared norms.
    """
    count = _arguments.task_count(num_tasks)
    least = _arguments.per_task("tau", tau, count - 1, shared=True, minimum=0)
    _arguments.number("beta", beta, minimum=0, below=1)

    def init(dtype: jnp.dtype) -> PCDMemory:
        return PCDMemory(jnp.zeros(count, dtype), jnp.zeros(count, jnp.int32))

    solve = functools.partial(_solve, least=least, rate=1 - beta)
    return lift.stateful(count, solve, init)


@jax.jit
def _solve(
    tasks: Geometry, memory: PCDMemory, least: jax.Array, rate: jax.Array
) -> lift.Solution:
    norms, steps = tasks.stats.norms, memory.steps + tasks.live
    # The bias-corrected average, kept as a root so that it can't overflow.
    rate = jnp.asarray(rate, norms.dtype)
    share = jnp.where(steps > 1, rate / -jnp.expm1(steps * jnp.log1p(-rate)), 1)
    typical = jnp.hypot(
        jnp.sqrt(jnp.maximum(1 - share, 0)) * memory.typical_norms,
        jnp.sqrt(share) * norms,
    )
    typical = jnp.where(tasks.live, typical, memory.typical_norms)
    sizes = divide(norms, typical)
    margins = jnp.asarray(least, norms.dtype) * sizes[1:]
    weights = tasks.to_weights(
        tasks.relative_norms[0] * _direction(tasks, sizes[0], margins)
    )
    weights = jnp.where(tasks.live[0], weights, tasks.mean_weights)
    return lift.Solution(weights, PCDMemory(typical, steps))


def _direction(tasks: Geometry, primary: jax.Array, margins: jax.Array) -> jax.Array:
    """The lengths that make up the unit vector along x."""
    cosines, eps = tasks.cosines, solvers.epsilon(margins)
    bounds = jnp.concatenate(
        [jnp.zeros(1, margins.dtype), margins - primary * cosines[0, 1:]]
    )
    unit = bounds.max()
    secondary = jnp.arange(len(bounds)) > 0
    x, slack = solvers.least_distance(
        jnp.where(jnp.outer(secondary, secondary), cosines, 0),
        jnp.maximum(divide(bounds, unit), -(eps**-0.25)),
    )
    feasible = slack > 16 * eps * (1 + x @ x)
    lengths = jnp.where(feasible, unit * divide(x, slack), 0).at[0].set(primary)
    lengths = divide(lengths, lengths.max())
    square = lengths @ cosines @ lengths
    return divide(
        lengths, jnp.sqrt(jnp.where(square > 8 * eps * lengths @ lengths, square, 0))
    )
