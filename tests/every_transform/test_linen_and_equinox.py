"""Training with Flax linen and with Equinox. NNX has a file of its own."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.training.train_state import TrainState

import optax_surgery as surgery
from tests.catalog import KINDS_OF_STATE, TRANSFORMS
from tests.regression import INPUTS, assert_trains, losses_and_grads, optimizer

pytestmark = pytest.mark.long


@pytest.mark.parametrize("row", TRANSFORMS, ids=str)
def test_trains_with_train_state(row):
    model = nn.Dense(1)
    params = model.init(jax.random.key(0), INPUTS)

    @jax.jit
    def step(state):
        losses, grads = losses_and_grads(row, model.apply, state.params)
        if row.name == "gradnorm":
            return surgery.apply_gradients(state, grads, task_losses=losses), losses
        return state.apply_gradients(grads=grads), losses

    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer(row))
    assert_trains(step, state.replace(step=jnp.array(0)))


@pytest.mark.parametrize("row", KINDS_OF_STATE, ids=str)
def test_trains_with_equinox(row):
    model = eqx.nn.MLP(3, 1, 1, depth=0, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)
    tx = optimizer(row)

    @eqx.filter_jit
    def step(carry):
        params, state = carry
        losses, grads = losses_and_grads(
            row, lambda p, x: jax.vmap(eqx.combine(p, static))(x), params
        )
        updates, state = tx.update(grads, state, params, task_losses=losses)
        return (eqx.apply_updates(params, updates), state), losses

    assert_trains(step, (params, tx.init(params)))
