"""Finds the outer products that a weight's gradient is made of.

The gradient of the one-example loss is traced. Each leaf's last steps are read as a sum
of outer products, if they are one and that is cheaper. Then only the factors are
computed; otherwise the leaf is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.numerics import per_row, wide, widen
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._jaxpr import graphs
from optax_surgery._jaxpr.graphs import Value
from optax_surgery._rows.factored.leaf import Factored, Offset, Product

# Writing and reading one number of a dense gradient, in multiplications.
_MEMORY_COST = 64


class _Term(NamedTuple):
    """One row's product, whose factors are `[positions, ...]`, or a common array."""

    left: Any  # None for a common array
    right: jax.Array
    left_axes: tuple[int, ...] = ()


class _NotAProductError(Exception):
    pass


def map_grads(
    value_and_grad: Callable[..., Any],
    params: PyTree,
    data: list[jax.Array],
    over_rows: Callable[..., Any],
) -> tuple[Any, PyTree]:
    """Maps `value_and_grad(params, row)` over the rows, factoring what it can."""
    rows = len(data[0])
    layouts: dict[int, tuple[int, ...]] = {}

    def one_row(row: list[jax.Array]) -> Any:
        graph = graphs.trace(lambda *row: value_and_grad(params, list(row)), *row)
        graph.run_effects()
        value, outputs = jax.tree.map(Value.get, graph.outputs[0]), graph.outputs[1]
        leaves, common = [], {}
        for i, output in enumerate(jax.tree.leaves(outputs)):
            terms = _cheap_terms(output, rows)
            if terms is None:
                leaves.append(output.get())
                continue
            products = [term for term in terms if term.left is not None]
            layouts[i] = products[0].left_axes if products else (0,)
            leaves.append(_merge(products))
            if offsets := [widen(term.right) for term in terms if term.left is None]:
                common[i] = sum(offsets[1:], offsets[0])
        return (value, leaves), common

    (value, leaves), common = over_rows(one_row, data)
    weights = jax.tree.leaves(params)
    for i, left_axes in layouts.items():
        offsets: tuple[Offset, ...] = ()
        if common and i in common:
            ones = jnp.ones(rows, wide(weights[i].dtype))
            offsets = (Offset(meshes.vary(ones, meshes.varying(common[i])), common[i]),)
        dtype = jax.dtypes.canonicalize_dtype(weights[i].dtype)
        in_bfloat16 = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(leaves[i]))
        num_terms = sum(x.right.shape[1] for x in leaves[i]) + len(offsets)
        leaves[i] = (
            Factored(
                leaves[i],
                offsets,
                weights[i].shape,
                dtype,
                left_axes,
                in_bfloat16,
                num_terms > 1,
            )
        ).for_user()
    return value, refill(params, leaves)


def _cheap_terms(gradient: Value, rows: int) -> list[_Term] | None:
    """The gradient's terms, if it has any and they beat the dense array."""
    if gradient.aval.ndim < 2 or not gradient.aval.size:
        return None
    try:
        terms = _terms(gradient)
    except (_NotAProductError, RecursionError):
        return None
    products = [term for term in terms if term.left is not None]
    if len({term.left_axes for term in products}) > 1:
        return None
    size = gradient.aval.size
    stored = sum(term.right.size + term.left.size for term in products)
    outer = sum(len(term.right) for term in products if not _is_lookup(term))
    positions = sum(len(term.right) for term in products) if outer else 0
    # For each row: its line of the Gram matrix, and one more pass of the layer.
    rows = min(rows, 256)
    factored_cost = rows * positions * stored + outer * size
    dense_cost = (rows + _MEMORY_COST) * size
    return terms if stored < size and factored_cost < dense_cost else None


def _merge(terms: list[_Term]) -> tuple[Product, ...]:
    """One product for all outer products and one for all look-ups."""
    groups = [[t for t in terms if _is_lookup(t) == kind] for kind in (False, True)]
    return tuple(
        Product(
            jnp.concatenate([term.left for term in group]),
            jnp.concatenate([term.right for term in group]),
        )
        for group in groups
        if group
    )


def _is_lookup(term: _Term) -> bool:
    return term.left is not None and jnp.issubdtype(term.left.dtype, jnp.integer)


def _terms(value: Value) -> list[_Term]:
    if not jnp.issubdtype(value.aval.dtype, jnp.floating):
        raise _NotAProductError
    if not value.per_row:
        return [_Term(None, value.get())]
    step = value.step
    if step is None or step.name not in _RULES:
        raise _NotAProductError
    with step.context():
        terms = _RULES[step.name](value.aval.shape, *step.inputs, **step.options)

    # An `out_sharding` runs its operation on a mesh of Auto axes, then casts back.
    def cast(factor: Any) -> Any:
        return (
            factor if factor is None else meshes.cast(factor, value.aval.sharding.mesh)
        )

    return [_Term(cast(t.left), cast(t.right), t.left_axes) for t in terms]


def _dot(_: Any, a: Value, b: Value, *, dimension_numbers: Any, **__: Any) -> Any:
    contracted, batch = dimension_numbers
    left, right = map(_positions_first, (a.get(), b.get()), contracted)
    if any(batch) or 1 in (left.ndim, right.ndim):
        raise _NotAProductError
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (left, right)):
        raise _NotAProductError
    return [_Term(left, right, tuple(range(left.ndim - 1)))]


def _positions_first(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    x = jnp.moveaxis(x, tuple(axes), tuple(range(len(axes))))
    x = meshes.reshard(x, [()] * len(axes) + list(meshes.spec(x)[len(axes) :]))
    return x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])


def _transpose(_: Any, x: Value, *, permutation: Sequence[int]) -> list[_Term]:
    def permute(factor: jax.Array, old: Sequence[int]) -> tuple[Any, tuple[int, ...]]:
        new = tuple(i for i, axis in enumerate(permutation) if axis in old)
        return factor.transpose(0, *(1 + old.index(permutation[i]) for i in new)), new

    def transpose(term: _Term) -> _Term:
        if term.left is None:
            return _Term(None, term.right.transpose(permutation))
        if _is_lookup(term):
            raise _NotAProductError
        others = [i for i in range(len(permutation)) if i not in term.left_axes]
        sides = [permute(term.left, term.left_axes), permute(term.right, others)]
        (left, left_axes), (right, _) = sorted(sides, key=lambda side: side[1])
        return _Term(left, right, left_axes)

    return [transpose(term) for term in _terms(x)]


def _reshape(shape: Any, x: Value, /, *, dimensions: Any, **_: Any) -> list[_Term]:
    def reshape(term: _Term) -> _Term:
        if term.left is None:
            return _Term(None, term.right.reshape(shape))
        count = len(term.left_axes)
        size = math.prod(x.aval.shape[:count])
        cuts = [i for i in range(1, len(shape)) if math.prod(shape[:i]) == size]
        if not cuts or term.left_axes != tuple(range(count)) or _is_lookup(term):
            raise _NotAProductError
        left = term.left.reshape(-1, *shape[: cuts[0]])
        right = term.right.reshape(-1, *shape[cuts[0] :])
        return _Term(left, right, tuple(range(cuts[0])))

    if dimensions is not None or any(x.aval.sharding.spec):
        raise _NotAProductError
    return [reshape(term) for term in _terms(x)]


def _add(shape: Any, *operands: Value, **_: Any) -> list[_Term]:
    if any(operand.aval.shape != shape for operand in operands):
        raise _NotAProductError
    return [term for operand in operands for term in _terms(operand)]


def _scale(x: Value, scalar: Value, apply: Callable[..., Any]) -> list[_Term]:
    terms = _terms(x)
    if scalar.aval.ndim or (scalar.per_row and any(t.left is None for t in terms)):
        raise _NotAProductError
    return [t._replace(right=apply(widen(t.right), scalar.get())) for t in terms]


def _multiply(_: Any, a: Value, b: Value, **__: Any) -> list[_Term]:
    return _scale(*((a, b) if a.aval.ndim else (b, a)), jnp.multiply)


def _lookup(table: Value, ids: Any, values: jax.Array, valid: Any) -> list[_Term]:
    shape = table.aval.shape
    if values.size != ids.size * math.prod(shape[1:]):
        raise _NotAProductError
    values = values.reshape(ids.size, *shape[1:])
    values = jnp.where(per_row(jnp.reshape(valid, -1), values), values, 0)
    ids = jnp.clip(ids.astype(jnp.int32), 0, shape[0] - 1).reshape(-1)
    return [_Term(ids, values, (0,))]


def _scatter_add(
    shape: Any,
    table: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Any,
    **_: Any,
) -> list[_Term]:
    numbers = dimension_numbers
    window = [updates.aval.shape[i] for i in numbers.update_window_dims]
    for axis in numbers.inserted_window_dims:
        window.insert(axis, 1)
    if (
        numbers.operand_batching_dims
        or tuple(numbers.scatter_dims_to_operand_dims[:1]) != (0,)
        or tuple(window) != (1, *shape[1:])
    ):
        raise _NotAProductError
    positions = [
        i for i in range(updates.aval.ndim) if i not in numbers.update_window_dims
    ]
    starts = jnp.asarray(indices.get())
    ids = starts[..., 0]
    valid = (ids >= 0) & (ids.astype(jnp.int32) < shape[0])
    valid &= jnp.all(starts[..., 1:] == 0, axis=-1)
    valid |= mode == lax.GatherScatterMode.CLIP
    terms = _lookup(table, ids, _positions_first(updates.get(), positions), valid)
    return terms if graphs.is_zeros(table) else terms + _terms(table)


def _update_slice(shape: Any, table: Value, row: Value, *starts: Value) -> Any:
    if not graphs.is_zeros(table) or row.aval.shape != (1, *shape[1:]):
        raise _NotAProductError
    return _lookup(table, jnp.asarray(starts[0].get()), row.get(), True)


def _unchanged(shape: Any, x: Value, /, **_: Any) -> list[_Term]:
    if x.aval.shape != shape:
        raise _NotAProductError
    return _terms(x)


# Each rule takes the result's shape, then the equation's operands and parameters.
_RULES: dict[str, Callable[..., list[_Term]]] = {
    "dot_general": _dot,
    "transpose": _transpose,
    "reshape": _reshape,
    "add": _add,
    "add_any": _add,
    "mul": _multiply,
    "div": lambda _, x, scalar: _scale(x, scalar, jnp.divide),
    "neg": lambda _, x: [term._replace(right=-term.right) for term in _terms(x)],
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _update_slice,
    **dict.fromkeys(graphs.COPIES, _unchanged),
}
