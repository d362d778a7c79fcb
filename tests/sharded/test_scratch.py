"""The memory that an update takes beyond its inputs and outputs, as XLA reports it."""

import subprocess
import sys
from os import environ

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.catalog import METHODS, ORDERINGS, REPRESENTATIVES, extra_args
from tests.sharded.meshes import make_mesh

pytestmark = pytest.mark.default_flags

ROWS, SHAPES, SPECS = 16, [(1024, 2048), (2048, 1024)], [("fsdp", None), (None, "fsdp")]
GRAM_BASED = [
    row
    for row in METHODS
    if row in REPRESENTATIVES
    and "task_cosines" in str(jax.eval_shape(row.tx.init, jnp.zeros(1)))
]
each_place = pytest.mark.parametrize(
    "kind", [None, pytest.param("Auto", marks=pytest.mark.long), "Explicit"]
)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def inputs(kind, dtype, shapes=SHAPES):
    def placed(*spec):
        return kind and NamedSharding(make_mesh(kind, fsdp=8), P(*spec))

    params, grads = [], []
    for shape, spec in zip(shapes, SPECS):
        params.append(jnp.zeros(shape, dtype, device=placed(*spec)))
        where = placed(None, *spec)
        grads.append(jax.ShapeDtypeStruct((ROWS, *shape), dtype, sharding=where))
    return grads, params


def share(lowered, params):
    """Scratch over the stacked gradients, both on one device."""
    stacked = ROWS * sum(x.addressable_shards[0].data.nbytes for x in params)
    return lowered.compile().memory_analysis().temp_size_in_bytes / stacked


def lower(tx, grads, params, **extra):
    update = jax.jit(tx.update, donate_argnums=1)
    return update.lower(
        grads, tx.init(params), params, **extra_args(rows=ROWS), **extra
    )


def share_of_update(tx, kind, dtype, masked=True):
    grads, params = inputs(kind, dtype)
    mask = jnp.ones(ROWS, bool) if masked else None
    return share(lower(tx, grads, params, row_mask=mask), params)


@each_place
@each_dtype
def test_task_stats(kind, dtype):
    grads, params = inputs(kind, dtype)
    assert share(jax.jit(surgery.task_stats).lower(grads), params) <= 0.25


each_input = pytest.mark.parametrize(
    ("dtype", "masked"),
    [("float32", False), pytest.param("bfloat16", True, marks=pytest.mark.long)],
)


@each_place
@each_input
def test_pcgrad(kind, dtype, masked):
    assert share_of_update(surgery.pcgrad(ROWS), kind, dtype, masked) <= 0.25


@pytest.mark.long
@each_place
@pytest.mark.parametrize("row", GRAM_BASED, ids=str)
def test_each_kind_of_gram_based_method(row, kind):
    assert share_of_update(row.build(num_tasks=ROWS), kind, "float32") <= 0.25


@each_place
@each_input
@pytest.mark.parametrize(
    "row",
    [
        pytest.param(x, marks=() if x.name == "grab" else pytest.mark.long)
        for x in ORDERINGS
    ],
    ids=str,
)
def test_orderings(row, kind, dtype, masked):
    assert share_of_update(row.tx, kind, dtype, masked) <= 0.75


def test_the_measure_sees_a_copy():
    grads, params = inputs(None, "float32")
    sort_first = jax.jit(lambda grads: surgery.gram(list(map(jnp.sort, grads))))
    assert share(sort_first.lower(grads), params) >= 0.5


def one_device_programs():
    grads, params = inputs(None, "float32", [(64, 64), (512, 256)])
    built = surgery.pcgrad(ROWS), surgery.grab(64), surgery.pair_grab(64)
    return "".join(lower(tx, grads, params).as_text() for tx in built)


@pytest.mark.long
def test_a_program_for_one_device_is_the_same_on_any_host():
    script = f"import {__name__} as here; print(here.one_device_programs(), end='')"
    alone = subprocess.check_output(
        [sys.executable, "-c", script],
        env=environ | {"JAX_NUM_CPU_DEVICES": "1"},
        text=True,
    )
    assert alone == one_device_programs()


@pytest.mark.long
def test_a_mesh_adds_no_loops():
    def loops(kind):
        grads, params = inputs(kind, "float32", [(64, 64)] * 2)
        return (
            lower(surgery.pcgrad(ROWS), grads, params)
            .compile()
            .as_text()
            .count(" while(")
        )

    assert loops(None) == loops("Auto") == loops("Explicit") > 0
