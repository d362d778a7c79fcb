"""Computes a weight's stacked gradient with its axes already in order.

JAX writes that gradient as a product and then a transpose. A CPU copies for the
transpose, often once for each later reader, which costs as much as the product. A
convolution's kernel has a slow form of its own, which `convolutions` replaces.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, meshes
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import convolutions, graphs
from optax_surgery._jaxpr.graphs import Equation, Value


def in_order(fn: Callable[[], tuple[Any, PyTree]], like: PyTree) -> tuple[Any, PyTree]:
    """`fn() -> (anything, grads)`, with each leaf of `grads` from `get_in_order`.

    That gains only on one CPU, and for some leaves, so JAX runs any other program as it
    is. The arrays in `like` show whether there is a mesh.
    """
    has_mesh = meshes.any_mesh(like)
    if has_mesh or jax.default_backend() != "cpu" or not arguments.is_tracing():
        return fn()
    graph = graphs.trace(fn, opened=())
    value, grads = graph.outputs
    slow = list(filter(convolutions.is_kernel_gradient, graph.equations))
    if not slow and not any(map(_reordered, jax.tree.leaves(grads))):
        return graph.run_as_traced()
    graph.run_effects()
    for equation in slow:
        _run_as_products(equation)
    return jax.tree.map(Value.get, value), jax.tree.map(get_in_order, grads)


def _run_as_products(equation: Equation) -> None:
    result = lax.platform_dependent(
        *(x.get() for x in equation.inputs),
        cpu=functools.partial(convolutions.as_products, equation),
        default=lambda *x: equation.apply(x)[0],
    )
    equation.fill([result])


def get_in_order(leaf: Value) -> jax.Array:
    return (_reordered(leaf) or leaf.get)()


def _reordered(leaf: Value) -> Callable[[], jax.Array] | None:
    """Computes a leaf that is a transposed product, if that can skip the transpose."""
    order, product = list(range(leaf.aval.ndim)), leaf
    while product.equation and product.operation == "transpose":
        order = [product.equation.params["permutation"][i] for i in order]
        product = product.equation.inputs[0]
    equation = product.equation
    if product is leaf or equation is None or equation.operation != "dot_general":
        return None
    swapped = _swapped(equation, order)
    if swapped is None or not leaf.aval.sharding.mesh.empty:
        return None

    def compute() -> jax.Array:
        operands = [x.get() for x in equation.inputs]
        if not meshes.mesh_of(operands[0]).empty:
            return leaf.get()
        return lax.platform_dependent(
            *operands,
            cpu=swapped,
            default=lambda *x: equation.apply(x)[0].transpose(order),
        )

    return compute


def _swapped(equation: Equation, order: list[int]) -> Callable[..., jax.Array] | None:
    """The product in `order`, if that is the rows, the right's axes and the left's."""
    dimensions = equation.params["dimension_numbers"]
    (left_sums, right_sums), (left_batch, right_batch) = dimensions
    split = equation.inputs[0].aval.ndim - len(left_sums)
    wanted = [0, *range(split, len(order)), *range(1, split)]
    if order != wanted or not split or len(left_batch) > 1:
        return None
    # An input that all rows share is repeated for each, in place of about two copies.
    row_size = math.prod(equation.outputs[0].aval.shape[1:])
    if not left_batch and equation.inputs[1].aval.size > 2 * row_size:
        return None

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a_rows, b_rows, b_sums = left_batch, right_batch, right_sums
        if not left_batch:
            a_rows = (min(set(range(a.ndim)) - set(left_sums)),)
            b = jnp.broadcast_to(b, (a.shape[a_rows[0]], *b.shape))
            b_rows, b_sums = (0,), tuple(i + 1 for i in right_sums)
        numbers = ((b_sums, left_sums), (b_rows, a_rows))
        return equation.apply([b, a], dimension_numbers=numbers)[0]

    return product
