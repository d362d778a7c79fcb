import jax
import jax.numpy as jnp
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
    }
    logged = surgery.metrics(state, task_names={"y": 0.0, "x": 0.0})
    assert logged == pytest.approx(expected)
    assert all(type(value) is float for value in logged.values())
    traced = jax.jit(lambda state: surgery.metrics(state, task_names=["x", "y"]))(state)
    assert jax.tree.map(float, traced) == pytest.approx(expected)


def test_per_leaf_and_stacked_layers():
    graft = surgery.graft(optax.scale(3), optax.scale(1), layer_axes=1)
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
