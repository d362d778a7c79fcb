"""Arrays that an Explicit axis divides where the library would slice or broadcast."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.deep_zoo import SEQUENCES, STACK, run
from tests.helpers import as_matrix, assert_close, random_tree
from tests.sharded.meshes import make_mesh, place


def loss(stack, x):
    return jnp.sin(run(x, stack)).sum()


@pytest.mark.parametrize(
    ("layers", "batch", "chunk_size"),
    [
        ("data", None, None),
        ("data", "data", None),
        (None, "data", 1),
        (None, "data", 3),
    ],
)
def test_lazy_rows_of_a_divided_stack_or_batch(layers, batch, chunk_size):
    f = surgery.value_and_example_grads(
        lambda w, x: loss(jax.sharding.reshard(w, P()), x),
        lazy=True,
        chunk_size=chunk_size,
    )
    rows = as_matrix(jnp.stack([jax.grad(loss)(STACK, x) for x in SEQUENCES[:4]]))
    mesh = make_mesh("Explicit", data=2)
    arguments = place(mesh, (STACK, SEQUENCES[:4]), (P(layers), P(batch)))
    # A step of the scan can't make its part of rows that are divided by layer.
    warns = pytest.warns(UserWarning, match="`reshard` stands between")
    with jax.set_mesh(mesh), warns if batch is None else contextlib.nullcontext():
        gram = jax.jit(lambda *args: surgery.gram(f(*args)[1]))(*arguments)
    assert_close(gram, rows @ rows.T)


@pytest.mark.parametrize("shape", [(8,), (64, 64)])
def test_a_sketch_of_one_row(shape):
    rows, mesh = random_tree(0, shape, (2,)), make_mesh("Explicit", model=2)
    expected, row = surgery.sketch(rows, 8)[:1], place(mesh, rows[:1], P(None, "model"))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(lambda x: surgery.sketch(x, 8))(row), expected)
