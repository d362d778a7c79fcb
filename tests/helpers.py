import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import optax_surgery as surgery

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


def as_arrays(grads):
    return surgery.to_dense(grads, plain=True)


def as_matrix(grads):
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(grads)]
    return np.concatenate([x.reshape(len(x), -1) for x in leaves], axis=1)


def as_vector(tree):
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])


def weighted_sum(grads, weights):
    """Of the rows of each leaf, in double precision."""

    def combine(x):
        wide = np.asarray(x).astype(complex if np.iscomplexobj(x) else float)
        return np.tensordot(np.asarray(weights, float), wide, 1)

    return jax.tree.map(combine, grads)


def assert_close(actual, expected, tol=1e-5, *, sizes=None):
    """Leaf by leaf, within `tol` of the expected leaf's largest finite entry.

    `sizes` replaces those entries, for a tree with a leaf whose true value is 0.
    """
    if isinstance(actual, jax.Array | np.ndarray):
        expected = np.asarray(expected)
    actual, expected = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for i, ((path, a), b) in enumerate(zip(actual, expected)):
        where = f"leaf {jax.tree_util.keystr(path)}"
        assert np.shape(a) == np.shape(b), (where, np.shape(a), np.shape(b))
        a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
        finite = np.isfinite(b)
        assert (a[~finite] == b[~finite]).all(), (where, a, b)
        size = np.abs(b[finite]).max(initial=0) if sizes is None else sizes[i]
        error = np.abs(a[finite] - b[finite]).max(initial=0)
        assert error <= tol * size, (where, f"off by {error} of {size}", a, b)


assert_equal = functools.partial(assert_close, tol=0)


def is_finite(tree):
    return all(
        np.isfinite(np.asarray(x).astype(complex)).all() for x in jax.tree.leaves(tree)
    )


def without_records(state):
    """Its leaves but for the tasks' names, which the outermost method of ours holds."""
    return [x for x in jax.tree.leaves(state) if x.dtype != "uint8"]


def types_of(tree):
    return jax.tree.structure(tree), [
        (x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(tree)
    ]
