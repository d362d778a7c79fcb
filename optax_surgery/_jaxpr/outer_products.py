"""Finds the outer products that a weight's gradient is made of.

The gradient of the one-example loss is traced. A rule answers one question about an
operation: if its operands are sums of outer products, which sum is its result? Where
the rules reach a leaf, only the factors need be computed.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import meshes
from optax_surgery._core.numerics import per_row, widen
from optax_surgery._jaxpr import graphs
from optax_surgery._jaxpr.graphs import Value
from optax_surgery._jaxpr.primitives import COPIES

Shape = tuple[int, ...]
Params = dict[str, Any]


class Term(NamedTuple):
    """One row's product, whose factors are `[positions, ...]`, or a common array."""

    left: Any  # None for a common array
    right: jax.Array
    left_axes: tuple[int, ...] = ()

    @property
    def is_lookup(self) -> bool:
        return self.left is not None and jnp.issubdtype(self.left.dtype, jnp.integer)


class _NotAProductError(Exception):
    pass


def factored(
    value_and_grad: Callable[..., Any],
    row: list[jax.Array],
    is_cheap: Callable[[list[Term], int], bool],
) -> tuple[Any, dict[int, jax.Array], dict[int, list[Term]]]:
    """`value_and_grad(*row)`: the value, and by index the dense leaves and the others.

    `is_cheap(terms, size)` says whether terms beat a dense leaf of that size.
    """
    graph = graphs.trace(value_and_grad, *row)
    graph.run_effects()
    value, dense, found = jax.tree.map(Value.get, graph.outputs[0]), {}, {}
    for i, leaf in enumerate(jax.tree.leaves(graph.outputs[1])):
        terms = None
        if leaf.aval.ndim >= 2 and leaf.aval.size:
            with contextlib.suppress(_NotAProductError, RecursionError):
                terms = _terms(leaf)
        if terms and is_cheap(terms, leaf.aval.size):
            found[i] = terms
        else:
            dense[i] = leaf.get()
    return value, dense, found


def _terms(value: Value) -> list[Term]:
    if not jnp.issubdtype(value.aval.dtype, jnp.floating):
        raise _NotAProductError
    if not value.per_row:
        return [Term(None, value.get())]
    equation = value.equation
    if equation is None or equation.operation not in _RULES:
        raise _NotAProductError
    rule, mesh = _RULES[equation.operation], value.aval.sharding.mesh
    with equation.context():
        terms = rule(value.aval.shape, equation.params, *equation.inputs)

    # An `out_sharding` runs its operation on a mesh of Auto axes, then casts back.
    def cast(factor: Any) -> Any:
        return factor if factor is None else meshes.cast(factor, mesh)

    return [Term(cast(t.left), cast(t.right), t.left_axes) for t in terms]


def _dot(_: Shape, params: Params, a: Value, b: Value) -> list[Term]:
    contracted, batch = params["dimension_numbers"]
    left, right = map(_positions_first, (a.get(), b.get()), contracted)
    if any(batch) or 1 in (left.ndim, right.ndim):
        raise _NotAProductError
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (left, right)):
        raise _NotAProductError
    return [Term(left, right, tuple(range(left.ndim - 1)))]


def _positions_first(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    x = jnp.moveaxis(x, tuple(axes), tuple(range(len(axes))))
    x = meshes.reshard(x, [()] * len(axes) + list(meshes.spec(x)[len(axes) :]))
    return x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])


def _transpose(_: Shape, params: Params, x: Value) -> list[Term]:
    permutation = params["permutation"]

    def permute(factor: jax.Array, old: Sequence[int]) -> tuple[Any, tuple[int, ...]]:
        new = tuple(i for i, axis in enumerate(permutation) if axis in old)
        return factor.transpose(0, *(1 + old.index(permutation[i]) for i in new)), new

    def transpose(term: Term) -> Term:
        if term.left is None:
            return Term(None, term.right.transpose(permutation))
        if term.is_lookup:
            raise _NotAProductError
        others = [i for i in range(len(permutation)) if i not in term.left_axes]
        sides = [permute(term.left, term.left_axes), permute(term.right, others)]
        (left, left_axes), (right, _) = sorted(sides, key=lambda side: side[1])
        return Term(left, right, left_axes)

    return [transpose(term) for term in _terms(x)]


def _reshape(shape: Shape, params: Params, x: Value) -> list[Term]:
    def reshape(term: Term) -> Term:
        if term.left is None:
            return Term(None, term.right.reshape(shape))
        count = len(term.left_axes)
        size = math.prod(x.aval.shape[:count])
        cuts = [i for i in range(1, len(shape)) if math.prod(shape[:i]) == size]
        if not cuts or term.left_axes != tuple(range(count)) or term.is_lookup:
            raise _NotAProductError
        left = term.left.reshape(-1, *shape[: cuts[0]])
        right = term.right.reshape(-1, *shape[cuts[0] :])
        return Term(left, right, tuple(range(cuts[0])))

    if params["dimensions"] is not None or any(x.aval.sharding.spec):
        raise _NotAProductError
    return [reshape(term) for term in _terms(x)]


def _add(shape: Shape, _: Params, *operands: Value) -> list[Term]:
    if any(operand.aval.shape != shape for operand in operands):
        raise _NotAProductError
    return [term for operand in operands for term in _terms(operand)]


def _scale(x: Value, scalar: Value, apply: Callable[..., Any]) -> list[Term]:
    terms = _terms(x)
    if scalar.aval.ndim or (scalar.per_row and any(t.left is None for t in terms)):
        raise _NotAProductError
    return [t._replace(right=apply(widen(t.right), scalar.get())) for t in terms]


def _multiply(_: Shape, __: Params, a: Value, b: Value) -> list[Term]:
    return _scale(*((a, b) if a.aval.ndim else (b, a)), jnp.multiply)


def _lookup(table: Value, ids: Any, values: jax.Array, valid: Any) -> list[Term]:
    shape = table.aval.shape
    if values.size != ids.size * math.prod(shape[1:]):
        raise _NotAProductError
    values = values.reshape(ids.size, *shape[1:])
    values = jnp.where(per_row(jnp.reshape(valid, -1), values), values, 0)
    ids = jnp.clip(ids.astype(jnp.int32), 0, shape[0] - 1).reshape(-1)
    return [Term(ids, values, (0,))]


def _scatter_add(
    shape: Shape, params: Params, table: Value, indices: Value, updates: Value
) -> list[Term]:
    numbers = params["dimension_numbers"]
    window_axes = numbers.update_window_dims
    window = [updates.aval.shape[i] for i in window_axes]
    for axis in numbers.inserted_window_dims:
        window.insert(axis, 1)
    if (
        numbers.operand_batching_dims
        or tuple(numbers.scatter_dims_to_operand_dims[:1]) != (0,)
        or tuple(window) != (1, *shape[1:])
    ):
        raise _NotAProductError
    positions = [i for i in range(updates.aval.ndim) if i not in window_axes]
    starts = jnp.asarray(indices.get())
    ids = starts[..., 0]
    valid = (ids >= 0) & (ids.astype(jnp.int32) < shape[0])
    valid &= jnp.all(starts[..., 1:] == 0, axis=-1)
    valid |= params["mode"] == lax.GatherScatterMode.CLIP
    terms = _lookup(table, ids, _positions_first(updates.get(), positions), valid)
    return terms if graphs.is_zeros(table) else terms + _terms(table)


def _update_slice(
    shape: Shape, _: Params, table: Value, row: Value, *starts: Value
) -> Any:
    if not graphs.is_zeros(table) or row.aval.shape != (1, *shape[1:]):
        raise _NotAProductError
    return _lookup(table, jnp.asarray(starts[0].get()), row.get(), True)


def _unchanged(shape: Shape, _: Params, x: Value) -> list[Term]:
    if x.aval.shape != shape:
        raise _NotAProductError
    return _terms(x)


# Each rule takes the result's shape, then the equation's parameters and operands.
_RULES: dict[str | None, Callable[..., list[Term]]] = {
    "dot_general": _dot,
    "transpose": _transpose,
    "reshape": _reshape,
    "add": _add,
    "add_any": _add,
    "mul": _multiply,
    "div": lambda _, __, x, scalar: _scale(x, scalar, jnp.divide),
    "neg": lambda _, __, x: [term._replace(right=-term.right) for term in _terms(x)],
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _update_slice,
    **dict.fromkeys(COPIES, _unchanged),
}
