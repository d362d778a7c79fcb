"""Keeps `jax.tree.map` from doing to a leaf's factors what is meant for its rows.

Factors must be arrays in a pytree, to cross `jit`. Beside them goes a seal, whose dtype
JAX refuses arithmetic on. A random key's is one, and JAX's error quotes its tag.
"""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from optax_surgery._rows.factored.leaf import Factored, Offset


def _no_draws(*_: Any) -> NoReturn:
    raise TypeError("The seal of a factored gradient is no random key.")


_KIND: Any = define_prng_impl(
    key_shape=(1,),
    seed=_no_draws,
    split=_no_draws,
    random_bits=_no_draws,
    fold_in=_no_draws,
    name="seal of a factored gradient",
    tag="factored gradient: do this after the aggregator, or call to_dense first",
)


def sealed(leaf: Factored) -> Factored:
    """What all rows share gets an axis of length 1, so that indexing them shows."""
    seal = jax.random.wrap_key_data(
        jnp.zeros((leaf.shape[0], 1), jnp.uint32), impl=_KIND
    )
    offsets = tuple(Offset(amounts, vector[None]) for amounts, vector in leaf.offsets)
    return dataclasses.replace(leaf, offsets=offsets, seal=seal)


def unsealed(leaf: Factored, where: str) -> Factored:
    seal: Any = leaf.seal
    is_whole = jnp.issubdtype(seal.dtype, jax.dtypes.prng_key) and seal.ndim == 1
    if not is_whole or any(
        x.vector.shape != (1, *leaf.row_shape) for x in leaf.offsets
    ):
        raise TypeError(
            f"The factored gradient at {where} has had its factors cast, reshaped or "
            "indexed, which gives a wrong result. Do that after the aggregator, or "
            "call to_dense first."
        )
    offsets = tuple(Offset(amounts, vector[0]) for amounts, vector in leaf.offsets)
    return dataclasses.replace(leaf, offsets=offsets, seal=None)
