"""Batches whose examples carry task ids, and `row_counts`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_surgery as surgery
from tests import deep_zoo
from tests.catalog import REPRESENTATIVES, extra_args
from tests.helpers import aggregate, as_arrays, assert_close, assert_equal, random_tree
from tests.rows.lazy.checks import (
    PARAMS,
    assert_products,
    dense_rows,
    explain,
    loss,
)

TASKS, BATCH = 3, 20
W, X = random_tree(0, (4,)), random_tree(1, (4,), (BATCH,))
IDS = np.arange(BATCH) % TASKS


def fit(w, x):
    return jnp.sin(w @ x), x[0]


def shares(ids, counts, tasks=TASKS):
    table = (np.asarray(ids) == np.arange(tasks)[:, None]) * np.asarray(counts)
    return table / np.maximum(table.sum(1, keepdims=True), 1), table.sum(1)


def compiled(**options):
    f = surgery.value_and_mixed_grads(fit, TASKS, has_aux=True, **options)

    @jax.jit
    def run(ids, x, counts):
        value, grads, totals = f(W, ids, x, counts=counts)
        return value, as_arrays(grads), surgery.combine(grads, W[:TASKS]), totals

    return run


# With few examples to a task, each has a gradient of its own; with many, each block.
RUNS = {
    "blocks": (compiled(lazy=True), BATCH),
    "examples": (compiled(lazy=True), 7),
    "dense": (compiled(), BATCH),
    "chunks of blocks": (compiled(chunk_size=13), BATCH),
    "one by one": (compiled(chunk_size=1), 7),
}
each_way = pytest.mark.parametrize(
    "way",
    [x if x == "blocks" else pytest.param(x, marks=pytest.mark.long) for x in RUNS],
)


def batch_of(low, high):
    return st.lists(st.integers(low, high), min_size=BATCH, max_size=BATCH)


@each_way
@given(ids=batch_of(-1, TASKS - 1), counts=batch_of(0, 4))
def test_rows_are_the_count_weighted_means(way, ids, counts):
    run, size = RUNS[way]
    ids, counts, x = np.array(ids[:size]), np.array(counts[:size]), np.float64(X[:size])
    live = (ids >= 0) & (counts > 0)
    (losses, aux), rows, combined, totals = run(
        ids, np.where(live[:, None], x, np.nan), counts
    )
    table, expected_totals = shares(ids, counts)
    expected = table @ (np.cos(x @ np.float64(W))[:, None] * x)
    assert_close(losses, table @ np.sin(x @ np.float64(W)))
    assert_close(rows, expected)
    assert_close(combined, np.float64(W[:TASKS]) @ expected)
    assert_close(aux, np.where(live, x[:, 0], 0))
    assert_equal(totals, expected_totals)


@each_way
def test_a_nan_stays_in_its_own_row(way):
    run, size = RUNS[way]
    arguments = IDS[:size], X[:size].at[0].set(jnp.nan), np.ones(size, int)
    (losses, _), rows, _, _ = run(*arguments)
    assert np.isnan(losses).tolist() == np.isnan(rows).any(1).tolist() == [1, 0, 0]


@each_way
@pytest.mark.parametrize(("id_", "count"), [(TASKS, 1), (-2, 1), (0, -1)])
def test_a_wrong_id_or_count_under_jit_gives_nan(way, id_, count):
    run, size = RUNS[way]
    ids, counts = np.full(size, -1), np.ones(size, int)
    ids[2], counts[2] = id_, count
    (losses, _), rows, combined, totals = run(ids, X[:size], counts)
    assert all(np.isnan(x).all() for x in (losses, rows, combined))
    assert totals.all()


@pytest.mark.long
@pytest.mark.parametrize("tasks", [1, 3, 9])
def test_scanned_layers_are_reduced_early(tasks):
    ids, counts = np.array([0, 2, -1, 0, 2, 0]) % (tasks + 1) - 1, np.arange(6)
    table, data = shares(ids, counts, tasks)[0], deep_zoo.SEQUENCES
    dense = jax.tree.map(lambda x: jnp.tensordot(table, x, 1), dense_rows(PARAMS, data))
    f = surgery.value_and_mixed_grads(loss, tasks, lazy=True)
    assert_products(lambda p: f(p, ids, data, counts=counts)[1], PARAMS, dense)
    assert explain(f, PARAMS, ids, data)["layers"].startswith("early")


@pytest.mark.long
def test_shared_arguments_keys_and_narrow_ids():
    def noisy(w, scale, key, x):
        return scale * (w @ x) * jax.random.normal(key)

    keys = jax.random.split(jax.random.key(0), BATCH)
    f = surgery.value_and_mixed_grads(noisy, 300, in_axes=(None, 0, 1))
    counts = np.full(BATCH, 200, np.uint8)
    _, rows, totals = f(W, IDS.astype(np.uint8), 2.0, keys, X.T, counts=counts)
    each = jax.vmap(jax.grad(noisy), (None, None, 0, 0))(W, 2.0, keys, X)
    table, expected = shares(IDS, counts.astype(int), 300)
    assert_close(np.asarray(rows), table @ np.float64(each))
    assert_equal(totals, expected)


@pytest.mark.long
@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_rows_have_the_dropout_masks_of_the_losses(generator, chunk_size):
    def dropped(w, key_data, x):
        key = jax.random.wrap_key_data(key_data, impl=generator)
        return jnp.sin(w @ (x * jax.random.bernoulli(key, 0.5, x.shape)))

    keys = jax.random.key_data(
        jax.random.split(jax.random.key(0, impl=generator), BATCH)
    )
    f = surgery.value_and_mixed_grads(dropped, TASKS, chunk_size=chunk_size)
    expected = jax.jit(jax.jacfwd(lambda w: f(w, IDS, keys, X)[0]))(W)
    assert_close(np.asarray(jax.jit(f)(W, IDS, keys, X)[1]), expected)


@pytest.mark.long
def test_work_hardly_grows_with_the_tasks():
    def mlp(params, x):
        return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]).sum()

    params, x = [jnp.ones((256, 256))] * 2, jnp.ones((4096, 256))

    def flops(fn, *args):
        return jax.jit(fn).lower(*args).compile().cost_analysis()["flops"]

    def step(tasks, read):
        f = surgery.value_and_mixed_grads(mlp, tasks, lazy=True)
        return flops(lambda *a: read(f(*a)[1]), params, jnp.zeros(len(x), int), x)

    plain = flops(jax.grad(mlp), params, x)
    for tasks in 2, 100:
        assert step(tasks, surgery.grad_sum_minibatch) < 1.02 * plain
        assert step(tasks, surgery.to_dense) < 1.6 * plain


@pytest.mark.parametrize(
    ("ids", "counts", "error", "message"),
    [
        (IDS[:-1], None, ValueError, r"task_ids must have shape \(20,\)"),
        (IDS[:, None], None, ValueError, r"task_ids must have shape \(20,\)"),
        (IDS * 1.0, None, TypeError, "task_ids must hold integers"),
        (IDS > 0, None, TypeError, "task_ids must hold integers"),
        (IDS + 1, None, ValueError, "task_ids must be at most 2, got 3"),
        (jnp.array(IDS - 2), None, ValueError, "task_ids must be at least -1"),
        (IDS, 3, ValueError, r"counts must have shape \(20,\)"),
        (IDS, IDS * 1j, TypeError, "counts must be real"),
        (IDS, IDS + np.nan, ValueError, "counts must be finite"),
        (IDS, -IDS, ValueError, "counts must be at least 0"),
    ],
)
def test_bad_ids_and_counts(ids, counts, error, message):
    with pytest.raises(error, match=message):
        surgery.value_and_mixed_grads(jnp.dot, TASKS)(W, ids, X, counts=counts)


@pytest.mark.parametrize(
    "row", [x for x in REPRESENTATIVES if x.stacked and not x.descends], ids=str
)
@pytest.mark.long
def test_row_counts_are_a_mask_and_weight_nothing(row):
    grads, counts = (
        random_tree(0, (6,), (4,)).at[1].set(jnp.nan),
        np.array([5, 0, 1, 2]),
    )
    by_counts = aggregate(row.tx, grads, row_counts=counts, **extra_args())
    assert_equal(
        by_counts, aggregate(row.tx, grads, row_mask=counts > 0, **extra_args())
    )


def test_row_counts_and_row_mask_must_both_keep_a_row():
    extra = {"row_counts": [1, 0, 7], "row_mask": [False, True, True]}
    assert aggregate(surgery.average(3), [1.0, 2.0, 4.0], **extra) == 4
    assert aggregate(surgery.average(3), [1.0, 2.0, 4.0], row_counts=[0.1, 2, 0]) == 1.5
    with pytest.raises(ValueError, match="row_counts must be at least 0"):
        aggregate(surgery.average(2), [1.0, 2.0], row_counts=[-0.5, 1.0])
    with pytest.raises(ValueError, match=r"row_counts must have shape \(2,\)"):
        aggregate(surgery.average(2), [1.0, 2.0], row_counts=[1])


@pytest.mark.parametrize(
    "unit", [1, 0.125, 1e-3, 2**29, 2**33, np.float16(2e4), np.uint32(2**30)], ids=str
)
def test_multi_steps_weights_calls_by_their_counts(unit):
    tx = surgery.multi_steps(surgery.average(1), 1, every_k=3)
    state = tx.init(0.0)
    for row, count in (4.0, 1), (0.0, 3), (8.0, 1):
        counts = np.array([unit]) * count
        update, state = tx.update(jnp.array([row]), state, row_counts=counts)
    assert_close(update, 12 / 5)


@pytest.mark.parametrize(
    "unit",
    [0.01, 2**29, 2**33, np.float16(2e4), np.uint32(2**30), jnp.bfloat16(1)],
    ids=str,
)
@pytest.mark.long
def test_only_the_ratios_of_the_counts_matter(unit):
    counts, f = np.arange(BATCH) % 4, RUNS["blocks"][0]
    given = np.asarray(unit) * counts.astype(np.asarray(unit).dtype)
    if float(unit) == 2**33:  # `jit` would wrap these around before we saw them
        f = jax.jit(lambda ids, x, _, run=f.__wrapped__: run(ids, x, given))
    *found, totals = f(IDS, X, given)
    *expected, small = RUNS["blocks"][0](IDS, X, counts)
    assert_close(found, expected)
    most = 2**31 - 1 if totals.dtype == jnp.int32 else np.inf
    assert_close(totals, np.minimum(float(unit) * np.float64(small), most))


def with_plain_rows(result):
    return result[0], as_arrays(result[1]), *result[2:]


def test_any_id_is_padding_where_the_count_is_zero():
    f = surgery.value_and_mixed_grads(jnp.multiply, 2)
    arguments = 1.0, np.array([0, -100, 1, 7]), jnp.array([1, jnp.nan, 3, 4])
    for run in f, jax.jit(f):
        result = run(*arguments, counts=np.array([2, 0, 1, 0]))
        assert_equal(with_plain_rows(result), tuple(np.array([[1, 3], [1, 3], [2, 1]])))


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"chunk_size": 1}], ids=str)
@pytest.mark.long
def test_an_empty_batch_has_no_task_and_no_example(options):
    def logs(w, x):
        return jnp.log(w @ x), x[0]

    @jax.jit
    def run(ids, x):
        f = surgery.value_and_mixed_grads(logs, TASKS, has_aux=True, **options)
        value, grads, totals = f(W, ids, x)
        each = surgery.value_and_example_grads(logs, has_aux=True, **options)(W, x)
        return value, as_arrays(grads), totals, each

    shapes = [TASKS, 0, (TASKS, 4), TASKS, 0, 0, (0, 4)]
    assert_equal(run(IDS[:0], X[:0]), list(map(np.zeros, shapes)))


@pytest.mark.parametrize("lazy", [False, True])
def test_arrays_passed_by_keyword_are_mapped_and_the_rest_shared(lazy):
    def scaled(w, x, *, y, scale, mode):
        assert mode == "train"
        return scale * y * (w @ x)

    named = {"y": X[:, 0], "scale": jnp.array(2.0), "mode": "train"}
    expected = 2 * np.float64(X[:, :1] * X)
    by_example = surgery.value_and_example_grads(scaled, lazy=lazy)
    by_task = surgery.value_and_mixed_grads(scaled, TASKS, lazy=lazy)
    found = jax.jit(
        lambda: (
            as_arrays(by_example(W, X, **named)[1]),
            as_arrays(by_task(W, IDS, x=X, **named)[1]),
        )
    )()
    assert_close(found, (expected, shares(IDS, 1)[0] @ expected))
    for wrong in X[0], jax.random.key(0):
        with pytest.raises(ValueError, match="passed by keyword is always mapped"):
            by_example(W, X, **named | {"y": wrong})


@pytest.mark.long
def test_accumulating_equals_one_large_batch():
    ids, counts = np.sort(IDS), np.arange(BATCH) % 5
    f = surgery.value_and_mixed_grads(lambda *a: fit(*a)[0], TASKS, lazy=True)
    inner = optax.chain(surgery.pcgrad(TASKS), optax.sgd(1.0))
    twice = surgery.multi_steps(inner, TASKS, every_k=2)
    tx = surgery.multi_steps(twice, TASKS, every_k=2)

    @jax.jit
    def step(state, ids, x, counts):
        _, grads, totals = f(W, ids, x, counts=counts)
        return tx.update(grads, state, W, row_counts=totals)

    state = tx.init(W)
    for part in np.split(np.arange(BATCH), 4):
        update, state = step(state, ids[part], X[part], counts[part])
    assert_close(update, inner.update(f(W, ids, X, counts=counts)[1], inner.init(W))[0])
