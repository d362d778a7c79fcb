"""What every transform promises. A transform joins through its row in `catalog.py`."""

import dataclasses
import functools
import inspect

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.catalog import ROWS, TRANSFORMS, extra_args
from tests.helpers import assert_close, assert_equal, is_finite, random_tree, types_of

pytestmark = pytest.mark.parametrize("row", TRANSFORMS, ids=str)

SHAPES = {"a": (3, 2), "none": None, "scalar": ()}


def gradients(row, step, dtype=jnp.float32):
    return random_tree(step, SHAPES, (ROWS,) if row.stacked else (), dtype)


def run(row, update, state, steps, dtype=jnp.float32):
    params, updates = random_tree(99, SHAPES, dtype=dtype), []
    for step in steps:
        grads = gradients(row, step, dtype)
        result, state = update(grads, state, params, unknown=1, **extra_args(step))
        updates.append(result)
    return updates, state


def start(tx, dtype=jnp.float32):
    return tx.init(random_tree(99, SHAPES, dtype=dtype))


@functools.cache
def eager(row):
    with jax.numpy_rank_promotion("raise"):
        return run(row, row.tx.update, start(row.tx), range(4))


@pytest.mark.long
def test_jit_with_donation_equals_eager_and_traces_once(row):
    traces = []

    @jax.jit(donate_argnums=1)
    def update(*args, **kwargs):
        traces.append(None)
        return row.tx.update(*args, **kwargs)

    for _ in range(2):  # the first run must not have donated what `init` closes over
        assert_close(run(row, update, start(row.tx), range(4)), eager(row), 1e-4)
    assert len(traces) == 1


def test_state_keeps_its_structure_and_dtypes(row):
    assert types_of(eager(row)[1]) == types_of(start(row.tx))
    assert types_of(eager(row)[0][0]) == types_of(random_tree(0, SHAPES))


def test_update_is_a_plain_function(row):
    """As `jax.named_call` and `chex.assert_max_traces` need."""
    assert inspect.isfunction(row.tx.update)


def test_abstract_init(row):
    params = jax.eval_shape(lambda: random_tree(0, SHAPES))
    assert types_of(jax.eval_shape(row.tx.init, params)) == types_of(start(row.tx))


def test_state_fields_leave_optax_its_names(row):
    state = start(row.tx)
    assert len(optax.tree.get_all_with_path(state, "count")) == int(row.descends)
    assert not optax.tree.get_all_with_path(state, "weights")
    assert not optax.tree.get_all_with_path(state, "ready")


@pytest.mark.long
def test_bfloat16(row):
    before = start(row.tx, jnp.bfloat16)
    updates, state = run(row, row.tx.update, before, range(2), jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(updates)} == {jnp.dtype(jnp.bfloat16)}
    assert types_of(state) == types_of(before)
    assert_close(updates[1]["a"], eager(row)[0][1]["a"], 0.05)


def test_serialization_resumes_exactly(row):
    _, state = run(row, row.tx.update, start(row.tx), range(1))
    saved = flax.serialization.to_bytes(state)
    restored = flax.serialization.from_bytes(start(row.tx), saved)
    updates, state = run(row, row.tx.update, restored, range(1, 4))
    assert_equal((updates, state), (eager(row)[0][1:], eager(row)[1]))


def injected(row):
    static = [k for k, v in row.arguments.items() if type(v) is int or callable(v)]
    return optax.inject_hyperparams(row.factory, static_args=static)(**row.options)


@pytest.mark.long
def test_inject_hyperparams_under_scan_and_vmap(row):
    tx = injected(row)
    params = random_tree(99, SHAPES)

    def step(state, inputs):
        return tx.update(inputs[0], state, params, **inputs[1])[::-1]

    def stack(trees):
        return jax.tree.map(lambda *xs: np.stack(xs), *trees)

    steps = stack([(gradients(row, i), extra_args(i)) for i in range(4)])
    train = jax.jit(
        jax.vmap(lambda steps: jax.lax.scan(step, tx.init(params), steps)[1])
    )
    assert_close(train(stack([steps] * 2)), stack([stack(eager(row)[0])] * 2), 1e-4)


@pytest.mark.long
def test_lowers_for_accelerators(row):
    lower = jax.export.export(jax.jit(row.tx.update), platforms=["cuda", "tpu"])
    arguments = gradients(row, 0), start(row.tx), random_tree(0, SHAPES)
    text = lower(
        *arguments, row_mask=jnp.ones(ROWS, bool), **extra_args()
    ).mlir_module()
    assert "callback" not in text
    assert "f64>" not in text


@pytest.mark.long
def test_hyperparameters_rounded_to_bfloat16(row):
    tx = injected(row)
    before = start(tx, jnp.bfloat16)
    updates, state = run(row, jax.jit(tx.update), before, range(2), jnp.bfloat16)
    assert is_finite(state)
    assert_close(updates[1]["a"], eager(row)[0][1]["a"], 0.05)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_strict_dtype_promotion(row, dtype):
    if row.descends:  # Adam itself promotes
        others = {"magnitude": optax.sgd(0.1), "tx": surgery.pcgrad(ROWS)}
        row = dataclasses.replace(
            row, options={k: others.get(k, v) for k, v in row.options.items()}
        )
    tx = injected(row) if dtype == "bfloat16" else row.tx
    params, grads = random_tree(99, SHAPES, dtype=dtype), gradients(row, 0, dtype)
    extra = {"row_counts": jnp.arange(ROWS), **extra_args()}
    with jax.numpy_dtype_promotion("strict"):
        update = jax.eval_shape(
            lambda: tx.update(grads, tx.init(params), params, **extra)[0]
        )
    assert types_of(update) == types_of(params)


@pytest.mark.long
def test_debug_nans_finds_none_in_clean_input(row):
    params, state = random_tree(99, SHAPES), start(row.tx)
    with jax.debug_nans(), jax.disable_jit():
        (update,), state = run(row, row.tx.update, state, [0])
        zero_row = jax.tree.map(
            lambda x: x.at[:1].set(0) if x.ndim else x, gradients(row, 1)
        )
        for mask in (np.arange(ROWS) != 1, np.zeros(ROWS, bool)):
            row.tx.update(zero_row, state, params, row_mask=mask, **extra_args())
    assert_close(update, eager(row)[0][0], 1e-4)


def test_tree_map_params_sees_only_what_is_shaped_like_the_parameters(row):
    params = random_tree(99, {"a": (3, 2), "b": (5,)})

    def is_masked(node):
        return isinstance(node, optax.MaskedNode)

    def check(leaf, param):
        assert leaf is None or is_masked(leaf) or leaf.shape == param.shape
        return "param"

    state = jax.eval_shape(row.tx.init, params)
    kinds = optax.tree_map_params(
        row.tx,
        check,
        state,
        params,
        transform_non_params=lambda _: "other",
        is_leaf=is_masked,
    )
    found = jax.tree.leaves(kinds).count("param")
    assert found == 2 * sum(x.shape == (3, 2) for x in jax.tree.leaves(state))


def test_partitioning_boxes_reach_the_state(row):
    bare = {"w": jnp.ones((3, 2))}
    boxed = {"w": nn.Partitioned(bare["w"], ("x", "y"))}
    state = jax.eval_shape(row.tx.init, boxed)
    specs = jax.tree.leaves(nn.get_partition_spec(state))
    expected = {(3, 2): P("x", "y"), (ROWS, 3, 2): P(None, "x", "y")}
    assert specs == [expected.get(x.shape, P()) for x in jax.tree.leaves(state)]


def test_an_unused_label_of_partition(row):
    tx = optax.partition({"used": optax.sgd(1.0), "unused": row.tx}, {"w": "used"})
    params = {"w": jnp.ones(2)}
    state = tx.init(params)
    update, after = tx.update(params, state, params)
    assert_equal((update, after), ({"w": -params["w"]}, state))


@pytest.mark.long
def test_as_the_aggregator_of_process(row):
    aggregating = pytest.importorskip("optax.experimental").aggregating  # after 0.2.6
    identity = optax.with_extra_args_support(optax.identity())
    tx = aggregating.process(identity, row.tx, identity)
    updates, _ = run(row, jax.jit(tx.update), start(tx), range(2))
    assert_close(updates, eager(row)[0][:2], 1e-4)
