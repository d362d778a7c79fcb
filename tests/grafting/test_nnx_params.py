"""Grafting on NNX's state, apart from the tests that run where NNX doesn't import."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import optax_surgery as surgery


def test_a_tuple_inside_a_variable_names_several_axes():
    params = nnx.State({"a": nnx.Param(jnp.ones((2, 3, 4)))})
    axes = jax.tree.map(lambda _: (0, 2), params)
    state = surgery.graft(optax.sgd(1.0), optax.sgd(1.0), scan_axis=axes).init(params)
    assert [x.shape for x in jax.tree.leaves(state.magnitude_norms)] == [(2, 4)]
