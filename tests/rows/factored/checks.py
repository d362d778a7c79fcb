"""Factored rows against plain autodiff, and rows that have every kind of term."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_surgery as surgery
from tests import zoo
from tests.catalog import ROWS
from tests.helpers import (
    as_vector,
    assert_close,
)
from tests.rows.products import Products


def both_forms(loss, params, data, **options):
    """The dense gradients by plain autodiff, and ours."""
    dense = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, data)
    f = surgery.value_and_example_grads(loss, factored=True, **options)
    return dense, jax.jit(f)(params, data)[1]


def assert_equals_dense(loss, params, data, count):
    dense, factored = both_forms(loss, params, data)
    assert sum(jax.tree.leaves(surgery.is_factored(factored))) == count
    assert jax.tree.structure(surgery.is_factored(factored)) == jax.tree.structure(
        params
    )
    products = Products(dense)
    products.check(jax.jit(products.read)(factored))


def mixed_loss(params, row):
    """Every kind of term: outer products, a look-up, an offset and a dense leaf."""
    tokens, scale = row
    hidden = jnp.tanh(params["table"][tokens] @ params["w"] + params["b"])
    return scale * zoo.score(hidden @ params["table"].T) + jnp.sum(params["w"] ** 2)


MIXED = {"table": zoo.SQUARE, "w": zoo.SQUARE.T, "b": zoo.VECTORS[0]}


@functools.cache
def mixed_grads(scale=1.0, broken=False):
    scales = jnp.arange(1.0, ROWS + 1).at[1].multiply(jnp.nan if broken else -1)
    data = zoo.TOKENS[:ROWS, :2], scales
    dense, factored = both_forms(lambda p, x: scale * mixed_loss(p, x), MIXED, data)
    assert surgery.is_factored(factored) == {"table": True, "w": True, "b": False}
    return dense, factored


def assert_steps_alike(step, loss, params, data):
    """`step(tx, grads)` returns the new parameters."""
    tx = optax.chain(
        surgery.shared_only(surgery.pcgrad(zoo.ROWS), True), optax.sgd(1.0)
    )
    dense, factored = (step(tx, grads) for grads in both_forms(loss, params, data))
    assert not np.allclose(as_vector(factored), as_vector(params))
    assert_close(factored, dense, 1e-4)
