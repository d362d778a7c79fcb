"""Lazy rows against plain autodiff, and what they cost by the compiled program."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_surgery as surgery
from tests import deep_zoo, zoo
from tests.catalog import REPRESENTATIVES, ROWS, extra_args
from tests.deep_zoo import SEQUENCES, STACK, layer, run
from tests.helpers import as_vector, assert_close, is_finite
from tests.rows.lazy.checks import (
    PARAMS,
    assert_equals_dense,
    assert_products,
    dense_rows,
    explain,
    loss,
)

long = pytest.mark.long


@pytest.mark.parametrize(
    "name",
    [x if "axis_1" in x else pytest.param(x, marks=long) for x in deep_zoo.MODELS],
)
def test_deep_models_equal_dense(name):
    # A weighted pass rounds the sum to float16, and dense rows each of its terms.
    tol = 2 * jnp.finfo(jnp.float16).eps if name == "cast_and_scaled" else 1e-4
    warns = pytest.warns(UserWarning, match="is stacked for a scan, but")
    with warns if name in deep_zoo.FALL_BACK else contextlib.nullcontext():
        assert_equals_dense(*deep_zoo.MODELS[name](), tol)


@long
@pytest.mark.parametrize("name", zoo.MODELS)
def test_shallow_models_equal_dense(name):
    assert_equals_dense(*zoo.MODELS[name]()[:3], None)


DATA = SEQUENCES[:ROWS]


def task_losses(params):
    penalty = jnp.sum(params["layers"] ** 2)
    return jnp.sin(run(DATA[0], params["layers"]) @ params["head"]) + penalty


LAZY = surgery.value_and_example_grads(loss, lazy=True)


@long
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_tasks_and_chunks(chunk_size):
    options = {"lazy": True, "chunk_size": chunk_size}
    together = surgery.value_and_task_grads(task_losses, **options)
    assert_products(lambda p: together(p)[1], PARAMS, jax.jacrev(task_losses)(PARAMS))
    by_example = surgery.value_and_example_grads(loss, **options)
    assert_products(lambda p: by_example(p, DATA)[1], PARAMS, dense_rows(PARAMS, DATA))
    for line in explain(together, PARAMS), explain(by_example, PARAMS, DATA):
        assert ("early" if chunk_size is None else "chunk_size") in line["layers"]


@long
def test_separate_functions_keep_a_masked_nan_out():
    functions = {
        name: lambda p, x, i=i: (loss(p, x[i]), i) for i, name in enumerate("abc")
    }
    f = surgery.value_and_task_grads(functions, has_aux=True, lazy=True)
    with pytest.warns(UserWarning, match="more than one scan"):
        assert_products(lambda p: f(p, DATA)[1], PARAMS, dense_rows(PARAMS, DATA[:3]))
    (losses, aux), grads = f(PARAMS, DATA.at[1].set(jnp.nan))
    assert aux == {"a": 0, "b": 1, "c": 2}
    assert_close(losses["c"], loss(PARAMS, DATA[2]))
    tx, mask = surgery.average(list("abc")), np.array([True, False, True])
    update, _ = tx.update(grads, tx.init(PARAMS), PARAMS, row_mask=mask)
    rows = dense_rows(PARAMS, DATA[:3])
    assert_close(update, jax.tree.map(lambda x: x[mask].mean(0), rows))


def two_steps(tx, make_grads):
    @jax.jit
    def step(state, data, extra):
        mask = np.array([True, False, True, True])
        return tx.update(make_grads(data), state, PARAMS, row_mask=mask, **extra)

    first, state = step(tx.init(PARAMS), DATA, extra_args(0))
    second, state = step(state, SEQUENCES[-ROWS:] / 2, extra_args(1))
    return first, second, state


@long
@pytest.mark.parametrize("row", [x for x in REPRESENTATIVES if x.stacked], ids=str)
def test_each_kind_of_transform_takes_lazy_rows(row):
    actual = two_steps(row.tx, lambda data: LAZY(PARAMS, data)[1])
    assert_close(actual, two_steps(row.tx, lambda x: dense_rows(PARAMS, x)), 1e-4)


@long
def test_the_other_readers_take_lazy_rows():
    chained = surgery.per_leaf(optax.chain(surgery.mgda(ROWS), optax.scale(2)))

    def read(grads):
        return (
            surgery.gram(grads),
            surgery.row_norms(grads),
            surgery.herding_bound(grads),
            surgery.grad_sum_minibatch(grads),
            surgery.grad_accumulate(grads, PARAMS, 0.5),
            chained.update(grads, chained.init(PARAMS))[0],
        )

    expected = read(dense_rows(PARAMS, DATA))
    assert_close(jax.jit(lambda: read(LAZY(PARAMS, DATA)[1]))(), expected, 1e-4)
    assert_close(read(LAZY(PARAMS, DATA)[1]), expected, 1e-4)


@long
def test_any_scale_and_nan():
    f = surgery.value_and_example_grads(lambda p, x, c: c * loss(p, x), lazy=True)
    tx = surgery.nash_mtl(ROWS)

    @jax.jit
    def update(scales, mask):
        grads = f(PARAMS, DATA, scales)[1]
        result, state = tx.update(grads, tx.init(PARAMS), PARAMS, row_mask=mask)
        return result, state.task_norms / scales

    ones, everything = jnp.ones(ROWS), jnp.ones(ROWS, bool)
    for scales in 1e-25 * ones, 1e25 * ones, jnp.array([1e-10, 1, 1e10, 1]):
        assert_close(update(scales, everything), update(ones, everything), 1e-4)
    assert not is_finite(update(ones.at[1].set(jnp.nan), everything)[0])
    assert not as_vector(update(ones * jnp.nan, ~everything)[0]).any()


@long
def test_half_precision_carries_extreme_weights():
    params = jax.tree.map(lambda x: x.astype(jnp.float16) / 4, PARAMS)
    data = DATA.astype(jnp.float16)

    @jax.jit
    def total(weight):
        return surgery.grad_accumulate(LAZY(params, data)[1], None, weight)

    for weight in 1e-12, 1e12:
        scaled_back = jax.tree.map(lambda x, w=weight: np.float64(x) / w, total(weight))
        assert_close(scaled_back, total(1.0), 0.01)


def count_layer_runs(tx, steps):
    """How often the forward pass runs a layer for an example, in each step."""
    calls = []

    def counted(x, w):
        jax.debug.callback(lambda _: calls.append(None), x)
        return layer(x, w)

    f = surgery.value_and_example_grads(
        lambda p, x: zoo.score(run(x, p["layers"], counted)), lazy=True
    )
    step = jax.jit(lambda state: tx.update(f(PARAMS, DATA)[1], state, PARAMS))
    state, counts = tx.init(PARAMS), []
    for _ in range(steps):
        _, state = jax.block_until_ready(step(state))
        jax.effects_barrier()
        counts.append(len(calls) / (ROWS * len(STACK)))
        calls.clear()
    return counts


@long
def test_the_forward_pass_runs_once():
    amortized = surgery.amortized(surgery.mgda(ROWS), every_k=2)
    assert count_layer_runs(amortized, 2) == [1, 1]
    assert count_layer_runs(surgery.grab(9, sketch_size=4), 1) == [1]


def compiled(tx, f=LAZY):
    def step(params, data):
        losses, grads = f(params, data)
        return losses, tx.update(grads, tx.init(params), params)

    return jax.jit(step).lower(PARAMS, DATA).as_text()


def test_passes_are_as_few_as_promised():
    def products(*args):
        return compiled(*args).count("dot_general")

    def plain(params, data):
        return jax.value_and_grad(lambda p: jax.vmap(loss, (None, 0))(p, data).sum())(
            params
        )

    assert products(surgery.average(ROWS)) == products(optax.identity(), plain)
    tx = surgery.weight_by_gram(ROWS, lambda stats: stats.norms)
    on_head = surgery.measure_on(tx, {"head": True, "layers": False})
    # The forward scan, the weighted backward one and, to measure the layers, a third.
    assert [compiled(x).count("stablehlo.while") for x in (on_head, tx)] == [2, 3]


def test_settings_around_the_call_reach_every_pass():
    def f(*args):
        with jax.default_matmul_precision("highest"):
            return surgery.value_and_example_grads(loss, lazy=True, chunk_size=2)(*args)

    lines = compiled(surgery.grab(9), f).splitlines()
    assert all(
        "HIGHEST" in line
        for line in lines
        if "x8x8xf32>" in line and "dot_general" in line
    )


@long
def test_train_state_trains_as_on_dense_rows():
    tx = optax.chain(surgery.pcgrad(ROWS), optax.sgd(0.1))
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    step = jax.jit(
        lambda state: state.apply_gradients(grads=LAZY(state.params, DATA)[1])
    )
    assert_close(
        step(state), state.apply_gradients(grads=dense_rows(PARAMS, DATA)), 1e-4
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("nested_scans_in_jit", "early, in 4 parts of 2 KiB"),
        ("unrolled_with_remat", "not stacked for a scan"),
        ("one_stack_used_twice", "more than one scan"),
        ("one_layer_repeated", "summed over the steps of a loop"),
        ("layers_mixed_beforehand", "`cumsum` stands between"),
        ("first_layer_used_again", "also used outside its scan"),
        ("scan_in_a_branch", "inside a cond"),
    ],
)
def test_explanations(name, reason):
    fun, params, data, _ = deep_zoo.MODELS[name]()
    lines = explain(surgery.value_and_example_grads(fun, lazy=True), params, data)
    assert reason in next(iter(lines.values()))


def with_no_aggregator(tx):
    return lambda grads: optax.apply_updates(
        PARAMS, tx.update(grads, tx.init(PARAMS), PARAMS)[0]
    )


@pytest.mark.parametrize(
    "misuse",
    [
        lambda grads: grads,
        lambda grads: jax.jit(surgery.gram)(grads),
        lambda grads: jax.tree.map(lambda x: x / 2, grads),
        lambda grads: jax.tree.map(lambda x: x.mean(0), grads),
        lambda grads: jax.tree.map(lambda x: x[0], grads),
        lambda grads: jax.tree.map(jnp.abs, grads),
        lambda grads: jax.tree.map(np.asarray, grads),
        lambda grads: optax.tree.norm(grads),
        lambda grads: surgery.gram({**grads, "head": jnp.ones((ROWS, 8))}),
        lambda grads: surgery.gram({**grads, "head": LAZY(PARAMS, DATA)[1]["head"]}),
        with_no_aggregator(optax.sgd(0.1)),
        with_no_aggregator(optax.adamw(0.1)),
        with_no_aggregator(optax.adafactor(0.1)),
        with_no_aggregator(optax.identity()),
        with_no_aggregator(optax.chain(optax.clip(1), surgery.pcgrad(ROWS))),
        with_no_aggregator(optax.apply_if_finite(surgery.pcgrad(ROWS), 1)),
    ],
)
def test_misuse_names_the_remedy(misuse):
    f = surgery.value_and_example_grads(lambda p, x: x[0] @ p["head"], lazy=True)
    with pytest.raises((TypeError, ValueError, AttributeError), match="to_dense"):
        jax.eval_shape(lambda: misuse(f(PARAMS, DATA)[1]))


def test_optax_multi_steps_names_ours():
    f = surgery.value_and_example_grads(lambda p, x: x[0] @ p["head"], lazy=True)
    step = with_no_aggregator(optax.MultiSteps(surgery.pcgrad(ROWS), 2))
    with pytest.raises(TypeError, match=r"surgery\.multi_steps"):
        jax.eval_shape(lambda: step(f(PARAMS, DATA)[1]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="choose one"):
        surgery.value_and_example_grads(loss, lazy=True, factored=True)
    with pytest.raises(TypeError, match="one real scalar"):
        surgery.value_and_example_grads(jnp.multiply, lazy=True)(1.0, DATA)
    with pytest.raises(TypeError, match=r"\['steps'\] is int"):
        LAZY({**PARAMS, "steps": 3}, DATA)
    with pytest.raises(TypeError, match="lazy=True"):
        surgery.explain_lazy(PARAMS)
