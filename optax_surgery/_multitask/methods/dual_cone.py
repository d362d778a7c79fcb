"""Projections on the cone of directions that conflict with no task."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, preferences
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.solvers import active_set
from optax_surgery._rows.geometry import Geometry

# Each projection holds a [tasks, tasks] matrix; this bounds those in flight.
_MATRIX_ELEMENTS = 2**20


def upgrad(
    num_tasks: NumTasks, *, preference: arguments.PerTask | None = None
) -> Aggregator:
    """UPGrad: moves each gradient just enough to conflict with no task, then averages.

    With P the projection on the cone `{x : g_j . x >= 0 for all j}`,
    `d = sum_i p_i P(g_i)` conflicts with no task. TorchJD adds a ridge and skips the
    projection for small gradients; this does neither.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      preference: Non-negative weights p, used as given. The default is the mean.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Quinton and Rey, Jacobian Descent for Multi-Objective Optimization, 2024.
      https://arxiv.org/abs/2406.16232
    """
    return lift.with_preference(num_tasks, _project_each, preference)


@jax.jit
def _project_each(tasks: Geometry, preference: jax.Array | None) -> jax.Array:
    weights = preferences.weights(preference, tasks.live, tasks.dtype)
    added = lax.map(
        lambda unit: active_set.project_on_cone(tasks.cosines, unit),
        jnp.eye(len(weights), dtype=weights.dtype),
        batch_size=_batch_size(len(weights)),
    )
    return weights + tasks.to_weights((weights * tasks.relative_norms) @ added)


def dualproj(
    num_tasks: NumTasks, *, preference: arguments.PerTask | None = None
) -> Aggregator:
    """DualProj: the update nearest to the mean gradient that conflicts with no task.

    With P the projection on the cone `{x : g_j . x >= 0 for all j}`,
    `d = P(sum_i p_i g_i)` conflicts with no task. TorchJD adds a ridge and skips the
    projection for small gradients; this does neither.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      preference: Non-negative weights p, used as given. The default is the mean.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Lopez-Paz and Ranzato, Gradient Episodic Memory for Continual Learning, 2017.
      https://arxiv.org/abs/1706.08840
    """
    return lift.with_preference(num_tasks, _project_sum, preference)


@jax.jit
def _project_sum(tasks: Geometry, preference: jax.Array | None) -> jax.Array:
    weights = preferences.weights(preference, tasks.live, tasks.dtype)
    added = active_set.project_on_cone(tasks.cosines, weights * tasks.relative_norms)
    return weights + tasks.to_weights(added)


def _batch_size(num_tasks: int) -> int:
    """A divisor of `num_tasks`: a remainder would compile the solver twice."""
    most = max(_MATRIX_ELEMENTS // num_tasks**2, 1)
    return max(k for k in range(1, min(most, num_tasks) + 1) if num_tasks % k == 0)
