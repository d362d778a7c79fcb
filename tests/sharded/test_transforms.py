"""Every transform gives its one-device result on a mesh, and keeps the shardings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.catalog import (
    LIKE_ANOTHER,
    ORDERINGS,
    REPRESENTATIVES,
    ROWS,
    TRANSFORMS,
    extra_args,
    named,
)
from tests.helpers import assert_close, random_tree
from tests.sharded.meshes import assert_placed, make_mesh, place, specs_of, with_rows

# One tree holds a leaf of each layout: replicated, FSDP, tensor parallel, and both.
SHAPES = {"replicated": (3,), "fsdp": (8, 6), "tensor": (5, 8), "both": (32, 40)}
SPECS = {
    "replicated": P(),
    "fsdp": P("fsdp"),
    "tensor": P(None, "model"),
    "both": P("fsdp", "model"),
}
# The second step is too small to square, and the third has a masked row.
STEPS = [(1.0, True), (1e-22, True), (1.0, False), (1.0, True)]


def inputs(row, step):
    scale, live = STEPS[step]
    grads = random_tree(step, SHAPES, (ROWS,) if row.stacked else ())
    mask = np.array([True, live, True, True])
    grads = jax.tree.map(lambda x: scale * np.asarray(x), grads)
    return grads, {"row_mask": mask, **jax.device_get(extra_args(step))}


def run(row, update, params, state, put=lambda grads: grads):
    updates = []
    for step in range(len(STEPS)):
        grads, extra = inputs(row, step)
        result, state = update(put(grads), state, params, extra)
        updates.append(result)
    return updates, state


def plain_update(row):
    return lambda grads, state, params, extra: row.tx.update(
        grads, state, params, **extra
    )


@functools.cache
def on_one_device(row):
    params = random_tree(99, SHAPES)
    return run(row, jax.jit(plain_update(row)), params, row.tx.init(params))


# Each kind of transform runs with both its rows and its parameters sharded. With whole
# rows, one runs for each way of reading them.
READERS = "average pcgrad graddrop trimmed_mean excess_mtl grab pair_grab multi_steps"
QUICK = "pcgrad graddrop pair_grab per_leaf graft"
CASES = [pytest.param(row, None, marks=pytest.mark.long) for row in named(READERS)]
CASES += [
    pytest.param(row, "rows", marks=() if row in named(QUICK) else pytest.mark.long)
    for row in REPRESENTATIVES
]


def on_a_mesh(row, kind, row_axis):
    """The jitted update, and what `run` needs with it."""
    mesh = make_mesh(kind.replace("shard_map", "Explicit"), rows=2, fsdp=2, model=2)
    params = place(mesh, random_tree(99, SHAPES), SPECS)
    state_specs = specs_of(state := row.tx.init(params))
    grad_specs = with_rows(SPECS, row_axis) if row.stacked else SPECS

    update = plain_update(row)
    if kind == "shard_map":
        update = jax.shard_map(
            update,
            mesh=mesh,
            in_specs=(grad_specs, state_specs, SPECS, P()),
            out_specs=(SPECS, state_specs),
        )
    state = place(mesh, state, state_specs)
    return jax.jit(update), params, state, lambda x: place(mesh, x, grad_specs)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["Explicit", "shard_map"])
@pytest.mark.parametrize("row", LIKE_ANOTHER, ids=str)
def test_every_other_solver_keeps_the_types_that_a_mesh_checks(row, kind):
    update, params, state, put = on_a_mesh(row, kind, "rows")
    grads, extra = inputs(row, 0)
    results = update.eval_shape(put(grads), state, params, extra)
    types = jax.tree.map(jax.typeof, (results, (params, state)))
    assert jax.tree.leaves(types[0]) == jax.tree.leaves(types[1])


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize(("row", "row_axis"), CASES, ids=str)
def test_matches_one_device(row, kind, row_axis):
    expected = on_one_device(row)
    update, params, start, put = on_a_mesh(row, kind, row_axis)
    updates, state = run(row, update, params, start, put)

    mesh = params["both"].sharding.mesh
    assert_placed(mesh, (updates[-1], state), (SPECS, specs_of(start)))
    if (row.name, kind) == ("graddrop", "shard_map"):
        assert_keeps_one_sign(updates[0], inputs(row, 0)[0])
    elif (row.name, kind) == ("sketched_pair_grab", "shard_map"):
        # Each device's part has a map of its own, so the signs differ.
        assert_close((updates, state.position), (expected[0], expected[1].position))
    else:
        assert_close((updates, state), expected, 1e-4)


def test_outside_jit_the_state_does_not_take_the_sharding_of_the_rows():
    rows = place(make_mesh("Auto", rows=8), random_tree(0, (16,), (8,)), P("rows"))
    tx = surgery.ppcgrad(8)
    _, state = tx.update(rows, tx.init(jnp.zeros(16)))
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(state))


def assert_keeps_one_sign(update, grads):
    """A device can't know where its part lies in the leaf, so its draws are its own."""
    for name, rows in grads.items():
        sums = np.maximum(rows, 0).sum(0), np.minimum(rows, 0).sum(0)
        assert np.isclose(update[name], sums, atol=1e-5).any(axis=0).all()


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("row", TRANSFORMS, ids=str)
def test_state_as_large_as_a_parameter_is_sharded_like_it(row, kind):
    mesh = make_mesh(kind, fsdp=4, model=2)
    state = row.tx.init(place(mesh, jnp.ones(SHAPES["both"]), SPECS["both"]))
    assert_divided(state)


@pytest.mark.parametrize("row", [x for x in TRANSFORMS if not x.descends], ids=str)
def test_fresh_state_is_sharded_under_jit_with_no_mesh_set(row):
    @jax.jit
    def start(params):
        state = row.tx.init(params)
        return params + 1, state, row in ORDERINGS and surgery.next_epoch(state)

    mesh = make_mesh("Explicit", fsdp=4, model=2)
    assert_divided(start(place(mesh, jnp.ones(SHAPES["both"]), SPECS["both"])))


def assert_divided(state):
    for x in jax.tree.leaves(state):
        whole = x.shape[-2:] != SHAPES["both"]
        assert x.addressable_shards[0].data.size * (1 if whole else 8) == x.size
