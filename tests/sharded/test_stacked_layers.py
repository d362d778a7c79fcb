"""`scan_axis` on meshes, against one device."""

import contextlib
import functools

import jax
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.helpers import assert_close, random_tree
from tests.sharded.meshes import assert_placed, make_mesh, place, specs_of, with_rows

SHAPES, AXES = {"blocks": (8, 2, 6), "head": (4,)}, {"blocks": 1, "head": None}
LAYOUTS = {
    "within": {"blocks": P("fsdp", None, "model"), "head": P()},
    "across": {"blocks": P("fsdp", "model"), "head": P("model")},
}
TXS = {
    "rule": surgery.per_leaf(surgery.pcgrad(4), scan_axis=AXES),
    "large_state": surgery.per_leaf(surgery.excess_mtl(4), scan_axis=AXES),
    "chain": surgery.per_leaf(
        optax.chain(surgery.average(4), optax.trace(0.5)), scan_axis=AXES
    ),
    "graft": optax.chain(
        surgery.average(4),
        surgery.graft(optax.adam(0.1), optax.sgd(1.0), scan_axis=AXES),
    ),
}
PARAMS, GRADS = random_tree(0, SHAPES), random_tree(1, SHAPES, (4,))


@functools.cache
def on_one_device(name):
    return jax.jit(TXS[name].update)(GRADS, TXS[name].init(PARAMS), PARAMS)


def on_a_mesh(name, kind, layout):
    tx, specs = TXS[name], LAYOUTS[layout]
    mesh = make_mesh(kind.replace("shard_map", "Explicit"), rows=2, fsdp=2, model=2)
    params, grad_specs = place(mesh, PARAMS, specs), with_rows(specs, "rows")
    state_specs = specs_of(state := tx.init(params))
    update = tx.update
    if kind == "shard_map":
        update = jax.shard_map(
            update,
            mesh=mesh,
            in_specs=(grad_specs, state_specs, specs),
            out_specs=(specs, state_specs),
        )
    grads, state = place(mesh, (GRADS, state), (grad_specs, state_specs))
    results = jax.jit(update)(grads, state, params)
    # Layers that are taken in turn lose a sharding that Auto axes don't show.
    loses = (kind, layout) == ("Auto", "across") and name in ("large_state", "chain")
    with pytest.raises(AssertionError) if loses else contextlib.nullcontext():
        assert_placed(mesh, results, (specs, state_specs))
    return results


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("Auto", "within"),
        ("Auto", "across"),
        ("Explicit", "within"),
        ("Explicit", "across"),
        ("shard_map", "within"),
    ],
)
@pytest.mark.parametrize("name", TXS)
@pytest.mark.long
def test_matches_one_device(name, kind, layout):
    assert_close(on_a_mesh(name, kind, layout), on_one_device(name), 1e-4)


@pytest.mark.parametrize("name", ["rule", "graft"])
def test_shard_map_may_not_divide_the_layers(name):
    with pytest.raises(ValueError, match="give each device all of the layers"):
        on_a_mesh(name, "shard_map", "across")
