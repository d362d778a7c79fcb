"""Norms and sketches: what can be taken of each row alone, a piece at a time."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes, prng
from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import inverse_scale, mean_weights
from optax_surgery._core.paths import Vector
from optax_surgery._core.scaling import Scaled, inverse
from optax_surgery._kernels import count_sketch
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.geometry import measure
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.stored import Piece, Reduced, StoredRows


def norms_of(rows: Rows) -> jax.Array:
    def of_some(rows: Rows) -> jax.Array:
        reduced = rows.sweep(lambda piece: Reduced(piece.rows.norms()))
        return _total_norms([x.summary for x in reduced], rows.dtype)

    return rows.each(of_some)


def sketch_rows(rows: Rows, size: int, key_data: jax.Array) -> jax.Array:
    def of_some(rows: Rows) -> jax.Array:
        reduced = rows.sweep(lambda piece: Reduced(_sketch(piece, size, key_data)))
        return _total([x.summary for x in reduced], rows.dtype)

    return rows.each(of_some)


def sketch_and_mean(
    rows: Rows, size: int, key_data: jax.Array
) -> tuple[jax.Array, Vector]:
    """From one pass over the rows."""
    weights = mean_weights(rows.live, rows.dtype)

    def visit(piece: Piece) -> Reduced:
        (mean,) = piece.rows.combine(weights)
        return Reduced(_sketch(piece, size, key_data), mean)

    sketches, means = zip(*rows.sweep(visit))
    return _total(sketches, rows.dtype), list(means)


def sketched_gram(rows: Rows, size: int) -> Scaled:
    """As `rows.scaled_gram()`, with cosines right to about `1 / sqrt(size)`."""

    def visit(piece: Piece) -> Reduced:
        return Reduced((_sketch(piece, size, prng.data(0)), piece.rows.norms()))

    def of_some(rows: Rows) -> tuple[jax.Array, jax.Array]:
        sketches, norms = zip(*(x.summary for x in rows.sweep(visit)))
        return _total(sketches, rows.dtype), _total_norms(norms, rows.dtype)

    return _gram_from(*rows.each(of_some), rows.live)


@jax.jit
def _gram_from(sketches: jax.Array, norms: jax.Array, live: jax.Array) -> Scaled:
    cosines = measure(StoredRows([Dense(sketches)], live, len(live))).cosines
    sound = jnp.isfinite(norms)
    multipliers = inverse_scale(jnp.where(sound, norms, 1))
    lengths = jnp.where(sound, norms * multipliers, 0)
    gram = cosines * jnp.outer(lengths, lengths)
    # The diagonal also carries the NaN of a row that isn't finite.
    squares = jnp.where(sound, lengths**2, norms)
    gram = jnp.where(jnp.eye(len(live), dtype=bool), squares[None], gram)
    return Scaled(gram, inverse(multipliers))


def _sketch(piece: Piece, size: int, key_data: jax.Array) -> jax.Array:
    x = piece.rows.leaves[0].to_array()
    seeds: list[jax.Array | int] = [key_data[0], key_data[1], piece.leaf]
    # In `shard_map`, nothing says where a device's part lies in the whole leaf.
    if axes := tuple(a for a in meshes.varying(x) if a not in piece.rows.row_axes):
        seeds.append(lax.axis_index(axes))
    sketches = count_sketch.sketch(
        x, seeds, piece.starts, piece.shape, size, may_copy=piece.is_transient
    )
    return piece.rows.sum_over_devices(sketches)


def _total(by_leaf: Sequence[jax.Array], dtype: jnp.dtype) -> jax.Array:
    """The rows' sketches, from those of each leaf's pieces."""
    return functools.reduce(jnp.add, (x.astype(dtype).sum(axis=0) for x in by_leaf))


def _total_norms(by_leaf: Sequence[jax.Array], dtype: jnp.dtype) -> jax.Array:
    pieces = jnp.concatenate([x.astype(dtype) for x in by_leaf])
    return vector_norms([[pieces.T]], 1)[0]
