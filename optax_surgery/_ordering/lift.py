"""Turns a rule that marks examples into an aggregator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_surgery import _arguments, _keys
from optax_surgery._ordering import state as ordering_state
from optax_surgery._ordering.state import Memory, OrderingState
from optax_surgery._paths import PyTree
from optax_surgery._stacked.reading import read_rows
from optax_surgery._stacked.rows import Vector
from optax_surgery._stacked.stored import StoredRows
from optax_surgery._stacked.trees import as_update


def ordering(
    shape: tuple[int, ...],
    key: _keys.Key,
    initial_order: Any,
    init_memory: Callable[[PyTree], Memory],
    step: Callable[[StoredRows, OrderingState], tuple[Vector, OrderingState]],
) -> optax.GradientTransformationExtraArgs:
    """An aggregator from `step(rows, state) -> (the batch's mean, state)`."""
    _keys.check(key)
    if initial_order is not None:
        initial_order = ordering_state.check_order(
            "initial_order", initial_order, shape
        )

    def init(params: PyTree) -> OrderingState:
        return ordering_state.start(shape, key, initial_order, init_memory(params))

    def update(
        updates: PyTree,
        state: OrderingState,
        params: PyTree = None,
        *,
        row_mask: Any = None,
        **extra_args: Any,
    ) -> tuple[PyTree, OrderingState]:
        if params is None:
            params = state.memory.like_params()
        rows = read_rows(updates, params, row_mask=row_mask)
        mean, state = step(rows.stored(), state)
        return as_update(mean, updates, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def example_count(num_examples: int) -> int:
    count = _arguments.integer("num_examples", num_examples)
    if count > 2**30:
        raise ValueError(
            f"num_examples must be at most 2**30, got {count}. Order groups of "
            "examples instead, a group to a row."
        )
    return count


def live_first(rows: StoredRows, workers: int = 1) -> tuple[jax.Array, jax.Array]:
    """Each worker's row indices with the live ones first, and how many are live."""
    indices = jnp.arange(rows.count, dtype=jnp.int32).reshape(workers, -1)
    live = rows.live.reshape(workers, -1)
    if rows.mask is not None:
        indices = jnp.take_along_axis(indices, jnp.argsort(~live, axis=1), axis=1)
    return indices, live.sum(axis=1, dtype=jnp.int32)
