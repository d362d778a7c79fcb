"""A field named `value` is a field, and only a box of Flax's is a box."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_surgery as surgery
from tests.helpers import aggregate, first_row


class Heads(NamedTuple):
    policy: Any
    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Described:
    policy: Any
    value: Any

    def get_metadata(self):
        return {}


def boxed(x):
    return nn.Partitioned(x, (None,) * x.ndim)


each_kind = pytest.mark.parametrize("kind", [Heads, Described])
each_box = pytest.mark.parametrize("box", [jnp.asarray, boxed])
ROWS = jnp.array([4.0, 0.0])


@each_kind
@each_box
@pytest.mark.parametrize("flags", [(False, True), (True, False)])
def test_a_mask_for_value_is_for_no_other_leaf(kind, box, flags):
    for mask in kind(*flags), dict(zip(Heads._fields, flags)):
        tx = surgery.shared_only(surgery.average(2), mask)
        update = aggregate(tx, kind(box(ROWS), box(ROWS)))
        assert jax.tree.leaves(update) == [2 if flag else 4 for flag in flags]


def test_measure_on_reads_value_alone():
    grads = Heads(jnp.array([[9.0, 0.0], [0.0, 1.0]]), jnp.eye(2))
    update = aggregate(surgery.measure_on(surgery.mgda(2), Heads(False, True)), grads)
    assert update.policy.tolist() == pytest.approx([4.5, 0.5])


@each_kind
@each_box
def test_logged_names_keep_value_and_lose_the_box(kind, box):
    grads = kind(box(ROWS), box(2 * ROWS))
    tx = surgery.per_leaf(surgery.ppcgrad(2))
    logged = surgery.metrics(tx.update(grads, tx.init(first_row(grads)))[1])
    assert (logged["task_norms/0/policy"], logged["task_norms/0/value"]) == (4, 8)

    tx = surgery.graft(optax.sgd(2.0), optax.sgd(1.0), scan_axis=kind(None, 0))
    assert set(surgery.metrics(tx.update(grads, tx.init(grads))[1])) == {
        f"graft_ratio/{name}" for name in ("policy", "value/0", "value/1")
    } | {"graft_layers/policy", "graft_layers/value"}

    f = surgery.value_and_task_grads(lambda p: sum(jax.tree.leaves(p)), lazy=True)
    assert set(surgery.explain_lazy(f(grads)[1])) == {"policy", "value"}


def test_a_mask_must_cover_the_leaf_beside_value():
    tx = surgery.shared_only(surgery.average(2), Heads(None, True))
    with pytest.raises(ValueError, match=r"says nothing about leaf \.policy"):
        tx.init(Heads(0.0, 0.0))


def test_gradients_must_have_the_field_too():
    tx, params = surgery.average(2), Heads(None, jnp.zeros(()))
    with pytest.raises(ValueError, match=r"root leaf where params has leaf \.value"):
        tx.update(ROWS, tx.init(params), params)


def test_weight_mask_goes_by_the_last_field():
    matrix = jnp.ones((2, 2))
    mask = surgery.weight_mask({"kernel": boxed(matrix), "w": Heads(matrix, matrix)})
    assert jax.tree.leaves(mask) == [True, False, False]
