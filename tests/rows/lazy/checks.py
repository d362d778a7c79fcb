"""Lazy rows against plain autodiff, and a small scanned model to try them on."""

import jax
import jax.numpy as jnp

import optax_surgery as surgery
from tests import zoo
from tests.deep_zoo import STACK, layer, run
from tests.helpers import assert_close
from tests.rows.products import Products


def gram_by_task_stats(grads):
    norms, cosines = surgery.task_stats(grads)
    return jnp.outer(norms, norms) * cosines


def assert_products(make_grads, params, dense, tol=1e-4):
    """`make_grads(params)` is traced, and must stand for `dense`."""
    products = Products(dense)

    @jax.jit
    def read(params):
        grads = make_grads(params)
        return products.read(grads, gram_by_task_stats), surgery.sketch(grads, 8)

    found, sketched = read(params)
    products.check(found, tol)
    assert_close(sketched, jax.jit(lambda x: surgery.sketch(x, 8))(dense), tol)


def assert_equals_dense(loss, params, data, early, tol=1e-4):
    dense = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, data)
    f = surgery.value_and_example_grads(loss, lazy=True)
    assert_products(lambda p: f(p, data)[1], params, dense, tol)
    if early is not None:
        lines = explain(f, params, data).values()
        assert sum(line.startswith("early") for line in lines) == early, lines


def explain(f, *args):
    lines = {}
    jax.eval_shape(lambda *args: lines.update(surgery.explain_lazy(f(*args)[1])), *args)
    return lines


PARAMS = {"head": STACK[0, 0], "layers": STACK}


def loss(params, x):
    return zoo.score(run(x, params["layers"], jax.checkpoint(layer)) @ params["head"])


dense_rows = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
