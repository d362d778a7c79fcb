"""Grafting on NNX's state, apart from the tests that run where NNX doesn't import."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_surgery as surgery
from tests import test_docs
from tests.helpers import assert_close
from tests.training.test_restore import from_orbax, restore


def test_a_tuple_inside_a_variable_names_several_axes():
    params = nnx.State({"a": nnx.Param(jnp.ones((2, 3, 4)))})
    axes = jax.tree.map(lambda _: (0, 2), params)
    state = surgery.graft(optax.sgd(1.0), optax.sgd(1.0), scan_axis=axes).init(params)
    assert [x.shape for x in jax.tree.leaves(state.magnitude_norms)] == [(2, 4)]


class Model(nnx.Module):
    """Stacks three layers along axis 1, where every axis has that length."""

    def __init__(self, **metadata):
        @nnx.vmap(out_axes=1, transform_metadata={nnx.PARTITION_NAME: "layers"})
        def layer(key):
            values = jax.random.normal(key, (3, 3))
            return nnx.Param(values, eager_sharding=False, **metadata)

        self.kernel = layer(jax.random.split(jax.random.key(0), 3))
        self.scale = nnx.Param(jnp.arange(3.0))


def optimizer_of(model, **options):
    where = {"kernel": True, "scale": False}
    tx = surgery.graft(optax.sgd(1.0), optax.sign_sgd(1.0), where=where, **options)
    return nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.state(model))


@pytest.mark.parametrize(
    "metadata", [{"out_sharding": ("in", "out")}, {"param_scan_axis": 1}]
)
def test_an_optimizer_keeps_the_axis_that_only_init_sees(metadata):
    model = Model(**metadata)
    optimizer, before = optimizer_of(model), np.array(model.kernel[...])
    step(model, optimizer)
    lengths = np.sqrt(np.sum(before**2, (0, 2), keepdims=True))
    assert_close(model.kernel[...], before - np.sign(before) * lengths / 3)
    assert not model.scale[...].any()
    logged = surgery.metrics(optimizer.opt_state)
    assert (logged["graft_layers/kernel"], logged["graft_layers/scale"]) == (3, 0)


def test_a_state_with_one_norm_for_all_layers_is_restored(tmp_path):
    model = Model(out_sharding=("in", "out"))
    old, new = optimizer_of(model, scan_axis=()), optimizer_of(model)
    step(model, old)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", nnx.state(old))
    nnx.update(new, restore(from_orbax, tmp_path, nnx.state(new)))
    ratio = surgery.metrics(old.opt_state)["graft_ratio/kernel"]
    assert_close(surgery.metrics(new.opt_state)["graft_ratio/kernel/2"], ratio)


@pytest.mark.long
def test_the_guides_recipe_gives_attention_muons_direction():
    guide = {}
    exec(test_docs.script(test_docs.ROOT / "docs" / "grafting.md"), guide)
    model = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    tx = surgery.graft(optax.adam(1.0), guide["muon"], where=surgery.weight_mask)
    before = nnx.as_pure(nnx.state(model))
    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    for name in ("query", "out"):
        gradient = before[name]["kernel"].reshape(8, 8)
        moved = getattr(model, name).kernel[...].reshape(8, 8) - gradient
        muon = optax.contrib.muon(1.0)
        direction = muon.update(gradient, muon.init(gradient), gradient)[0]
        assert_close(moved, 8 * direction / np.linalg.norm(direction), 1e-3)
