"""Small numerical helpers that keep results finite and independent of scale."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def promoting(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets `fn` widen narrow numbers, as it means to, under strict dtype promotion."""

    @functools.wraps(fn)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.numpy_dtype_promotion("standard"):
            return fn(*args, **kwargs)

    return wrapped


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of running sums: `dtype`, but at least float32."""
    if jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32:
        return jax.dtypes.canonicalize_dtype(dtype)
    return jnp.dtype(jnp.float32)


def widen(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(wide(x.dtype))


def real_dtype(leaves: Iterable[Any]) -> jnp.dtype:
    """The dtype of inner products between trees with these leaves."""
    dtypes = [getattr(leaf, "dtype", jnp.float32) for leaf in leaves]
    doubles = any(jnp.finfo(wide(dtype)).bits == 64 for dtype in dtypes)
    return jnp.dtype(jnp.float64 if doubles else jnp.float32)


def epsilon(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def by_halves(op: Callable[..., jax.Array], terms: Sequence[jax.Array]) -> jax.Array:
    """`reduce`, as a tree: XLA may reread the program for each link of a chain."""
    half = len(terms) // 2
    if not half:
        return terms[0]
    return op(by_halves(op, terms[:half]), by_halves(op, terms[half:]))


def divide(numerator: Any, denominator: Any, otherwise: Any = 0) -> jax.Array:
    """The quotient, or `otherwise` where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, otherwise, numerator / jnp.where(zero, 1, denominator))


def mean(x: jax.Array, where: jax.Array) -> jax.Array:
    """Over the chosen entries; 0 if there are none."""
    return divide(jnp.sum(x, where=where), where.sum(dtype=x.dtype))


def mean_weights(live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return divide(live.astype(dtype), live.sum(dtype=dtype))


def softmax(x: jax.Array, where: jax.Array) -> jax.Array:
    """Over the chosen entries. With none it is 0, and so is its derivative."""
    weights = jax.nn.softmax(jnp.where(where, x, 0), where=where | ~where.any())
    return jnp.where(where, weights, 0)


def nan_where(condition: jax.Array, x: jax.Array) -> jax.Array:
    """Makes no NaN unless `condition` holds, which `jax_debug_nans` would report."""
    return jnp.where(condition, jnp.sqrt(-condition.astype(x.dtype)), x)


def saturate(x: jax.Array) -> jax.Array:
    """Replaces an overflow by the largest finite number."""
    largest = jnp.finfo(x.dtype).max
    return jnp.clip(x, -largest, largest)


def as_multiplier(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x`, to multiply an array of this dtype by. What is finite stays so.

    A float64 number may be too large for a float32 leaf, whose zeros must stay zeros.
    """
    dtype = wide(dtype)
    if x.dtype == jnp.float64 and jnp.finfo(dtype).bits == 32:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)
    return x.astype(dtype)


def per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    """Gives `vector` trailing axes, to broadcast along the leading axes of `like`."""
    return jnp.expand_dims(vector, tuple(range(vector.ndim, like.ndim)))


def along(x: jax.Array, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Gives `x` the other axes of `like`, to broadcast along these."""
    return jnp.expand_dims(x, tuple(i for i in range(like.ndim) if i not in axes))


def peak(x: jax.Array, leading_axes: int) -> jax.Array:
    """The largest magnitude over the other axes; infinite where there is a NaN."""
    size = jnp.abs(widen(x))
    # Not every backend's maximum passes a NaN on.
    size = jnp.where(jnp.isnan(size), jnp.inf, size)
    return jnp.max(size, axis=tuple(range(leading_axes, x.ndim)), initial=0)


def inverse_scale(size: jax.Array) -> jax.Array:
    """The power of two that brings `size` close to 1. To multiply by it is exact."""
    tiny = jnp.finfo(size.dtype).tiny
    size = jnp.clip(size, tiny, 1 / (4 * tiny))
    # An infinity's bits are those of the exponent. `frexp` is far slower to compile.
    integer = jnp.dtype(f"int{jnp.finfo(size.dtype).bits}")
    exponent = size.view(integer) & np.array(np.inf, size.dtype).view(integer)
    return 0.5 / jnp.where(jnp.isnan(size), size, exponent.view(size.dtype))
