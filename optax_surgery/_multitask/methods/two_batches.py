"""Weights on the simplex, learned from the products of two batches' rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery._core.numerics import divide, mean_weights, nan_where
from optax_surgery._core.paths import PyTree
from optax_surgery._core.tasks import TaskSet
from optax_surgery._multitask import lift
from optax_surgery._rows.paired import PairedRows


class TwoBatchState(NamedTuple):
    task_weights: jax.Array
    learned_weights: jax.Array


class Learned(NamedTuple):
    learned: jax.Array
    applied: jax.Array
    products: jax.Array  # not finite if a row isn't


def on_simplex(x: jax.Array, live: jax.Array) -> jax.Array:
    """An entry more than 1 under the largest gets 0, however far under it is."""
    top = jnp.where(live.any(), x.max(where=live, initial=-jnp.inf), 0)
    below = jnp.where(live, jnp.maximum(x - top, -2), -2)
    return jnp.where(live, optax.projections.projection_simplex(below), 0)


def on_two_batches(
    task_set: TaskSet, step: Callable[[PairedRows, jax.Array], Learned]
) -> lift.Aggregator:
    def init(params: PyTree) -> TwoBatchState:
        zeros = jnp.zeros(task_set.count, lift.state_dtype(params))
        return TwoBatchState(zeros, zeros + 1 / task_set.count)

    def weigh(rows: Any, state: TwoBatchState, _: lift.ExtraArgs) -> Any:
        # The live tasks share out the weight that they have; the rest keep theirs.
        old, live = state.learned_weights, rows.live
        share = jnp.sum(old, where=live)
        start = divide(jnp.where(live, old, 0), share, mean_weights(live, old.dtype))
        learned, applied, products = step(rows, start.astype(rows.dtype))
        finite = jnp.isfinite(products).all()
        weights = nan_where(~finite, applied)
        learned = jnp.where(live & finite, share * learned, old)
        return lift.Weights(weights), TwoBatchState(weights, learned)

    paired = dataclasses.replace(task_set, paired=True)
    return lift.aggregator(init, lift.Stages.from_weights(paired, weigh))
