import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery

GRADS = {"a": jnp.array([[3.0, 0.0], [-4.0, 0.0]]), "b": jnp.array([[4.0], [3.0]])}
PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(1)}
SUMMED = surgery.ppcgrad(2, reduction="sum")


def stepped(tx):
    return tx.update(GRADS, tx.init(PARAMS), PARAMS)[1]


def test_surgery_and_grafting_by_name():
    state = stepped(optax.chain(SUMMED, surgery.graft(optax.scale(3), optax.scale(1))))
    expected = {
        **{f"task_weights/{name}": 1 for name in "xy"},
        **{f"task_norms/{name}": 5 for name in "xy"},
        "task_cosines/x/y": 0,
        **{f"graft_ratio/{name}": 3 for name in "ab"},
        **{f"graft_layers/{name}": 1 for name in "ab"},
    }
    logged = surgery.metrics(state, task_names={"y": 0.0, "x": 0.0})
    assert logged == pytest.approx(expected)
    assert all(type(value) is float for value in logged.values())
    traced = jax.jit(lambda state: surgery.metrics(state, task_names=["x", "y"]))(state)
    assert jax.tree.map(float, traced) == pytest.approx(expected)


def test_per_leaf_and_stacked_layers():
    graft = surgery.graft(optax.scale(3), optax.scale(1), scan_axis=0)
    logged = surgery.metrics(stepped(optax.chain(surgery.per_leaf(SUMMED), graft)))
    assert (logged["task_cosines/0/1/a"], logged["task_cosines/0/1/b"]) == (-1, 1)
    assert logged["graft_ratio/b/0"] == pytest.approx(3)


def test_two_aggregators_keep_their_keys_apart():
    logged = surgery.metrics(
        {"one": stepped(SUMMED), "two": stepped(surgery.average(2))}
    )
    assert (logged["one/task_weights/0"], logged["two/task_weights/0"]) == (1, 0.5)


def test_bad_input():
    with pytest.raises(ValueError, match="2 different names"):
        surgery.metrics(stepped(SUMMED), task_names=["x"])
    with pytest.raises(ValueError, match="no diagnostics"):
        surgery.metrics(optax.adam(1.0).init(PARAMS))


def test_a_summary_counts_live_pairs_only():
    rows = jnp.array([[2.0, 0], [0, 0], [-3, 4], [jnp.nan, 1], [3, 4]])
    mask, tx = jnp.arange(5) != 3, surgery.ppcgrad(5)
    units = jnp.array([[1, 0], [-0.6, 0.8], [0.6, 0.8]])
    expected = {
        "task_cosines/mean": 0.28 / 3,
        "task_cosines/min": -0.6,
        "task_cosines/conflicts": 1 / 3,
        "task_cosines/alignment": float(2 * (units.mean(0) ** 2).sum() - 1),
        **{f"task_norms/{i}": x for i, x in enumerate([2, 0, 5, 0, 5])},
    }
    summarize = functools.partial(surgery.metrics, summary=True)
    stats = surgery.task_stats(rows, row_mask=mask)
    state = tx.update(rows, tx.init(rows[0]), row_mask=mask)[1]
    for logged in (summarize(stats), jax.jit(summarize)(stats), summarize(state)):
        found = {k: float(x) for k, x in logged.items() if "weights" not in k}
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("other", [0.0, jnp.nan])
def test_a_summary_of_no_pair_or_of_a_broken_row_is_nan(other):
    stats = surgery.task_stats(jnp.array([[1.0], [other]]))
    summarize = functools.partial(surgery.metrics, summary=True)
    for logged in (summarize(stats), jax.jit(summarize)(stats)):
        assert [bool(jnp.isnan(x)) for k, x in logged.items() if "cos" in k] == [
            True
        ] * 4


def test_a_probe_is_logged_by_name_and_a_summary_by_leaf():
    logged = surgery.metrics(surgery.task_stats(GRADS), task_names=["x", "y"])
    assert logged == {"task_norms/x": 5, "task_norms/y": 5, "task_cosines/x/y": 0}
    by_leaf = surgery.metrics(stepped(surgery.per_leaf(SUMMED)), summary=True)
    assert [by_leaf[f"task_cosines/alignment/{x}"] for x in "ab"] == [-1, 1]


@pytest.mark.parametrize(
    ("task_names", "expected"),
    [
        ([{"policy": 0.5, "value": 2.0}], ["0/policy", "0/value"]),
        ((jnp.ones(()), jnp.ones(())), ["0", "1"]),
        (jnp.ones((2, 1)), ["0/0", "1/0"]),
        (np.array([0.5, 2.0]), ["0.5", "2.0"]),
        ([0.5, 2.0], ["0.5", "2.0"]),
        ({"a": [1, 2, 3], "b": None}, ["a", "b"]),
    ],
)
def test_losses_name_the_tasks_by_their_paths(task_names, expected):
    state = surgery.average(2).init(0.0)
    logged = surgery.metrics(state, task_names=task_names)
    assert list(logged) == [f"task_weights/{name}" for name in expected]
