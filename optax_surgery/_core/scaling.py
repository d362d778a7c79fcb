"""The rescue of sums of squares from overflow and underflow.

Vectors whose squares are out of range are multiplied by a power of two, which costs no
digits. After that a square is 0 only for a zero vector, and not finite only for one
that holds a NaN or an infinity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import normalizer


class _Range(NamedTuple):
    """Sums of squares between `least` and `most` have lost nothing.

    `grow` and `shrink` bring any vector from outside them to a size that squares.
    """

    least: float
    most: float
    grow: float
    shrink: float

    def holds(self, squares: jax.Array) -> jax.Array:
        return (squares > self.least) & (squares < self.most)

    def factors(self, squares: jax.Array) -> jax.Array:
        factors = jnp.where(squares <= self.least, self.grow, self.shrink)
        return jnp.where(self.holds(squares), 1, factors).astype(squares.dtype)


_FLOAT32 = _Range(2.0**-64, 2.0**100, 2.0**72, 2.0**-80)
_FLOAT64 = _Range(*(x**8 for x in _FLOAT32))


class Rescued(NamedTuple):
    """The `products` of some vectors, each taken times its entry of `factors`."""

    products: Any
    factors: jax.Array


def rescued(
    multiply: Callable[[jax.Array | None], Any],
    squares: Callable[[Any], jax.Array],
    peaks: Callable[[], jax.Array] | None = None,
    *,
    always: bool = False,
) -> Rescued:
    """Multiplies vectors as they are, and again, rescaled, if that left the range.

    Args:
      multiply: Takes a factor for each vector, or None for 1. XLA reserves memory for
        the rescue even when it isn't run, so this must not copy the vectors.
      squares: Picks the squared norms out of the products.
      peaks: Gives the size of each vector's largest entry, which is then brought close
        to 1. It costs a pass, so is for squares that can't tell which way to scale.
      always: Multiply twice in any case, with no branch.
    """
    products = multiply(None)
    first = squares(products)
    # With peaks, float64 squares may be sums of float32 ones.
    safe = _FLOAT32 if peaks else _range(first)

    def again() -> Rescued:
        factors = normalizer(peaks()) if peaks else _factors_from(first)
        # Without the barrier, a GPU may run a branch as simple as this at every step.
        return Rescued(multiply(lax.optimization_barrier(factors)), factors)

    def as_is() -> Rescued:
        return Rescued(products, jnp.ones_like(first))

    return again() if always else lax.cond(safe.holds(first).all(), as_is, again)


def rescued_at_once(squares: Callable[[jax.Array | None], jax.Array]) -> Rescued:
    """Takes squared norms at all three scales, with no branch.

    An accelerator gets all three from one pass, as in Blue's algorithm (1978).
    """
    first = squares(None)
    safe = _range(first)
    factors = safe.factors(first)
    grown, shrunk = (
        squares(jnp.array(x, first.dtype)) for x in (safe.grow, safe.shrink)
    )
    chosen = jnp.where(factors == 1, first, jnp.where(factors > 1, grown, shrunk))
    return Rescued(chosen, factors)


@jax.jit
def sum_grams(terms: Rescued) -> Rescued:
    """Adds up Gram matrices along axis 0, each of rows times factors of its own."""
    squares = lax.stop_gradient(jnp.diagonal(terms.products, 0, -2, -1))
    lengths = jnp.where(squares > 0, jnp.sqrt(squares) / terms.factors, 0)
    factors = normalizer(lengths.max(axis=0))
    ratios = jnp.where(lengths > 0, factors[None] / terms.factors, 1)
    total = (terms.products * ratios[:, :, None] * ratios[:, None, :]).sum(axis=0)
    return Rescued(total, factors)


def _factors_from(squares: jax.Array) -> jax.Array:
    """Brings a vector close to 1 if its square allows, which suits derivatives too."""
    squares = lax.stop_gradient(squares)
    known = (squares > 0) & jnp.isfinite(squares)
    return jnp.where(
        known, normalizer(jnp.sqrt(squares)), _range(squares).factors(squares)
    )


def _range(squares: jax.Array) -> _Range:
    return _FLOAT64 if squares.dtype == jnp.float64 else _FLOAT32
