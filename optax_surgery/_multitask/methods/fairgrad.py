"""Alpha-fair allocation of the update between tasks, and Nash bargaining.

The update is `d = sum_i w_i g_i`, with `w_i (g_i . d) ** alpha = q_i` for each task.

1. Write `g_i = n_i u_i` with unit vectors u, whose cosines are C. Let `a_i = w_i n_i`
   be the length that d takes along `u_i`. Then `g_i . d = n_i (C a)_i`, and the
   equation is `a_i n_i ** (alpha - 1) (C a)_i ** alpha = q_i`.
2. A task at right angles to the rest has `(C a)_i = a_i`, and so takes the length
   `alone_i = (q_i n_i ** (1 - alpha)) ** (1 / (1 + alpha))`. In those terms,

       C a = alone * (a / alone) ** (-1 / alpha).

   The code calls the left side supply, and the right side demand.
3. Scaling `alone` scales a alike. So `alone` is found in logarithms and brought to at
   most 1, and its scale is applied to the update at the end.
4. Demand falls as a grows. So supply minus demand is the gradient of a convex function
   of `a > 0`, with Hessian `C + diag(demand / (alpha a))`. Newton's method descends it.
   A step is halved until the slope at its end has turned by at most half of the first.
5. If some rows cancel, that function has no minimum, and their lengths would grow for
   ever. A ridge on C, as small as rounding allows, stops them. It is dropped for the
   last steps unless it meets over half of the demand.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, preferences
from optax_surgery._core.numerics import divide, epsilon, saturate
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.solvers.spectrum import noise_level
from optax_surgery._rows.geometry import Geometry

_MAX_STEPS, _LAST_STEPS = 200, 4


class _Search(NamedTuple):
    lengths: jax.Array
    ridged: jax.Array
    remaining: jax.Array  # counts down from the first step that converged
    steps: jax.Array


def fairgrad(
    num_tasks: NumTasks,
    *,
    alpha: arguments.Scalar = 1.0,
    preference: arguments.PerTask | None = None,
) -> Aggregator:
    """FairGrad: shares progress between the tasks, more evenly as `alpha` grows.

    The weights `w > 0` solve `g_i . d = w_i ** (-1 / alpha)` for every task. Newton's
    method solves the equation, where the authors' code runs SciPy's least squares and
    clips the update. Zero rows are left out. Where some tasks cancel, as opposite rows
    do, there is no solution: the update then leaves those tasks' losses level and
    serves the others, and is zero if there are no others.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      alpha: 1 is `nash_mtl`, and larger values favour the worst-off task. As it falls
        to 0 the update nears the sum; 0 itself gives the mean, as in TorchJD.
      preference: Non-negative numbers q, rescaled to a mean of 1 over the unmasked
        tasks. The weights then solve `w_i (g_i . d) ** alpha = q_i`. A task with 0 is
        left out, so the update may harm it.

    Returns:
      An aggregator. If every row is g, its update is a step along g of length
      `num_tasks ** (1 / (1 + alpha)) * |g| ** ((1 - alpha) / (1 + alpha))`.

    References:
      Ban and Ji, Fair Resource Allocation in Multi-Task Learning, 2024.
      https://arxiv.org/abs/2402.15638
    """
    arguments.number("alpha", alpha, minimum=0)
    task_set, preference = preferences.read_ratios(num_tasks, preference)
    return lift.stateful(task_set, _allocate, alpha=alpha, preference=preference)


@jax.jit
def _allocate(
    tasks: Geometry, _: None, alpha: jax.Array, preference: jax.Array | None
) -> lift.Solution:
    shares = preferences.ratios(preference, tasks.live, tasks.dtype)
    value = jnp.asarray(alpha, tasks.dtype)
    weights, scale = _fair_weights(tasks, shares, jnp.where(value == 0, 1, value))
    weights = jnp.where(value == 0, shares * tasks.mean_weights, weights)
    return lift.Solution(weights, scale=jnp.where(value == 0, 1, scale))


def nash_mtl(
    num_tasks: NumTasks,
    *,
    max_norm: arguments.Scalar | None = None,
    preference: arguments.PerTask | None = None,
) -> Aggregator:
    """Nash-MTL: the update that maximises the product of the tasks' improvements.

    That is the Nash bargaining solution: `w_i (g_i . d) = 1` for every task. The update
    has length `sqrt(num_tasks)`, and doesn't change when a row is rescaled. It is
    solved afresh at each step, and not clipped unless asked; the authors' code clips to
    length 1. Zero rows and tasks that cancel are treated as in `fairgrad`.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      max_norm: Shortens the update to at most this length.
      preference: Non-negative numbers q, rescaled to a mean of 1 over the unmasked
        tasks. The update then maximises `sum_i q_i log(g_i . d)` at the same length, so
        `w_i (g_i . d) = q_i`. A task with 0 is left out, so the update may harm it.
        Shamsian et al. learn such bargaining powers; here they are given.

    Returns:
      An aggregator. If every row is g, its update is `sqrt(num_tasks) * g / |g|`.

    References:
      Navon et al., Multi-Task Learning as a Bargaining Game, 2022.
      https://arxiv.org/abs/2202.01017

      Shamsian et al., Auxiliary Learning as an Asymmetric Bargaining Game, 2023.
      https://arxiv.org/abs/2301.13501
    """
    if max_norm is not None:
        arguments.number("max_norm", max_norm, above=0)
    task_set, preference = preferences.read_ratios(num_tasks, preference)
    return lift.stateful(task_set, _bargain, max_norm=max_norm, preference=preference)


@jax.jit
def _bargain(
    tasks: Geometry, _: None, max_norm: jax.Array | None, preference: jax.Array | None
) -> lift.Solution:
    shares = preferences.ratios(preference, tasks.live, tasks.dtype)
    weights, scale = _fair_weights(tasks, shares, jnp.ones((), tasks.dtype))
    if max_norm is not None:
        lengths = weights * tasks.stats.norms
        norm = jnp.sqrt(jnp.maximum(lengths @ tasks.cosines @ lengths, 0))
        scale = jnp.minimum(scale, divide(max_norm, norm, otherwise=jnp.inf))
    return lift.Solution(weights, scale=scale)


def _fair_weights(
    tasks: Geometry, shares: jax.Array, alpha: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns weights that take lengths of at most 1, and the scale that they need."""
    present = (tasks.relative_norms > 0) & (shares != 0)
    cosines = jnp.where(present[:, None] & present[None, :], tasks.cosines, 0)
    exponent = (1 - alpha) / (1 + alpha)
    # The length that each task would take if it were orthogonal to the rest.
    log_alone = exponent * jnp.log(jnp.where(present, tasks.relative_norms, 1))
    log_alone += jnp.log(jnp.where(present, shares, 1)) / (1 + alpha)
    shift = jnp.where(present, log_alone, -jnp.inf).max()
    shift = jnp.where(present.any(), shift, 0)
    alone = jnp.where(present, jnp.exp(log_alone - shift), 1)
    lengths = _fair_lengths(cosines, alone, alpha)
    longest = lengths.max()
    scale = longest * jnp.exp(shift + exponent * tasks.log_scale)
    return divide(divide(lengths, longest), tasks.stats.norms), scale


def _fair_lengths(cosines: jax.Array, alone: jax.Array, alpha: jax.Array) -> jax.Array:
    """Solves `cosines @ a = alone * (a / alone) ** (-1 / alpha)` for `a > 0`."""
    present = jnp.diag(cosines) > 0
    matrix = cosines + jnp.diag((~present).astype(cosines.dtype))
    eps = epsilon(alone)
    # With a ridge there is always a solution, and rounding can't break Cholesky.
    ridge = noise_level(cosines)
    least = jnp.maximum(alone * eps**2, jnp.finfo(alone.dtype).tiny / eps)

    def demand(lengths: jax.Array) -> jax.Array:
        return alone * (lengths / alone) ** (-1 / alpha)

    def newton(lengths: jax.Array, ridged: jax.Array) -> tuple[jax.Array, jax.Array]:
        def supply(x: jax.Array) -> jax.Array:
            return matrix @ x + jnp.where(ridged, ridge, 0) * x

        wanted, given = demand(lengths), supply(lengths)
        residual = wanted - given
        # The demand's tangent at a length that is far too long would send it below 0.
        slope = jnp.maximum(wanted, (wanted + given) / 2) / (alpha * lengths)
        factor = jnp.linalg.cholesky(matrix + jnp.diag(ridge + saturate(slope)))
        move = jax.scipy.linalg.cho_solve((factor, True), residual)

        def attempt(fraction: jax.Array) -> tuple[jax.Array, jax.Array]:
            floor = jnp.maximum(lengths / 16, least)
            new = jnp.maximum(lengths + fraction * move, floor)
            change = new - lengths
            after = demand(new) - given - supply(change)
            return new, change @ after >= -jnp.maximum(change @ residual, 0) / 2

        tried, descends = jax.vmap(attempt)(0.5 ** jnp.arange(20, dtype=alone.dtype))
        new = jnp.where(descends.any(), tried[descends.argmax()], lengths)
        noise = 2 * eps * (jnp.abs(matrix) @ lengths + wanted / alpha)
        settled = (jnp.abs(residual) <= noise) | (lengths <= least) & (residual < 0)
        small = jnp.abs(new / lengths - 1).max() < jnp.minimum(alpha, 1) * eps**0.5 / 2
        return new, settled.all() | small

    def carried(lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The share of each task's demand that the ridge meets, and of all of it."""
        own, wanted = jnp.where(present, lengths, 0), demand(lengths)
        each = divide(ridge * own, wanted, otherwise=1)
        return each, divide(ridge * own @ own, own @ wanted)

    def step(search: _Search) -> _Search:
        lengths, converged = newton(search.lengths, search.ridged)
        is_near = search.remaining < _LAST_STEPS
        # Once near the answer, the ridge is kept only if the solution rests on it.
        needs_ridge = ~converged | (carried(lengths)[1] > 1 / 2)
        ridged = jnp.where(is_near, search.ridged, needs_ridge)
        finishing = (converged | is_near).astype(search.remaining.dtype)
        return _Search(lengths, ridged, search.remaining - finishing, search.steps + 1)

    crowding = jnp.maximum(jnp.abs(matrix) @ alone / alone, 1)
    lengths = jnp.maximum(alone * crowding ** (-alpha / (1 + alpha)), least)
    start = _Search(lengths, jnp.array(True), jnp.array(_LAST_STEPS), jnp.array(0))
    end = lax.while_loop(
        lambda x: (x.remaining > 0) & (x.steps < _MAX_STEPS), step, start
    )
    # The ridge carries much of a cancelled task's demand, and next to none otherwise.
    all_cancel = end.ridged & jnp.all((carried(end.lengths)[0] > ridge**0.5) | ~present)
    return jnp.where(present & ~all_cancel, end.lengths, 0)
