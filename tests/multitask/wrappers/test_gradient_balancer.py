"""`gradient_balancer`, and `sketch_size` there and in `amortized`."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from optax_surgery import plots
from tests import oracles
from tests.catalog import METHODS, ROWS, extra_args
from tests.helpers import (
    as_matrix,
    assert_close,
    assert_equal,
    random_tree,
    types_of,
    weighted_sum,
)
from tests.multitask.wrappers.test_amortized_and_measure_on import (
    NEED_THE_ROWS,
    PARAMS,
    rows_at,
)

EVEN = surgery.gradient_balancer(surgery.equal_norms(3))
measure = jax.jit(EVEN.measure)


def shares(weights):
    return np.float64(weights) / np.abs(weights).sum()


def after(*norms, **extra_args):
    state = EVEN.init()
    for each in norms:
        state = measure(state, np.diag(np.float32(each)), **extra_args)
    return state


@pytest.mark.parametrize(
    "row",
    [
        x
        if x.name in "pcgrad gradnorm crmogm"
        else pytest.param(x, marks=pytest.mark.long)
        for x in METHODS
        if x.name not in NEED_THE_ROWS.split()
    ],
    ids=str,
)
def test_with_no_past_the_weights_are_the_aggregators(row):
    balancer = surgery.gradient_balancer(row.tx, decay=0)
    state, own = balancer.init(), row.tx.init(PARAMS)
    for step in range(3):
        state = balancer.measure(state, rows_at(step), **extra_args(step))
        own = row.tx.update(rows_at(step), own, **extra_args(step))[1]
        assert_close(state.task_weights, shares(optax.tree.get(own, "task_weights")))
        assert types_of(state) == types_of(balancer.init())


def test_the_weights_solve_the_running_average():
    balancer = surgery.gradient_balancer(surgery.nash_mtl(ROWS), decay=0.75)
    state, rows = balancer.init(), [np.float64(rows_at(i)) for i in range(3)]
    assert_equal(state.task_weights, np.full(ROWS, 1 / ROWS))
    for each in rows:
        state = balancer.measure(state, np.float32(each))
    gram = sum(w * x @ x.T for w, x in zip([9 / 16, 3 / 16, 1 / 4], rows))
    weights = np.float64(state.task_weights)
    gains = weights * (gram @ weights)
    assert_close(gains, np.full(ROWS, gains.mean()))
    assert_close(weights.sum(), 1)
    assert_close(state.task_norms, np.sqrt(np.diag(gram)))


@pytest.mark.parametrize("odd", [0, np.nan, np.inf])
def test_a_row_that_is_zero_or_not_finite_is_left_out(odd):
    assert_close(after([1, 4, odd]).task_weights, shares([1, 1 / 4, 5 / 8]))
    assert_close(after([1, 4, 2], [1, 4, odd]).task_weights, shares([4, 1, 2]))
    assert_close(after([odd] * 3).task_weights, shares([1, 1, 1]))


def test_an_absent_task_keeps_its_weight():
    state = measure(after([1, 4, 2]), np.diag([1, 4, np.nan]), row_counts=[5, 5, 0])
    assert_close(state.task_weights, shares([4, 1, 2]))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_spike_rules_until_the_next_measurement(scale):
    norms = scale * np.array([[1, 4, 2], [1, 4, 2e3], [1, 4, 2]])
    assert_close(after(*norms).task_weights, shares([4, 1, 2]))


def test_the_last_weights_stay_if_the_method_has_none():
    balancer = surgery.gradient_balancer(surgery.nash_mtl(2), decay=0)
    state = balancer.measure(balancer.init(), jnp.diag(jnp.array([1.0, 3.0])))
    state = balancer.measure(state, jnp.array([[1.0, 0.0], [-1.0, 0.0]]))
    assert_close(state.task_weights, [0.75, 0.25])


def test_the_loss_is_a_mean_over_the_live_tasks():
    state, losses = after([1, 4, 2]), {"a": 1.0, "b": jnp.nan, "c": 4.0}
    live = {"a": True, "b": False, "c": True}
    value, grads = jax.value_and_grad(EVEN.loss, 1)(state, losses, row_mask=live)
    assert_close((value, grads), (2, {"a": 2 / 3, "b": 0, "c": 1 / 3}))
    assert_close(EVEN.loss(state, jnp.array([7.0, 14, 21])), 12)
    assert EVEN.loss(state, losses, row_mask=dict.fromkeys(live, False)) == 0


def test_measure_on_chooses_the_leaves():
    on = surgery.measure_on(surgery.equal_norms(2), {"last": True, "rest": False})
    balancer = surgery.gradient_balancer(on)
    grads = {"last": jnp.array([1.0, 3.0]), "rest": jnp.array([9.0, 0.0])}
    assert_close(balancer.measure(balancer.init(), grads).task_weights, [0.75, 0.25])


def test_metrics_and_plots_read_the_state():
    state = after([1, 4, 2])
    logged = surgery.metrics(state, task_names=list("abc"))
    assert len(logged) == 9
    assert_close([logged["task_weights/b"], logged["task_norms/b"]], [1 / 7, 4])
    assert_close(
        plots.cosine_matrix(state).images[0].get_array().diagonal(), np.ones(3)
    )


def test_a_restored_state_goes_on_alike():
    balancer = surgery.gradient_balancer(surgery.crmogm(surgery.pcgrad(ROWS)))
    state = balancer.measure(balancer.init(), rows_at(0))
    saved = flax.serialization.to_bytes(state)
    restored = flax.serialization.from_bytes(balancer.init(), saved)
    assert_equal(*(balancer.measure(x, rows_at(1)) for x in (restored, state)))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_sketches_give_the_cosines_and_the_norms_are_exact(scale):
    noise = random_tree(0, {"a": (200, 100), "b": (7,)}, (3,))
    mixing = scale * np.array([[1, 0, 0], [-30, 40, 0], [0.1, 0.1, 0.1]], "float32")
    grads = jax.tree.map(lambda x: jnp.tensordot(mixing, x, 1), noise)
    rows = as_matrix(grads)
    units = rows / oracles.norms(rows)[:, None]
    state, (update, chained) = sketched(grads)
    for each in state, chained.inner_state:
        assert_close(each.task_norms / oracles.norms(rows), np.ones(3))
        assert 1e-5 < np.abs(each.task_cosines - units @ units.T).max() < 3 / 2**7
    assert_close(update, weighted_sum(grads, chained.inner_state.task_weights))


@jax.jit
def sketched(grads):
    balancer = surgery.gradient_balancer(surgery.nash_mtl(3), sketch_size=2**14)
    tx = surgery.amortized(surgery.nash_mtl(3), every_k=5, sketch_size=2**14)
    params = jax.tree.map(lambda x: x[0], grads)
    return balancer.measure(balancer.init(), grads), tx.update(grads, tx.init(params))


def test_a_nan_in_a_sketched_row_reaches_only_the_update():
    grads = random_tree(0, {"a": (200, 100), "b": (7,)}, (3,))
    grads["b"] = grads["b"].at[0, 0].set(jnp.nan)
    state, (update, chained) = sketched(grads)
    assert np.isnan(update["a"]).all()
    assert_close(state.task_weights[0], 1 / 3)
    assert_equal(chained.average.presence, [0, 1, 1])


def test_bad_arguments():
    with pytest.raises(TypeError, match="can't go in gradient_balancer"):
        surgery.gradient_balancer(surgery.graddrop(2))
    with pytest.raises(ValueError, match="sketch_size must be at least 1"):
        surgery.gradient_balancer(surgery.mgda(2), sketch_size=0)
    with pytest.raises(TypeError, match="init takes no parameters"):
        EVEN.init(PARAMS)
    with pytest.raises(TypeError, match=r"state from init\(\) first"):
        EVEN.measure(jnp.eye(3), EVEN.init())
    with pytest.raises(ValueError, match="has 2 rows, but num_tasks is 3"):
        EVEN.measure(EVEN.init(), jnp.eye(2))
    with pytest.raises(ValueError, match="carry_over"):
        surgery.gradient_balancer(surgery.mgda(2)).loss(EVEN.init(), [1.0, 2.0])
    with pytest.raises(TypeError, match="Leave it out of the cast"):
        EVEN.measure(optax.tree.cast(EVEN.init(), "bfloat16"), jnp.eye(3))
    with pytest.raises(TypeError, match=r"looks like the pair \(losses, grads\)"):
        jax.eval_shape(EVEN.measure, EVEN.init(), (jnp.ones(3), jnp.eye(3)))
