"""The way from a call down to the user's loss never comes back to a file."""

import itertools
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import optax_surgery as surgery

PACKAGE = Path(surgery.__file__).parent


class Counting(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.ones(2)), nnx.Variable(jnp.array(0))


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("chunk_size", [None, 1, 8])
@pytest.mark.parametrize("make", [lambda: jnp.ones(2), Counting], ids=["array", "nnx"])
def test_a_mixed_batchs_loss_is_reached_in_one_direction(make, chunk_size, size):
    paths = []

    def loss(params, x):
        files = (Path(frame.filename) for frame in traceback.extract_stack())
        own = (x for x in files if PACKAGE in x.parents)
        paths.append([x for x, _ in itertools.groupby(own)])
        if isinstance(params, Counting):
            params.calls[...] += 1
            params = params.w[...]
        return jnp.sin(params @ x)

    f = surgery.value_and_mixed_grads(loss, 2, chunk_size=chunk_size)
    jax.eval_shape(lambda: f(make(), jnp.arange(size) % 2, jnp.ones((size, 2))))
    assert paths
    assert [x for x in paths if len(x) > len(set(x))] == []
