"""What compiled updates hold and exchange, against the formulas in `scaling`."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from benchmarks import scaling
from benchmarks.compiled import bytes_moved, largest_array, largest_exchange
from tests import test_docs
from tests.helpers import ROOT
from tests.sharded.meshes import each_kind, make_mesh, place

pytestmark = [pytest.mark.default_flags, pytest.mark.long]

ROWS, SHAPE = 64, (256, 512)
RUN = scaling.Run(2 * 256 * 512, leaves=2, devices=8, rows=ROWS, examples=4096)
BUILT = {
    "average": surgery.average(ROWS),
    "pcgrad": surgery.pcgrad(ROWS),
    "graddrop": surgery.graddrop(ROWS),
    "trimmed_mean": surgery.trimmed_mean(ROWS, trim=1),
    "excess_mtl": surgery.excess_mtl(ROWS),
    "grab": surgery.grab(RUN.examples),
    "pair_grab": surgery.pair_grab(RUN.examples),
    "cd_grab": surgery.cd_grab(RUN.examples, 8),
    "graft": surgery.graft(optax.sign_sgd(0.1), optax.sgd(1.0)),
}
ONE_LEAF = ROWS * SHAPE[0] * SHAPE[1]
PAGE = ROOT / "docs" / "scaling.md"
each_family = pytest.mark.parametrize("name", scaling.FAMILIES)


def inputs(name, kind, rows_sharded):
    mesh = make_mesh(kind, devices=8)
    params = place(mesh, [jnp.ones(SHAPE)] * 2, P() if rows_sharded else P("devices"))
    where = NamedSharding(mesh, P("devices") if rows_sharded else P(None, "devices"))
    stacked = [jax.ShapeDtypeStruct((ROWS, *SHAPE), jnp.float32, sharding=where)] * 2
    return params if name == "graft" else stacked, BUILT[name].init(params), params


@functools.cache
def compiled(name, kind, rows_sharded=False):
    return (
        jax.jit(BUILT[name].update).lower(*inputs(name, kind, rows_sharded)).compile()
    )


def local_bytes(tree):
    shards = [
        jnp.empty(x.sharding.shard_shape(x.shape), x.dtype)
        for x in jax.tree.leaves(tree)
    ]
    return sum(x.nbytes for x in shards)


@each_kind
@each_family
def test_with_parameters_sharded_nothing_larger_than_the_gram_matrix_moves(name, kind):
    assert largest_exchange(compiled(name, kind)) <= ROWS**2


@each_kind
@pytest.mark.parametrize("name", sorted(set(BUILT) - {"excess_mtl", "graft"}))
def test_with_rows_sharded_no_device_holds_all_of_a_leaf(name, kind):
    program = compiled(name, kind, rows_sharded=True)
    assert largest_array(program) <= ONE_LEAF // 8
    assert program.memory_analysis().temp_size_in_bytes < 4 * 2 * ONE_LEAF


def test_the_reader_sees_a_gathered_leaf():
    grads = inputs("pcgrad", "Auto", rows_sharded=True)[0][0]
    naive = jax.jit(lambda x: jnp.einsum("aij,bij->ab", x, x)).lower(grads).compile()
    assert largest_array(naive) == largest_exchange(naive) == ONE_LEAF


@each_family
def test_the_formulas(name):
    cost = scaling.FAMILIES[name](RUN)
    grads, state, _ = inputs(name, "Explicit", rows_sharded=False)
    assert local_bytes(grads) == cost.gradients
    # The formulas leave out the diagnostics.
    diagnostics, names = 4 * ROWS * (ROWS + 3), 64 * ROWS
    assert 0 <= local_bytes(state) - cost.state <= diagnostics + names
    scratch = compiled(name, "Explicit").memory_analysis().temp_size_in_bytes
    assert cost.scratch / 4 <= scratch <= cost.scratch
    assert bytes_moved(compiled(name, "Explicit")) == cost.moved
    by_rows = compiled(name, "Explicit", rows_sharded=True)
    assert bytes_moved(by_rows) == cost.moved_by_rows


def test_the_page_runs_on_a_mesh(tmp_path, monkeypatch):
    test_docs.run_page(PAGE, tmp_path, monkeypatch)
