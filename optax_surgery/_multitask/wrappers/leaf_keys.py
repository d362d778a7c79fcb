"""A stream of random numbers for each leaf, from states that all began with one key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath

from optax_surgery._core.paths import refill
from optax_surgery._jaxpr import inspection

Index = int | jax.Array

# The lengths of the raw keys of JAX's generators.
_GENERATORS: dict[tuple[int, ...], str] = {(2,): "threefry2x32", (4,): "rbg"}


def fold_in(state: Any, index: Index) -> Any:
    """A state whose attributes named `key` are particular to `index`."""
    return jax.tree.map_with_path(
        lambda path, x: _fold(x, index) if _is_named_key(path, x) else x, state
    )


def apart(first_state: Any, step: Callable[[Any], Any]) -> Callable[[Any, Index], Any]:
    """Gives `own(state, index)`, which changes any other key shared with leaf 0.

    A raw key looks like any pair of uint32 counters, so it is told by whether
    `step(state)` draws from it.
    """
    entries = jax.tree.leaves_with_path(first_state)
    first = [x for _, x in entries]
    unnamed = [i for i, entry in enumerate(entries) if not _is_named_key(*entry)]
    keys = [i for i in unnamed if _is_typed(first[i])]

    def with_leaves(state: Any, changed: dict[int, Any]) -> Any:
        leaves = enumerate(jax.tree.leaves(state))
        return refill(state, [changed.get(i, x) for i, x in leaves])

    if maybe := [i for i in unnamed if _may_be_raw(first[i])]:
        used = inspection.used_as_keys(
            lambda arrays: step(with_leaves(first_state, dict(zip(maybe, arrays)))),
            [jnp.copy(first[i]) for i in maybe],
        )
        keys += [i for i, flag in zip(maybe, used) if flag]

    def own(state: Any, index: Index) -> Any:
        leaves = jax.tree.leaves(state)
        changed = {
            i: jnp.where(
                jnp.all(leaves[i] == first[i]) & (index > 0),
                _fold(leaves[i], index),
                leaves[i],
            )
            for i in keys
        }
        return with_leaves(state, changed)

    return own


def _is_typed(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)


def _may_be_raw(x: Any) -> bool:
    return jnp.result_type(x) == "uint32" and jnp.shape(x)[-1:] in _GENERATORS


def _is_named_key(path: KeyPath, x: Any) -> bool:
    return path[-1:] == (GetAttrKey("key"),) and _may_be_raw(x)


def _fold(keys: jax.Array, index: Index) -> jax.Array:
    """For one key or an array of them, typed or raw."""
    if not _is_typed(keys):
        typed = jax.random.wrap_key_data(keys, impl=_GENERATORS[keys.shape[-1:]])
        return jax.random.key_data(_fold(typed, index))
    folded = jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), index)
    return folded.reshape(keys.shape)
