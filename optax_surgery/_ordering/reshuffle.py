"""Random reshuffling, behind the interface of the other orderings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery._core import prng
from optax_surgery._core.numerics import mean_weights
from optax_surgery._ordering import lift
from optax_surgery._ordering.state import MIDDLE, OrderingState, record
from optax_surgery._rows.rows import Rows


class ReshuffleMemory(NamedTuple):
    key: jax.Array

    def next_epoch(self) -> "ReshuffleMemory":
        return ReshuffleMemory(prng.advance(self.key)[0])


def reshuffle(
    num_examples: int, *, key: prng.Key = 0
) -> optax.GradientTransformationExtraArgs:
    """Random reshuffling: returns the batch's mean, and draws each epoch's order.

    The baseline for `grab`, with the same first order for the same `key`.

    Returns:
      A transformation from a row for each example to the batch's mean gradient.
    """
    shape = (lift.example_count(num_examples),)
    return lift.ordering(
        shape, key, None, lambda _: ReshuffleMemory(prng.data(key)), _step
    )


def _step(rows: Rows, state: OrderingState) -> Any:
    return rows.combine(mean_weights(rows.live, rows.dtype)), _pass(state, rows.live)


@jax.jit
def _pass(state: OrderingState, live: jax.Array) -> OrderingState:
    marks = jnp.full((1, len(live)), MIDDLE, jnp.int8)
    return record(state, marks, live.sum(dtype=jnp.int32)[None], state.memory)
