"""`jax.grad` through an update, as in meta-learning."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests.catalog import METHODS, ROWS, Row, extra_args, named
from tests.helpers import ROOT, aggregate, assert_close, is_finite, random_tree

pytestmark = pytest.mark.long

PAGE = (ROOT / "docs" / "sharp_edges.md").read_text()
(SENTENCE,) = re.findall(
    r"`jax.grad` goes through every method but (.*?)\. ", PAGE, re.S
)
ITERATIVE = [row for row in METHODS if f"`{row.name}`" in SENTENCE]
DIFFERENTIABLE = [row for row in METHODS if row not in ITERATIVE + named("crmogm")]
DIFFERENTIABLE.append(Row("crmogm", lambda: surgery.crmogm(surgery.ppcgrad(ROWS)), {}))
GRADS, PROBE = random_tree(0, (6,), (ROWS,)), random_tree(1, (6,))
ALL = np.ones(ROWS, bool)


def score(tx, rows, mask=ALL):
    return aggregate(tx, rows, row_mask=mask, **extra_args()) @ PROBE.astype(rows.dtype)


@functools.cache
def derivative(row):
    return jax.jit(jax.grad(functools.partial(score, row.tx)))


@pytest.mark.parametrize("row", ITERATIVE, ids=str)
def test_an_iterative_solver_refuses(row):
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        derivative(row)(GRADS)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
@pytest.mark.parametrize("size", [6, 2], ids=["independent", "dependent"])
def test_derivatives_are_those_of_finite_differences(row, size):
    def padded_score(rows):
        return score(row.build(), jnp.pad(rows, [(0, 0), (0, 6 - size)]))

    with jax.enable_x64():
        rows = GRADS[:, :size].astype(float)
        steps = 1e-6 * jnp.eye(rows.size).reshape(-1, *rows.shape)
        scores = jax.jit(jax.vmap(padded_score))
        expected = np.asarray(scores(rows + steps) - scores(rows - steps)) / 2e-6
    found = derivative(row)(GRADS.at[:, size:].set(0), ALL)[:, :size]
    assert_close(found.ravel(), expected, 1e-3)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_derivatives_at_zero_masked_and_tied_rows_are_finite(row):
    for rows in (GRADS.at[1].set(0), GRADS.at[:2].set(0), 0 * GRADS, jnp.eye(ROWS, 6)):
        assert is_finite(derivative(row)(rows, ALL))
    mask = np.arange(ROWS) != 1
    masked = derivative(row)(GRADS, mask)
    assert is_finite(masked) and not masked[1].any()


@pytest.mark.parametrize("row", [x for x in DIFFERENTIABLE if x.degree == 1], ids=str)
def test_derivatives_at_any_ordinary_scale(row):
    expected = derivative(row)(GRADS, ALL)
    for scale in (1e-15, 1e-10, 1e-5, 1e5, 1e10, 1e12, 1e15):
        assert_close(derivative(row)(GRADS * scale, ALL), expected, 1e-3)
