"""SDMGrad: unbiased weights that stay near a preferred direction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, preferences
from optax_surgery._core.chunks import map_each
from optax_surgery._core.numerics import divide, mean, saturate
from optax_surgery._core.tasks import NumTasks
from optax_surgery._multitask.call import Call
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.methods.two_batches import (
    Learned,
    cross,
    on_simplex,
    on_two_batches,
)

# Far past the point where a step ends at a corner of the simplex.
_LARGEST_PRODUCT = 1e12


def sdmgrad(
    num_tasks: NumTasks,
    *,
    preference: arguments.PerTask | None = None,
    pull: arguments.Scalar = 0.3,
    step_size: arguments.Scalar = 10.0,
    momentum: arguments.Scalar = 0.5,
    iterations: int = 20,
) -> Aggregator:
    """SDMGrad: `modo`, pulled towards a preferred direction. Needs `other_grads=`.

    A is `J1 J2'` over the squared mean of the roots of its diagonal. Each call takes
    `iterations` projected steps with momentum on `A (w + pull * p)`, from the last w.
    The weights `(w + pull * p) / (1 + pull)` are applied as in `modo`, where the paper
    uses a third batch. If no task's two rows have a positive product, w stays as it is.
    A takes a pass over both batches for each task.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      preference: Non-negative weights p, used as given. The default is the mean.
      pull: The paper's lambda. 0 aims at `mgda`'s weights.
      step_size: Of each inner step. The default is TorchJD's, and is so large that w
        often jumps between starts of the simplex, and rounding decides where it ends.
      momentum: Of the inner steps. It starts from 0 at each call.
      iterations: How many inner steps to take.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Xiao, Ban and Ji, Direction-oriented Multi-objective Learning, 2023.
      https://arxiv.org/abs/2305.18409
    """
    task_set, preference = preferences.read(num_tasks, preference)
    arguments.number("pull", pull, minimum=0)
    arguments.number("step_size", step_size, minimum=0)
    momentum = arguments.decay_rate("momentum", momentum, below=1)
    options = (
        preference,
        pull,
        step_size,
        momentum,
        arguments.integer("iterations", iterations),
    )

    def step(call: Call, weights: jax.Array) -> Learned:
        basis = jnp.eye(call.rows.count, dtype=call.rows.dtype)
        columns, scales = map_each(lambda x: cross(call, x), basis, 1)
        return _iterate(weights, columns.T, scales, call.live, *options)

    return on_two_batches(task_set, step)


@jax.jit(static_argnums=8)
def _iterate(
    weights: jax.Array,
    products: jax.Array,
    scales: jax.Array,
    live: jax.Array,
    preference: jax.Array | None,
    pull: jax.Array,
    step_size: jax.Array,
    momentum: jax.Array,
    iterations: int,
) -> Learned:
    own = jnp.diag(products)
    roots = jnp.sqrt(jnp.where(own > 0, own, 1)) * jnp.sqrt(scales)
    typical = mean(jnp.where(own > 0, roots, 0), live)
    multiplier = lax.stop_gradient(
        jnp.where(typical > 0, 1 / jnp.where(typical > 0, typical, 1), 0)
    )
    matrix = saturate(products * multiplier) * saturate(scales * multiplier)[None, :]
    matrix = divide(
        jnp.clip(matrix, -_LARGEST_PRODUCT, _LARGEST_PRODUCT),
        (typical * multiplier) ** 2,
    )
    offset = pull * preferences.weights(preference, live, weights.dtype)

    def step(_: Any, carry: Any) -> Any:
        weights, velocity = carry
        slope = jnp.matmul(matrix, weights + offset, precision="highest")
        velocity = (momentum * velocity + slope).astype(weights.dtype)
        return on_simplex(weights - step_size * velocity, live), velocity

    weights = lax.fori_loop(0, iterations, step, (weights, jnp.zeros_like(weights)))[0]
    return Learned(weights, (weights + offset) / (1 + pull), products)
