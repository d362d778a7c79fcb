"""Factored rows whose terms cancel, as those of a finite difference do.

Products of factors multiply every term by every other before adding, so they lose twice
the digits that adding the terms first does. Where that shows, the rows are built after
all, a slice of the parameter at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.numerics import wide, widen
from optax_surgery._rows.factored.leaf import Factored

# A row's squared norm may be this many times less than the sum of its terms'.
_TOLERATED = 32
_SLICE_ELEMENTS = 2**16


def checked(
    products: jax.Array,
    leaves: Sequence[Factored],
    multipliers: jax.Array | None,
    add_up: Callable[[list[jax.Array]], jax.Array],
    rest: Sequence[jax.Array],
) -> jax.Array:
    """`products`, a Gram matrix or its diagonal, worked out again if terms cancel.

    They are `add_up` of `rest` and of the products of `leaves`, times `multipliers`.
    """
    if not leaves:
        return products
    leaves = [x if multipliers is None else x.scaled(multipliers) for x in leaves]
    squares = jnp.diag(products) if products.ndim == 2 else products
    cancels = add_up(list(map(_term_squares, leaves))) > _TOLERATED * squares

    def again() -> jax.Array:
        return add_up([*rest, *(_by_slices(x, products.ndim) for x in leaves)])

    return lax.cond(cancels.any(), again, lambda: products)


def _term_squares(leaf: Factored) -> jax.Array:
    def squares(x: jax.Array, axes: int) -> jax.Array:
        return meshes.replicate(jnp.sum(widen(x) ** 2, axis=range(axes, x.ndim)))

    terms = [
        (squares(p.right, 2) * (1 if p.is_lookup else squares(p.left, 2))).sum(axis=1)
        for p in leaf.products
    ]
    terms += [squares(amounts, 1) * squares(x, 0) for amounts, x in leaf.offsets]
    return functools.reduce(jnp.add, terms)


@jax.jit(static_argnums=1)
def _by_slices(leaf: Factored, rank: int) -> jax.Array:
    leaf = jax.tree.map(meshes.replicate, leaf)
    rows, length, *others = leaf.shape
    size = max(math.prod(leaf.row_shape), _SLICE_ELEMENTS)
    height = min(max(size // (rows * math.prod(others)), 1), length)
    order, dtype = (*leaf.left_axes, *leaf.right_axes), wide(leaf.dtype)

    def products(start: jax.Array) -> jax.Array:
        indices = start + jnp.arange(height)
        cut = functools.partial(jnp.take, indices=indices, mode="fill", fill_value=0)
        terms = []
        for product in leaf.products:
            left, right = product
            if product.is_lookup:
                left = (left[..., None] == indices[None, None]).astype(right.dtype)
            else:
                left = cut(left, axis=2)
            terms.append(jax.vmap(lambda *x: leaf.contract(*x, [0], [0]))(left, right))
        for amounts, vector in leaf.offsets:
            terms.append(jnp.outer(amounts, cut(vector, axis=0).transpose(order)))
        terms = [x.reshape(rows, -1).astype(dtype) for x in terms]
        flat = functools.reduce(jnp.add, terms)
        return leaf.contract(flat, flat, [1], [1]) if rank == 2 else (flat**2).sum(1)

    starts = jnp.arange(0, length, height)
    axes = meshes.varying(*jax.tree.leaves(leaf))
    zeros = meshes.vary(jnp.zeros((rows,) * rank, dtype), axes)
    return lax.scan(lambda total, at: (total + products(at), None), zeros, starts)[0]
