"""Numbers that may not fit their dtype, held as a value and a scale.

A sum of squares overflows or underflows long before its vector does. So such a vector
is first taken times a *multiplier*, a power of two that costs no digits, and the result
is returned with its *scale*, which is one over that. A square is then 0 only for a zero
vector, and not finite only for one that holds a NaN or an infinity.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import as_multiplier, inverse_scale, saturate


class Scaled(NamedTuple):
    """Stands for `value * scale`.

    For products between rows, each row has a scale: entry (i, j) of a Gram matrix
    stands for `value[i, j] * scale[i] * scale[j]`.
    """

    value: Any
    scale: jax.Array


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

    def multipliers(self, squares: jax.Array) -> jax.Array:
        outside = jnp.where(squares <= self.least, self.grow, self.shrink)
        return jnp.where(self.holds(squares), 1, outside).astype(squares.dtype)


_FLOAT32 = _Range(2.0**-64, 2.0**100, 2.0**72, 2.0**-80)
_FLOAT64 = _Range(*(x**8 for x in _FLOAT32))


def inverse(scale: jax.Array) -> jax.Array:
    """Turns a power of two from a scale into a multiplier, or back."""
    return 1 / lax.stop_gradient(scale)


@jax.jit
def unscaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x * scale`, in which what is finite stays so."""
    if jnp.iscomplexobj(x):
        return lax.complex(unscaled(x.real, scale), unscaled(x.imag, scale))
    product = x * as_multiplier(scale, x.dtype)
    return jnp.where(jnp.isfinite(x), saturate(product), product)


def in_range(
    multiply: Callable[[jax.Array | None], Any],
    squares: Callable[[Any], jax.Array],
    peaks: Callable[[], jax.Array] | None = None,
    *,
    always: bool = False,
) -> Scaled:
    """Multiplies vectors as they are, and again, rescaled, if that left the range.

    Args:
      multiply: Takes a multiplier for each vector, or None for 1. XLA reserves memory
        for the second try even when it isn't run, so this must not copy the vectors.
      squares: Picks the squared norms out of the products.
      peaks: Gives the size of each vector's largest entry, which is then brought close
        to 1. It costs a pass, so is for squares that can't tell which way to scale.
      always: Multiply twice in any case, with no branch.
    """
    products = multiply(None)
    first = squares(products)
    # With peaks, float64 squares may be sums of float32 ones.
    safe = _FLOAT32 if peaks else _range(first)

    def again() -> Scaled:
        multipliers = inverse_scale(peaks()) if peaks else _multipliers_from(first)
        # Without the barrier, a GPU may run a branch as simple as this at every step.
        products = multiply(lax.optimization_barrier(multipliers))
        return Scaled(products, inverse(multipliers))

    def as_is() -> Scaled:
        return Scaled(products, jnp.ones_like(first))

    return again() if always else lax.cond(safe.holds(first).all(), as_is, again)


def in_range_without_branch(squares: Callable[[jax.Array | None], jax.Array]) -> Scaled:
    """Takes squared norms at all three scales, and picks one.

    An accelerator gets all three from one pass, as in Blue's algorithm (1978).
    """
    first = squares(None)
    safe = _range(first)
    needed = safe.multipliers(first)
    grown = squares(jnp.array(safe.grow, first.dtype))
    shrunk = squares(jnp.array(safe.shrink, first.dtype))
    chosen = jnp.where(needed == 1, first, jnp.where(needed > 1, grown, shrunk))
    return Scaled(chosen, inverse(needed))


@jax.jit
def sum_grams(terms: Scaled) -> Scaled:
    """Adds up Gram matrices along axis 0, each with scales of its own."""
    squares = lax.stop_gradient(jnp.diagonal(terms.value, 0, -2, -1))
    lengths = jnp.where(squares > 0, jnp.sqrt(squares) * terms.scale, 0)
    multipliers = inverse_scale(lengths.max(axis=0))
    ratios = jnp.where(lengths > 0, multipliers[None] * terms.scale, 1)
    total = (terms.value * ratios[:, :, None] * ratios[:, None, :]).sum(axis=0)
    return Scaled(total, inverse(multipliers))


def _multipliers_from(squares: jax.Array) -> jax.Array:
    """Brings a vector close to 1 if its square allows, which suits derivatives too."""
    squares = lax.stop_gradient(squares)
    known = (squares > 0) & jnp.isfinite(squares)
    otherwise = _range(squares).multipliers(squares)
    return jnp.where(known, inverse_scale(jnp.sqrt(squares)), otherwise)


def _range(squares: jax.Array) -> _Range:
    return _FLOAT64 if squares.dtype == jnp.float64 else _FLOAT32
