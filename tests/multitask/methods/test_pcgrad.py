import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests import oracles
from tests.helpers import aggregate, assert_close, assert_equal, random_tree

TWO, THREE = [[1, 0], [-1, 1]], [[1, 0], [-1, 1], [-1, 1]]


@pytest.mark.parametrize(
    ("tx", "rows", "expected"),
    [
        (surgery.pcgrad(2, reduction="sum"), TWO, [0.5, 1.5]),
        (surgery.pcgrad(2), TWO, [0.25, 0.75]),
        (surgery.pcgrad(3, reduction="sum"), THREE, [0.5, 2.5]),
        (surgery.ppcgrad(3, reduction="sum"), THREE, [0, 3]),
        (surgery.pcgrad(2, reduction="sum"), [[1, 0], [-1e-25, 1e-25]], [0.5, 0.5]),
    ],
)
def test_known_values(tx, rows, expected):
    assert_close(aggregate(tx, rows), expected)


def test_float16_does_not_overflow():
    rows = jnp.full((2, 1000), 300, jnp.float16)
    assert_equal(aggregate(surgery.pcgrad(2), rows), rows[0])


def test_masking_a_task_of_nan_does_not_recompile():
    tx, traces = surgery.pcgrad(3), []
    rows = jnp.array([*TWO, [jnp.nan, jnp.nan]])

    @jax.jit
    def update(mask):
        traces.append(None)
        return aggregate(tx, rows, row_mask=mask)

    assert jnp.isnan(update(jnp.array([True, True, True]))).all()
    assert_close(update(jnp.array([True, True, False])), [0.25, 0.75])
    assert len(traces) == 1


def test_each_task_draws_its_own_order_at_each_step():
    rows = np.array([[1, 0.1, 0.2], [-0.6, 0.9, 0.1], [-0.5, -1.1, 0.3]])
    orders = [itertools.permutations({0, 1, 2} - {i}) for i in range(3)]
    outcomes = np.array([oracles.pcgrad(rows, x) for x in itertools.product(*orders)])
    tx = surgery.pcgrad(3, reduction="sum")
    _, updates = jax.lax.scan(
        lambda state, _: tx.update(jnp.asarray(rows), state)[::-1],
        tx.init(jnp.zeros(3)),
        length=1600,
    )
    distances = oracles.norms(np.asarray(updates)[:, None] - outcomes[None])
    assert distances.min(1).max() < 1e-5
    assert np.abs(np.bincount(distances.argmin(1), minlength=8) - 200).max() < 60


def test_diagnostics_describe_the_rows_before_surgery():
    tx = optax.chain(surgery.pcgrad(2, reduction="sum"), optax.adam(1e-3))
    _, state = tx.update(jnp.array(TWO, float), tx.init(jnp.zeros(2)))
    cosine = -(0.5**0.5)
    assert_close(optax.tree.get(state, "task_weights"), [2, 1.5])
    assert_close(optax.tree.get(state, "task_norms"), [1, 2**0.5])
    assert_close(optax.tree.get(state, "task_cosines"), [[1, cosine], [cosine, 1]])


def test_apply_if_finite_skips_a_bad_step():
    tx = optax.chain(surgery.pcgrad(2), optax.apply_if_finite(optax.sgd(1.0), 3))
    assert not aggregate(tx, [[1, jnp.inf], [1, 1]]).any()


def test_options_and_masks_may_be_dicts():
    rows = random_tree(0, (4,), (3,))
    tx = surgery.weighted_sum(3, weights={"c": 3, "a": 1, "b": 2})
    update = aggregate(tx, rows, row_mask={"b": False, "c": True, "a": True})
    assert_close(update, rows[0] + 3 * rows[2])


def test_weight_by_gram_checks_the_weights():
    with pytest.raises(ValueError, match=r"fn must have shape \(2,\)"):
        aggregate(surgery.weight_by_gram(2, lambda stats: stats.cosines), TWO)
