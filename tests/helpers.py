import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def reference_cases(name):
    return json.loads((DATA / f"{name}.json").read_text())["cases"]


def first_row(grads):
    return jax.tree.map(lambda x: x[0], grads)


def aggregate(tx, grads, **extra_args):
    """The first update of `tx`."""
    grads = jnp.asarray(grads, float) if isinstance(grads, list) else grads
    params = first_row(grads)
    return tx.update(grads, tx.init(params), params, **extra_args)[0]


def random_tree(seed, shapes, rows=(), dtype=jnp.float32):
    """Normal draws for a tree of shapes, with `rows` in front of each."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.normal(size=(*rows, *shape))).astype(dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def as_matrix(grads):
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(grads)]
    return np.concatenate([x.reshape(len(x), -1) for x in leaves], axis=1)


def as_vector(tree):
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])


def assert_close(actual, expected, tol=1e-5):
    """Leaf by leaf, within `tol` of the expected leaf's largest entry."""
    if isinstance(actual, jax.Array | np.ndarray):
        expected = np.asarray(expected)
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
        assert np.abs(a - b).max(initial=0) <= tol * np.abs(b).max(initial=0), (a, b)


assert_equal = functools.partial(assert_close, tol=0)


def is_finite(tree):
    return all(
        np.isfinite(np.asarray(x).astype(complex)).all() for x in jax.tree.leaves(tree)
    )


def types_of(tree):
    return jax.tree.structure(tree), [
        (x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(tree)
    ]
