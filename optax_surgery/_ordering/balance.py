"""Greedy balancing: signs that keep a running signed sum of vectors short.

One at a time, each vector c gets +1 if `s . c <= 0` and -1 otherwise, and is added to s
with that sign. A block of vectors gets the same signs from its Gram matrix and its
inner products with s, so s is read and written once a block, and the cost is linear in
the batch size.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import buffers
from optax_surgery._core.numerics import wide
from optax_surgery._core.paths import Vector
from optax_surgery._core.scaling import in_range
from optax_surgery._rows.colocated import Colocated

_BLOCK_RANGE = (16, 256)
# A block's fixed costs, in multiplications: a pass over each number of s, and launches.
_PASS_COST, _LAUNCH_COST = 256, 2**22
# A block copies its dense rows, up to this share of all rows or this many bytes.
_COPIED_SHARE, _COPIED_BYTES = 1 / 8, 2**20
_CACHED_WIDTH = 2**17


def signs_in_turn(
    overlap: Callable[[jax.Array, Any], jax.Array],
    added: Callable[[jax.Array, jax.Array, Any], jax.Array],
    total: jax.Array,
    vectors: Any,
) -> jax.Array:
    """The rule itself. `overlap(s, c)` is s . c; `added(s, sign, c)` is the next s."""

    def choose(total: jax.Array, vector: Any) -> tuple[jax.Array, jax.Array]:
        sign = jnp.where(overlap(total, vector) <= 0, 1, -1).astype(total.dtype)
        return added(total, sign, vector), sign

    return lax.scan(choose, total, vectors)[1]


def balance(
    rows: Colocated,
    vectors_at: Callable[[jax.Array], Colocated],
    live: jax.Array,
    total: Vector,
) -> tuple[jax.Array, Vector]:
    """Returns the signs and the new sum. Dead and non-finite vectors get sign 0.

    `vectors_at(indices)` makes the vectors, one for each entry of `live`, from `rows`.
    """
    count = len(live)

    def step(total: Vector, indices: jax.Array) -> tuple[Vector, jax.Array]:
        vectors = vectors_at(jnp.minimum(indices, count - 1))
        return _balance_block(vectors, (indices < count) & live[indices], total)

    def in_blocks(most: int) -> tuple[jax.Array, Vector]:
        blocks = -(-count // most)
        indices = jnp.arange(blocks * -(-count // blocks)).reshape(blocks, -1)
        if blocks == 1:
            parts, signs = step(rows.shard(total), indices[0])
        else:
            parts, signs = lax.scan(step, rows.shard(total), indices)
        return signs.reshape(-1)[:count], buffers.cast_like(rows.unshard(parts), total)

    size = min(_block_size(rows), count)
    # Past its cache, a CPU spends more on copying a block than the block saves.
    if size == 1 or max(leaf.dense_width for leaf in rows.leaves) <= _CACHED_WIDTH:
        return in_blocks(size)
    return lax.platform_dependent(
        cpu=lambda: in_blocks(1), default=lambda: in_blocks(size)
    )


def _block_size(rows: Colocated) -> int:
    """Trades a block's fixed costs against its Gram matrix, which is quadratic."""
    size = sum(math.prod(leaf.shape[1:]) for leaf in rows.leaves)
    width = sum(leaf.width for leaf in rows.leaves) + 1
    best = 2 ** round(math.log2((_PASS_COST * size + _LAUNCH_COST) / width) / 2)
    best = min(max(best, _BLOCK_RANGE[0]), _BLOCK_RANGE[1])

    held = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in rows.leaves)
    copied_row = sum(x.dense_width * wide(x.dtype).itemsize for x in rows.leaves) or 1
    fits = int(max(_COPIED_SHARE * held, _COPIED_BYTES) // copied_row)
    return max(min(best, fits), 1)


def _balance_block(vectors: Colocated, live: jax.Array, total: Vector) -> Any:
    def multiply(multipliers: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        scaled = vectors if multipliers is None else vectors.scaled(multipliers)
        overlaps = scaled.inner(total)
        # A lone vector needs its square only to show if it is in range. So does this.
        return scaled.gram() if len(live) > 1 else jnp.abs(overlaps)[None], overlaps

    def squares(products: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Only signs matter, so a short vector beside a long one needs no rescaling."""
        gram, overlaps = products
        finite = jnp.isfinite(jnp.diag(gram) + overlaps)
        sizes = jnp.where(finite, jnp.diag(gram), jnp.inf)
        largest = jnp.max(sizes, where=live, initial=0)
        return jnp.broadcast_to(largest, live.shape)

    (gram, overlaps), scale = in_range(multiply, squares, vectors.peaks)
    live &= jnp.isfinite(jnp.diag(gram))
    # Each vector's products may keep its own scale, but not the other's.
    gram *= scale[:, None]

    # The sum is held as its inner products with the block's vectors.
    gram = jnp.where(live[:, None], gram, 0)
    signs = signs_in_turn(
        lambda overlaps, row: overlaps[row[0]],
        lambda overlaps, sign, row: overlaps + sign * row[1],
        overlaps,
        (jnp.arange(len(live)), gram),
    )
    signs = jnp.where(live, signs, 0)
    return buffers.add(total, vectors.combine(signs, live)), signs.astype(jnp.int8)
