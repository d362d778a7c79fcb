"""Mixed rows carry their counts, wherever they are passed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_surgery as surgery
from tests.helpers import assert_close
from tests.rows.test_named_rows import W, both_kinds, mixed, step


@both_kinds
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_mixed_rows_leave_out_an_absent_task_by_themselves(lazy, wrap):
    tx = optax.chain(surgery.average(3), optax.scale(1.0))
    state = TrainState.create(apply_fn=None, params={"w": W}, tx=tx)
    train = wrap(lambda x: x.apply_gradients(grads=mixed(lazy, params=x.params)))
    assert_close(train(state).params["w"], [3, 3])


def accumulated(change):
    """Task 0 has one example at (6, 0), and then three at (2, 0)."""
    tx = surgery.multi_steps(surgery.average(3), 3, every_k=2)
    first, second = mixed(), mixed(ids=[0], x=[[2, 0]], counts=[3])
    state = step(tx, change(first))[1]
    return tx.update(change(second), state, W)[0]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x, [1.5, 3]),
        (lambda x: x / 2**15, np.array([1.5, 3]) / 2**15),
        (lambda x: x * 1e-25, [1.5e-25, 3e-25]),
        (lambda x: x * 1e25, [1.5e25, 3e25]),
        (lambda x: -x, [-1.5, -3]),
        (lambda x: jnp.clip(x, -2, 2), [1, 1]),
        (lambda x: x.astype("bfloat16"), [1.5, 3]),
        (
            lambda x: jax.vmap(lambda y: jax.lax.pmean(y, "i"), axis_name="i")(x[None])[
                0
            ],
            [1.5, 3],
        ),
        (jnp.zeros_like, [0, 0]),
    ],
)
def test_the_counts_survive_what_is_done_to_the_rows(fn, expected):
    assert_close(accumulated(jax.jit(lambda x: jax.tree.map(fn, x))), expected)


@pytest.mark.parametrize(
    "fn", [lambda x: x + 0.1, lambda x: x.astype("float16"), jnp.sign]
)
def test_counts_that_were_spoilt_are_never_used(fn):
    tx, grads = surgery.average(3), jax.tree.map(fn, mixed())
    with pytest.raises(ValueError, match="Pass row_counts= as well"):
        step(tx, grads)
    assert np.isnan(jax.jit(lambda x: step(tx, x)[0])(grads)).all()
    expected = np.float64(grads[:2]).mean(axis=0)
    assert_close(step(tx, grads, row_counts=[1, 1, 0])[0], expected, 1e-3)


def test_the_counts_add_nothing_to_a_norm():
    assert optax.tree.norm(mixed(counts=[10**6, 5]), squared=True) == 72


def test_a_second_batchs_absent_task_is_left_out_of_both():
    update = step(surgery.modo(3), mixed(), other_grads=mixed(ids=[0], x=[[2, 0]]))[0]
    assert_close(update, [4, 0])


@both_kinds
def test_mixed_rows_are_matched_by_name(lazy):
    grads = mixed(lazy, tasks=["c", "a", "b"])
    tx = surgery.weighted_sum(["a", "b", "c"], weights=[1, 5, 2])
    update, state = step(tx, grads)
    assert_close((update, state.task_weights), (np.array([12, 6]), np.array([1, 0, 2])))
    with pytest.raises(ValueError, match="list the tasks in different orders"):
        step(tx, grads, row_counts=jnp.array([1, 1, 0]))
