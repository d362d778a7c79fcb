"""Linen's partitioning boxes, in states and in checkpoints of either format."""

import pickle

import flax.linen as nn
import flax.serialization
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.helpers import DATA, assert_equal

# Written by the release that made format 1, after one step of `STACKED` on `GRADS`.
FORMAT_1 = DATA / "boxed_format_1"
PARAMS = {
    "plain": nn.Partitioned(jnp.zeros((3, 2)), ("x", None)),
    "logical": nn.LogicallyPartitioned(jnp.zeros(3), ("embed",)),
}
GRADS = jax.tree.map(lambda x: jnp.stack([x + 1, x - 2]), PARAMS)
STACKED = optax.chain(
    surgery.multi_steps(surgery.per_leaf(surgery.excess_mtl(2)), 2, every_k=2),
    optax.adam(1.0),
)


def from_bytes(target):
    return flax.serialization.from_bytes(
        target, (FORMAT_1 / "state.msgpack").read_bytes()
    )


def from_orbax(target, path=FORMAT_1 / "orbax"):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def save(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
    return path


@pytest.mark.long
@pytest.mark.parametrize(
    "restore",
    [
        from_bytes,
        lambda target: surgery.restore_format_1(from_bytes, target),
        lambda target: surgery.restore_format_1(from_orbax, target),
    ],
)
def test_boxed_stacked_state_of_format_1_opens(restore):
    start = STACKED.init(PARAMS)
    state, expected = restore(start), STACKED.update(GRADS, start, PARAMS)[1]
    assert jax.tree.structure(state) == jax.tree.structure(start)
    assert_equal(state, expected)
    assert_equal(*(STACKED.update(GRADS, x, PARAMS) for x in (state, expected)))


def test_stacked_state_has_the_names_of_its_parameter():
    state = pickle.loads(pickle.dumps(STACKED.init(PARAMS)))[0]
    expected = {"plain": P(None, "x", None), "logical": P(None, "embed")}
    specs = nn.get_partition_spec(state)
    assert specs.accumulated == specs.inner_state.root_sum_squares == expected
    assert isinstance(state.accumulated["logical"], nn.LogicallyPartitioned)


@pytest.fixture(scope="module")
def stepped():
    return jax.jit(STACKED.update)(GRADS, STACKED.init(PARAMS), PARAMS)[1]


@pytest.fixture(scope="module")
def folders(stepped, tmp_path_factory):
    newer = save(tmp_path_factory.mktemp("saved") / "state", stepped)
    return {1: FORMAT_1 / "orbax", 2: newer}


def partly(target, path):
    request = ocp.args.PyTreeRestore(target, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(path, request)


def leniently(target, path):
    """Keeps the target's value for a leaf that the checkpoint lacks."""
    how = ocp.checkpoint_utils.construct_restore_args(target)
    request = ocp.args.PyTreeRestore(target, transforms={}, restore_args=how)
    return ocp.PyTreeCheckpointer().restore(path, request)


@pytest.mark.parametrize("read", [from_orbax, partly, leniently])
@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_one_line_opens_either_format(version, abstract, read, folders, stepped):
    target = STACKED.init(PARAMS)
    if abstract:
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, target)
    state = surgery.restore_format_1(lambda x: read(x, folders[version]), target)
    assert jax.tree.structure(state) == jax.tree.structure(stepped)
    assert_equal(state, stepped)


def test_one_line_opens_the_bytes_of_today(stepped):
    saved = flax.serialization.to_bytes(stepped)
    target = jax.eval_shape(STACKED.init, PARAMS)
    state = surgery.restore_format_1(
        lambda x: flax.serialization.from_bytes(x, saved), target
    )
    assert_equal(state, stepped)


@pytest.mark.parametrize("version", [1, 2])
def test_an_error_past_the_layout_is_reported_in_either_format(version, folders):
    def read(target):
        from_orbax(target, folders[version])
        raise ValueError("a wrong shape")

    with pytest.raises(
        ValueError, match=f"format {version}: ValueError: a wrong shape"
    ):
        surgery.restore_format_1(read, STACKED.init(PARAMS))


@pytest.mark.parametrize("error", [FileNotFoundError("no file"), ValueError("no disk")])
def test_an_unrelated_error_is_raised_as_it_is(error):
    def fail(target):
        raise error

    with pytest.raises(type(error)) as raised:
        surgery.restore_format_1(fail, STACKED.init(PARAMS))
    assert raised.value is error


def test_a_restore_without_a_target_goes_into_the_state(folders, stepped):
    raw = flax.serialization.to_state_dict(from_orbax(None, folders[2]))
    start = STACKED.init(PARAMS)[0]
    state = flax.serialization.from_state_dict(start, raw["0"])
    assert jax.tree.structure(state) == jax.tree.structure(start)
    assert_equal(state, stepped[0])

    raw["0"]["accumulated"]["plain"] = {"other": np.zeros(1)}
    with pytest.raises(ValueError, match=r"value.*accumulated/plain"):
        flax.serialization.from_state_dict(start, raw["0"])


class Labelled(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
    """A user's own box."""

    array: jax.Array
    labels: tuple = flax.struct.field(pytree_node=False)

    def unbox(self):
        return self.array

    def replace_boxed(self, array):
        return self.replace(array=array)

    def add_axis(self, index, params):
        label = params[nn.PARTITION_NAME]
        return self.replace(labels=(*self.labels[:index], label, *self.labels[index:]))

    def remove_axis(self, index, params):
        return self.replace(labels=self.labels[:index] + self.labels[index + 1 :])

    def get_partition_spec(self):
        return P(*self.labels)


def test_stacked_state_keeps_any_box_and_opens_from_without_it(tmp_path):
    tx = surgery.multi_steps(surgery.average(2), 2, every_k=2, all_boxes=True)
    params = {"own": Labelled(jnp.zeros(3), ("x",)), "plain": PARAMS["plain"]}
    start = tx.init(params)
    specs = nn.get_partition_spec(pickle.loads(pickle.dumps(start)).accumulated)
    assert specs == {"own": P(None, "x"), "plain": P(None, "x", None)}

    state = jax.tree.map(lambda x: x + 1, start)
    bare = state._replace(accumulated=state.accumulated | {"own": jnp.ones((2, 3))})
    saved = flax.serialization.to_bytes(bare)
    assert_equal(flax.serialization.from_bytes(start, saved), state)
    path = save(tmp_path / "state", bare)
    restored = surgery.restore_format_1(lambda x: from_orbax(x, path), start)
    assert jax.tree.structure(restored) == jax.tree.structure(start)
    assert_equal(restored, state)

    with pytest.warns(UserWarning, match="Labelled boxes.*all_boxes=True"):
        target = surgery.multi_steps(surgery.average(2), 2, every_k=2).init(params)
    assert_equal(from_orbax(target, path), state)


def test_a_box_that_can_add_no_axis_is_left_off_with_a_warning():
    class Fixed(Labelled):
        def add_axis(self, index, params):
            raise NotImplementedError

    with pytest.warns(UserWarning, match=r"Fixed.add_axis.*replicated"):
        state = surgery.excess_mtl(2, all_boxes=True).init(Fixed(jnp.zeros(3), ("x",)))
    assert state.root_sum_squares.shape == (2, 3)
