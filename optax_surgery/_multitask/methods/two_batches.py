"""Weights on the simplex, learned from the products of two batches' rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import (
    as_multiplier,
    divide,
    inverse_scale,
    mean_weights,
    nan_where,
)
from optax_surgery._core.paths import PyTree
from optax_surgery._core.scaling import Scaled
from optax_surgery._core.task_record import Record
from optax_surgery._core.tasks import TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method


class TwoBatchState(NamedTuple):
    task_weights: jax.Array
    learned_weights: jax.Array
    tasks: Record = None


class Learned(NamedTuple):
    learned: jax.Array
    applied: jax.Array
    products: jax.Array  # not finite if a row isn't


def on_simplex(x: jax.Array, live: jax.Array) -> jax.Array:
    """An entry more than 1 under the largest gets 0, however far under it is."""
    top = jnp.where(live.any(), x.max(where=live, initial=-jnp.inf), 0)
    below = jnp.where(live, jnp.maximum(x - top, -2), -2)
    return jnp.where(live, optax.projections.projection_simplex(below), 0)


def cross(call: Call, weights: jax.Array) -> Scaled:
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
    multiplier = inverse_scale(jnp.where(norm == 0, 1, norm))
    products = call.rows.inner([x * as_multiplier(multiplier, x.dtype) for x in vector])
    return Scaled(jnp.where(call.live, products, 0), 1 / multiplier)


def on_two_batches(
    task_set: TaskSet, step: Callable[[Call, jax.Array], Learned]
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
        weights = nan_where(~finite, applied)
        learned = jnp.where(live & finite, share * learned, old)
        return Weights(weights), TwoBatchState(weights, learned)

    return Method.from_weights(init, weigh, task_set, is_paired=True).as_aggregator()
