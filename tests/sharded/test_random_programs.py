"""Lazy rows of random programs on meshes, against `jax.grad` on one device."""

import random

import jax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.rows.lazy.random_programs import may_fall_back, random_program
from tests.rows.products import Products
from tests.sharded.meshes import make_mesh, place

pytestmark = [pytest.mark.long, may_fall_back]


def under_jit(kind, program, products, rng):
    """Any one axis of each parameter may be divided, and so may the batch."""

    def any_spec(x):
        even = [i for i, length in enumerate(x.shape) if length % 2 == 0]
        axis = rng.choice([None, *even])
        return P(*("data" if i == axis else None for i in range(x.ndim)))

    def gathered(params):
        return jax.sharding.reshard(params, P()) if kind == "Explicit" else params

    specs, batch = jax.tree.map(any_spec, program.params), rng.choice([P(), P("data")])
    print(kind, specs, batch)
    arguments = program.params, program.task_ids, program.data
    with jax.set_mesh(mesh := make_mesh(kind, data=2)):
        read = jax.jit(
            lambda *x: products.read(program.lazy_rows(*x, prepare=gathered))
        )
        return read(*place(mesh, arguments, (specs, batch, batch)))


def in_shard_map(program, products):
    """Each device has a part of the batch, and so its own rows if they are examples."""
    rows = P("data") if program.rows_are == "examples" else P()
    specs = {"gram": P(), "small": P(), "combine": P(), "inner": rows, "to_dense": rows}

    def combine(grads, weights):
        if program.rows_are != "examples":
            return surgery.combine(grads, weights)
        own = weights.reshape(2, -1)[lax.axis_index("data")]
        return lax.psum(surgery.combine(grads, own), "data")

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh("Auto", data=2),
        in_specs=(P(), P("data"), P("data")),
        out_specs=specs,
    )
    def read(*arguments):
        grads = program.lazy_rows(*arguments, mean=lambda x: lax.pmean(x, "data"))
        return products.read(grads, combine=combine)

    return read(program.params, program.task_ids, program.data)


def test_lazy_rows_are_the_gradients(program_seed):
    # Other programs than those that run on one device.
    print(program := random_program(f"mesh {program_seed}"), program.source, sep="\n")
    products = Products(program.dense_rows())
    kind = ("Auto", "Explicit", "shard_map")[program_seed % 3]
    if kind == "shard_map":
        found = in_shard_map(program, products)
    else:
        found = under_jit(kind, program, products, random.Random(program_seed))
    products.check(found, program.tolerance)
