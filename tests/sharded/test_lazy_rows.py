"""Lazy rows, mixed batches and sketches on meshes, against one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from benchmarks import compiled, lazy
from experiments.transformer import LARGE
from tests.helpers import assert_close, random_tree
from tests.sharded.meshes import assert_placed, each_kind, make_mesh, place, with_rows

pytestmark = pytest.mark.long

BATCH = 64
SHAPES = {"table": (24, 16), "up": (3, 16, 32), "down": (3, 32, 16)}
# The parameters' specs, in the order of SHAPES, and the axes that divide the batch.
LAYOUTS = {
    "data": ((P(), P(), P()), ("data", "model")),
    "fsdp": ((P(None, "data"), P(None, "data"), P(None, None, "data")), "data"),
    "tensor": ((P(), P(None, None, "model"), P(None, "model")), None),
    "both": ((P("data"), P(None, "data", "model"), P(None, "model", "data")), "data"),
}


def problem():
    params = jax.tree.map(lambda x: x / 4, random_tree(0, SHAPES))
    rng = np.random.default_rng(0)
    return params, (rng.integers(-1, 2, BATCH), rng.integers(24, size=(BATCH, 2)))


def gathered(x):
    """Over the batch's axis, as FSDP does to use a weight on Explicit axes."""
    where = jax.typeof(x).sharding
    spec = [None if axis == "data" else axis for axis in where.spec]
    return jax.sharding.reshard(x, P(*spec)) if where.mesh.explicit_axes else x


def outputs(params, tokens):
    where = jax.typeof(tokens).sharding
    like_tokens = where if where.mesh.explicit_axes else None

    @jax.checkpoint
    def layer(x, weights):
        up, down = map(gathered, weights)
        return x + jnp.dot(jnp.tanh(x @ up), down, out_sharding=like_tokens), None

    table = gathered(params["table"])
    x = table.at[tokens].get(out_sharding=like_tokens)
    return jnp.sin(lax.scan(layer, x, (params["up"], params["down"]))[0] @ table.T)


def example_loss(params, tokens):
    return outputs(params, tokens).mean()


def by_example(params, ids, tokens):
    f = surgery.value_and_example_grads(example_loss, lazy=True)
    return *f(params, tokens), None


def by_task(params, ids, tokens):
    def losses(params):
        values = outputs(params, tokens).mean((0, 1))[:2]
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return lax.pmean(values, manual) if manual else values

    return *surgery.value_and_task_grads(losses, lazy=True)(params), None


def mixed(tasks, **options):
    return surgery.value_and_mixed_grads(example_loss, tasks, **options)


RECIPES = {
    "examples": (by_example, surgery.ppcgrad(BATCH)),
    "sketched": (by_example, surgery.pair_grab(2 * BATCH, sketch_size=16)),
    "tasks": (by_task, surgery.per_leaf(surgery.mgda(2))),
    "layers": (
        by_example,
        surgery.per_leaf(
            surgery.ppcgrad(BATCH), scan_axis={"table": None, "up": 0, "down": 0}
        ),
    ),
    "blocks": (mixed(2, lazy=True), surgery.amortized(surgery.mgda(2), every_k=9)),
    "many_tasks": (mixed(20, lazy=True), surgery.ppcgrad(20)),
    "dense_blocks": (mixed(2), surgery.mgda(2)),
    "chunks": (mixed(2, chunk_size=24), surgery.mgda(2)),
}

# Every recipe runs with its parameters and its batch divided. The simpler layouts take
# a few, which include rows by the example and by the block.
SOME_RECIPES = {
    "both": RECIPES,
    "data": ("sketched", "blocks", "many_tasks", "chunks"),
    "fsdp": ("examples", "blocks"),
    "tensor": ("examples", "blocks", "tasks"),
}
CASES = [(recipe, layout) for layout, some in SOME_RECIPES.items() for recipe in some]


def step(recipe, params, state, batch):
    differentiate, tx = RECIPES[recipe]
    losses, grads, counts = differentiate(params, *batch)
    if differentiate is by_example:
        losses = None  # they are divided as the batch is
    if recipe in ("examples", "blocks"):
        assert surgery.explain_lazy(grads)["up"].startswith("early")
    return losses, *tx.update(grads, state, params, row_counts=counts)


def start(recipe):
    params, batch = problem()
    return params, RECIPES[recipe][1].init(params), batch


@functools.cache
def on_one_device(recipe):
    return jax.jit(functools.partial(step, recipe))(*start(recipe))


@each_kind
@pytest.mark.parametrize(("recipe", "layout"), CASES)
def test_under_jit(recipe, layout, kind):
    expected, (specs, batch_axes) = on_one_device(recipe), LAYOUTS[layout]
    mesh, specs = make_mesh(kind, data=4, model=2), dict(zip(SHAPES, specs))
    params, batch = place(mesh, problem(), (specs, P(batch_axes)))
    with jax.set_mesh(mesh):
        state = RECIPES[recipe][1].init(params)
        results = jax.jit(functools.partial(step, recipe))(params, state, batch)
    assert_close(results, expected, 1e-4)
    if kind == "Explicit":
        assert_placed(mesh, results[1], specs)


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_parallel_shard_map(recipe):
    mapped = jax.shard_map(
        functools.partial(step, recipe),
        mesh=make_mesh("Auto", data=8),
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    assert_close(jax.jit(mapped)(*start(recipe)), on_one_device(recipe), 1e-4)


def test_mixed_batches_refuse_parameters_divided_by_hand():
    f = surgery.value_and_mixed_grads(
        lambda w, x: lax.all_gather(w, "data", tiled=True).sum() * x, 2
    )
    mapped = jax.shard_map(
        f, mesh=make_mesh("Auto", data=8), in_specs=P("data"), out_specs=P()
    )
    with pytest.raises(ValueError, match="whole parameters"):
        jax.eval_shape(mapped, jnp.ones(8), jnp.zeros(8, int), jnp.ones(8))


@each_kind
@pytest.mark.parametrize("rows", [None, "data"])
def test_sketches_and_norms_gather_no_leaf(kind, rows):
    grads = random_tree(0, {"a": (256, 128), "b": (2, 36, 256)}, (8,))
    specs = with_rows({"a": P(None, "model"), "b": P(None, "model")}, rows)
    read = jax.jit(lambda x: (surgery.sketch(x, 64), surgery.row_norms(x)))
    expected, mesh = read(grads), make_mesh(kind, data=4, model=2)
    with jax.set_mesh(mesh):
        placed = place(mesh, grads, specs)
        assert_close(read(placed), expected)
        program = read.lower(placed).compile()
    assert compiled.largest_exchange(program) < grads["b"].size / 8


@pytest.mark.default_flags
@each_kind
def test_devices_share_the_work_of_sketching_one_row_at_a_time(kind):
    def loss(table, x):
        return jnp.sin(x @ gathered(table)).mean()

    @jax.jit
    def read(table, batches):
        f = surgery.value_and_example_grads(loss, lazy=True, chunk_size=1)
        return surgery.sketch(f(table, batches)[1], 64)

    args = tuple(random_tree(0, {"a": (256, 1024), "b": (3, 8, 256)}).values())
    expected, alone = read(*args), read.lower(*args).compile()
    mesh = make_mesh(kind, data=8)
    with jax.set_mesh(mesh):
        placed = place(mesh, args, (P("data"), P(None, "data")))
        assert_close(read(*placed), expected, 1e-4)
        shared = read.lower(*placed).compile()
    assert shared.cost_analysis()["flops"] < alone.cost_analysis()["flops"] / 4


def test_in_shard_map_the_parts_of_a_leaf_are_sketched_independently():
    # With one map for all eight parts, these would add up, or cancel.
    rows = jnp.ones((2, 8, 512)).at[1, ::2].set(-1)
    mapped = jax.shard_map(
        lambda x: surgery.gram(surgery.sketch(x, 1024, params=x[0])),
        mesh=make_mesh("Auto", model=8),
        in_specs=P(None, "model"),
        out_specs=P(),
    )
    deviation = (2 / 1024) ** 0.5
    assert_close(jax.jit(mapped)(rows), 4096 * np.eye(2), 4 * deviation)


@pytest.mark.default_flags
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
def test_scratch_of_a_large_transformers_step(kind):
    mesh = make_mesh(kind or "Auto", fsdp=8 if kind else 1)
    plain, exact, amortized, sketched = (
        lazy.scratch(lazy.compile_step(LARGE, method, mesh))
        for name, method in lazy.methods(LARGE).items()
        if "dense" not in name
    )
    assert max(exact, amortized) < 2.2 * plain
    assert sketched < 1.6 * plain
