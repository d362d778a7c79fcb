"""Factored rows give what dense rows do, in less memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_surgery as surgery
from tests import zoo
from tests.catalog import REPRESENTATIVES, ROWS, TRANSFORMS, extra_args
from tests.helpers import as_matrix, assert_close, assert_equal, is_finite, random_tree
from tests.rows.factored.checks import (
    MIXED,
    assert_equals_dense,
    assert_steps_alike,
    both_forms,
    mixed_grads,
)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_factored_equals_dense(name):
    assert_equals_dense(*zoo.MODELS[name]())


def two_steps(tx, grads, mask):
    state, results = tx.init(MIXED), []
    for i in range(2):
        update, state = tx.update(grads, state, MIXED, row_mask=mask, **extra_args(i))
        results.append(update)
    return results, state


@pytest.mark.parametrize("row", [x for x in REPRESENTATIVES if x.stacked], ids=str)
@pytest.mark.long
def test_each_kind_of_transform_takes_factors(row):
    mask = np.array([True, False, True, True])
    dense, factored = (two_steps(row.tx, x, mask) for x in mixed_grads(broken=True))
    assert_close(factored[0], dense[0], 1e-3 if row.descends else 1e-4)
    assert_equal(
        optax.tree.get(factored[1], "marks"), optax.tree.get(dense[1], "marks")
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["pcgrad", "grab", "pair_grab"])
def test_factors_at_extreme_scales_and_with_nan(name):
    (tx,) = (row.tx for row in TRANSFORMS if row.name == name)
    mask = np.ones(ROWS, bool)
    expected, expected_state = two_steps(tx, mixed_grads()[0], mask)
    for scale in (1e-25, 1e25):
        results, state = two_steps(tx, mixed_grads(scale)[1], mask)
        scaled_back = jax.tree.map(lambda x, c=scale: np.float64(x) / c, results)
        assert_close(scaled_back, expected, 1e-4)
        assert_equal(
            optax.tree.get(state, "marks"), optax.tree.get(expected_state, "marks")
        )
    results, state = two_steps(tx, mixed_grads(broken=True)[1], mask)
    assert not is_finite(results) and is_finite(state.memory)


def mapped(fn):
    return lambda grads: surgery.gram(jax.tree.map(fn, grads))


SCHEDULED = optax.scale_by_schedule(lambda _: 0.5)


@pytest.mark.parametrize(
    "use",
    [
        mapped(lambda g: 2 * g),
        mapped(lambda g: (g / 8).astype(g.dtype)),
        mapped(lambda g: g.astype(jnp.bfloat16)),
        mapped(lambda g: g[jnp.arange(ROWS)[::-1]]),
        mapped(lambda g: g[2:]),
        mapped(lambda g: jnp.concatenate([g, g])),
        mapped(lambda g: g.mean(0)),
        lambda grads: optax.tree.add(grads, grads),
        lambda grads: SCHEDULED.update(grads, SCHEDULED.init(MIXED)),
        optax.tree.norm,
    ],
)
def test_arithmetic_on_factors_is_refused(use):
    with pytest.raises((TypeError, ValueError), match=r"factored gradient.*to_dense"):
        jax.eval_shape(use, mixed_grads()[1])
    with pytest.raises((TypeError, NotImplementedError)):
        use(mixed_grads()[1])


def test_rows_with_no_term_in_common_may_be_reordered():
    forms = both_forms(lambda w, x: zoo.score(x @ w), zoo.SQUARE, zoo.VECTORS)
    assert surgery.is_factored(forms[1])
    assert_close(*map(mapped(lambda g: g[jnp.array([2, 0])]), forms))
    assert_close(*map(mapped(lambda g: g[::-1]), mixed_grads()))


def second_difference(params, x):
    points = x[None] + 0.01 * jnp.array([-1.0, 0.0, 1.0])[:, None]
    values = jnp.tanh(points @ params["w"]).sum(1)
    return values @ jnp.array([1.0, -2.0, 1.0]) / 0.01**2


def nearly_equal_tokens(params, x):
    first, second = params["w"][jnp.argmax(x) + jnp.zeros(2, int)]
    return (first - second) @ x + 1e-3 * first @ x[::-1]


def penalty_that_balances(params, x):
    row = 1 + 1e-3 * x
    return (row @ params["w"]).sum() - params["w"].sum()


@pytest.mark.parametrize(
    "loss",
    [
        second_difference,
        pytest.param(nearly_equal_tokens, marks=pytest.mark.long),
        pytest.param(penalty_that_balances, marks=pytest.mark.long),
    ],
)
def test_terms_that_cancel_lose_no_more_than_dense_rows_do(loss):
    params, data = random_tree(0, {"w": (300, 300)}), random_tree(1, (300,), (6,))
    params["w"] /= 17
    dense, factored = both_forms(loss, params, data)
    assert surgery.is_factored(factored) == {"w": True}
    with jax.enable_x64():
        doubled = jax.tree.map(lambda x: x.astype(float), (params, data))
        exact = as_matrix(jax.vmap(jax.grad(loss), (None, 0))(*doubled))
    norms = np.linalg.norm(exact, axis=1)

    def error(grads):
        stats = surgery.task_stats(grads)
        found = stats.norms / norms, surgery.row_norms(grads) / norms
        cosines = exact @ exact.T / np.outer(norms, norms)
        return max(
            np.abs(np.stack(found) - 1).max(), np.abs(stats.cosines - cosines).max()
        )

    assert error(factored) <= 3 * error(dense) + 1e-5 < 0.01


def test_differences_of_nearly_equal_factors_do_not_cancel():
    data = zoo.VECTORS[:1] + 1e-5 * random_tree(3, (zoo.WIDTH,), (32,))
    forms = both_forms(lambda w, x: x @ w @ zoo.VECTORS[1].round(), zoo.SQUARE, data)
    tx = surgery.pair_grab(32)
    assert surgery.is_factored(forms[1])
    assert_equal(*(tx.update(x, tx.init(zoo.SQUARE))[1].marks for x in forms))


@pytest.mark.parametrize("chunk_size", [1, 4])
@pytest.mark.long
def test_chunks_aux_and_eager_calls(chunk_size):
    loss, params, data, _ = zoo.weight_penalty()
    f = surgery.value_and_example_grads(
        lambda w, x: (loss(w, x), {"x": x}),
        has_aux=True,
        chunk_size=chunk_size,
        factored=True,
    )
    (losses, aux), grads = f(params, data)
    assert_close((losses, aux), (jax.vmap(loss, (None, 0))(params, data), data))
    assert_close(surgery.gram(grads), surgery.gram(both_forms(loss, params, data)[0]))


def test_bfloat16_layers_with_float32_weights():
    def loss(w, x):
        return zoo.score(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))

    dense, factored = both_forms(loss, zoo.SQUARE, zoo.VECTORS)
    assert surgery.is_factored(factored)
    assert_close(*map(surgery.grad_sum_minibatch, (factored, dense)), 2**-7)


@pytest.mark.long
def test_a_huge_table_is_never_made_dense_for_each_row():
    table, tokens = (
        jax.ShapeDtypeStruct((50_000, 32), "float32"),
        jnp.zeros((64, 8), int),
    )
    f = surgery.value_and_example_grads(lambda w, x: zoo.score(w[x]), factored=True)
    tx = surgery.pair_grab(1024)
    step = jax.jit(lambda w, state: tx.update(f(w, tokens)[1], state, w))
    memory = (
        step.lower(table, jax.eval_shape(tx.init, table)).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 8 * 4 * table.size


@pytest.mark.long
def test_a_train_state_takes_factors():
    loss, params, data, _ = zoo.linen_mlp()

    def step(tx, grads):
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        return state.apply_gradients(grads=grads).params

    assert_steps_alike(step, loss, params, data)
