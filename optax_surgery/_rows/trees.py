"""Puts flat results back into trees like the user's."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.paths import PyTree
from optax_surgery._rows.factored.leaf import Factored


def is_factored_leaf(node: Any) -> bool:
    return isinstance(node, Factored)


def refill_grads(grads: PyTree, leaves: Iterable[Any]) -> PyTree:
    """A tree like `grads` that holds `leaves`, one for each parameter."""
    structure = jax.tree.structure(grads, is_leaf=is_factored_leaf)
    return jax.tree.unflatten(structure, leaves)


def as_update(vector: Sequence[jax.Array], grads: PyTree, params: PyTree) -> PyTree:
    """`vector` with the structure and dtypes of `grads`, sharded like `params`."""
    leaves = jax.tree.leaves(grads, is_leaf=is_factored_leaf)
    for part, leaf in zip(vector, leaves, strict=True):
        if part.shape != leaf.shape[1:]:
            raise ValueError(
                f"The wrapped transformation turned gradients of shape {leaf.shape} "
                f"into an update of shape {part.shape}. Start it with an aggregator."
            )
    vector = [
        part.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        for part, leaf in zip(vector, leaves)
    ]
    if params is not None:
        vector = [
            meshes.place_like(part, param) if isinstance(param, jax.Array) else part
            for part, param in zip(vector, jax.tree.leaves(params))
        ]
    return refill_grads(grads, vector)


def row_like(grads: PyTree) -> PyTree:
    """Zeros shaped like one row, to stand in for `params` when they aren't given."""
    return jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape[1:], leaf.dtype),
        grads,
        is_leaf=is_factored_leaf,
    )
