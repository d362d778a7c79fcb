"""Aligned-MTL: combining gradients after making them orthogonal and equally long."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery import _arguments
from optax_surgery._multitask import lift, solvers
from optax_surgery._numerics import divide
from optax_surgery._stacked.geometry import Geometry


def aligned_mtl(
    num_tasks: int,
    *,
    preference: _arguments.PerTask | None = None,
    scale_mode: str = "min",
) -> lift.Aggregator:
    """Sets all singular values of the Jacobian to one value s, then combines its rows.

    `J = A diag(sigma) B'` becomes `s A B'`. Identical gradients g give g; LibMTL sums
    instead, for `num_tasks` times this. The update jumps where the rank changes. The
    authors' code reads the rank off the Gram matrix in float32, and so drops a task
    whose gradient is a few thousand times smaller than another's; this keeps such a
    task as float64 would.

    Args:
      num_tasks: The number of rows.
      preference: Non-negative weights, used as given. The default is the mean.
      scale_mode: s is the `"min"`, the lower `"median"` or the root mean square
        (`"rmse"`) of the singular values that aren't zero.

    References:
      Senushkin et al., Independent Component Alignment for Multi-Task Learning, 2023.
    """
    _arguments.choice("scale_mode", scale_mode, ("min", "median", "rmse"))
    checked = lift.check_preference(num_tasks, preference)
    weigh = functools.partial(_weigh, preference=checked, scale_mode=scale_mode)
    return lift.stateless(num_tasks, weigh)


@jax.jit(static_argnames="scale_mode")
def _weigh(tasks: Geometry, preference: jax.Array | None, scale_mode: str) -> jax.Array:
    values, vectors = solvers.spectrum(tasks.cosines)
    roots, vectors = jnp.sqrt(values[::-1]), vectors[:, ::-1]
    # Long rows first, and a QR step, keep the small singular values accurate.
    order = jnp.argsort(-tasks.relative_norms)
    coordinates = (tasks.relative_norms[:, None] * vectors * roots[None, :])[order]
    turn, triangle = jnp.linalg.qr(coordinates.T)
    left, sigma, right = jnp.linalg.svd(triangle.T, full_matrices=False)

    cutoff = jnp.sqrt(tasks.num_live * np.finfo(np.float64).eps) * sigma[0]
    kept = (roots > 0) & (sigma > cutoff)
    along = jnp.where(kept, lift.preferred(tasks, preference)[order] @ left, 0)
    update = _common_value(sigma, kept, scale_mode) * (turn @ (along @ right))
    return tasks.to_weights(vectors @ divide(update, roots))


def _common_value(sigma: jax.Array, kept: jax.Array, scale_mode: str) -> jax.Array:
    rank = kept.sum()
    if scale_mode == "rmse":
        return jnp.sqrt(divide(jnp.sum(sigma**2, where=kept), rank))
    return sigma[rank - 1 if scale_mode == "min" else rank // 2]
