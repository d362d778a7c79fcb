"""Keeps `jax.tree.map` from doing to a leaf's factors what is meant for its rows.

Factors must be arrays in a pytree, to cross `jit`. Beside them goes a seal, whose dtype
JAX refuses arithmetic on. A random key's is one, and JAX's error quotes its tag.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp


def new_seal(rows: int) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((rows, 1), jnp.uint32), impl=_kind())


def is_intact(seal: Any) -> bool:
    return jnp.issubdtype(seal.dtype, jax.dtypes.prng_key) and seal.ndim == 1


@functools.cache
def _kind() -> Any:
    """Made on first use, so that a change to this interface can't stop an import."""
    from jax.extend.random import define_prng_impl

    def no_draws(*_: Any) -> NoReturn:
        raise TypeError("The seal of a factored gradient is no random key.")

    return define_prng_impl(
        key_shape=(1,),
        seed=no_draws,
        split=no_draws,
        random_bits=no_draws,
        fold_in=no_draws,
        name="seal of a factored gradient",
        tag="factored gradient: do this after the aggregator, or call to_dense first",
    )
