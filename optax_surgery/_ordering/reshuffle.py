"""Random reshuffling, behind the interface of the other orderings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery import _keys
from optax_surgery._ordering import lift
from optax_surgery._ordering.state import MIDDLE, OrderingState, record, shuffled
from optax_surgery._stacked.stored import StoredRows


@_keys.keyed_state
class ReshuffleMemory(NamedTuple):
    key: jax.Array

    def next_epoch(self) -> "ReshuffleMemory":
        return ReshuffleMemory(_keys.advance(self.key)[0])

    def next_order(self, order: jax.Array, marks: jax.Array) -> jax.Array:
        return shuffled(_keys.advance(self.key)[1], order.shape)

    def like_params(self) -> None:
        return None


def reshuffle(
    num_examples: int, *, key: _keys.Key = 0
) -> optax.GradientTransformationExtraArgs:
    """Returns the batch's mean, and draws a new random order for each epoch.

    The baseline for `grab`, with the same first order for the same `key`.
    """

    shape = (lift.example_count(num_examples),)
    return lift.ordering(
        shape, key, None, lambda _: ReshuffleMemory(_keys.data(key)), _step
    )


@jax.jit
def _step(rows: StoredRows, state: OrderingState) -> Any:
    marks = jnp.full((1, rows.count), MIDDLE, jnp.int8)
    return rows.mean(), record(state, marks, lift.live_first(rows)[1], state.memory)
