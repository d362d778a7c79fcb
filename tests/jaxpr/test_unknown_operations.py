"""What a new JAX may do: rename a primitive, or give it another parameter."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import optax_surgery as surgery
from optax_surgery._jaxpr import graphs, primitives
from tests.helpers import as_matrix, assert_close, random_tree

STACK, DATA = random_tree(0, (3, 8, 8)) / 3, random_tree(1, (4, 8))


def scanned(stack, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    return jax.jit(lambda x, w: lax.scan(layer, x, w)[0])(x, stack.mT).sum()


def assert_gram_is_exact(loss, params, **options):
    f = surgery.value_and_example_grads(loss, **options)
    rows = as_matrix(jax.vmap(jax.grad(loss), (None, 0))(params, DATA))
    assert_close(jax.jit(lambda: surgery.gram(f(params, DATA)[1]))(), rows @ rows.T)


@pytest.mark.parametrize("name", ["scan", "jit", "transpose"])
def test_a_scanned_leaf_that_falls_back_is_exact_and_warns(name, monkeypatch):
    monkeypatch.setitem(primitives._PARAMETERS, name, "")
    with pytest.warns(UserWarning, match=f"stacked for a scan, but .*{name}"):
        assert_gram_is_exact(scanned, STACK, lazy=True)


def test_a_renamed_scan_warns(monkeypatch):
    monkeypatch.delitem(primitives._PARAMETERS, "scan")
    with pytest.warns(UserWarning, match=r"shape \(3, 8, 8\) is stacked for a scan"):
        assert_gram_is_exact(scanned, STACK, lazy=True)


@pytest.mark.filterwarnings("error")
def test_nothing_warns_of_a_known_scan_or_of_rows_that_are_asked_for_dense():
    assert_gram_is_exact(scanned, STACK, lazy=True)
    f = surgery.value_and_example_grads(lambda w, x: scanned(w[::-1], x), lazy=True)
    assert jax.eval_shape(lambda: surgery.to_dense(f(STACK, DATA)[1])).ndim == 4


def test_a_product_with_an_unknown_parameter_is_not_factored(monkeypatch):
    def is_factored():
        f = surgery.value_and_example_grads(
            lambda w, x: jnp.tanh(x @ w).sum(), factored=True
        )
        return surgery.is_factored(jax.eval_shape(f, STACK[0], DATA)[1])

    assert is_factored()
    monkeypatch.setitem(primitives._PARAMETERS, "dot_general", "dimension_numbers")
    assert not is_factored()


def test_dense_rows_are_interpreted_only_where_that_saves_a_transpose(monkeypatch):
    applied, apply = [], graphs.Equation.apply
    monkeypatch.setattr(
        graphs.Equation, "apply", lambda *x, **kw: applied.append(1) or apply(*x, **kw)
    )

    def is_interpreted(loss):
        applied.clear()
        f = surgery.value_and_example_grads(loss)
        jax.eval_shape(f, STACK[0], jnp.ones((4, 5, 8)))
        return bool(applied)

    assert is_interpreted(lambda w, x: jnp.tanh(x @ w).sum())
    assert not is_interpreted(lambda w, x: jnp.tanh(x * w[0]).sum())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not is_interpreted(lambda w, x: jnp.tanh(x @ w).sum())
