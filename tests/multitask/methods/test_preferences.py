"""`preference` where only its ratios matter, and `mgda` on unit rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests import oracles
from tests.helpers import aggregate, assert_close, assert_equal, random_tree

ROWS = np.asarray(random_tree(0, (6,), (4,))) * np.float32([[1], [30], [0.1], [2]])
EXACT = ROWS.astype(float)
PREFERENCE = np.array([1.0, 2.0, 0.5, 4.0])
METHODS = {
    "nash_mtl": (surgery.nash_mtl, oracles.fairgrad),
    "fairgrad": tuple(
        functools.partial(x, alpha=2.0) for x in (surgery.fairgrad, oracles.fairgrad)
    ),
    "equal_norms": (surgery.equal_norms, oracles.equal_norms),
}
each_method = pytest.mark.parametrize(
    ("factory", "oracle"), METHODS.values(), ids=METHODS
)


@each_method
@pytest.mark.parametrize(
    "preference",
    [PREFERENCE, [1e-4, 1, 1e-2, 1e-4], [1, 1e-12, 1, 1e-4], [0, 1, 3, 0]],
    ids=str,
)
def test_matches_the_maths(factory, oracle, preference):
    update = aggregate(factory(4, preference=preference), ROWS)
    assert_close(update, oracle(EXACT, preference=preference))


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0])
def test_the_weights_solve_fairgrads_equation(alpha):
    tx = surgery.fairgrad(4, alpha=alpha, preference=PREFERENCE)
    weights = np.asarray(tx.update(ROWS, tx.init(ROWS[0]))[1].task_weights, float)
    claims = weights * (EXACT @ EXACT.T @ weights) ** alpha
    assert_close(claims, PREFERENCE / PREFERENCE.mean(), 1e-4)


def test_alpha_0_gives_the_preferred_mean():
    update = aggregate(surgery.fairgrad(4, alpha=0.0, preference=PREFERENCE), ROWS)
    assert_close(update, np.average(EXACT, 0, PREFERENCE))


@each_method
def test_only_the_ratios_matter(factory, oracle):
    expected = oracle(EXACT, preference=PREFERENCE)
    tokens = dict(zip("dcba", (int(x * 10**12) for x in PREFERENCE[::-1])))
    nested = {"a": PREFERENCE[:3], "b": {"c": PREFERENCE[3]}}
    for given in PREFERENCE * 1e-60, PREFERENCE * 1e60, tokens, nested:
        assert_close(aggregate(factory(4, preference=given), ROWS), expected)
    traced = jax.jit(lambda x: aggregate(factory(4, preference=list(x)), ROWS))
    for scale in 1e-36, 8e37:
        assert_close(traced(jnp.asarray(PREFERENCE * scale)), expected)
    assert_equal(
        aggregate(factory(4, preference=[3] * 4), ROWS), aggregate(factory(4), ROWS)
    )


@each_method
def test_masks_and_zeros(factory, oracle):
    tx, live = factory(4, preference=[9, 0, 1, 2]), np.arange(4) > 0
    broken = jnp.asarray(ROWS).at[0].set(jnp.nan)
    update, state = tx.update(broken, tx.init(ROWS[0]), row_mask=live)
    assert_close(update, oracle(EXACT[1:], preference=[0, 1, 2]))
    assert not state.task_weights[:2].any()
    assert not aggregate(tx, ROWS, row_mask=np.arange(4) == 1).any()
    assert np.isnan(aggregate(tx, jnp.asarray(ROWS).at[1].set(jnp.nan))).all()


def test_an_opposite_task_cancels_unless_its_preference_is_0():
    rows = np.pad(np.float32([[1], [-2], [0], [0]]), ((0, 0), (0, 5)))
    assert not aggregate(surgery.nash_mtl(4, preference=[1, 1e-4, 1, 1]), rows).any()
    update = aggregate(surgery.nash_mtl(4, preference=[1, 0, 0, 0]), rows)
    assert_close(update, 2 * rows[0])


def test_inject_hyperparams_holds_only_a_preference_that_is_given():
    def injected(factory, **options):
        return optax.inject_hyperparams(factory, "num_tasks")(4, **options)

    for factory in surgery.nash_mtl, surgery.equal_norms, surgery.mgda:
        assert injected(factory).init(ROWS[0]).hyperparams == {}
    assert list(injected(surgery.fairgrad).init(ROWS[0]).hyperparams) == ["alpha"]
    tx = injected(surgery.equal_norms, preference=jnp.ones(4))
    state = tx.init(ROWS[0])
    state.hyperparams["preference"] = jnp.asarray(PREFERENCE)
    update, _ = jax.jit(tx.update)(ROWS, state)
    assert_close(update, oracles.equal_norms(EXACT, PREFERENCE))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("preference", "message"),
    [
        ([0, 0], "preference is all 0"),
        ([-1, -2], "preference must be at least 0"),
        ([1, np.inf], "preference must be finite"),
        ([1, 2, 3], r"preference must have shape \(2,\)"),
        (1.0, r"preference must have shape \(2,\)"),
        (["much", "little"], "preference must be an array"),
        ({"a": 1, "c": 2}, "The tasks of preference aren't"),
    ],
)
def test_bad_preferences(name, preference, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(surgery, name)(["a", "b"], preference=preference)


@pytest.mark.parametrize("sizes", [[1] * 4, [1e25] * 4, [1e-25, 1, 1e25, 1e-10]])
def test_normalized_mgda_is_mgda_of_the_unit_rows(sizes):
    tx, rows = surgery.mgda(4, normalize=True), ROWS * np.float32(sizes)[:, None]
    assert_close(aggregate(tx, rows), oracles.mgda(oracles.units(EXACT)))


def test_normalized_mgda_with_a_zero_row_and_a_bad_option():
    tx, live = surgery.mgda(4, normalize=True), np.arange(4) > 0
    rows = ROWS * live[:, None]
    assert not aggregate(tx, rows).any()
    expected = oracles.mgda(oracles.units(EXACT[1:]))
    assert_close(aggregate(tx, rows, row_mask=live), expected)
    with pytest.raises(TypeError, match="normalize must be True or False"):
        surgery.mgda(4, normalize="l2")
