"""A stream of random numbers for each leaf, from states that all began with one key."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from optax_surgery._core.paths import describe, names

# The lengths of the raw keys of JAX's generators.
_GENERATORS: dict[tuple[int, ...], str] = {(2,): "threefry2x32", (4,): "rbg"}


def fold_in(state: Any, index: int | jax.Array) -> Any:
    """A state whose random keys are particular to `index`."""

    def fold(keys: jax.Array) -> jax.Array:
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), index)
        return folded.reshape(keys.shape)

    def own(path: KeyPath, x: Any) -> Any:
        if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
            return fold(x)
        if jnp.result_type(x) != "uint32" or jnp.shape(x)[-1:] not in _GENERATORS:
            return x
        if not "".join(names(path)).endswith(("key", "rng")):
            raise TypeError(
                f"per_leaf gives each leaf its own random key, and can't tell whether "
                f"{describe(path)} of the state is one. If it is, keep it under a name "
                'that ends in "key" or "rng". If not, give it another dtype.'
            )
        typed = jax.random.wrap_key_data(x, impl=_GENERATORS[x.shape[-1:]])
        return jax.random.key_data(fold(typed))

    return jax.tree.map_with_path(own, state)
