"""`apply_gradients` on a `TrainState`, and Linen's fp8 layers in it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_surgery as surgery
from tests.helpers import assert_close, assert_equal, random_tree

W, X = np.float32([1, -2]), np.float32([[1, 2], [3, 5], [0, 1]])


def test_apply_gradients_passes_extra_arguments():
    tx = optax.chain(surgery.average(3), optax.sgd(1.0))
    state = TrainState.create(apply_fn=None, params={"w": W}, tx=tx)
    step = jax.jit(surgery.apply_gradients)
    stepped = step(state, {"w": X}, row_mask=jnp.array([True, False, False]))
    assert_close(stepped.params["w"], W - X[0])
    assert stepped.step == 1 and stepped.tx is tx


MODEL = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)


def loss(variables, x):
    return jnp.sum(MODEL.apply(variables, x) ** 2)


@pytest.mark.long
def test_fp8_maxima_are_those_of_the_whole_batch():
    x = random_tree(0, (3, 4, 5)).at[2].set(jnp.nan)
    variables = MODEL.init(jax.random.key(0), x[0])
    tx = optax.chain(surgery.weighted_sum(3), optax.sgd(0.1))
    state = TrainState.create(apply_fn=None, params=variables, tx=tx)
    plain = TrainState.create(apply_fn=None, params=variables, tx=optax.sgd(0.1))
    for _ in range(2):
        grads = surgery.value_and_example_grads(loss)(state.params, x)[1]
        state = surgery.apply_gradients(state, grads, row_mask=np.arange(3) < 2)
        plain = surgery.apply_gradients(plain, jax.grad(loss)(plain.params, x[:2]))
        assert_close(state.params, plain.params)
    idle = surgery.apply_gradients(state, grads, row_mask=np.zeros(3, bool))
    assert_equal(idle.params, state.params)

    for rows in (
        grads,
        surgery.value_and_example_grads(loss, lazy=True)(variables, x)[1],
    ):
        with pytest.raises(TypeError, match=r"fp8.*surgery\.apply_gradients"):
            state.apply_gradients(grads=rows)

    lazy = surgery.value_and_example_grads(loss, lazy=True)(variables, x)[1]
    with pytest.raises(TypeError, match=r"fp8.*lazy=False"):
        surgery.apply_gradients(state, lazy)
    with pytest.raises(TypeError, match=r"fp8.*batch of its own"):
        surgery.value_and_mixed_grads(loss, 3)(variables, jnp.arange(3), x)
