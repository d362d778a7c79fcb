"""Operations on the rows of one array, which keep its sharding."""

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.numerics import as_multiplier, per_row, widen


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    where = meshes.sharding(x, [()] * indices.ndim + list(meshes.spec(x)[1:]))
    return x.at[indices].get(mode="clip", out_sharding=where)


def spread(
    x: jax.Array, places: jax.Array, count: int, axis: int = 0, fill: int = 0
) -> jax.Array:
    """`count` entries along `axis`: those of `x` at `places`, and `fill` elsewhere."""
    sources = jnp.full(count, -1).at[places].set(jnp.arange(len(places)))
    taken = take_rows(jnp.moveaxis(x, axis, 0), jnp.maximum(sources, 0))
    return jnp.moveaxis(jnp.where(per_row(sources >= 0, taken), taken, fill), 0, axis)


def keep_rows(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Zeroes the other rows, even those that hold NaN."""
    return x if mask is None else jnp.where(per_row(mask, x), x, 0)


def scale_rows(x: jax.Array, multipliers: jax.Array | None) -> jax.Array:
    if multipliers is None:
        return x
    return widen(x) * per_row(as_multiplier(multipliers, x.dtype), x)


def sum_within_rows(x: jax.Array) -> jax.Array:
    """Sums over the other axes, and over the devices that hold parts of them."""
    return meshes.psum(jnp.sum(x, axis=range(1, x.ndim)))
