"""`weight_by_gram(init=)`. The catalog holds one such method to the whole contract."""

import jax
import jax.numpy as jnp
import pytest

import optax_surgery as surgery
from tests.helpers import aggregate, assert_equal

GRADS = jnp.eye(2)


def test_fn_gets_the_mask_and_the_extra_arguments():
    def fn(stats, memory, *, row_mask, rate, **_):
        return {"a": rate, "b": rate}, memory + row_mask

    tx = surgery.weight_by_gram({"a": 0, "b": 0}, fn, init=lambda: jnp.zeros(2, int))
    update, state = tx.update(GRADS, tx.init(GRADS[0]), row_counts=[3, 0], rate=2.0)
    _, state = tx.update(GRADS, state, rate=1.0)
    assert_equal((update, state.memory), (jnp.array([2, 0]), jnp.array([2, 1])))


def test_a_memory_that_is_not_finite_is_discarded():
    def fn(stats, total, *, loss, **_):
        return stats.norms, total + loss

    tx = surgery.weight_by_gram(2, fn, init=lambda: 0.0)
    state = tx.init(GRADS[0])
    assert not state.memory.weak_type
    for loss in (1.0, jnp.nan, 2.0):
        _, state = tx.update(GRADS, state, loss=loss)
    assert state.memory == 3


@pytest.mark.parametrize("unseen", [jnp.inf, jnp.nan])
def test_a_memory_may_start_out_not_finite(unseen):
    def fn(stats, least, *, row_mask, **_):
        return stats.norms, jnp.where(row_mask, jnp.fmin(least, stats.norms), least)

    tx = surgery.weight_by_gram(2, fn, init=lambda: jnp.full(2, unseen))
    _, state = tx.update(GRADS, tx.init(GRADS[0]), row_mask=[True, False])
    _, state = tx.update(2 * GRADS, state, row_mask=[False, True])
    assert state.memory.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("fn", "init", "form"),
    [
        (lambda stats, memory, **_: None, None, r"Without init.*fn\(stats\)"),
        (lambda stats, memory: None, lambda: 0.0, r"row_mask, \*\*extra_args"),
        (lambda *_, **__: None, lambda params: 0.0, r"init\(\)"),
    ],
)
def test_a_function_of_the_wrong_form_is_shown_the_right_one(fn, init, form):
    with pytest.raises(TypeError, match=form):
        aggregate(surgery.weight_by_gram(2, fn, init=init), GRADS)


@pytest.mark.parametrize(
    ("init", "result", "message"),
    [
        (lambda: 0.0, jnp.ones(2), r"a pair \(weights, memory\)"),
        (lambda: 0.0, (jnp.ones(2), jnp.ones(2)), "structure and shapes of init's"),
        (lambda: 0, (jnp.ones(2), 0.5), "Start it as a float"),
        (lambda: 0.0, (jnp.ones(3), 0.5), r"fn must have shape \(2,\)"),
        (lambda: jax.random.key(0), None, "Use jax.random.PRNGKey"),
        (jnp.zeros(2), None, "init must be a function"),
    ],
)
def test_mistakes_are_named(init, result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aggregate(surgery.weight_by_gram(2, lambda *_, **__: result, init=init), GRADS)
