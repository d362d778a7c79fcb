"""Wrappers around what isn't one of our own aggregators, such as a chain."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_surgery as surgery
from tests.helpers import assert_close, random_tree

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
        return jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS, **extra)

    assert_close(run(disguised(method(3))), run(method(3)))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1),
        optax.adamw(optax.linear_schedule(0, 0.1, 1000, transition_begin=5)),
        optax.contrib.prodigy(),
    ],
)
def test_an_optimizer_that_the_heads_would_bypass_gives_a_warning(optimizer):
    inner = optax.chain(surgery.graddrop(3), optimizer)
    with pytest.warns(UserWarning, match="Put the optimizer after shared_only"):
        jax.eval_shape(surgery.shared_only(inner, True).init, PARAMS)
    with pytest.warns(UserWarning, match="Put the optimizer after feature_surgery"):
        surgery.feature_surgery(jnp.sin, lambda _, h: h, inner).init(jnp.ones(3))


def test_links_that_keep_the_gradients_sign_give_no_warning():
    clips = optax.chain(optax.clip(1.0), optax.clip_by_global_norm(1.0))
    with warnings.catch_warnings(record=True, action="always") as seen:
        for link in (clips, optax.ema(0.9)):
            inner = optax.chain(surgery.ppcgrad(3), link)
            surgery.shared_only(inner, True).init(PARAMS)
    assert not seen


def test_a_link_with_side_effects_is_never_run_on_made_up_gradients():
    calls = []

    def log(updates, params):
        jax.debug.callback(lambda: calls.append(1))
        return updates

    inner = optax.chain(surgery.average(3), optax.stateless(log))
    tx = surgery.shared_only(inner, True)
    tx.update(GRADS, tx.init(PARAMS), PARAMS)
    jax.effects_barrier()
    assert calls == [1]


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
