"""Linen's partitioning boxes, in stacked state."""

import pickle

import flax.linen as nn
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.training.released import BOXED, Labelled


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: surgery.shared_only(x, True)])
def test_stacked_state_has_the_box_of_its_parameter(wrap):
    inner = surgery.per_leaf(wrap(surgery.excess_mtl(2)))
    state = surgery.multi_steps(inner, 2, every_k=2).init(BOXED)
    specs = nn.get_partition_spec(pickle.loads(pickle.dumps(state)))
    inner_specs = getattr(specs.inner_state, "inner_state", specs.inner_state)
    expected = dict(
        plain=P(None, "x", None), logical=P(None, "embed"), own=P(None, "x")
    )
    assert specs.accumulated == inner_specs.root_sum_squares == expected
    for name, box in state.accumulated.items():
        assert type(box) is type(BOXED[name])


def test_a_box_that_can_add_no_axis_is_left_off_with_a_warning():
    class Fixed(Labelled):
        def add_axis(self, index, params):
            raise NotImplementedError

    with pytest.warns(UserWarning, match=r"Fixed.add_axis.*replicated"):
        state = surgery.excess_mtl(2).init(Fixed(jnp.zeros(3), ("x",)))
    assert state.root_sum_squares.shape == (2, 3)
