"""The weights that a backward pass can carry as they are."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import inverse_scale


class WeightRange(NamedTuple):
    """Bounds on the sum of the weights' sizes.

    Other weights are brought close to 1 for the pass, and its result is scaled back.
    That is exact unless a backward rule isn't linear, so a model that can have no such
    rule keeps the default, and loses no digits.
    """

    least: float = 1.0
    most: float = 1.0

    @classmethod
    def of(cls, dtypes: Iterable[jnp.dtype]) -> "WeightRange":
        """Half of the narrowest range of exponents; the gradients need the rest."""
        ranges = [jnp.finfo(x) for x in dtypes]
        return cls(
            max(float(x.tiny) for x in ranges) ** 0.5,
            min(float(x.max) for x in ranges) ** 0.5,
        )

    def holds(self, weights: jax.Array) -> jax.Array:
        size = _size(weights)
        return (size >= self.least) & (size <= self.most)

    def multiplier(self, weights: jax.Array) -> jax.Array:
        """The power of two to take the weights times."""
        size = _size(weights)
        return jnp.where(self.holds(weights) | (size == 0), 1, inverse_scale(size))


def _size(weights: jax.Array) -> jax.Array:
    return jnp.abs(lax.stop_gradient(weights)).sum()
