"""`value_and_task_grads` and `value_and_example_grads`, against known Jacobians."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests.helpers import as_vector, assert_close, random_tree

W, X = np.float32([1, -2]), np.float32([[1, 2], [3, 5], [0, 1]])
SQUARES, JACOBIAN = (X @ W) ** 2, 2 * (X @ W)[:, None] * X
FORMS = {
    "tuple": tuple,
    "list": list,
    "dict": lambda xs: {"c": xs[2], "a": xs[0], "b": xs[1]},
    "ordered": lambda xs: collections.OrderedDict(zip("cab", xs)),
}


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("form", [jnp.stack, *FORMS.values()], ids=["array", *FORMS])
def test_task_grads(form, chunk_size):
    def losses(w, x):
        return form([(row @ w) ** 2 for row in x]), "aux"

    f = surgery.value_and_task_grads(losses, has_aux=True, chunk_size=chunk_size)
    (values, aux), grads = f(W, X)
    assert (type(values), aux) == (type(form(list(SQUARES))), "aux")
    assert_close(as_vector(values), SQUARES)
    assert_close(grads, JACOBIAN)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_task_grads_of_separate_functions(form):
    functions = form([lambda w, x, i=i: ((x[i] @ w) ** 2, i) for i in range(3)])
    (values, aux), grads = surgery.value_and_task_grads(functions, has_aux=True)(W, X)
    assert aux == form([0, 1, 2])
    assert_close(as_vector(values), SQUARES)
    assert_close(grads, JACOBIAN)


def test_separate_functions_keep_a_nan_in_its_row():
    _, grads = surgery.value_and_task_grads([jnp.sin, jnp.sqrt])(-1.0)
    assert np.isnan(grads).tolist() == [False, True]


@pytest.mark.parametrize("losses", [jnp.sum, lambda w: (w, w.argmax()), lambda w: ()])
def test_losses_of_the_wrong_shape(losses):
    with pytest.raises(ValueError, match=r"must be a \[tasks\] array"):
        surgery.value_and_task_grads(losses)(W)


def nested(w):
    return {"b": {"value": w[0] ** 2, "policy": w[1]}, "a": [jnp.outer(w[:2], w[:2])]}


@pytest.mark.parametrize(
    "options", [{}, {"lazy": True}, {"lazy": True, "chunk_size": 1}]
)
@pytest.mark.long
def test_nested_losses_are_flattened_in_jaxs_order(options):
    w = jnp.array([2.0, 3.0])
    losses, grads = surgery.value_and_task_grads(nested, **options)(w)
    assert_close(losses, nested(w))
    expected = np.array([[4, 0], [3, 2], [3, 2], [0, 6], [0, 1], [4, 0]])
    assert_close(surgery.to_dense(grads), expected)

    tx, mask = surgery.gradnorm(6), jax.tree.map(lambda x: x != 6, losses)
    update, state = tx.update(grads, tx.init(w), task_losses=losses, row_mask=mask)
    assert_close(update, [8, 7])
    logged = surgery.metrics(state, task_names=losses)
    assert logged["task_norms/b/value"] == 4
    assert logged["task_norms/a/0/1/1"] == 6
    assert_close(
        surgery.geometric_mean(6).loss(surgery.geometric_mean(6).init(), losses),
        15552 ** (1 / 6),
    )


def test_a_summed_loss_is_named():
    with pytest.raises(ValueError, match="not their sum"):
        surgery.value_and_task_grads(jnp.sum)(W)
    with pytest.raises(ValueError, match="not their sum"):
        surgery.shared_mask(jnp.sum, W)


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 5])
def test_example_grads(chunk_size):
    def loss(w, batch, power, mode):
        assert mode == "train"
        return (batch["x"] @ w) ** power, batch["x"].sum()

    f = surgery.value_and_example_grads(
        loss, has_aux=True, in_axes=(1, None, None), chunk_size=chunk_size
    )
    assert_close(f(W, {"x": X.T}, 2, "train"), ((SQUARES, X.sum(1)), JACOBIAN))


def test_chunks_of_one_use_no_vmap():
    def loss(w, x):  # this callback has no batching rule
        return w @ jax.pure_callback(np.sqrt, jax.typeof(x), x)

    assert_close(surgery.value_and_example_grads(loss, chunk_size=1)(W, X)[1], X**0.5)


@pytest.mark.parametrize(
    ("in_axes", "args"),
    [(0, (X, X[:2])), (0, (X, 1.0)), (None, (X, X)), ((0,), (X, X))],
)
def test_arguments_that_cannot_be_mapped(in_axes, args):
    with pytest.raises(ValueError, match="in_axes"):
        surgery.value_and_example_grads(lambda w, x, y: w @ x, in_axes=in_axes)(
            W, *args
        )


@pytest.mark.parametrize(("tasks", "passes"), [(3, 3), (64, 1)])
def test_a_cpu_takes_the_convolutions_of_a_few_tasks_one_by_one(tasks, passes):
    kernel, signal = random_tree(0, [(1, 1, 3), (1, 1, tasks + 2)])

    def losses(kernel):
        return jnp.tanh(jax.lax.conv(signal, kernel, (1,), "VALID")).ravel()

    f = jax.jit(surgery.value_and_task_grads(losses))
    assert_close(f(kernel)[1], jax.jacfwd(losses)(kernel))
    assert f.lower(kernel).as_text().count("stablehlo.convolution") == 1 + passes
