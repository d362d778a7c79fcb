"""Each paper's guarantee, and each method's stated special cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_surgery as surgery
from tests import oracles
from tests.catalog import METHODS, ROWS, extra_args
from tests.helpers import aggregate, assert_close, assert_equal, random_tree

TASKS, SIZE = 6, 12
seeds = st.integers(0, 2**32 - 1)


@st.composite
def jacobians(draw, min_rank=1):
    rng = np.random.default_rng(draw(seeds))
    rows = rng.normal(size=(TASKS, SIZE)) + draw(st.floats(0, 2)) * rng.normal(
        size=SIZE
    )
    rows[:, draw(st.integers(min_rank, SIZE)) :] = 0
    rows *= 10 ** rng.uniform(-1, 1, size=(TASKS, 1))
    return rows.astype(np.float32).astype(float)


@functools.cache
def built(name, **options):
    return getattr(surgery, name)(TASKS, **options)


def solve(name, rows, **options):
    """The update and the weights."""
    tx, grads = built(name, **options), jnp.asarray(rows, jnp.float32)
    update, state = tx.update(grads, tx.init(grads[0]))
    return np.asarray(update, float), optax.tree.get(state, "task_weights")


@pytest.mark.parametrize("name", ["mgda", "upgrad", "dualproj"])
@given(jacobians())
def test_no_conflict_with_any_task(name, rows):
    update, _ = solve(name, rows)
    assert (oracles.units(rows) @ update).min() >= -1e-5 * oracles.norms(rows).max()


@pytest.mark.parametrize("name", ["imtl_g", "conflict_free"])
@given(jacobians(min_rank=10))
def test_equal_projections(name, rows):
    update, _ = solve(name, rows)
    assert np.ptp(oracles.units(rows) @ update) <= 1e-4 * oracles.norms(update)


@given(jacobians(min_rank=TASKS))
def test_imtl_g_descends_and_is_the_papers_update_where_that_does(rows):
    # The paper's closed form, from the differences to the first task.
    units = oracles.units(rows)
    gaps, unit_gaps = rows[0] - rows[1:], units[0] - units[1:]
    others = rows[0] @ unit_gaps.T @ np.linalg.inv(gaps @ unit_gaps.T)
    paper = np.append(1 - others.sum(), others) @ rows
    update, weights = solve("imtl_g", rows)
    assert (units @ update).min() > 0
    if (units @ paper).min() > 0:
        assert_close(update, paper, 1e-2)
    else:
        assert np.abs(weights).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("short", [0.01, 0.25], ids=["climbs", "has no update"])
def test_imtl_g_descends_where_the_paper_fails(short):
    # Lengths of (-3, 3, 3) along these unit rows project as 1 on each.
    units = np.array([[2, 2, 1], [3, 0, 0], [0, 3, 0]]) / 3
    norms = np.array([short, 0.5, 0.5])
    update = aggregate(surgery.imtl_g(3), np.float32(units * norms[:, None]))
    assert_close(units @ update, np.full(3, 1 / (3 / norms).sum()), 1e-4)


@given(jacobians())
def test_mgda_kkt(rows):
    update, weights = solve("mgda", rows)
    slack = (rows @ update - update @ update) / oracles.norms(rows)
    tolerance = 1e-4 * oracles.norms(rows).min()
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1, abs=1e-5)
    assert slack.min() >= -tolerance and np.abs(slack * weights).max() <= tolerance


@given(jacobians())
def test_dualproj_kkt(rows):
    update, weights = solve("dualproj", rows)
    added = np.asarray(weights - 1 / TASKS)
    assert added.min() >= -1e-7
    assert (
        np.abs(added * (rows @ update)).max() <= 1e-5 * oracles.norms(rows).max() ** 2
    )


@pytest.mark.parametrize("c", [0.1, 0.8, 1.5])
@given(rows=jacobians(min_rank=8))
def test_cagrad_closes_the_duality_gap(c, rows):
    update, weights = solve("cagrad", rows, c=c)
    mean, dual = rows.mean(0), np.asarray(weights, float) - 1 / TASKS
    radius, direction = c * oracles.norms(mean), dual @ rows / dual.sum()
    assert dual.min() >= -1e-7
    assert oracles.norms(update - mean) == pytest.approx(radius, rel=1e-3)
    gap = direction @ mean + radius * oracles.norms(direction) - (rows @ update).min()
    assert abs(gap) <= 1e-4 * oracles.norms(rows).max() * oracles.norms(mean)


@pytest.mark.parametrize("alpha", [0.25, 1.0, 5.0])
@given(rows=jacobians(min_rank=10))
def test_fairgrad_solves_its_equation(alpha, rows):
    update, weights = solve("fairgrad", rows, alpha=alpha)
    residual = rows @ update - np.asarray(weights, float) ** (-1 / alpha)
    assert np.abs(residual / oracles.norms(rows)).max() <= 1e-4 * oracles.norms(update)


@given(jacobians(min_rank=10))
def test_nash_ignores_the_scale_of_each_row(rows):
    update, _ = solve("nash_mtl", rows)
    assert oracles.norms(update) == pytest.approx(TASKS**0.5, rel=1e-4)
    assert_close(solve("nash_mtl", oracles.units(rows))[0], update, 1e-4)
    assert_close(solve("nash_mtl", rows, max_norm=1.0)[0], update / TASKS**0.5, 1e-4)


@given(jacobians(min_rank=10))
def test_aligned_mtl_takes_the_lower_median(rows):
    expected = oracles.aligned_mtl(rows, lambda x: np.sort(x)[(len(x) - 1) // 2])
    assert_close(solve("aligned_mtl", rows, scale_mode="median")[0], expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ["ppcgrad", "mgda", "upgrad", "dualproj", "cagrad"]),
        *(
            (name, {})
            for name in ["imtl_g", "aligned_mtl", "conflict_free", "nash_mtl"]
        ),
        ("fairgrad", {"alpha": 5.0}),
        ("krum", {"num_byzantine": 1}),
        ("trimmed_mean", {"trim": 2}),
    ],
)
@given(rows=jacobians(min_rank=10), order=st.permutations(range(TASKS)))
@pytest.mark.long
def test_the_order_of_rows_does_not_matter(name, options, rows, order):
    expected, _ = solve(name, rows, **options)
    assert_close(solve(name, rows[order], **options)[0], expected, 1e-3)


LENGTHS_FOR_IDENTICAL_ROWS = {
    **dict.fromkeys(["weighted_sum", "conflict_free", "gradvac", "gradnorm"], ROWS * 8),
    **dict.fromkeys(["graddrop", "equal_norms"], ROWS * 8),
    "weight_by_gram": ROWS * 8 / (5 + ROWS),
    "cagrad": 1.4 * 8,
    "nash_mtl": ROWS**0.5,
    "fairgrad": (ROWS / 8) ** (1 / 3),
}


@pytest.mark.parametrize("row", METHODS, ids=str)
@pytest.mark.long
def test_identical_rows_give_what_the_docstring_says(row):
    unit = jnp.array([0.6, -0.8, 0, 0, 0, 0])
    extra = {"row_mask": np.ones(ROWS, bool), **extra_args()}
    update = aggregate(row.tx, jnp.tile(8 * unit, (ROWS, 1)), **extra)
    assert_close(update, LENGTHS_FOR_IDENTICAL_ROWS.get(row.name, 8) * unit, 1e-4)


def test_nash_holds_opposite_tasks_level():
    tx = surgery.nash_mtl(3)
    assert_close(aggregate(tx, [[1, 0], [-2, 0], [3, 3]]), [0, 1], 1e-2)
    assert not aggregate(tx, [[1, 0], [-2, 0], [0, 0]]).any()


def test_fairgrad_survives_weights_beyond_float32():
    rows = np.asarray(random_tree(0, (SIZE,), (TASKS,)), float)
    expected = oracles.fairgrad(rows, 5.0) * 1e-25 ** (-4 / 6)
    assert_close(solve("fairgrad", rows * 1e-25, alpha=5.0)[0], expected, 1e-4)
    assert_close(solve("fairgrad", rows, alpha=0.0)[0], rows.mean(0))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_robust_methods_outvote_a_bad_row(bad):
    rows = np.array(random_tree(0, (SIZE,), (TASKS,)), float)
    rows[0] = 1e6
    expected = oracles.krum(rows, 1), oracles.trimmed_mean(rows, 2)
    rows[0] = bad
    assert_close(solve("krum", rows, num_byzantine=1)[0], expected[0])
    assert_close(solve("trimmed_mean", rows, trim=2)[0], expected[1])


def test_robust_methods_shrink_to_fit_a_mask():
    rows = random_tree(0, (SIZE,), (TASKS,))
    for live in (1, 2):
        mask = np.arange(TASKS) < live
        for tx in (
            built("trimmed_mean", trim=2),
            built("krum", num_byzantine=2, num_selected=3),
        ):
            assert_close(aggregate(tx, rows, row_mask=mask), rows[:live].mean(0))


def test_graddrop_keeps_a_sign_in_proportion_to_its_mass():
    rows = jnp.tile(jnp.array([[2.0], [1.0], [-1.0]]), (1, 20_000))
    update = aggregate(surgery.graddrop(3, leak=[0, 0, 0.5]), rows)
    assert set(update.tolist()) == {2.5, -1.0}
    assert jnp.mean(update > 0) == pytest.approx(0.75, abs=0.015)


def test_random_weights_are_a_softmax_of_fresh_normals():
    tx = surgery.random_weights(2)
    _, weights = jax.lax.scan(
        lambda state, _: tx.update(jnp.eye(2), state)[::-1], tx.init(0.0), length=4000
    )
    assert_close(weights.sum(1), np.ones(4000))
    assert jnp.var(jnp.log(weights[:, 0] / weights[:, 1])) == pytest.approx(2, rel=0.1)


def test_pcd_special_cases():
    tx = surgery.pcd(3)
    rows = jnp.array([[1.0, 2.0], [1.0, 0.0], [-1.0, 0.0]])
    assert_close(aggregate(tx, rows), rows[0])  # no direction helps both others
    assert_equal(aggregate(tx, rows.at[0].set(0)), [0, 0])
    no_primary = aggregate(tx, rows.at[2, 1].set(4), row_mask=[False, True, True])
    assert_close(no_primary, [0, 2])


def test_gradnorm_follows_the_paper():
    rng = np.random.default_rng(0)
    tx = surgery.gradnorm(3, alpha=0.5, learning_rate=0.1)
    state, weights, first = tx.init(jnp.zeros(4)), np.ones(3), None
    for _ in range(8):
        rows, losses = rng.normal(size=(3, 4)), rng.uniform(0.5, 2, 3)
        update, state = tx.update(jnp.asarray(rows), state, task_losses=losses)
        assert_close(update, weights @ rows, 1e-4)
        first, norms = losses if first is None else first, oracles.norms(rows)
        rates = losses / first / np.mean(losses / first)
        target = np.mean(weights * norms) * rates**0.5
        weights = (
            weights - 0.1 * np.sign(weights * norms - target) * norms / norms.mean()
        )
        weights *= 3 / weights.sum()
    with pytest.raises(TypeError, match="task_losses=losses"):
        tx.update(jnp.asarray(rows), state)


@pytest.mark.long
def test_the_largest_task_count_runs():
    rows = random_tree(0, (2048,), (1024,))
    update = np.asarray(aggregate(surgery.dualproj(1024), rows), float)
    assert_close(update, oracles.dualproj(np.asarray(rows, float)), 1e-3)


def test_conflict_free_may_harm_a_task_if_the_rows_are_dependent():
    angles = np.radians([2, 3, 78, 169])
    rows = np.stack([np.cos(angles), np.sin(angles)], 1)
    update = aggregate(surgery.conflict_free(4), jnp.asarray(rows))
    assert_close(update, oracles.conflict_free(rows), 1e-4)
    assert (rows @ update).min() < 0


@pytest.mark.parametrize(("count", "byzantine"), [(3, 0), (6, 1), (7, 2)])
def test_krum_chooses_as_float64_does(count, byzantine):
    """Each row has a last neighbour, whose distance must count exactly once."""
    tx = surgery.krum(count + 1, num_byzantine=byzantine, num_selected=2)
    weigh = jax.jit(
        lambda x, m: tx.update(x, tx.init(x[0]), row_mask=m)[1].task_weights
    )
    for rows in np.random.default_rng(0).normal(size=(300, count, 5)):
        weights = np.asarray(
            weigh(np.pad(rows, [(0, 1), (0, 0)]), np.arange(count + 1) < count)
        )
        distances = np.sort(np.sum((rows[:, None] - rows) ** 2, axis=2))
        scores = distances[:, 1 : count - byzantine - 1].sum(axis=1)
        assert weights[:count] @ scores == pytest.approx(np.sort(scores)[:2].mean())
