"""Transforms inside `nnx.Optimizer`, which keeps their states in its variables."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_surgery as surgery
from tests import zoo
from tests.catalog import KINDS_OF_STATE, ROWS
from tests.helpers import assert_close, assert_equal
from tests.multitask.wrappers.test_wrappers import SUMMED
from tests.ordering.test_orderings import order_of
from tests.regression import assert_trains, losses_and_grads, optimizer
from tests.training.test_tree_utilities import decayed


@pytest.mark.long
@pytest.mark.parametrize("row", KINDS_OF_STATE, ids=str)
def test_trains_with_nnx(row):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    @nnx.jit
    def update(model, optimizer):
        graph, params = nnx.split(model)
        losses, grads = losses_and_grads(
            row, lambda p, x: nnx.merge(graph, p)(x), params
        )
        optimizer.update(model, grads, task_losses=losses)
        return losses

    state = nnx.Optimizer(model, optimizer(row), wrt=nnx.Param)
    assert_trains(lambda state: (state, update(model, state)), state)


def test_shared_mask_under_an_nnx_optimizer():
    class Model(nnx.Module):
        def __init__(self):
            self.trunk, self.head1, self.head2 = (
                nnx.Param(jnp.ones(())) for _ in "abc"
            )

    model = Model()
    graph, params = nnx.split(model)

    def losses(params):
        model = nnx.merge(graph, params)
        return model.head1 + model.trunk, model.head2 - model.trunk

    tx = surgery.shared_only(SUMMED, surgery.shared_mask(losses, params))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, surgery.value_and_task_grads(losses)(params)[1])
    assert (model.trunk[...], model.head1[...], model.head2[...]) == (1, 2, 2)


@pytest.mark.long
def test_the_state_is_found_in_an_nnx_optimizer():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    tx = optax.chain(surgery.grab(4, initial_order=range(4)), optax.adam(0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    rows = jnp.array([1.0, 1.0, -1.0, -1.0]).reshape(4, 1, 1)
    grads = jax.tree.map(lambda _: rows, nnx.state(model))

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, grads)
        optimizer.opt_state = surgery.next_epoch(optimizer.opt_state)

    optimizer.update(model, grads)
    optimizer.opt_state = surgery.next_epoch(optimizer.opt_state)
    assert order_of(optimizer.opt_state) == [0, 2, 3, 1]
    train(model, optimizer)
    assert order_of(optimizer) == [0, 3, 1, 2]


def test_weight_mask_for_nnx():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Embed(3, 2, rngs=rngs),
        nnx.LayerNorm(2, rngs=rngs),
        nnx.Linear(2, 2, rngs=rngs),
    )
    assert decayed(nnx.state(nnx.Sequential(*layers), nnx.Param)) == {"layers/2/kernel"}


def test_metrics_of_an_nnx_optimizer():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, surgery.per_leaf(surgery.ppcgrad(2)), wrt=nnx.Param
    )
    optimizer.update(
        model, jax.tree.map(lambda x: jnp.ones((2, *x.shape)), nnx.state(model))
    )
    assert surgery.metrics(optimizer.opt_state)["task_norms/1/kernel"] == 1


@pytest.mark.long
def test_stacked_state_has_the_sharding_of_its_parameter():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
    tx = surgery.multi_steps(
        optax.chain(surgery.excess_mtl(2), optax.sgd(1.0)), 2, every_k=1
    )
    with jax.set_mesh(mesh):
        model = nnx.Linear(3, 2, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        grads = jax.tree.map(lambda x: jnp.stack([x, x]), nnx.state(model))
        optimizer.update(model, grads)
        specs = jax.tree.leaves(nnx.get_partition_spec(nnx.state(optimizer)))
    assert specs.count(jax.P(None, None, "x")) == 2
    assert not model.kernel[...].any()


def test_stacked_state_has_the_sharding_of_its_parameter_under_to_linen():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
    model = nnx.bridge.to_linen(nnx.Linear, 3, 2, kernel_init=init)
    inner = surgery.per_leaf(surgery.excess_mtl(2))
    tx = surgery.multi_steps(inner, 2, every_k=1)
    with jax.set_mesh(mesh):
        params = model.init(zoo.KEY, jnp.ones(3))["params"]
        grads = jax.tree.map(lambda x: jnp.stack([x, x]), params)
        update, state = jax.jit(tx.update)(grads, tx.init(params), params)
        specs = nn.get_partition_spec(state)
        assert nn.get_partition_spec(params)["kernel"] == jax.P(None, "x")
    assert specs.accumulated["kernel"] == jax.P(None, None, "x")
    assert specs.inner_state.root_sum_squares["kernel"] == jax.P(None, None, "x")
    assert_close(update, params)


def test_a_parameter_named_value_is_not_its_own_box():
    class Heads(nnx.Module):
        def __init__(self):
            self.policy, self.value = nnx.Param(jnp.zeros(())), nnx.Param(jnp.zeros(()))

    model = Heads()
    grads = jax.tree.map(lambda _: jnp.array([4.0, 0.0]), model)
    mask = nnx.as_pure(jax.tree.unflatten(jax.tree.structure(model), [False, True]))
    tx = surgery.shared_only(surgery.average(2), mask)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    assert (model.policy[...], model.value[...]) == (4, 2)


@pytest.mark.parametrize("row", KINDS_OF_STATE, ids=str)
@pytest.mark.long
def test_hijax_variables_step_as_others_do(row):
    def train():
        model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
        state = nnx.Optimizer(model, optimizer(row), wrt=nnx.Param)
        for _ in range(2):
            losses, grads = losses_and_grads(
                row, lambda m, x: m(x), nnx.with_vars(model, hijax=False)
            )
            state.update(model, grads, task_losses=losses)
        return model.kernel[...]

    with nnx.var_defaults(hijax=True):
        kernel = train()
    assert_equal(kernel, train())


@pytest.mark.parametrize("kind", [{"hijax": True}, {"ref": True}], ids=str)
@pytest.mark.long
def test_state_in_other_variables_is_read_and_advanced(kind):
    tx = surgery.grab(ROWS, initial_order=range(ROWS))
    rows = jnp.array([1.0, 1.0, -1.0, -1.0]).reshape(ROWS, 1, 1)
    grads = nnx.State({"kernel": nnx.Param(rows)})
    with nnx.var_defaults(**kind):
        model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for expected in [0, 2, 3, 1], [0, 3, 1, 2]:
            optimizer.update(model, grads)
            optimizer.opt_state = surgery.next_epoch(optimizer.opt_state)
            assert order_of(optimizer.opt_state) == expected

        params, tx = nnx.state(model), surgery.per_leaf(surgery.ppcgrad(ROWS))
        assert "task_norms/0/kernel" in surgery.metrics(
            tx.update(grads, tx.init(params), params)[1]
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, grads)
        assert surgery.metrics(optimizer.opt_state)["task_norms/3/kernel"] == 1


@pytest.mark.long
def test_per_leaf_takes_the_layers_of_a_variable_apart():
    model = nnx.Linear(1, 2, use_bias=False, rngs=nnx.Rngs(0))
    before = model.kernel[...]
    # The tasks cancel in the first layer, and agree in the second.
    grads = jax.tree.map(lambda _: jnp.array([[[1.0, 2]], [[-1, 2]]]), nnx.state(model))
    tx = surgery.per_leaf(surgery.ppcgrad(2), scan_axis={"kernel": 1})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, grads)
    assert_close(model.kernel[...] - before, [[0, 2]])
    logged = surgery.metrics(optimizer.opt_state)
    assert [logged[f"task_cosines/0/1/kernel/{i}"] for i in range(2)] == [-1, 1]
