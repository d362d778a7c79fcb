"""MoDo and SDMGrad: weights that sum to 1, from the products of two batches' rows.

Those are free of the bias that one noisy batch gives MGDA's weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, numerics, preferences
from optax_surgery._core.chunks import map_each
from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import as_multiplier, divide, mean_weights, saturate
from optax_surgery._core.paths import PyTree
from optax_surgery._core.scaling import Scaled
from optax_surgery._core.task_record import Record
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method

# Far past the point where a step ends with all the weight on one task.
_LARGEST_PRODUCT = 1e12


class TwoBatchState(NamedTuple):
    task_weights: jax.Array
    learned_weights: jax.Array
    tasks: Record = None


class _Learned(NamedTuple):
    learned: jax.Array
    applied: jax.Array
    products: jax.Array  # not finite if a row isn't


def modo(
    num_tasks: NumTasks,
    *,
    step_size: arguments.Scalar = 0.1,
    penalty: arguments.Scalar = 0.1,
) -> Aggregator:
    """MoDo: MGDA for noisy gradients, from two batches. Needs `other_grads=`.

    It takes one step towards `mgda`'s weights at each call. With J1 the rows and J2
    `other_grads`, the same tasks' rows from an independent batch, w steps by
    `-step_size * (J1 J2' w + penalty * w)`, and then moves to the nearest weights that
    are non-negative and sum to 1. The update is the mean of `J1' w` and `J2' w`, where
    the paper uses a third batch.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      step_size: In units of one over a squared gradient, so retune it when the
        gradients' scale changes.
      penalty: Draws the weights towards the mean's.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Chen et al., Three-Way Trade-Off in Multi-Objective Learning, 2023.
      https://arxiv.org/abs/2305.20057
    """
    arguments.number("step_size", step_size, minimum=0)
    arguments.number("penalty", penalty, minimum=0)

    def step(call: Call, weights: jax.Array) -> _Learned:
        products, scale = _cross(call, weights)
        return _modo_step(weights, products, scale, call.live, step_size, penalty)

    return _on_two_batches(TaskSet.of(num_tasks), step)


@jax.jit
def _modo_step(
    weights: jax.Array,
    products: jax.Array,
    scale: jax.Array,
    live: jax.Array,
    step_size: jax.Array,
    penalty: jax.Array,
) -> _Learned:
    # The projection ignores a common shift, and without it the product may overflow.
    excess = jnp.where(live, products - products.min(where=live, initial=jnp.inf), 0)
    move = saturate(saturate(step_size * scale) * saturate(excess))
    weights = _on_simplex(weights * (1 - step_size * penalty) - move, live)
    return _Learned(weights, weights, products)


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

    It keeps weights w, which are non-negative and sum to 1. A holds the inner products
    between the two batches' rows, `J1 J2'`, divided by a typical squared norm (the
    squared mean of the roots of its diagonal). Each call improves the last w by
    `iterations` steps of gradient descent with momentum, against `A (w + pull * p)`.
    The weights `(w + pull * p) / (1 + pull)` are applied as in `modo`, where the paper
    uses a third batch. If no task's two rows have a positive product, w stays as it is.
    Finding A takes a pass over both batches for each task.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      preference: Non-negative weights p, used as given. The default is the mean.
      pull: The paper's lambda. 0 aims at `mgda`'s weights.
      step_size: Of each inner step. One that is too long for A's curvature is
        shortened, so that w settles; the paper's would jump to and fro.
      momentum: Of the inner steps, whose velocity is reset at each call.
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
    iterations = arguments.integer("iterations", iterations)
    options = preference, pull, step_size, momentum, iterations

    def step(call: Call, weights: jax.Array) -> _Learned:
        basis = jnp.eye(call.rows.count, dtype=call.rows.dtype)
        columns, scales = map_each(lambda x: _cross(call, x), basis, 1)
        return _sdmgrad_steps(weights, columns.T, scales, call.live, *options)

    return _on_two_batches(task_set, step)


@jax.jit(static_argnums=8)
def _sdmgrad_steps(
    weights: jax.Array,
    products: jax.Array,
    scales: jax.Array,
    live: jax.Array,
    preference: jax.Array | None,
    pull: jax.Array,
    step_size: jax.Array,
    momentum: jax.Array,
    iterations: int,
) -> _Learned:
    own = jnp.diag(products)
    roots = jnp.sqrt(jnp.where(own > 0, own, 1)) * jnp.sqrt(scales)
    typical = numerics.mean(jnp.where(own > 0, roots, 0), live)
    multiplier = lax.stop_gradient(divide(1, jnp.where(typical > 0, typical, 0)))
    matrix = saturate(products * multiplier) * saturate(scales * multiplier)[None, :]
    matrix = jnp.clip(matrix, -_LARGEST_PRODUCT, _LARGEST_PRODUCT)
    matrix = divide(matrix, (typical * multiplier) ** 2)
    offset = pull * preferences.weights(preference, live, weights.dtype)

    def step(_: Any, carry: Any) -> Any:
        weights, slope, velocity = carry
        velocity = (momentum * velocity + slope).astype(weights.dtype)
        move = _on_simplex(weights - step_size * velocity, live) - weights
        bend = jnp.matmul(matrix, move, precision="highest")
        squared = jnp.maximum(jnp.sum(move**2), numerics.epsilon(move) ** 2)
        # Steps with momentum diverge once this is over 2.
        excess = step_size * jnp.sum(move * bend) / squared / (1 + momentum)
        part = (1 / jnp.maximum(excess, 1)).astype(weights.dtype)
        return weights + part * move, slope + part * bend, velocity

    slope = jnp.matmul(matrix, weights + offset, precision="highest")
    start = weights, slope, jnp.zeros_like(weights)
    weights = lax.fori_loop(0, iterations, step, start)[0]
    return _Learned(weights, (weights + offset) / (1 + pull), products)


def _on_simplex(x: jax.Array, live: jax.Array) -> jax.Array:
    """An entry more than 1 under the largest gets 0, however far under it is."""
    top = jnp.where(live.any(), x.max(where=live, initial=-jnp.inf), 0)
    below = jnp.where(live, jnp.maximum(x - top, -2), -2)
    # Not Optax's projection, whose derivative multiplies at the default precision.
    counts = jnp.arange(1, len(x) + 1, dtype=below.dtype)
    level = jnp.max((jnp.cumsum(-jnp.sort(-below)) - 1) / counts)
    return jnp.where(live & (below > level), below - level, 0)


def _cross(call: Call, weights: jax.Array) -> Scaled:
    """`rows @ other_rows.T @ weights`."""
    if call.other_rows is None:
        raise TypeError(
            "This aggregator needs the same tasks' gradients on a second, independent "
            "batch: call tx.update(grads, state, params, other_grads=others), or "
            "surgery.apply_gradients(state, grads, other_grads=others) for a "
            "TrainState."
        )
    vector = call.other_rows.combine(weights)
    (norm,) = vector_norms([lax.stop_gradient(vector)], 0)
    multiplier = numerics.inverse_scale(jnp.where(norm == 0, 1, norm))
    products = call.rows.inner([x * as_multiplier(multiplier, x.dtype) for x in vector])
    return Scaled(jnp.where(call.live, products, 0), 1 / multiplier)


def _on_two_batches(
    task_set: TaskSet, step: Callable[[Call, jax.Array], _Learned]
) -> Aggregator:
    def init(params: PyTree) -> TwoBatchState:
        zeros = jnp.zeros(task_set.count, lift.state_dtype(params))
        return TwoBatchState(zeros, zeros + 1 / task_set.count)

    def weigh(call: Call, state: TwoBatchState) -> Any:
        # The live tasks share out the weight that they have; the rest keep theirs.
        old, live = state.learned_weights, call.live
        share = jnp.sum(old, where=live)
        start = divide(jnp.where(live, old, 0), share, mean_weights(live, old.dtype))
        learned, applied, products = step(call, start.astype(call.rows.dtype))
        finite = jnp.isfinite(products).all()
        weights = numerics.nan_where(~finite, applied)
        learned = jnp.where(live & finite, share * learned, old)
        return Weights(weights), TwoBatchState(weights, learned)

    return Method.from_weights(init, weigh, task_set, is_paired=True).as_aggregator()
