"""`nnx.state` turns our states into mappings, which `restore` must know too."""

import json

import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_surgery as surgery
from tests.helpers import assert_close
from tests.training import nnx_run
from tests.training.test_restore import RELEASED, from_orbax, restore

FOLDER = RELEASED / "format_2" / "nnx"


@pytest.mark.parametrize("tasks", [4, list("abcd")])
def test_a_released_optimizer_goes_on_as_it_would_have(tasks):
    model, optimizer = nnx_run.build(tasks)
    nnx.update(optimizer, restore(from_orbax, FOLDER, nnx.state(optimizer)))
    expected = json.loads((FOLDER / "outputs.json").read_text())
    assert_close(jnp.array(nnx_run.train(model, optimizer, range(3, 9))), expected)


@pytest.mark.parametrize("part", [nnx.state, lambda x: x.opt_state])
def test_an_optimizer_carries_over(part):
    (model, old), (_, new) = nnx_run.build(list("abcd")), nnx_run.build(list("dxab"))
    nnx_run.train(model, old, range(3))
    nnx.update(new, surgery.carry_over(nnx.state(old), nnx.state(new)))
    carried = surgery.carry_over(part(old), part(nnx_run.build(list("dxab"))[1]))
    assert_close(carried, part(new), 0)
    before, after = (surgery.metrics(x.opt_state) for x in (old, new))
    assert after["task_norms/a"] == before["task_norms/a"] > after["task_norms/x"] == 0
    assert new.opt_state.row_totals[...].tolist() == [0, 0, 0.5, 1]


def test_the_names_reach_an_nnx_optimizer():
    model = nnx.Linear(
        1, 2, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)
    )
    tx = surgery.weighted_sum(["main", "aux"], weights=[1, 0.1])
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def losses(model):
        return {"main": model.kernel[0, 0], "aux": 10 * model.kernel[0, 1]}

    @nnx.jit(static_argnums=2)
    def step(model, optimizer, lazy):
        optimizer.update(
            model, surgery.value_and_task_grads(losses, lazy=lazy)(model)[1]
        )

    for steps, lazy in enumerate([False, True], 1):
        step(model, optimizer, lazy)
        assert_close(model.kernel[0], [steps, steps])
    with pytest.raises((TypeError, ValueError), match="aggregator"):
        step(model, nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param), False)
