"""In `shard_map`, each reader knows whether rows or parameters are divided, or says."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.deep_zoo import SEQUENCES, STACK, run
from tests.helpers import as_matrix, assert_close, random_tree
from tests.sharded.meshes import make_mesh

pytestmark = pytest.mark.long

ROWS = 4
PARAMS = jax.tree.map(
    lambda x: x / 4, random_tree(0, {"hidden": (16, 32), "head": (32,), "unused": ()})
)
DATA = random_tree(1, (16,), (ROWS,))
FORMS = {"dense": {}, "factored": {"factored": True}, "lazy": {"lazy": True}}
OWN, ALL = P("data"), P()


def loss(params, x, total=lambda x: x):
    fit = jnp.tanh(x @ params["hidden"]) @ params["head"]
    return jnp.sin(total(fit)) + total(jnp.sum(params["hidden"] ** 2) / 100)


@functools.cache
def reference():
    rows = [jax.grad(loss)(PARAMS, x) for x in DATA]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *rows)


def rows_of(form, params, x, fun=loss):
    grads = surgery.value_and_example_grads(fun, **FORMS[form])(params, x)[1]
    assert surgery.is_factored(grads)["hidden"] == (form == "factored")
    return grads


def mapped(fn, in_specs, out_specs):
    mesh = make_mesh("Auto", data=2, model=2)
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def products(grads, **options):
    return (
        surgery.row_norms(grads, **options),
        surgery.gram(grads, **options),
        surgery.task_stats(grads, **options).norms,
        surgery.herding_bound(grads, **options),
    )


def expected_products():
    matrix = as_matrix(reference())
    norms = np.linalg.norm(matrix, axis=1)
    strays = np.linalg.norm(np.cumsum(matrix - matrix.mean(0), 0), axis=1)
    return norms, matrix @ matrix.T, norms, strays.max()


@pytest.mark.parametrize(
    ("form", "is_told"), [*((x, True) for x in FORMS), ("lazy", False)]
)
def test_products_of_divided_examples(form, is_told):
    def read(params, x):
        grads, options = rows_of(form, params, x), {"params": params} if is_told else {}
        return products(grads, **options), surgery.sketch(grads, 8, **options)

    results = mapped(read, (ALL, OWN), ((OWN, ALL, ALL, ALL), OWN))(PARAMS, DATA)
    assert_close(results, (expected_products(), surgery.sketch(reference(), 8)))


@pytest.mark.parametrize("batch", [ALL, OWN])
@pytest.mark.parametrize("form", FORMS)
def test_products_with_every_parameter_divided(form, batch):
    def read(params, x):
        fun = functools.partial(loss, total=lambda x: lax.psum(x, "model"))
        options = {} if form == "lazy" else {"params": params}
        return products(rows_of(form, params, x, fun), **options)

    specs = {"hidden": P(None, "model"), "head": P("model")}
    f = mapped(read, (specs, batch), (batch, ALL, ALL, ALL))
    assert_close(f({name: PARAMS[name] for name in specs}, DATA), expected_products())


def update(tx):
    return lambda grads: tx.update(grads, tx.init(PARAMS))


READERS = {
    "row_norms": surgery.row_norms,
    "gram": surgery.gram,
    "sketch": lambda grads: surgery.sketch(grads, 8),
    "task_stats": surgery.task_stats,
    "herding_bound": surgery.herding_bound,
    "pcgrad": update(surgery.pcgrad(ROWS)),
    "reshuffle": update(surgery.reshuffle(8)),
    "sketched_grab": update(surgery.grab(8, sketch_size=4)),
}


@pytest.mark.parametrize("form", ["dense", "factored"])
@pytest.mark.parametrize("reader", READERS)
def test_arrays_that_all_vary_need_params(reader, form):
    f = mapped(lambda *args: READERS[reader](rows_of(form, *args)), (ALL, OWN), OWN)
    with pytest.raises(ValueError, match=r"over \('data',\).*params=params"):
        jax.eval_shape(f, PARAMS, DATA)


def test_lazy_rows_of_parameters_that_already_vary_need_params():
    def read(params, x, is_told):
        grads = rows_of("lazy", lax.pcast(params, "data", to="varying"), x)
        return surgery.row_norms(grads, params=params if is_told else None)

    told, untold = (
        mapped(functools.partial(read, is_told=x), (ALL, OWN), OWN)
        for x in (True, False)
    )
    assert_close(told(PARAMS, DATA), expected_products()[0])
    with pytest.raises(ValueError, match="params=params"):
        jax.eval_shape(untold, PARAMS, DATA)


def test_an_axis_of_one_device_divides_nothing():
    f = jax.shard_map(
        surgery.row_norms, mesh=make_mesh("Auto", data=1), in_specs=OWN, out_specs=ALL
    )
    assert_close(jax.jit(f)(DATA), np.linalg.norm(DATA, axis=1))


def test_an_aggregator_needs_no_params_for_lazy_rows():
    tx = surgery.mgda(ROWS)
    f = mapped(lambda *args: update(tx)(rows_of("lazy", *args)), (ALL, OWN), ALL)
    assert_close(f(PARAMS, DATA), update(tx)(reference()), 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_sums_are_of_a_devices_own_rows(form):
    def read(params, x, weights):
        grads = rows_of(form, params, x)
        sums = (
            surgery.combine(grads, weights),
            surgery.grad_sum_minibatch(grads),
            surgery.grad_accumulate(grads, None, 2.0),
        )
        return lax.psum(sums, "data"), surgery.to_dense(grads)

    weights = jnp.arange(1.0, ROWS + 1)
    sums = [
        jax.tree.map(functools.partial(np.tensordot, w, axes=1), reference())
        for w in (weights, np.ones(ROWS), np.full(ROWS, 2))
    ]
    f = mapped(read, (ALL, OWN, OWN), (ALL, OWN))
    assert_close(f(PARAMS, DATA, weights), (sums, reference()))


def average_losses(form, params, batches):
    """Each row is a task, and each device has a part of every task's batch."""

    def of_task(params, batch):
        return lax.pmean(jax.vmap(loss, (None, 0))(params, batch).mean(), "data")

    if form != "tasks":
        return surgery.value_and_example_grads(of_task, **FORMS[form])(params, batches)[
            1
        ]
    f = surgery.value_and_task_grads(
        lambda p: [of_task(p, x) for x in batches], lazy=True
    )
    return f(params)[1]


@pytest.mark.parametrize("form", ["tasks", "lazy", "factored"])
def test_the_advice_to_average_the_losses(form):
    tx, batches = surgery.mgda(2), DATA.reshape(2, 2, -1)

    def step(params, batches):
        return tx.update(average_losses(form, params, batches), tx.init(params), params)

    means = jax.tree.map(lambda x: (x[::2] + x[1::2]) / 2, reference())
    f = mapped(step, (ALL, P(None, "data")), ALL)
    assert_close(f(PARAMS, batches), update(tx)(means), 1e-4)


@pytest.mark.parametrize("averages_losses", [False, True])
def test_lazy_rows_under_pmap_with_the_parameters_averaged(averages_losses):
    tx = surgery.mgda(2)

    def losses(stack, x):
        values = jnp.sin(run(x, lax.pmean(stack, "data"))).mean(0)[:2]
        return lax.pmean(values, "data") if averages_losses else values

    def step(stack, x):
        grads = surgery.value_and_task_grads(losses, lazy=True)(stack, x)[1]
        assert surgery.explain_lazy(grads)[""].startswith("early")
        return tx.update(grads, tx.init(stack), stack)[0]

    whole = jnp.concatenate(SEQUENCES[:2])
    rows = jax.jacrev(lambda w: jnp.sin(run(whole, w)).mean(0)[:2])(STACK)
    for copy in np.asarray(
        jax.pmap(step, "data", in_axes=(None, 0))(STACK, SEQUENCES[:2])
    ):
        assert_close(copy, tx.update(rows, tx.init(STACK))[0], 1e-4)
