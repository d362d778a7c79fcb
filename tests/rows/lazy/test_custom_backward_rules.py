"""Lazy rows of models that bring their own backward rules, or use mutable arrays."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import hijax

import optax_surgery as surgery
from tests.deep_zoo import SEQUENCES, STACK, run
from tests.helpers import as_arrays, as_matrix, assert_close, random_tree

WEIGHT, DATA = random_tree(0, (3,)), 4 * random_tree(1, (3,), (2,))


def by_tasks(loss, w, data, **options):
    losses = lambda w: [loss(w, x) for x in data]  # noqa: E731
    return surgery.value_and_task_grads(losses, lazy=True, **options)(w)[1]


def by_functions(loss, w, data):
    functions = [functools.partial(loss, x=x) for x in data]
    return surgery.value_and_task_grads(functions, lazy=True)(w)[1]


def by_examples(loss, w, data, **options):
    return surgery.value_and_example_grads(loss, lazy=True, **options)(w, data)[1]


def by_ids(loss, w, data, repeats=1, **options):
    f = surgery.value_and_mixed_grads(loss, len(data), lazy=True, **options)
    ids = jnp.tile(jnp.arange(len(data)), repeats)
    return f(w, ids, data[ids])[1]


WAYS = {
    "tasks": by_tasks,
    "functions": by_functions,
    "examples": by_examples,
    "example_chunks": functools.partial(by_examples, chunk_size=1),
    "mixed": by_ids,
    "mixed_chunks": functools.partial(by_ids, chunk_size=1),
}
each_way = pytest.mark.parametrize("way", WAYS)


def one_by_one(loss, w, data):
    return jnp.stack([jax.grad(loss)(w, x) for x in data])


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def clipped(w, x):
    return clip_gradient(w + x) @ x


def grad_of_sum(loss, weights, w, data):
    return jax.grad(lambda w: sum(c * loss(w, x) for c, x in zip(weights, data)))(w)


@each_way
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_an_ordinary_pass_is_the_gradient_of_the_weighted_sum(way, dtype):
    w, data = WEIGHT.astype(dtype), DATA.astype(dtype)
    combine = jax.jit(lambda c: surgery.combine(WAYS[way](clipped, w, data), c))
    for weights in [1.0, 0.0], [0.5, 0.25], [0.03125, 0.0], [48.0, -3.0]:
        expected = grad_of_sum(clipped, weights, w, data)
        assert_close(combine(jnp.array(weights)), expected, jnp.finfo(dtype).eps)


@pytest.mark.parametrize(
    "tx",
    [
        surgery.nash_mtl(2),
        surgery.fairgrad(2, alpha=2.0),
        surgery.amortized(surgery.nash_mtl(2), every_k=2),
    ],
)
def test_a_backward_rule_sees_an_aggregators_whole_weights(tx):
    def loss(w, x):  # short rows get large weights, which the rule clips
        return clipped(w / 100, x / 16)

    grads = jax.jit(lambda: tx.update(by_examples(loss, WEIGHT, DATA), tx.init(WEIGHT)))
    update, state = grads()
    weights = getattr(state, "inner_state", state).task_weights
    assert_close(update, grad_of_sum(loss, weights, WEIGHT, DATA))
    assert not np.allclose(update, weights @ one_by_one(loss, WEIGHT, DATA), rtol=0.01)


@each_way
def test_weights_out_of_range_for_a_part_of_the_model(way):
    def loss(w, x):
        return (w.astype(jnp.float16) + x.astype(jnp.float16)).astype(float) @ x

    combine = jax.jit(lambda c: surgery.combine(WAYS[way](loss, WEIGHT, DATA), c))
    for weight in 1e-7, 1e6:
        actual = combine(jnp.full(2, weight))
        assert_close(actual, weight * DATA.sum(0), 2 * jnp.finfo(jnp.float16).eps)


def test_each_function_carries_its_own_weight():
    w, data = WEIGHT.astype(jnp.float16), jnp.array([[2.0**-14] * 3, [2.0**13] * 3])
    grads = by_functions(lambda w, x: w @ x.astype(w.dtype), w, data)
    assert surgery.combine(grads, [1.0, 2.0**-27]).tolist() == [2.0**-13] * 3


def scaled_by(ref, kind):
    """A loss that reads `ref`, in its forward pass or in its backward pass too."""
    if kind == "rule":
        scale = jax.custom_vjp(lambda w: w)
        scale.defvjp(lambda w: (w, None), lambda _, g: (g * ref[...],))
        return lambda w, x: jnp.sin(scale(w) @ x)

    def loss(w, x):
        return jnp.sin((w * ref[...]) @ x)

    return {"remat": jax.checkpoint, "jit": jax.jit}[kind](loss)


@pytest.mark.parametrize(
    ("way", "kind"),
    [
        (way, kind)
        for way in [*WAYS, "blocks"]
        for kind in ["jit", "remat", "rule"]
        if not (kind == "rule" and "chunks" in way)  # JAX can't compile that in a loop
    ],
)
@pytest.mark.parametrize(
    "compiled", [jax.jit, pytest.param(lambda f: f, marks=pytest.mark.long)]
)
@pytest.mark.long
def test_rows_are_of_a_ref_as_the_loss_read_it(way, kind, compiled):
    # The newest JAX's `remat` takes only a ref that is marked as not differentiated.
    can_mark = "grad" in inspect.signature(jax.new_ref).parameters
    options = {"grad": False} if can_mark and kind == "remat" else {}
    ref = jax.new_ref(jnp.array([1.0, 2.0, 3.0]), **options)
    rows = one_by_one(scaled_by(ref, kind), WEIGHT, DATA)

    def step(ref):
        make = WAYS.get(way, functools.partial(by_ids, repeats=4))
        grads = make(scaled_by(ref, kind), WEIGHT, DATA)
        ref[...] += 1
        return as_arrays(grads), surgery.grad_sum_minibatch(grads)

    assert_close(compiled(step)(ref), (rows, rows.sum(0)))
    assert ref[...].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    "way", ["tasks", "functions", "example_chunks", "mixed_chunks"]
)
@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f])
@pytest.mark.long
def test_a_loss_writes_its_ref_once(way, compiled):
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w, x):
        calls[...] += 1
        return calls[...] * w @ x

    def step():
        grads = WAYS[way](loss, WEIGHT, DATA)
        return as_arrays(grads), surgery.gram(grads)

    rows = np.array([[1], [2]]) * DATA
    assert_close(compiled(step)(), (rows, rows @ rows.T))
    assert calls[...] == 2


def test_a_backward_rule_writes_in_the_ordinary_pass_alone():
    seen, tx = jax.new_ref(jnp.zeros(3)), surgery.amortized(surgery.mgda(2), every_k=2)

    def record(_, g):
        seen[...] += g
        return (g,)

    watched = jax.custom_vjp(lambda w: w)
    watched.defvjp(lambda w: (w, None), record)

    @jax.jit
    def step():
        grads = by_tasks(lambda w, x: watched(w) @ x, WEIGHT, DATA, chunk_size=1)
        return tx.update(grads, tx.init(WEIGHT))[0]

    assert_close(step(), tx.update(DATA, tx.init(WEIGHT))[0])
    assert_close(seen[...], tx.update(DATA, tx.init(WEIGHT))[0])


def test_a_scalar_that_the_loss_ignores():
    @jax.jit
    def norms(params):
        grads = by_examples(lambda p, x: p[0] @ x, params, DATA)
        return surgery.task_stats(grads).norms

    assert_close(norms((WEIGHT, 1.0)), np.linalg.norm(DATA, axis=1))


def test_outside_jit_a_loss_may_branch_on_values():
    def loss(w, x):
        return jnp.sin(w @ x) if x[0] > 0 else w @ x

    grads = by_examples(loss, WEIGHT, DATA, chunk_size=1)
    assert_close(as_arrays(grads), one_by_one(loss, WEIGHT, DATA))


class Sine(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return jnp.sin(x)

    def vjp_fwd(self, _, x):
        return hijax_sine(x), x

    def vjp_bwd_retval(self, x, g):
        return (g * jnp.cos(x),)

    def batch(self, _, args, dimensions):
        return hijax_sine(*args), dimensions[0]


def hijax_sine(x):
    return Sine(jax.typeof(x))(x)


def custom_sine(x):
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    return sine(x)


@pytest.fixture
def _hijax_custom_vjp():
    before = jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", True)
    yield
    jax.config.update("jax_custom_vjp3", before)


@pytest.mark.usefixtures("_hijax_custom_vjp")
@pytest.mark.parametrize("sine", [hijax_sine, custom_sine])
@pytest.mark.parametrize("way", [by_examples, by_ids])
@pytest.mark.long
def test_a_primitive_with_no_forward_derivative(way, sine):
    def loss(w, x, sine=sine):
        return run(x, w, lambda x, w: (sine(x @ w), None)).sum()

    def read(w, data):
        grads = way(loss, w, data)
        assert surgery.explain_lazy(grads)[""].startswith("early")
        return surgery.gram(grads), surgery.grad_sum_minibatch(grads)

    rows = one_by_one(functools.partial(loss, sine=jnp.sin), STACK, SEQUENCES[:2])
    expected = as_matrix(rows) @ as_matrix(rows).T, rows.sum(0)
    assert_close(jax.jit(read)(STACK, SEQUENCES[:2]), expected)
