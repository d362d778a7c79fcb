"""Whole training steps, from the loss to the update, under each kind of parallelism."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.helpers import assert_close, assert_equal, random_tree
from tests.sharded.meshes import assert_placed, each_kind, make_mesh, place

pytestmark = pytest.mark.long

BATCH, TASKS = 16, 4
SHAPES = {"table": (40, 32), "hidden": (32, 48), "bias": (48,), "heads": (48, TASKS)}
REPLICATED = dict.fromkeys(SHAPES, P())
# The parameters' specs, and the mesh axes that divide the batch.
LAYOUTS = {
    "data": (REPLICATED, ("data", "model")),
    "fsdp": (REPLICATED | {"hidden": P("data"), "table": P(None, "data")}, "data"),
    "tensor": (REPLICATED | {"hidden": P(None, "model"), "bias": P("model")}, None),
    "mixed": (REPLICATED | {"hidden": P("data", "model"), "bias": P("model")}, "data"),
}


def problem():
    params = jax.tree.map(lambda x: x / 4, random_tree(0, SHAPES))
    return params, (
        jnp.arange(2 * BATCH).reshape(-1, 2) * 7 % 12,
        random_tree(1, (BATCH, TASKS)),
    )


def errors(params, tokens, targets):
    """For one example or a batch. Explicit axes must be told a product's sharding."""
    where = jax.typeof(targets).sharding
    explicit = where.mesh.explicit_axes
    like_targets = where if explicit else None
    if explicit:  # as FSDP does, gather each weight over the batch's axis to use it
        params = jax.sharding.reshard(params, where.update(spec=P())) | {
            "hidden": jax.sharding.reshard(params["hidden"], hidden_sharding(params))
        }
    x = params["table"].at[tokens].get(out_sharding=like_targets).sum(-2)
    x = jnp.tanh(x @ params["hidden"] + params["bias"])
    return (jnp.dot(x, params["heads"], out_sharding=like_targets) - targets) ** 2


def hidden_sharding(params):
    where = jax.typeof(params["hidden"]).sharding
    return where.update(spec=P(None, *where.spec[1:]))


def task_losses(params, *batch):
    return errors(params, *batch).mean(0)


def example_loss(params, *example):
    return errors(params, *example).sum()


GRAFT = surgery.graft(optax.adam(0.01), optax.sgd(1.0))
BY_TASK = surgery.value_and_task_grads(task_losses)
DENSE = surgery.value_and_example_grads(example_loss)
FACTORED = surgery.value_and_example_grads(example_loss, factored=True)
RECIPES = {
    "pcgrad": (BY_TASK, optax.chain(surgery.pcgrad(TASKS), GRAFT)),
    "factored_upgrad": (FACTORED, surgery.upgrad(BATCH)),
    "factored_grab": (FACTORED, surgery.grab(2 * BATCH)),
    "factored_pair_grab": (FACTORED, surgery.pair_grab(2 * BATCH)),
    "dense_cd_grab": (DENSE, surgery.cd_grab(2 * BATCH, 4)),
}


def step(recipe, params, state, batch, reduce=lambda grads: grads):
    differentiate, tx = RECIPES[recipe]
    _, grads = differentiate(params, *batch)
    if differentiate is FACTORED:
        assert surgery.is_factored(grads)["hidden"]
        assert surgery.is_factored(grads)["table"]
    return tx.update(reduce(grads), state, params)


def start(recipe):
    params, batch = problem()
    return params, RECIPES[recipe][1].init(params), batch


@functools.cache
def on_one_device(recipe):
    return jax.jit(functools.partial(step, recipe))(*start(recipe))


# "mixed" divides the batch and the parameters both, so it meets what the others do.
CASES = [
    (recipe, layout)
    for recipe in RECIPES
    for layout in LAYOUTS
    if layout == "mixed" or recipe in ("pcgrad", "factored_pair_grab")
]


@each_kind
@pytest.mark.parametrize(("recipe", "layout"), CASES)
def test_under_jit(recipe, layout, kind):
    expected, (specs, batch_axes) = on_one_device(recipe), LAYOUTS[layout]
    mesh = make_mesh(kind, data=4, model=2)
    params, batch = place(mesh, problem(), (specs, P(batch_axes)))
    with jax.set_mesh(mesh):
        state = RECIPES[recipe][1].init(params)
        updates, state = jax.jit(functools.partial(step, recipe))(params, state, batch)
    assert_close((updates, state), expected, 1e-4)
    if kind == "Explicit":  # on Auto axes, the compiler places what isn't asked for
        assert_placed(mesh, updates, specs)


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_parallel_shard_map(recipe):
    mesh = make_mesh("Auto", data=8)
    average = functools.partial(lax.pmean, axis_name="data")
    options = {"reduce": average} if recipe == "pcgrad" else {}
    mapped = jax.shard_map(
        functools.partial(step, recipe, **options),
        mesh=mesh,
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    assert_close(jax.jit(mapped)(*start(recipe)), on_one_device(recipe), 1e-4)


def test_shard_map_refuses_to_resolve_conflicts_on_each_device_alone():
    mapped = jax.shard_map(
        functools.partial(step, "pcgrad"),
        mesh=make_mesh("Auto", data=8),
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    with pytest.raises(ValueError, match=r"Average them first: lax\.pmean"):
        jax.eval_shape(mapped, *start("pcgrad"))


def test_products_in_shard_map_cover_the_whole_leaf():
    grads = random_tree(0, {"cut": (16, 3), "whole": (5,)}, (TASKS,))
    vector = random_tree(1, {"cut": (16, 3), "whole": (5,)})

    def products(grads, vector):
        stats = surgery.task_stats(grads)
        herding = surgery.herding_bound(grads)
        return surgery.gram(grads), surgery.inner(grads, vector), stats, herding

    mapped = jax.shard_map(
        products,
        mesh=make_mesh("Auto", model=8),
        in_specs=(
            {"cut": P(None, "model"), "whole": P()},
            {"cut": P("model"), "whole": P()},
        ),
        out_specs=P(),
    )
    assert_close(jax.jit(mapped)(grads, vector), products(grads, vector))


def test_pmap_after_averaging_the_stacked_gradients():
    average = functools.partial(lax.pmean, axis_name="data")
    params, state, batch = start("pcgrad")
    mapped = jax.pmap(
        functools.partial(step, "pcgrad", reduce=average),
        "data",
        in_axes=(None, None, 0),
    )
    results = mapped(
        params, state, jax.tree.map(lambda x: x.reshape(8, 2, *x.shape[1:]), batch)
    )
    for device in (0, 7):
        own = jax.tree.map(lambda x, i=device: jax.device_get(x)[i], results)
        assert_close(own, on_one_device("pcgrad"), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("recipe", ["pcgrad", "factored_grab"])
def test_pjit(recipe):
    from jax.experimental.pjit import pjit

    mesh = make_mesh("Auto", data=4, model=2)
    specs = (LAYOUTS["mixed"][0], P(), P("data"))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    run = pjit(functools.partial(step, recipe), in_shardings=shardings)
    assert_close(run(*start(recipe)), on_one_device(recipe), 1e-4)


@each_kind
def test_feature_surgery_with_the_batch_sharded(kind):
    method = surgery.feature_surgery(
        lambda params, x: jnp.tanh(x @ params["hidden"]),
        lambda params, features, x: jnp.mean(jnp.sin(features @ params["heads"]), 0),
        surgery.pcgrad(TASKS),
    )

    @jax.jit
    def run(params, x):
        return method.value_and_grad(params, method.init(params, x), x)

    arguments = problem()[0], random_tree(2, (BATCH, 32))
    expected, mesh = run(*arguments), make_mesh(kind, data=8)
    with jax.set_mesh(mesh):
        assert_close(run(*place(mesh, arguments, (P(), P("data")))), expected, 1e-4)


@each_kind
@pytest.mark.parametrize("recipe", ["factored_grab", "dense_cd_grab"])
def test_the_next_epoch_on_a_mesh(recipe, kind):
    def advance(state):
        state = surgery.next_epoch(state)
        return state, surgery.epoch_batches(state, BATCH)

    state, mesh = on_one_device(recipe)[1], make_mesh(kind, data=4, model=2)
    expected = advance(state)
    with jax.set_mesh(mesh):
        assert_equal(advance(place(mesh, state, P())), expected)
        assert_equal(jax.jit(advance)(place(mesh, state, P())), expected)
