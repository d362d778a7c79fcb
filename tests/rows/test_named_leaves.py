"""A leaf of named rows reads as an array, and keeps its names when changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests.helpers import assert_close
from tests.rows.test_named_rows import NAMES, W, both_kinds, rows, step


@both_kinds
def test_to_dense_keeps_the_names_and_the_counts(lazy):
    tx = surgery.weighted_sum(NAMES, weights=[1, 0.1])
    assert_close(step(tx, surgery.to_dense(rows(lazy)))[0], [1, 1])
    by_task = surgery.value_and_mixed_grads(jnp.dot, 3, lazy=lazy)
    counted = surgery.to_dense(by_task(W, jnp.arange(2), 6 * jnp.eye(2))[1])
    assert_close(step(surgery.average(3), counted)[0], [3, 3])
    unnamed = rows(lazy, lambda w: (w[0], w[1]))
    for bare in surgery.to_dense(counted, plain=True), surgery.to_dense(unnamed):
        assert isinstance(bare, jax.Array)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype("float16"),
        lambda x: x.clip(max=20),
        lambda x: x.round().conj().copy(),
        lambda x: jax.tree.map(lambda p, g: g + 0.1 * p, W, x),
        lambda x: jax.tree.map(lambda g: jnp.clip(g, -20, 20), x),
    ],
)
def test_a_change_to_a_leafs_entries_keeps_the_names(change):
    tx = surgery.weighted_sum(NAMES, weights=[1, 0.1])
    assert_close(step(tx, change(rows()))[0], [1, 1])


def test_at_is_refused_where_it_would_lose_the_names():
    with pytest.raises(AttributeError, match=r"names\. Use jax\.tree\.map"):
        rows().at[0].set(0)
    assert_close(rows(fun=lambda w: 3 * w).at[0].set(0), [[0, 0], [0, 3]])


def test_rows_that_were_regrouped_are_not_read_in_another_order():
    def twice(x):
        return jnp.repeat(x, 2, axis=0)

    grads, losses = jax.tree.map(twice, rows()), {"main": W, "aux": W}
    with pytest.raises(ValueError, match="tree of their losses"):
        step(surgery.average(["main/0", "main/1", "aux/0", "aux/1"]), grads)
    state = step(surgery.equal_norms(losses), grads)[1]
    assert surgery.metrics(state)["task_norms/aux/1"] == 10


def test_a_leaf_reads_as_an_array():
    grads, expected = rows(), [[0, 10], [1, 0]]
    assert (grads.shape, grads.dtype, len(grads)) == ((2, 2), jnp.float32, 2)
    assert grads.tolist() == np.asarray(grads).tolist() == expected
    assert grads[1].tolist() == [1, 0]
    assert (grads + 0).tolist() == jnp.asarray(grads).tolist() == expected
    assert (jnp.ones(2) @ grads).tolist() == grads.sum(0).tolist() == [1, 10]
    assert "tasks=['aux', 'main']" in repr(grads)
    assert isinstance(surgery.to_dense(grads, plain=True), jax.Array)


def test_rows_that_were_averaged_are_an_ordinary_gradient():
    gradient = jax.tree.map(lambda x: x.mean(axis=0), rows())
    assert isinstance(gradient, jax.Array)
    assert_close(
        optax.apply_updates(W, step(optax.adam(1.0), gradient)[0]), [-1, -1], 1e-4
    )
    assert jax.tree.map(jnp.shape, {"w": rows()}) == {"w": (2, 2)}


def test_rows_of_different_tasks_are_not_mixed():
    others = rows(fun=lambda w: {"a": w[0], "b": w[1]})
    with pytest.raises(ValueError, match="different tasks"):
        surgery.gram([rows(), others])
    with pytest.raises(ValueError, match="different tasks"):
        rows() + others
