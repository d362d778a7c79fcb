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


@pytest.mark.parametrize(
    "layer_axes",
    [{"bias": 0, "layers": 1}, lambda p: jax.tree.map(lambda x: x.ndim // 3, p)],
)
def test_stacked_layers_are_grafted_alone(layer_axes):
    updates, state = run(surgery.graft(ADAM, MOMENTUM, layer_axes=layer_axes))
    m, d = (run(tx)[0][2]["layers"] for tx in (ADAM, MOMENTUM))
    assert_close(updates[2]["layers"], np.stack(list(map(graft_leaf, m, d))))
    assert state.direction_norms["layers"].shape == (2,)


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
    ("m", "d"), [(1e-25, 1e25), (1e25, 1e-25), (1, 0), (0, 1), (1, -1)]
)
def test_any_scale_and_the_sign_of_the_direction(norm, m, d):
    tx = surgery.graft(optax.scale(m), optax.scale(d), norm=norm)
    expected = jax.tree.map(lambda x: m * np.sign(d) * x, random_tree(0, SHAPES))
    assert_close(run(tx, 1)[0][0], expected)


@pytest.mark.parametrize(
    ("dtype", "value"), [(jnp.float16, 300), (jnp.complex64, 3 + 4j)]
)
def test_dtypes(dtype, value):
    grad = jnp.full(100_000, value, dtype)
    tx = surgery.graft(optax.scale(2), optax.scale(-1))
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
        ({"layer_axes": 2}, r"layer_axes is 2 for leaf \['bias'\]"),
        ({"layer_axes": 1, "norm": "global"}, "layer_axes needs"),
        ({"scan_axis": -2}, r"scan_axis is -2 for leaf \['bias'\].*None"),
        ({"scan_axis": {"layers": 1}}, r"says nothing about leaf \['bias'\]"),
        ({"scan_axis": 0, "layer_axes": 1}, "Both scan_axis and layer_axes"),
        ({"scan_axis": 0, "norm": "global"}, "scan_axis needs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        run(surgery.graft(ADAM, MOMENTUM, **options))


def test_stacked_gradients_are_refused():
    tx = surgery.graft(ADAM, MOMENTUM)
    with pytest.raises(ValueError, match="aggregator before it"):
        tx.update(random_tree(0, SHAPES, (2,)), tx.init(PARAMS), PARAMS)
