"""An NNX module's random streams, when its examples are divided among devices."""

import jax
import pytest

import optax_surgery as surgery
from tests.autodiff.nnx_model import Noisy, X, each_example, one
from tests.helpers import assert_close


@pytest.mark.parametrize("kind", ["Explicit", "Manual"])
def test_examples_on_other_devices_draw_other_masks(kind):
    model = Noisy(frozen=True)

    def losses_of(model, x):
        return surgery.value_and_example_grads(one)(model, x)[0]

    if kind == "Manual":
        specs = dict(in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
        losses_of = jax.shard_map(losses_of, **specs)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        losses = jax.jit(losses_of)(model, jax.device_put(X, jax.P("x")))
    assert_close(losses, each_example(model)[0])
