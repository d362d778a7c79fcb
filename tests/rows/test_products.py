"""The public products of dense rows, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests import oracles
from tests.helpers import (
    as_matrix,
    as_vector,
    assert_close,
    assert_equal,
    random_tree,
    weighted_sum,
)

SHAPES = {
    "big": (301, 457),
    "scalar": (),
    "empty": (0, 2),
    "none": None,
    "cube": (2, 3, 4),
}


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_products_match_float64(rows, dtype):
    grads = random_tree(0, SHAPES, (rows,), dtype)
    vector, weights = random_tree(1, SHAPES), random_tree(2, (rows,))
    matrix = np.hstack([as_matrix(x) for x in jax.tree.leaves(grads) if x.size])
    assert_close(surgery.gram(grads), matrix @ matrix.T)
    assert_close(surgery.inner(grads, vector), matrix @ as_vector(vector))
    combined = surgery.combine(grads, weights)
    assert combined["big"].dtype == dtype
    tolerance = 1e-5 if dtype == jnp.float32 else 2**-8
    assert_close(combined, weighted_sum(grads, weights), tolerance)


def test_complex_products_are_real():
    grads = jnp.array([[1 + 2j, 3j], [2 - 1j, 1 + 1j]])
    assert_equal(surgery.gram(grads), [[14, 3], [3, 7]])
    assert_equal(surgery.inner(grads, grads[1]), [3, 7])


@pytest.mark.parametrize(("count", "size"), [(4, 5), (4, 70_001), (16, 70_001)])
def test_task_stats_at_any_scale(count, size):
    rows = np.asarray(random_tree(0, (size,), (count,)), float)
    rows *= np.resize([1e30, 1, 1e-30, 0], count)[:, None]
    stats = surgery.task_stats(jnp.asarray(rows))
    np.testing.assert_allclose(stats.norms, oracles.norms(rows), rtol=1e-6)
    assert_close(stats.cosines, oracles.units(rows) @ oracles.units(rows).T)


def test_float64_is_kept():
    with jax.enable_x64():
        rows = random_tree(0, (5,), (3,), jnp.float64)
        tx = surgery.upgrad(3)
        update, state = tx.update(rows, tx.init(rows[0]))
        assert state.task_weights.dtype == jnp.float64
        assert_close(update, oracles.upgrad(np.asarray(rows)), 1e-12)


def test_products_refuse_mismatched_shapes():
    grads = {"a": jnp.ones((2, 3))}
    with pytest.raises(ValueError, match=r"\['a'\].*vector has shape \(1,\)"):
        surgery.inner(grads, {"a": jnp.ones(1)})
    with pytest.raises(ValueError, match=r"weights must have shape \(2,\)"):
        surgery.combine(grads, jnp.ones(1))
    with pytest.raises(ValueError, match=r"\['b'\] has 3 rows"):
        surgery.gram({**grads, "b": jnp.ones(3)})
