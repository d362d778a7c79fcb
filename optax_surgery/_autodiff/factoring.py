"""Takes each example's gradient, as factors wherever those are cheaper."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import meshes
from optax_surgery._core.chunks import Function, map_rows
from optax_surgery._core.numerics import wide, widen
from optax_surgery._core.paths import PyTree, Vector, refill
from optax_surgery._jaxpr.outer_products import Term, factored
from optax_surgery._rows.factored.leaf import Factored, Offset, Product

# Writing and reading one number of a dense gradient, in multiplications.
_MEMORY_COST = 64


def map_grads(
    value_and_grad: Function, params: PyTree, data: Vector, chunk_size: int | None
) -> tuple[Any, PyTree]:
    """Maps `value_and_grad(params, row)` over the rows."""
    rows = len(data[0])
    is_cheap = functools.partial(_is_cheap, rows=rows)
    left_axes: dict[int, tuple[int, ...]] = {}

    def one_row(row: Vector) -> Any:
        value, dense, found = factored(
            lambda *row: value_and_grad(params, list(row)), row, is_cheap
        )
        merged, common = {}, {}
        for i, terms in found.items():
            products = [term for term in terms if term.left is not None]
            left_axes[i] = products[0].left_axes if products else (0,)
            merged[i] = _merge(products)
            if offsets := [widen(term.right) for term in terms if term.left is None]:
                common[i] = sum(offsets[1:], offsets[0])
        return (value, dense, merged), common

    (value, leaves, merged), common = map_rows(one_row, data, chunk_size)
    weights = jax.tree.leaves(params)
    for i, products in merged.items():
        offsets: tuple[Offset, ...] = ()
        if common and i in common:
            ones = jnp.ones(rows, wide(weights[i].dtype))
            offsets = (Offset(meshes.vary(ones, meshes.varying(common[i])), common[i]),)
        leaves[i] = Factored(
            products,
            offsets,
            weights[i].shape,
            jax.dtypes.canonicalize_dtype(weights[i].dtype),
            left_axes[i],
            in_bfloat16=any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(products)),
            may_cancel=sum(x.right.shape[1] for x in products) + len(offsets) > 1,
        ).for_user()
    return value, refill(params, [leaves[i] for i in range(len(weights))])


def _is_cheap(terms: list[Term], size: int, rows: int) -> bool:
    products = [term for term in terms if term.left is not None]
    if len({term.left_axes for term in products}) > 1:
        return False
    stored = sum(term.right.size + term.left.size for term in products)
    outer = sum(len(term.right) for term in products if not term.is_lookup)
    positions = sum(len(term.right) for term in products) if outer else 0
    # For each row: its line of the Gram matrix, and one more pass of the layer.
    rows = min(rows, 256)
    factored_cost = rows * positions * stored + outer * size
    return stored < size and factored_cost < (rows + _MEMORY_COST) * size


def _merge(terms: list[Term]) -> tuple[Product, ...]:
    """One product for all outer products and one for all look-ups."""
    products = []
    for is_lookup in (False, True):
        if group := [(t.left, t.right) for t in terms if t.is_lookup == is_lookup]:
            products.append(Product(*map(jnp.concatenate, zip(*group))))
    return tuple(products)
