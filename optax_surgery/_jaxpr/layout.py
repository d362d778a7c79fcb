"""Computes a weight's stacked gradient with its axes already in order.

JAX writes that gradient as a product and then a transpose. A CPU copies for the
transpose, often once for each later reader, which costs as much as the product.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, meshes
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import graphs
from optax_surgery._jaxpr.graphs import Step, Value


def in_order(fn: Callable[[], tuple[Any, PyTree]]) -> tuple[Any, PyTree]:
    """`fn() -> (anything, grads)`, with each leaf of `grads` from `get_in_order`."""
    if not arguments.is_tracing():
        return fn()
    graph = graphs.trace(fn, opened=())
    graph.run_effects()
    value, grads = graph.outputs
    return jax.tree.map(Value.get, value), jax.tree.map(get_in_order, grads)


def get_in_order(leaf: Value) -> jax.Array:
    order, product = list(range(leaf.aval.ndim)), leaf
    while product.step and product.step.name == "transpose":
        order = [product.step.options["permutation"][i] for i in order]
        product = product.step.inputs[0]
    step = product.step
    if product is leaf or step is None or step.name != "dot_general":
        return leaf.get()
    swapped = _swapped(step, order)
    if swapped is None or not leaf.aval.sharding.mesh.empty:
        return leaf.get()
    operands = [x.get() for x in step.inputs]
    if not meshes.mesh_of(operands[0]).empty:
        return leaf.get()
    return lax.platform_dependent(
        *operands, cpu=swapped, default=lambda *x: step.apply(x)[0].transpose(order)
    )


def _swapped(step: Step, order: list[int]) -> Callable[..., jax.Array] | None:
    """The product in `order`, if that is the rows, the right's axes and the left's."""
    (left_sums, right_sums), (left_batch, right_batch) = step.options[
        "dimension_numbers"
    ]
    split = step.inputs[0].aval.ndim - len(left_sums)
    wanted = [0, *range(split, len(order)), *range(1, split)]
    if order != wanted or not split or len(left_batch) > 1:
        return None
    # An input that all rows share is repeated for each, in place of about two copies.
    row_size = math.prod(step.outputs[0].aval.shape[1:])
    if not left_batch and step.inputs[1].aval.size > 2 * row_size:
        return None

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a_rows, b_rows, b_sums = left_batch, right_batch, right_sums
        if not left_batch:
            a_rows = (min(set(range(a.ndim)) - set(left_sums)),)
            b = jnp.broadcast_to(b, (a.shape[a_rows[0]], *b.shape))
            b_rows, b_sums = (0,), tuple(i + 1 for i in right_sums)
        numbers = ((b_sums, left_sums), (b_rows, a_rows))
        return step.apply([b, a], dimension_numbers=numbers)[0]

    return product
