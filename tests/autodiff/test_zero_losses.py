"""A loss written as `0`, as for a task that is off, counts as 0.0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from optax_surgery._autodiff.binding import float_zeros
from tests.helpers import as_arrays, assert_equal

W, X, IDS = np.float32([2, 3]), np.ones((8, 2), np.float32), np.arange(8) % 2
ZEROS = {"literal": lambda *_: 0, "jitted": jax.jit(lambda *_: 0)}
OTHERS = {
    "one": lambda *_: 1,
    "false": lambda *_: False,
    "int32": lambda *_: jnp.int32(0),
    "numpy": lambda *_: np.int32(0),
    "argmin": lambda w, *_: w.argmin(),
}


def forms(loss):
    """Each way to differentiate `loss`, with the losses and rows that a 0 gives."""

    def first(w):
        return w[0]

    def tasks(fun):
        return lambda w, **options: surgery.value_and_task_grads(fun, **options)(w)

    def examples(w, **options):
        return surgery.value_and_example_grads(loss, **options)(w, X)

    def mixed(w, **options):
        return surgery.value_and_mixed_grads(loss, 2, **options)(w, IDS, X)[:2]

    rows = np.float32([[1, 0], [0, 0]])
    return {
        "tree": (tasks(lambda w: {"a": w[0], "b": loss(w)}), {"a": 2, "b": 0}, rows),
        "list": (tasks([first, loss]), [2, 0], rows),
        "dict": (tasks({"a": first, "b": loss}), {"a": 2, "b": 0}, rows),
        "examples": (examples, np.zeros(8), 0 * X),
        "mixed": (mixed, np.zeros(2), 0 * rows),
    }


each_form = pytest.mark.parametrize("form", list(forms(None)))
each_way = pytest.mark.parametrize("lazy", [False, True])


@each_form
@each_way
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("zero", ZEROS.values(), ids=ZEROS)
def test_a_zero_gives_a_zero_row(zero, compile, lazy, form):
    differentiate, losses, rows = forms(zero)[form]

    @compile
    def step(w):
        values, grads = differentiate(w, lazy=lazy)
        tx = surgery.weighted_sum(len(rows))
        return values, as_arrays(grads), tx.update(grads, tx.init(w))[0]

    result = step(jnp.asarray(W))
    assert all(jnp.result_type(x) == jnp.float32 for x in jax.tree.leaves(result))
    assert_equal(result, (losses, rows, rows.sum(0)))


@each_form
@each_way
@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_other_integers_are_refused(other, lazy, form):
    with pytest.raises((TypeError, ValueError), match=r"of floats|one real scalar"):
        forms(other)[form][0](jnp.asarray(W), lazy=lazy)


@pytest.mark.parametrize("zero", ZEROS.values(), ids=ZEROS)
def test_shared_mask_takes_a_zero_as_a_float(zero):
    def masks(loss):
        funs = [jnp.sum, loss], lambda w: {"a": w[0], "b": loss(w)}
        return [surgery.shared_mask(fun, W) for fun in funs]

    assert masks(zero) == masks(lambda w: 0.0)


def test_only_zeros_become_floats():
    others = [1, False, jax.jit(lambda: 1)(), jnp.full(2, 0), jnp.int32(0), "a", 0.5]
    assert all(a is b for a, b in zip(float_zeros(others), others))
    # Weakly typed, so it widens no other loss.
    for zero in float_zeros([0, ZEROS["jitted"]()]):
        assert jnp.result_type(zero, jnp.bfloat16) == jnp.bfloat16
