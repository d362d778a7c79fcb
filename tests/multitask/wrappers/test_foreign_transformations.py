"""Wrappers around what isn't one of our own aggregators, such as a chain."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_surgery as surgery
from tests.helpers import assert_close, random_tree, without_records

PARAMS = {"a": jnp.ones(3), "b": jnp.ones((2, 3))}
GRADS, OTHERS = (random_tree(i, {"a": (3,), "b": (2, 3)}, (3,)) for i in range(2))
WRAPPERS = {
    "crmogm": surgery.crmogm,
    "per_leaf": surgery.per_leaf,
    "by_layer": lambda tx: surgery.per_leaf(tx, scan_axis={"a": None, "b": 0}),
    "shared_only": lambda tx: surgery.shared_only(tx, {"a": False, "b": True}),
}


def disguised(tx):
    return tx._replace(update=lambda *args, **kwargs: tx.update(*args, **kwargs))


@pytest.mark.parametrize(
    ("wrapper", "method"),
    [*((x, surgery.ppcgrad) for x in WRAPPERS), ("shared_only", surgery.modo)],
)
def test_the_adapter_gives_what_the_method_itself_does(wrapper, method):
    extra = {"row_mask": jnp.array([True, False, True])}
    # `shared_only` takes a second batch to be meant for what it wraps.
    if method is surgery.modo or wrapper != "shared_only":
        extra["other_grads"] = OTHERS

    def run(tx):
        tx = WRAPPERS[wrapper](tx)
        update, state = jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS, **extra)
        return update, without_records(state)

    assert_close(run(disguised(method(3))), run(method(3)))


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(surgery.average(3), optax.sgd(0.1)),
        optax.chain(surgery.graddrop(3), optax.adam(0.1)),
        optax.chain(surgery.trimmed_mean(3, trim=1), optax.clip(1.0)),
        surgery.multi_steps(
            optax.chain(surgery.average(3), optax.sgd(1)), 3, every_k=2
        ),
        optax.inject_hyperparams(optax.sgd)(0.1),
        optax.scale(-1.0),
    ],
)
def test_what_may_hold_an_optimizer_that_the_heads_would_bypass_is_refused(inner):
    with pytest.raises(TypeError, match="Put the rest after shared_only"):
        jax.eval_shape(surgery.shared_only(inner, True).init, PARAMS)
    with pytest.raises(TypeError, match="Put the rest after feature_surgery"):
        surgery.feature_surgery(jnp.sin, lambda _, h: h, inner).init(jnp.ones(3))


def test_an_aggregator_with_scheduled_options_is_still_one():
    factory = optax.inject_hyperparams(surgery.cagrad, static_args="num_tasks")
    updates = [
        tx.update(GRADS, tx.init(PARAMS), PARAMS)[0]
        for tx in map(WRAPPERS["shared_only"], [factory(3), surgery.cagrad(3)])
    ]
    assert_close(*updates)


def test_named_tasks_hand_a_link_nothing_but_a_mask_that_is_an_array():
    def count_live(updates, state, params, *, row_mask):
        return jax.tree.map(lambda x: x * row_mask.sum(), updates), state

    names = dict.fromkeys("xyz")
    link = optax.GradientTransformationExtraArgs(optax.init_empty_state, count_live)
    tx = surgery.multi_steps(
        optax.chain(surgery.average(names), link), names, every_k=1
    )
    update, _ = tx.update(GRADS, tx.init(PARAMS), PARAMS)
    assert_close(update, jax.tree.map(lambda x: x.sum(0), GRADS))
