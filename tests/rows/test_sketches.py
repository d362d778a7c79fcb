"""`sketch`, `row_norms`, and orderings that balance sketches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import optax_surgery as surgery
from experiments.transformer import Transformer
from tests import zoo
from tests.helpers import as_matrix, assert_close, assert_equal, random_tree
from tests.rows.factored.checks import mixed_grads
from tests.rows.lazy.checks import assert_equals_dense

long = pytest.mark.long
sketch = jax.jit(surgery.sketch, static_argnums=1)


def cosines(matrix):
    units = np.float64(matrix) / np.linalg.norm(np.float64(matrix), axis=1)[:, None]
    return units @ units.T


def cosine_error(grads, size):
    """Root mean square, over pairs and keys, in units of `1 / sqrt(size)`."""
    exact = cosines(as_matrix(grads))
    errors = [cosines(sketch(grads, size, key=key)) - exact for key in range(4)]
    pairs = np.triu_indices(len(exact), 1)
    return np.sqrt(size * np.mean([x[pairs] ** 2 for x in errors]))


def test_inner_products_are_unbiased():
    # Equal entries in every leaf are the worst case for signs that aren't independent.
    grads = {"a": jnp.ones((2, 8, 8)).at[1, :2].set(-1), "b": jnp.ones((2, 8, 8))}
    keys = jax.random.split(jax.random.key(0), 4000)
    sketches = jax.jit(jax.vmap(lambda key: surgery.sketch(grads, 4, key=key)))(keys)
    products = np.einsum("kis,kjs->kij", sketches, sketches)
    deviations = products.mean(0) - np.array([[128, 96], [96, 128]])
    assert (abs(deviations) < 4 * products.std(0) / len(keys) ** 0.5).all()


@long
@pytest.mark.parametrize("size", [1000, 1024])
@pytest.mark.parametrize("where", [np.s_[:, :, 3], np.s_[:, 5], np.s_[:, :64]], ids=str)
def test_energy_in_one_column_or_row_is_spread(where, size):
    grads = np.zeros((12, 1024, 1024), np.float32)
    grads[where] = np.random.default_rng(0).normal(size=grads[where].shape)
    assert cosine_error(jnp.asarray(grads), size) < 2


@long
def test_cosines_of_a_transformers_gradients():
    model = Transformer(128, 2, 515, 12, 32)
    # As in text, a few tokens are most of the data.
    tokens = np.random.default_rng(0).zipf(1.5, model.tokens().shape) % model.vocabulary
    f = surgery.value_and_example_grads(model.loss)
    grads = jax.jit(f)(model.parameters(), tokens)[1]
    for size in 256, 4096:
        assert cosine_error(grads, size) < 2


@long
def test_a_leaf_cut_along_its_blocks_gives_the_same_sketch():
    """The layers are one of the two longest axes, and blocks divide neither."""

    def loss(w, x):
        return zoo.score(jax.lax.scan(lambda x, b: (jnp.tanh(x + b), None), x, w)[0])

    assert_equals_dense(loss, random_tree(0, (19, 23)), random_tree(1, (23,), (3,)), 1)


@long
def test_a_large_stack_gives_the_sketches_of_its_rows():
    grads = random_tree(0, (512, 512), (19,))
    assert_close(sketch(grads, 64)[-3:], sketch(grads[-3:], 64))


def test_factored_rows_give_the_dense_results():
    dense, factored = mixed_grads()
    assert_close(sketch(factored, 16), sketch(dense, 16))
    assert_close(jax.jit(surgery.to_dense)(factored), dense)
    norms = np.linalg.norm(as_matrix(dense), axis=1)
    assert_close(jax.jit(surgery.row_norms)(factored), norms)


def test_row_norms_at_any_scale():
    grads = random_tree(0, {"a": (300, 200), "b": (), "c": (0,)}, (6,))
    scales = np.array([1, 1e-30, 1e30, 0, np.nan, np.inf], np.float32)
    scaled = jax.tree.map(lambda x: (x.T * scales).T, grads)
    norms = np.asarray(jax.jit(surgery.row_norms)(scaled), float)
    expected = np.linalg.norm(as_matrix(grads), axis=1)
    np.testing.assert_allclose(norms[:4], expected[:4] * scales[:4], 1e-5)
    assert not np.isfinite(norms[4:]).any()
    assert_close(surgery.row_norms(jnp.array([3 + 4j])), [5])


def test_row_norms_form_no_gram_matrix():
    f = surgery.value_and_example_grads(lambda w, x: zoo.score(x @ w), factored=True)
    norms = jax.jit(lambda *args: surgery.row_norms(f(*args)[1]))
    text = norms.lower(jnp.ones((512, 512)), jnp.ones((333, 512))).as_text()
    assert "333x333" not in text
    assert "333x512x512" not in text


@long
@pytest.mark.parametrize("name", ["grab", "pair_grab", "cd_grab"])
def test_an_ordering_balances_the_sketches_and_returns_the_exact_mean(name):
    make = functools.partial(
        getattr(surgery, name), *(16, 2)[: 1 + (name == "cd_grab")]
    )
    sketched, exact = make(sketch_size=8), make()
    params = random_tree(0, {"a": (9, 9), "b": (3,)})
    states = sketched.init(params), exact.init(jnp.zeros(8))
    for step in range(4):
        grads = random_tree(step, {"a": (9, 9), "b": (3,)}, (8,))
        mean, state = sketched.update(grads, states[0])
        states = state, exact.update(sketch(grads, 8), states[1])[1]
        assert_close(mean, jax.tree.map(lambda x: x.mean(0), grads))
        assert_close(*states)
        states = tuple(map(surgery.next_epoch, states)) if step % 2 else states
    assert_equal(*map(surgery.example_order, states))


def test_bad_sizes():
    with pytest.raises(ValueError, match="size must be at least 1"):
        surgery.sketch(jnp.ones((2, 3)), 0)
    with pytest.raises(TypeError, match="sketch_size must be a Python int"):
        surgery.grab(4, sketch_size=1e3)


@long
def test_balancing_sketches_herds_nearly_as_well_as_balancing_gradients():
    source = load_digits()
    x, y = jnp.asarray(source.data[:1024] / 16), jnp.asarray(source.target[:1024])
    params = random_tree(0, [(64, 320), (320, 10)])

    def loss(params, x, y):
        logits = jnp.tanh(x @ params[0] / 8) @ params[1] / 18
        return -jax.nn.log_softmax(logits)[y]

    grads = jax.jit(surgery.value_and_example_grads(loss))(params, x, y)[1]

    def bound(epochs, **options):
        tx = surgery.pair_grab(len(x), **options)
        state, update = tx.init(params), jax.jit(tx.update)
        for _ in range(epochs):
            order = surgery.example_order(state)
            state = surgery.next_epoch(update([g[order] for g in grads], state)[1])
        return surgery.herding_bound(grads, surgery.example_order(state))

    shuffled, exact, sketched = bound(0), bound(5), bound(5, sketch_size=1000)
    assert exact < 0.7 * shuffled
    assert shuffled - sketched > 0.9 * (shuffled - exact)
