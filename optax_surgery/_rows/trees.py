"""Puts flat results back into trees like the user's."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.paths import PyTree, is_fp8
from optax_surgery._rows.named import Named, is_leaf


def refill_grads(grads: PyTree, leaves: Iterable[Any]) -> PyTree:
    """A tree like `grads` that holds `leaves`, one for each parameter."""
    structure = jax.tree.structure(grads, is_leaf=is_leaf)
    return jax.tree.unflatten(structure, leaves)


def as_update(vector: Sequence[jax.Array], grads: PyTree, params: PyTree) -> PyTree:
    """`vector` with the structure and dtypes of `grads`, sharded like `params`."""
    leaves = jax.tree.leaves(grads, is_leaf=is_leaf)
    for part, leaf in zip(vector, leaves, strict=True):
        if part.shape != leaf.shape[1:]:
            raise ValueError(
                f"The wrapped transformation turned gradients of shape {leaf.shape} "
                f"into an update of shape {part.shape}. Start it with an aggregator."
            )
    dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves)
    vector = [part.astype(dtype) for part, dtype in zip(vector, dtypes)]
    if params is not None:
        _check_scales(leaves[0], grads)
        vector = [
            meshes.place_like(part, param) if isinstance(param, jax.Array) else part
            for part, param in zip(vector, jax.tree.leaves(params))
        ]
    return refill_grads(grads, vector)


def _check_scales(leaf: Any, grads: PyTree) -> None:
    """`TrainState` gives the optimizer the rest of the tree, and copies the scales."""
    if isinstance(leaf, Named) and leaf.label.is_beside_scales and not is_fp8(grads):
        raise TypeError(
            "These gradients have rows of the scales of Flax's fp8 layers, which "
            "TrainState.apply_gradients would copy into the parameters. Call "
            "surgery.apply_gradients(state, grads), which takes their largest."
        )


def row_like(grads: PyTree) -> PyTree:
    """Zeros shaped like one row, to stand in for `params` when they aren't given."""
    leaves = jax.tree.leaves(grads, is_leaf=is_leaf)
    return refill_grads(grads, [jnp.zeros(x.shape[1:], x.dtype) for x in leaves])
