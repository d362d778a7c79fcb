"""Surgery on the shared parameters alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.paths import PyTree, option_per_leaf
from optax_surgery._core.tasks import TaskSet
from optax_surgery._core.transformation import is_empty, transformation
from optax_surgery._multitask import lift
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.trees import (
    as_update,
    is_factored_leaf,
    refill_grads,
    row_like,
)


class SharedOnlyState(NamedTuple):
    inner_state: Any


def shared_only(
    aggregator: lift.Aggregator, shared: PyTree | Callable[[PyTree], PyTree]
) -> lift.Aggregator:
    """Runs `aggregator` on the shared leaves, and sums the rows of every other leaf.

    So a head gets its own task's gradient, and doesn't dilute the cosines.

    Args:
      aggregator: Sees the tree with None in place of the other leaves.
      shared: A tree of bools shaped like `params`, a prefix of one, or a function from
        `params` to either. `shared_mask` can find it.

    Returns:
      An aggregator for the whole tree.

    Examples:
      >>> params = {"trunk": jnp.zeros(()), "head": jnp.zeros(())}
      >>> grads = {"trunk": jnp.array([1.0, -1.0]), "head": jnp.array([1.0, 0.0])}
      >>> tx = surgery.shared_only(surgery.pcgrad(2), {"trunk": True, "head": False})
      >>> jax.tree.map(float, tx.update(grads, tx.init(params), params)[0])
      {'head': 1.0, 'trunk': 0.0}
    """
    inner = arguments.transformation("aggregator", aggregator)
    own = lift.stages_of(inner)

    def shared_part(tree: PyTree, flags: list[bool]) -> PyTree:
        leaves = jax.tree.leaves(tree, is_leaf=is_factored_leaf)
        kept = [x if flag else None for x, flag in zip(leaves, flags)]
        return refill_grads(tree, kept)

    def find(params: PyTree) -> list[bool]:
        flags = option_per_leaf("shared", shared, params, bool)
        if not any(flags):
            raise ValueError(
                "shared is False for every leaf, which leaves the aggregator nothing. "
                "Mark the parameters that all tasks use as True. shared_mask finds "
                "none if a task skips the trunk, or if a metric was taken for a task."
            )
        return flags

    def init(params: PyTree) -> SharedOnlyState:
        state = inner.init(
            params if is_empty(params) else shared_part(params, find(params))
        )
        lift.warn_of_optimizer(state, "shared_only", "the other leaves")
        return SharedOnlyState(state)

    def update(
        updates: PyTree,
        state: SharedOnlyState,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, SharedOnlyState]:
        task_set = own.task_set if own else None
        if not own and extra_args.get("other_grads") is not None:
            task_set = TaskSet(read_rows(updates, params).count, paired=True)
        rows = read_rows(updates, params, extra_args, task_set=task_set)
        flags = find(row_like(updates) if params is None else params)
        if own:
            subset = rows.subset([i for i, flag in enumerate(flags) if flag])
            operated, inner_state = own.run(subset, state.inner_state, extra_args)
        else:
            if (others := extra_args.get("other_grads")) is not None:
                extra_args["other_grads"] = shared_part(others, flags)
            operated, inner_state = inner.update(
                shared_part(updates, flags),
                state.inner_state,
                shared_part(params, flags),
                **extra_args,
            )
        parts = iter(jax.tree.leaves(operated))
        private = rows.subset([i for i, flag in enumerate(flags) if not flag])
        sums = iter(private.combine(jnp.ones(rows.count)))
        vector = [next(parts if flag else sums) for flag in flags]
        return as_update(vector, updates, params), SharedOnlyState(inner_state)

    return transformation(init, update)
