"""Rows that are taken one at a time, and models that `vmap` can't take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas.ops.tpu import megablox

import optax_surgery as surgery
from tests import oracles
from tests.helpers import as_arrays, as_matrix, as_vector, assert_close, random_tree
from tests.rows.lazy.checks import explain

TASKS = 3
PARAMS = random_tree(0, {"layers": (2, 4, 4), "head": (4,)})
BATCHES = random_tree(1, (2, 4), (TASKS,))
IDS = np.repeat(np.arange(TASKS), 2)


@jax.custom_vjp
def no_vmap(x):
    """The identity, by a callback that has no batching rule either way."""
    return jax.pure_callback(np.asarray, jax.typeof(x), x)


no_vmap.defvjp(lambda x: (no_vmap(x), None), lambda _, x: (no_vmap(x),))


def loss(params, x, through=no_vmap):
    x = lax.scan(lambda x, w: (jnp.sin(through(x @ w)), None), x, params["layers"])[0]
    return jnp.mean((x @ params["head"]) ** 2)


def by_jax_grad(loss, params, batches):
    rows = [jax.jit(jax.grad(loss))(params, batch) for batch in batches]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *rows)


def ways(loss, batches, **options):
    """Each kind of row, as `params -> grads`."""
    shared = surgery.value_and_task_grads(
        lambda p: [loss(p, x) for x in batches], **options
    )
    apart = surgery.value_and_task_grads(
        [lambda p, x=x: loss(p, x) for x in batches], **options
    )
    own = surgery.value_and_example_grads(loss, **options)
    mixed = surgery.value_and_mixed_grads(loss, len(batches), **options)
    ids = np.repeat(np.arange(len(batches)), 2)
    halves = batches.reshape(len(ids), -1, batches.shape[-1])
    return {
        "shared batch": lambda p: shared(p)[1],
        "functions": lambda p: apart(p)[1],
        "own batches": lambda p: own(p, batches)[1],
        "mixed": lambda p: mixed(p, ids, halves)[1],
    }


KINDS = ["shared batch", "functions", "own batches", "mixed"]


@pytest.fixture(scope="module")
def dense():
    return by_jax_grad(loss, PARAMS, BATCHES)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_products_need_no_vmap(kind, dense):
    def products(params):
        grads = ways(loss, BATCHES, lazy=True, chunk_size=1)[kind](params)
        norms, along = surgery.row_norms(grads), surgery.inner(grads, params)
        return norms, along, surgery.sketch(grads, 8)

    rows = as_matrix(dense)
    expected = oracles.norms(rows), rows @ as_vector(PARAMS), surgery.sketch(dense, 8)
    assert_close(jax.jit(products)(PARAMS), expected)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_outside_jit_too(kind, dense):
    grads = ways(loss, BATCHES, lazy=True, chunk_size=1)[kind](PARAMS)
    assert_close(surgery.row_norms(grads), oracles.norms(as_matrix(dense)))


@pytest.mark.long
@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("kind", "copies"),
    [("shared batch", 0.5), ("own batches", 0.5), ("functions", 3), ("mixed", 3)],
)
def test_scratch_does_not_grow_with_the_rows(kind, copies):
    shapes = {"layers": (8, 1024, 1024), "head": (1024,)}
    params = {k: jax.ShapeDtypeStruct(x, "float32") for k, x in shapes.items()}

    def plain(params, x):
        return loss(params, x, through=jnp.tanh)

    def rows(params, batches):
        if kind != "shared batch":
            return ways(plain, batches, lazy=True, chunk_size=1)[kind](params)
        # One run of the model: with a run for each task, even `jax.grad` would grow.
        losses = jax.vmap(plain, (None, 0))
        f = surgery.value_and_task_grads(losses, lazy=True, chunk_size=1)
        return f(params, batches)[1]

    def scratch(tasks):
        balancer = surgery.gradient_balancer(surgery.mgda(tasks), sketch_size=2**12)
        measure = jax.jit(lambda *args: balancer.measure(balancer.init(), rows(*args)))
        program = measure.lower(params, jnp.ones((tasks, 2, 1024))).compile()
        return program.memory_analysis().temp_size_in_bytes / (8 * 4 * 2**20)

    few, many = scratch(2), scratch(6)
    assert many < min(few + 0.25, copies)


@pytest.mark.parametrize("kind", ["shared batch", "own batches", "mixed"])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_error_from_vmap_names_the_remedy(kind, lazy):
    with pytest.raises(NotImplementedError, match="Pass chunk_size=1"):
        jax.eval_shape(
            lambda p: surgery.gram(ways(loss, BATCHES, lazy=lazy)[kind](p)), PARAMS
        )


def test_an_error_of_the_function_itself_is_left_alone():
    with pytest.raises(TypeError, match="contracting dimensions"):
        surgery.value_and_example_grads(jnp.dot)(jnp.ones(3), BATCHES)


def experts(w, x):
    sizes = jnp.array([len(x) // 2] * 2, "int32")
    return jnp.sin(lax.ragged_dot(x, w, sizes)).mean()


def kernel_experts(w, x):
    sizes = jnp.array([len(x) // 2] * 2, "int32")
    return jnp.sin(
        megablox.gmm(x, w, sizes, tiling=(8, 128, 128), interpret=True)
    ).mean()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (experts, (4, 4)),
        pytest.param(kernel_experts, (16, 128), marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize(
    ("kind", "lazy"), [("shared batch", True), ("own batches", False)]
)
def test_grouped_products_fall_back_to_one_row_at_a_time(model, shape, kind, lazy):
    w, batches = (
        random_tree(0, (2, shape[1], shape[1])) / 8,
        random_tree(1, shape, (2,)),
    )
    take = ways(model, batches, lazy=lazy)[kind]
    found = jax.jit(lambda w: surgery.to_dense(take(w)))(w)
    assert_close(found, by_jax_grad(model, w, batches))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"chunk_size": 1}, marks=pytest.mark.long)],
    ids=str,
)
def test_only_the_tasks_that_a_batch_can_hold_are_measured(options):
    ids, x = np.array([700, 3, -1, 700]), np.float64(random_tree(0, (4, 5)))
    f = surgery.value_and_mixed_grads(jnp.dot, 1024, lazy=True, **options)

    def measure(w):
        grads = f(w, ids, np.float32(x))[1]
        norms = surgery.task_stats(grads).norms, surgery.row_norms(grads)
        return surgery.gram(grads), *norms

    rows = np.zeros((1024, 5))
    rows[3], rows[700] = x[1], (x[0] + x[3]) / 2
    norms, w = oracles.norms(rows), jnp.ones(5)
    assert_close(jax.jit(measure)(w), (rows @ rows.T, norms, norms))
    assert "[1024,5]" not in str(jax.make_jaxpr(measure)(w))
    assert_close(jax.jit(lambda: as_arrays(f(w, ids, np.float32(x))[1]))(), rows)


def test_explain_lazy_says_when_activations_are_the_cost():
    def report(length, **options):
        def losses(w, x):
            return jnp.tanh(x @ w).sum(1).reshape(8, -1).mean(1)

        f = surgery.value_and_task_grads(losses, lazy=True, **options)
        return explain(f, jnp.ones((64, 64)), jnp.ones((length, 64)))[""]

    assert "ctivations" not in report(8)
    assert "one takes 16.0 MiB, 8 times a plain step's. Use chunk_size=1" in report(
        8192
    )
    assert report(8192, chunk_size=1).endswith(
        "hold one row, of at most 16 KiB. Activations, not rows, are the cost: one "
        "takes 2.0 MiB, as in a plain step"
    )
