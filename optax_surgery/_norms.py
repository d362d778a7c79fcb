"""The norms of ordinary arrays, at any scale and on any mesh."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery import _mesh
from optax_surgery._numerics import per_row, real_dtype
from optax_surgery._rescaling import rescued, rescued_at_once

# Under this size, a copy or a second pass costs less than a kernel or a branch.
_SMALL_SIZE = 2**14


@jax.jit(static_argnums=1)
def norms(vectors: list[list[jax.Array]], leading_axes: int) -> list[jax.Array]:
    """Of vectors shaped alike: over each one's arrays, and all but `leading_axes`."""
    if sum(x.size for x in vectors[0]) > _SMALL_SIZE:
        return [_norm(arrays, leading_axes, small=False) for arrays in vectors]
    placed = ([_mesh.place_like(x, xs[0]) for x in xs] for xs in zip(*vectors))
    return list(_norm(list(map(jnp.stack, placed)), leading_axes + 1, small=True))


def _norm(arrays: list[jax.Array], leading_axes: int, small: bool) -> jax.Array:
    dtype = real_dtype(arrays)

    def squares(factor: jax.Array | None) -> jax.Array:
        sums = [_sum_squares(x, factor, leading_axes, dtype) for x in arrays]
        return functools.reduce(jnp.add, sums)

    # A CPU makes a pass for each sum, and a GPU waits for the host at each branch.
    total, factor = lax.platform_dependent(
        cpu=lambda: rescued(squares, lambda total: total, always=small),
        default=lambda: rescued_at_once(squares),
    )
    return jnp.sqrt(total) / factor


def sum_within_rows(x: jax.Array, leading_axes: int = 1) -> jax.Array:
    """Sums over the other axes, and over the devices that hold parts of them."""
    return _mesh.psum(jnp.sum(x, axis=range(leading_axes, x.ndim)))


@jax.jit(static_argnums=(2, 3))
def _sum_squares(
    x: jax.Array, factor: jax.Array | None, leading_axes: int, dtype: jnp.dtype
) -> jax.Array:
    x = x.astype(jnp.promote_types(x.dtype, dtype))
    if factor is not None:
        x = x * per_row(factor, x)
    return sum_within_rows((x * x.conj()).real, leading_axes)
