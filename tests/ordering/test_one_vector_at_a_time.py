"""A block of one vector takes no Gram matrix, and must choose as a larger one does."""

import jax
import numpy as np
import pytest

import optax_surgery as surgery
from tests.helpers import assert_equal, is_finite


@pytest.mark.parametrize("name", ["grab", "pair_grab"])
def test_at_any_scale_and_beside_broken_rows(name):
    vectors = np.random.default_rng(0).integers(-3, 4, (16, 5)).astype(np.float32)
    vectors[:, 4] = 0  # so the running sum is 0 where two rows are broken
    vectors[3], vectors[6, 4], vectors[9, 4] = 0, np.nan, np.inf
    tx = getattr(surgery, name)(16)
    update, start = jax.jit(tx.update), tx.init(vectors[0])
    expected = update(vectors, start)[1].marks
    for scale in (2.0**-100, 2.0**-40, 1, 2.0**60, 2.0**100):
        state = start
        for row in vectors * np.float32(scale):
            _, state = update(row[None], state)
        assert is_finite(state)
        assert_equal(state.marks, expected)
