"""Alpha-fair allocation of the update between tasks, and Nash bargaining."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery import _arguments
from optax_surgery._multitask import lift, solvers
from optax_surgery._numerics import divide
from optax_surgery._stacked.geometry import Geometry

_MAX_STEPS = 200


def fairgrad(num_tasks: int, *, alpha: _arguments.Scalar = 1.0) -> lift.Aggregator:
    """The weights `w > 0` with `g_i . d = w_i ** (-1 / alpha)` for every task.

    Identical gradients g give a step along g of length
    `num_tasks ** (1 / (1 + alpha)) * |g| ** ((1 - alpha) / (1 + alpha))`. Newton's
    method solves the equation, where the authors' code runs SciPy's least squares and
    clips the update. Zero rows are left out. Where some tasks cancel, as opposite rows
    do, there is no solution: the update then leaves those tasks' losses level and
    serves the others, and is zero if there are no others.

    Args:
      num_tasks: The number of rows.
      alpha: 1 is `nash_mtl`, and larger values favour the worst-off task. As it falls
        to 0 the update nears the sum; 0 itself gives the mean, as in TorchJD.

    References:
      Ban and Ji, Fair Resource Allocation in Multi-Task Learning, 2024.
    """
    _arguments.number("alpha", alpha, minimum=0)
    return lift.stateful(num_tasks, functools.partial(_allocate, alpha=alpha))


@jax.jit
def _allocate(tasks: Geometry, _: None, alpha: jax.Array) -> lift.Solution:
    value = jnp.asarray(alpha, tasks.dtype)
    weights, gain = _fair_weights(tasks, jnp.where(value == 0, 1, value))
    weights = jnp.where(value == 0, tasks.mean_weights, weights)
    return lift.Solution(weights, gain=jnp.where(value == 0, 1, gain))


def nash_mtl(
    num_tasks: int, *, max_norm: _arguments.Scalar | None = None
) -> lift.Aggregator:
    """The Nash bargaining solution: `w_i (g_i . d) = 1` for every task.

    The update has length `sqrt(num_tasks)`, identical gradients included, and doesn't
    change when a row is rescaled. It is solved afresh at each step, and not clipped
    unless asked; the authors' code clips to 1. Zero rows and tasks that cancel are
    treated as in `fairgrad`.

    Args:
      num_tasks: The number of rows.
      max_norm: Shortens the update to at most this length.

    References:
      Navon et al., Multi-Task Learning as a Bargaining Game, 2022.
    """
    if max_norm is not None:
        _arguments.number("max_norm", max_norm, above=0)
    return lift.stateful(num_tasks, functools.partial(_bargain, max_norm=max_norm))


@jax.jit
def _bargain(tasks: Geometry, _: None, max_norm: jax.Array | None) -> lift.Solution:
    weights, gain = _fair_weights(tasks, jnp.ones((), tasks.dtype))
    if max_norm is not None:
        lengths = weights * tasks.stats.norms
        norm = jnp.sqrt(jnp.maximum(lengths @ tasks.cosines @ lengths, 0))
        gain = jnp.minimum(gain, divide(max_norm, norm, otherwise=jnp.inf))
    return lift.Solution(weights, gain=gain)


def _fair_weights(tasks: Geometry, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns weights that take lengths of at most 1, and the gain that they need."""
    present = tasks.relative_norms > 0
    exponent = (1 - alpha) / (1 + alpha)
    # The length that each task would take if it were orthogonal to the rest.
    log_alone = exponent * jnp.log(jnp.where(present, tasks.relative_norms, 1))
    shift = jnp.where(present, log_alone, -jnp.inf).max()
    shift = jnp.where(present.any(), shift, 0)
    alone = jnp.where(present, jnp.exp(log_alone - shift), 1)
    lengths = _fair_lengths(tasks.cosines, alone, alpha)
    longest = lengths.max()
    gain = longest * jnp.exp(shift + exponent * tasks.log_scale)
    return divide(divide(lengths, longest), tasks.stats.norms), gain


def _fair_lengths(cosines: jax.Array, alone: jax.Array, alpha: jax.Array) -> jax.Array:
    """Solves `cosines @ a = alone * (a / alone) ** (-1 / alpha)` for `a > 0`."""
    present = jnp.diag(cosines) > 0
    matrix = cosines + jnp.diag(~present)
    eps = solvers.epsilon(alone)
    # With a ridge there is always a solution, and rounding can't break Cholesky.
    ridge = 8 * eps * len(alone) ** 0.5

    def demand(lengths: jax.Array) -> jax.Array:
        return alone * (lengths / alone) ** (-1 / alpha)

    def unfinished(carry: Any) -> jax.Array:
        return (carry[1] > 0) & (carry[2] < _MAX_STEPS)

    def newton(carry: Any) -> Any:
        lengths, remaining, steps = carry
        wanted = demand(lengths)
        # Once near the answer, the ridge is kept only if the solution rests on it.
        needed = (remaining > 2) | jnp.any(ridge * lengths > wanted / 8)
        residual = wanted - matrix @ lengths - jnp.where(needed, ridge, 0) * lengths
        hessian = matrix + jnp.diag(ridge + wanted / (alpha * lengths))
        move = jax.scipy.linalg.cho_solve(
            (jnp.linalg.cholesky(hessian), True), residual
        )
        change = jnp.where(jnp.isfinite(move).all(), move / lengths, 0)
        # No step may shrink a length so far that its demand explodes.
        room = jnp.minimum(alpha, 1) / 2
        fraction = room / jnp.maximum(jnp.max(-change), room)
        noise = 4 * eps * (jnp.abs(matrix) @ lengths + wanted / alpha)
        converged = jnp.all(jnp.abs(residual) <= noise)
        converged |= jnp.abs(change).max() < room * eps**0.5
        remaining -= (converged | (remaining <= 2)).astype(remaining.dtype)
        return lengths * (1 + fraction * change), remaining, steps + 1

    crowding = jnp.maximum(jnp.abs(matrix) @ alone / alone, 1)
    start = (alone * crowding ** (-alpha / (1 + alpha)), jnp.array(3), jnp.array(0))
    lengths = lax.while_loop(unfinished, newton, start)[0]
    # The ridge carries much of a cancelled task's demand, and next to none otherwise.
    carried = jnp.where(present, ridge * lengths / demand(lengths), 0)
    all_cancel = jnp.any(carried > 1 / 8) & jnp.all((carried > ridge**0.5) | ~present)
    return jnp.where(present & ~all_cancel, lengths, 0)
