from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests.helpers import as_vector, assert_close, is_finite, random_tree

SHAPES = {"bias": (3,), "layers": (2, 3, 4)}
PARAMS = random_tree(9, SHAPES)
ADAM, MOMENTUM = optax.adamw(0.1, weight_decay=0.5), optax.sgd(1.0, momentum=0.9)


def run(tx, steps=3):
    state, updates = tx.init(PARAMS), []
    for step in range(steps):
        update, state = tx.update(random_tree(step, SHAPES), state, PARAMS)
        updates.append(jax.tree.map(lambda x: np.asarray(x, float), update))
    return updates, state


def graft_leaf(m, d):
    return np.linalg.norm(m) / np.linalg.norm(d) * d


def test_by_leaf_with_a_schedule_and_a_warm_up():
    tx = surgery.graft(
        ADAM, MOMENTUM, learning_rate=lambda step: step + 2.0, start_step=1
    )
    (m, _), (d, _), (updates, state) = run(ADAM), run(MOMENTUM), run(tx)
    assert_close(updates[0], optax.tree.scale(2, m[0]))
    assert_close(updates[2], optax.tree.scale(4, jax.tree.map(graft_leaf, m[2], d[2])))
    for name, parent in (("magnitude_norms", m), ("direction_norms", d)):
        assert_close(
            optax.tree.get(state, name), jax.tree.map(np.linalg.norm, parent[2])
        )


def test_global():
    updates, state = run(surgery.graft(ADAM, MOMENTUM, norm="global"))
    parents = [run(tx)[0][2] for tx in (ADAM, MOMENTUM)]
    m, d = (np.linalg.norm(as_vector(x)) for x in parents)
    assert_close(updates[2], jax.tree.map(lambda x: x * m / d, parents[1]))
    assert_close(state.magnitude_norms, m)


@pytest.mark.parametrize("width", [5, 1000])  # large leaves take another path
@pytest.mark.parametrize(
    ("given", "axes"),
    [
        ((), ()),
        ((1,), (1,)),
        ((0, 1), (0, 1)),
        ([0, 2], (0, 2)),
        ((-2, 0), (0, 2)),
        ((0, 1, 2, 3), (0, 1, 2, 3)),
    ],
)
def test_several_axes_against_numpy(given, axes, width):
    grads = random_tree(0, {"bias": (3,), "query": (2, 3, 4, width)})
    cubes = optax.stateless(lambda g, _: jax.tree.map(lambda x: x**3, g))
    tx = surgery.graft(optax.scale(2), cubes, scan_axis={"bias": None, "query": given})
    update, state = tx.update(grads, start := tx.init(grads))

    g = np.asarray(grads["query"], np.float64)
    others = tuple(set(range(4)) - set(axes))
    m, d = (np.sqrt(np.sum(x**2, others, keepdims=True)) for x in (2 * g, g**3))
    assert_close(update["query"], m / d * g**3)
    assert_close(state.magnitude_norms["query"], m.squeeze(others))
    assert_close(state.direction_norms["query"], d.squeeze(others))
    for norms in (start.magnitude_norms, state.direction_norms):
        assert norms["query"].shape == tuple(g.shape[i] for i in axes)


class Pair(NamedTuple):
    a: Any
    b: Any


X = np.ones((2, 3, 4), np.float32)


def each_leaf(axes):
    return lambda params: jax.tree.map(lambda _: axes, params)


@pytest.mark.parametrize(
    ("params", "scan_axis", "shapes"),
    [
        (X, (0, 1), [(2, 3)]),
        ({"a": X, "b": X}, (0, 1), [(2, 3), (2, 3)]),
        ({"a": [X, X]}, (0, 1), [(2, 3), (2, 3)]),
        ([X, X], [(0, 1), (0, 1)], [(2, 3), (2, 3)]),
        ([X, {"a": X}], (None, [0, 2]), [(), (2, 4)]),
        (Pair(X, X), Pair((0, 1), 2), [(2, 3), (4,)]),
        ([nn.Partitioned(X, (None,) * 3)], each_leaf((0, 2)), [(2, 4)]),
        # From here, a tuple of ints is a prefix.
        ((X, X), (0, 1), [(2,), (3,)]),
        ({"a": [X, {"b": X}]}, {"a": (0, 1)}, [(2,), (3,)]),
        ({0: X, 1: X}, [0, 1], [(2,), (3,)]),
        ({"a": X, "b": (), "c": []}, each_leaf(0), [(2,)]),
    ],
)
def test_a_tuple_is_a_prefix_only_where_params_has_a_sequence(
    params, scan_axis, shapes
):
    state = surgery.graft(ADAM, MOMENTUM, scan_axis=scan_axis).init(params)
    assert [x.shape for x in jax.tree.leaves(state.magnitude_norms)] == shapes


@pytest.mark.parametrize("params", [[X], [X, X, X], Pair(X, X), {1: X, 2: X}])
def test_a_tuple_that_misfits_a_sequence_is_not_taken_for_axes(params):
    with pytest.raises(ValueError, match="tree shaped like params"):
        surgery.graft(ADAM, MOMENTUM, scan_axis=(0, 1)).init(params)


@pytest.mark.parametrize("axes", [(0, 1.0), (0, True), np.arange(2)])
def test_axes_must_be_ints(axes):
    with pytest.raises(TypeError, match="scan_axis must hold Python ints"):
        surgery.graft(ADAM, MOMENTUM, scan_axis=axes).init(X)


@pytest.mark.parametrize("options", [{}, {"scan_axis": (0,)}])
def test_inject_hyperparams_needs_no_static_args(options):
    tx = optax.inject_hyperparams(surgery.graft)(ADAM, MOMENTUM, **options)
    assert_close(run(tx)[0], run(surgery.graft(ADAM, MOMENTUM, **options))[0])


@pytest.mark.parametrize("width", [4, 3000])  # large leaves take another path
@pytest.mark.parametrize(
    "scan_axis",
    [
        {"bias": None, "layers": 1},
        lambda p: jax.tree.map(lambda x: -2 if x.ndim > 1 else None, p),
    ],
)
def test_layers_along_a_scan_axis_are_grafted_alone(scan_axis, width):
    grads = random_tree(0, {"bias": (3,), "layers": (2, 3, width)})
    grads["layers"] *= jnp.array([1e-25, 1, 1e25])[:, None]
    signs = optax.stateless(lambda g, _: jax.tree.map(jnp.sign, g))
    tx = surgery.graft(optax.identity(), signs, scan_axis=scan_axis)
    update, state = tx.update(grads, tx.init(grads))
    exact = jax.tree.map(lambda x: np.asarray(x, float), grads)
    assert_close(update["bias"], graft_leaf(exact["bias"], np.sign(exact["bias"])))
    for i, layer in enumerate(exact["layers"].swapaxes(0, 1)):
        assert_close(update["layers"][:, i], graft_leaf(layer, np.sign(layer)))
        assert_close(state.magnitude_norms["layers"][i], np.linalg.norm(layer))


@pytest.mark.parametrize("norm", ["leaf", "global"])
@pytest.mark.parametrize(
    ("m", "d"), [(1e-25, 1e25), (1e25, 1e-25), (1, 0), (0, 1), (-2, -1)]
)
def test_any_scale(norm, m, d):
    tx = surgery.graft(optax.scale(m), optax.scale(d), norm=norm)
    expected = jax.tree.map(lambda x: abs(m) * np.sign(d) * x, random_tree(0, SHAPES))
    assert_close(run(tx, 1)[0][0], expected)


@pytest.mark.parametrize(
    ("dtype", "value"), [(jnp.float16, 300), (jnp.complex64, 3 + 4j)]
)
def test_dtypes(dtype, value):
    grad = jnp.full(100_000, value, dtype)
    tx = surgery.graft(optax.scale(-2), optax.scale(-1))
    update, _ = tx.update(grad, tx.init(grad))
    assert update.dtype == dtype
    assert_close(update, -2 * grad, 1e-3)


def test_nan_reaches_the_update():
    for parents in ((np.nan, 0.0), (np.nan, 1.0), (1.0, np.nan), (0.0, np.inf)):
        assert not is_finite(run(surgery.graft(*map(optax.scale, parents)), 1)[0])


def test_extra_arguments_reach_both():
    tx = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, params, *, factor: (g * factor, state)
    )
    grafted = surgery.graft(tx, tx)
    assert grafted.update(jnp.ones(()), grafted.init(0.0), factor=-3.0)[0] == -3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "layer"}, "norm must be one of"),
        ({"start_step": -1}, "start_step"),
        ({"scan_axis": (0, 1)}, r"scan_axis is \(0, 1\) for leaf \['bias'\]"),
        ({"scan_axis": (0, 0)}, r"\(0, 0\) for leaf \['bias'\].*each once"),
        ({"scan_axis": {"bias": 0, "layers": [2, -1]}}, r"\['layers'\].*each once"),
        ({"scan_axis": -2}, r"scan_axis is -2 for leaf \['bias'\].*None"),
        ({"scan_axis": {"layers": 1}}, r"says nothing about leaf \['bias'\]"),
        ({"scan_axis": 0, "norm": "global"}, "scan_axis needs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        run(surgery.graft(ADAM, MOMENTUM, **options))


WARM_UP = optax.linear_schedule(0, 0.1, 10)
DESCEND = {
    "adam": optax.adam(0.1),
    "decay": optax.adamw(0.1, weight_decay=1e6),
    "warm-up": optax.adam(WARM_UP),
    "delayed": optax.adam(optax.linear_schedule(0, 0.1, 10, transition_begin=5000)),
    "accumulated": optax.MultiSteps(optax.sgd(0.1), 4),
    "noise": optax.noisy_sgd(0.1, eta=1e4, key=0),
    "lamb": optax.lamb(0.1),
    "lion": optax.lion(0.1),
    "polyak": optax.polyak_sgd(),
}


@pytest.mark.parametrize("name", DESCEND)
@pytest.mark.parametrize("start_step", [0, 1])
def test_optimizers_of_different_signs_are_refused(name, start_step):
    down, up = DESCEND[name], optax.scale_by_rms()
    with pytest.raises(ValueError, match=r"Give optax.chain\(direction, optax.scale"):
        surgery.graft(down, up, start_step=start_step).init(PARAMS)
    with pytest.raises(ValueError, match=r"Give optax.chain\(magnitude, optax.scale"):
        jax.eval_shape(surgery.graft(up, down, start_step=start_step).init, PARAMS)
    surgery.graft(down, MOMENTUM, start_step=start_step).init(PARAMS)


def test_a_sign_that_differs_in_one_leaf_is_refused():
    parts = {"down": MOMENTUM, "up": optax.scale_by_rms()}
    mixed = optax.partition(parts, {"bias": "down", "layers": "up"})
    with pytest.raises(ValueError, match=r"At leaf \['layers'\]"):
        jax.jit(surgery.graft(ADAM, mixed).init)(PARAMS)


def test_with_the_remedy_every_step_descends():
    direction = optax.chain(optax.scale_by_rms(), optax.scale(-1))
    tx = surgery.graft(optax.adam(0.1), direction, start_step=1)
    grad = jnp.array([1.0, -2.0])
    state = tx.init(grad)
    for _ in range(3):  # under a constant gradient, both steps go by its signs
        update, state = tx.update(grad, state)
        assert_close(update, [-0.1, 0.1], 1e-4)


def test_an_optimizer_that_needs_the_real_shapes_is_taken_on_trust():
    fixed = optax.stateless(lambda g, _: -g * jnp.ones(3))
    tx = surgery.graft(optax.sgd(2.0), fixed)
    assert_close(tx.update(jnp.ones(3), tx.init(jnp.ones(3)))[0], [-2] * 3)


def test_stacked_gradients_are_refused():
    tx = surgery.graft(ADAM, MOMENTUM)
    with pytest.raises(ValueError, match="aggregator before it"):
        tx.update(random_tree(0, SHAPES, (2,)), tx.init(PARAMS), PARAMS)


@pytest.mark.default_flags
@pytest.mark.parametrize("size", [3, 40_000])
def test_a_direction_that_is_zero_at_compile_time_gives_zero(size):
    tx, ones = surgery.graft(optax.adam(0.1), optax.set_to_zero()), jnp.ones(size)
    state = tx.init(ones)
    assert not jax.jit(tx.update)(ones, state, ones)[0].any()
    assert not jax.jit(lambda: tx.update(ones, state, ones)[0])().any()
