"""Contractions of dense arrays, in the form that suits the backend.

The form depends on the array and the platform alone. Each function is under `jit`, so
that leaves of one shape are traced once.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.arrays import keep_rows, scale_rows
from optax_surgery._core.chunks import Function
from optax_surgery._core.numerics import as_multiplier, peak, wide, widen
from optax_surgery._kernels import tiles

# XLA's CPU matrix product copies its operands, and is several times slower on a few
# very long rows than on tiles of them that fit in the cache.
_CPU_TILE_ELEMENTS = 2**16
_CPU_MIN_TILE_COLUMNS = 4096
# A product reads its tile many times, so it gains more from the cache than a sum does.
_CPU_MIN_PRODUCT_COLUMNS = 512
# For these counts of rows, a Gram matrix's symmetry saves more than splitting it costs.
_CPU_SYMMETRIC_ROWS = range(49, 129)
_CPU_ROW_BLOCK = 32  # a product is quickest on whole vector registers
# Up to this many rows, a weighted sum written out fuses with what comes after it.
_CPU_UNROLLED_ROWS = 16
# Rows scaled at once compile sooner, but XLA stores what has many more readers.
_CPU_FUSED_READERS = 8
# Where tiles only have to bound a copy, and needn't fit in a cache.
_FEW_TILES = 32
# `jit(in_shardings=...)` leaves no mesh in the types. Those tiles suit one this large.
_UNSEEN_DEVICES = 64
# Loops run side by side, but are slow to compile.
_LOOPS_FOR_LIKE_LEAVES = 8


def contract(
    a: jax.Array, b: jax.Array, a_axes: Sequence[int], b_axes: Sequence[int]
) -> jax.Array:
    """`tensordot` in at least float32, which keeps the shardings of the other axes."""
    if a.dtype != b.dtype:
        dtype = jnp.promote_types(wide(a.dtype), wide(b.dtype))
        a, b = a.astype(dtype), b.astype(dtype)
    a_spec, b_spec = meshes.spec(a), list(meshes.spec(b))
    kept = [axes for i, axes in enumerate(a_spec) if i not in a_axes]
    taken = {axis for axes in a_spec for axis in axes}
    # `b` gives way wherever the two shardings disagree.
    b_spec = [tuple(x for x in axes if x not in taken) for axes in b_spec]
    for i, j in zip(a_axes, b_axes):
        b_spec[j] = a_spec[i]
    kept += [axes for j, axes in enumerate(b_spec) if j not in b_axes]
    if meshes.mesh_of(b).explicit_axes:
        b = meshes.reshard(b, b_spec)
    return lax.dot_general(
        a,
        b,
        ((tuple(a_axes), tuple(b_axes)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=wide(a.dtype),
        out_sharding=meshes.sharding(a, kept) or meshes.sharding(b, kept),
    )


def contract_in_bfloat16(
    a: jax.Array, b: jax.Array, a_axes: Sequence[int], b_axes: Sequence[int]
) -> jax.Array:
    """`contract`, as exact, from the bfloat16 products that tensor cores make."""
    if not {a.dtype, b.dtype} <= {jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)}:
        return contract(a, b, a_axes, b_axes)

    def by_parts() -> jax.Array:
        b_parts = _bfloat16_parts(b)
        terms = [
            contract(a_part, b_part, a_axes, b_axes)
            for i, a_part in enumerate(_bfloat16_parts(a))
            for b_part in b_parts[: 3 - i]  # the rest are under float32's rounding
        ]
        return functools.reduce(jnp.add, reversed(terms))

    return lax.platform_dependent(
        cpu=lambda: contract(a, b, a_axes, b_axes), default=by_parts
    )


def _bfloat16_parts(x: jax.Array) -> list[jax.Array]:
    """Arrays that sum to `x`, largest first."""
    if x.dtype == jnp.bfloat16:
        return [x]
    parts = []
    for _ in range(3):
        # XLA may skip the rounding in a cast that is undone, but not this one.
        part = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        parts.append(part.astype(jnp.bfloat16))
        x = x - part
    return parts


def grams(
    arrays: Sequence[jax.Array], multipliers: jax.Array | None
) -> list[jax.Array]:
    """Terms of the real inner products between rows, each row times its multiplier."""
    # Like leaves share loops. On a mesh, their types don't show all of their sharding.
    alike = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        alike[jax.typeof(x) if meshes.mesh_of(x).empty else i].append(x)
    return [
        _gram(group[i::_LOOPS_FOR_LIKE_LEAVES], multipliers)
        for group in alike.values()
        for i in range(min(len(group), _LOOPS_FOR_LIKE_LEAVES))
    ]


@jax.jit
def _gram(arrays: list[jax.Array], multipliers: jax.Array | None) -> jax.Array:
    first, count = arrays[0], _cpu_tiles(arrays[0])
    if jnp.iscomplexobj(first):
        return _gram([part for x in arrays for part in (x.real, x.imag)], multipliers)

    def of_rows(rows: jax.Array) -> jax.Array:
        rows, axes = scale_rows(rows, multipliers), range(1, rows.ndim)
        return contract(rows, rows, axes, axes)

    def whole() -> jax.Array:
        return functools.reduce(jnp.add, map(of_rows, arrays))

    def cpu() -> jax.Array:
        # Tiles of flat rows are quicker to take, but a mesh may divide any dimension.
        flatten = meshes.mesh_of(first).empty
        by_group = tiles.fold_tiles(
            lambda tile: _cpu_grams(widen(scale_rows(tile, multipliers))),
            [x.reshape(len(x), -1) if flatten else x for x in arrays],
            _cpu_tiles(first, _CPU_MIN_PRODUCT_COLUMNS),
        )
        return by_group.sum(range(by_group.ndim - 2))

    def accelerator() -> jax.Array:
        if multipliers is None:
            return whole()
        few = min(count, _FEW_TILES)
        return tiles.fold_tiles(of_rows, arrays, few, min_groups=_UNSEEN_DEVICES)

    if count < 2:
        return whole()
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def _cpu_tiles(x: jax.Array, min_columns: int = _CPU_MIN_TILE_COLUMNS) -> int:
    columns = max(_CPU_TILE_ELEMENTS // len(x), min_columns)
    return math.prod(x.shape[1:]) // columns


def _cpu_grams(tile: jax.Array) -> jax.Array:
    """A Gram matrix for each group, so that devices add theirs after the loop."""
    groups, columns = tile.shape[1::2], math.prod(tile.shape[2::2])
    spec = meshes.spec(tile)
    tile = lax.reshape(
        tile.transpose(*range(1, tile.ndim, 2), *range(0, tile.ndim, 2)),
        (*groups, len(tile), columns),
        out_sharding=meshes.sharding(tile, spec[1::2]),
    )
    return jnp.vectorize(_cpu_gram, signature="(r,c)->(r,r)")(tile)


def _cpu_gram(x: jax.Array) -> jax.Array:
    if len(x) in _CPU_SYMMETRIC_ROWS:
        # The block above the diagonal is the transpose of the one below.
        half = _CPU_ROW_BLOCK * max(len(x) // (2 * _CPU_ROW_BLOCK), 1)
        top, corner = jnp.split(contract(x, x[:half], [1], [1]), [half])
        return jnp.block([[top, corner.T], [corner, _cpu_gram(x[half:])]])
    if len(x) != 2:
        return contract(x, x, [1], [1])
    # So few products are faster one by one.
    aa, ab, bb = (contract(x[i], x[j], [0], [0]) for i, j in ((0, 0), (0, 1), (1, 1)))
    return jnp.array([[aa, ab], [ab, bb]])


@jax.jit(static_argnums=1)
def row_peaks(x: jax.Array, shows_nan: bool) -> jax.Array:
    if not shows_nan and x.dtype in (jnp.float32, jnp.float64):
        # A CPU does this much with no copy. It may or may not pass a NaN on.
        return peak(jnp.abs(x).max(range(1, x.ndim), initial=0), 1)
    # The magnitudes of all rows at once would be a second copy of them.
    return _by_tile_on_cpu(lambda rows: peak(rows, 1), x, jnp.maximum)


@jax.jit
def row_squares(x: jax.Array, multipliers: jax.Array) -> jax.Array:
    def squares(rows: jax.Array) -> jax.Array:
        rows = scale_rows(rows, multipliers)
        return (rows * rows.conj()).real.sum(range(1, rows.ndim))

    return _by_tile_on_cpu(squares, x, jnp.add)


def _by_tile_on_cpu(fn: Function, x: jax.Array, op: Function) -> jax.Array:
    """`fn(x)`, where `op` joins the results of `fn` for parts of the rows."""
    if (count := _cpu_tiles(x)) < 2:
        return fn(x)
    return lax.platform_dependent(
        cpu=lambda: tiles.fold_tiles(fn, [x], count, op=op), default=lambda: fn(x)
    )


def reduce_rows(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`, for a function that treats each coordinate alone, and copies `x`."""
    count = min(_cpu_tiles(x), _FEW_TILES)
    if count < 2:
        return fn(x)
    return tiles.reduce_rows_by_tile(fn, x, count, min_groups=_UNSEEN_DEVICES)


@jax.jit
def combine(x: jax.Array, weights: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The weighted sum of the rows of `x` that `mask` keeps."""
    weights = as_multiplier(weights, x.dtype)

    def fused(rows: jax.Array = x) -> jax.Array:
        return scale_rows(keep_rows(rows, mask), weights).sum(axis=0)

    def unrolled() -> jax.Array:
        terms = []
        for start in range(0, len(x), _CPU_FUSED_READERS):
            own = slice(start, start + _CPU_FUSED_READERS)
            kept = None if mask is None else mask[own]
            scaled = keep_rows(scale_rows(x[own], weights[own]), kept)
            terms += jnp.split(scaled, len(scaled))
        return functools.reduce(jnp.add, terms)[0]

    def flat_product(rows: jax.Array = x, weights: jax.Array = weights) -> jax.Array:
        flat = keep_rows(rows, mask).reshape(len(rows), rows.size // len(rows))
        product = contract(weights, flat, [0], [0])
        return product.reshape(*weights.shape[1:], *rows.shape[1:])

    def cpu() -> jax.Array:
        # A CPU fuses nothing into a sum or a product, so copies masked or narrow rows.
        count, has_mesh = _cpu_tiles(x), not meshes.mesh_of(x).empty
        if meshes.spec(x)[0]:
            return fused()  # one exchange, not one for each tile
        if count < 2 and (has_mesh or len(x) < 4):
            return fused()
        if count < 2:
            # A product of matrices is a library's; one with a vector is compiled anew.
            return flat_product(x, jnp.stack([weights, weights], axis=1))[0]
        if x.dtype == weights.dtype and not has_mesh:
            if len(x) <= _CPU_UNROLLED_ROWS:
                return unrolled()
            if mask is None:
                return flat_product()
        # A product is many times quicker than a sum, but flattening would unshard it.
        return tiles.reduce_rows_by_tile(fused if has_mesh else flat_product, x, count)

    return lax.platform_dependent(cpu=cpu, default=fused)
