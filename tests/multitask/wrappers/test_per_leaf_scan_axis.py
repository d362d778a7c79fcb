"""`per_leaf` on stacked layers, against the same model with a leaf for each layer."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from optax_surgery import plots
from tests import deep_zoo, oracles
from tests.catalog import ROWS, extra_args, named
from tests.helpers import aggregate, assert_close, random_tree

SHAPES = {"blocks": (3, 2, 4), "head": (3, 4)}
AXES = {"blocks": 1, "head": None}
PARAMS = random_tree(9, SHAPES)
PPCGRAD = surgery.ppcgrad(ROWS)


def unstack(tree, axis):
    return {**tree, "blocks": jnp.unstack(tree["blocks"], axis=axis)}


def assert_as_if_unstacked(inner):
    stacked, flat = surgery.per_leaf(inner, scan_axis=AXES), surgery.per_leaf(inner)
    params = unstack(PARAMS, 1)
    state, flat_state = stacked.init(PARAMS), flat.init(params)
    update_stacked, update_flat = jax.jit(stacked.update), jax.jit(flat.update)
    before = jax.tree.map(jax.typeof, state)
    for step in range(2):
        grads = random_tree(step, SHAPES, (ROWS,))
        extra = {"row_mask": np.arange(ROWS) != 2 - 3 * step, **extra_args(step)}
        update, state = update_stacked(grads, state, PARAMS, **extra)
        expected, flat_state = update_flat(
            unstack(grads, 2), flat_state, params, **extra
        )
        assert_close(unstack(update, 1), expected, 1e-4)
    assert jax.tree.map(jax.typeof, state) == before
    return state, flat_state


def own_key(stats, memory, **_):
    kept, used = jax.random.split(memory["key"])
    return jax.random.uniform(used, (ROWS,)) / (1 + stats.norms), {"key": kept}


INNER = {
    **{row.name: row.tx for row in named("pcgrad excess_mtl")},
    "own_key": surgery.weight_by_gram(
        ROWS, own_key, init=lambda: {"key": jax.random.PRNGKey(0)}
    ),
    "chain": optax.chain(
        PPCGRAD, optax.add_noise(1.0, 0.0, jax.random.key(0)), optax.lamb(0.1)
    ),
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.long
def test_each_layer_is_a_leaf(name):
    state, flat_state = assert_as_if_unstacked(INNER[name])
    for summary in False, True:
        logged = surgery.metrics(state, summary=summary)
        expected = surgery.metrics(flat_state, summary=summary)
        assert logged == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "row", named("gradvac gradnorm krum crmogm graddrop amortized multi_steps"), ids=str
)
def test_each_kind_of_state(row):
    assert_as_if_unstacked(row.tx)


@pytest.mark.long
def test_two_batches():
    first, second = (random_tree(i, SHAPES, (ROWS,)) for i in range(2))
    inner = surgery.modo(ROWS)
    update = aggregate(
        surgery.per_leaf(inner, scan_axis=AXES), first, other_grads=second
    )
    first, second = unstack(first, 2), unstack(second, 2)
    expected = aggregate(surgery.per_leaf(inner), first, other_grads=second)
    assert_close(unstack(update, 1), expected)


@pytest.mark.long
def test_layers_keep_their_own_scales_and_nans():
    sizes = np.float32([1e-25, 1, 1e25, np.nan])
    rows = random_tree(0, (5, 4), (ROWS,)) * sizes
    tx = surgery.per_leaf(PPCGRAD, scan_axis=-1)
    update, state = tx.update(rows, tx.init(rows[0]))
    for i in range(3):
        assert_close(update[:, i], oracles.ppcgrad(np.asarray(rows[..., i], float)))
    assert np.isnan(update[:, 3]).all()
    logged = jax.jit(surgery.metrics)(state)
    assert_close(logged["task_norms/2/layers/1"], np.linalg.norm(rows[2, :, 1]))


def by_layers(rows, axis):
    rows = np.moveaxis(np.asarray(rows, float), axis + 1, 0)
    layers = [oracles.ppcgrad(x.reshape(len(x), -1)).reshape(x.shape[1:]) for x in rows]
    return np.stack(layers, axis)


def updates_from(loss, params, data, axis, **form):
    tx = surgery.per_leaf(surgery.ppcgrad(len(data)), scan_axis=axis)

    @jax.jit
    def step(params):
        grads = surgery.value_and_example_grads(loss, **form)(params, data)[1]
        assert all(jax.tree.leaves(surgery.is_factored(grads))) == ("factored" in form)
        return tx.update(grads, tx.init(params), params)[0], surgery.to_dense(grads)

    update, rows = step(params)
    return update, jax.tree.map(lambda x: by_layers(x, axis), rows)


@pytest.mark.parametrize(
    ("model", "axis"),
    [
        ("linen_boxes_on_axis_1", 1),
        # The inner scan cuts each of these layers into parts.
        pytest.param("linen_remat_scan", 0, marks=pytest.mark.long),
        pytest.param("linen_remat_scan", 1, marks=pytest.mark.long),
        pytest.param("nested_scans_in_jit", 0, marks=pytest.mark.long),
        pytest.param("reversed_and_unrolled_scan", 0, marks=pytest.mark.long),
        pytest.param("reversed_and_unrolled_scan", 2, marks=pytest.mark.long),
    ],
)
def test_lazy_rows(model, axis):
    loss, params, data, _ = deep_zoo.MODELS[model]()
    assert_close(*updates_from(loss, params, data, axis, lazy=True), 1e-4)


@pytest.mark.long
@pytest.mark.default_flags
def test_lazy_rows_are_never_all_in_memory():
    params, data = jnp.zeros((64, 32, 64)), jnp.zeros((16, 64))
    tx = surgery.per_leaf(surgery.ppcgrad(16), scan_axis=1)

    def loss(stack, x):
        return deep_zoo.run(x, stack.swapaxes(0, 1)).sum()

    def step(params, state, data):
        grads = surgery.value_and_example_grads(loss, lazy=True)(params, data)[1]
        return tx.update(grads, state, params)

    program = jax.jit(step).lower(params, tx.init(params), data).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * params.nbytes / 2


@pytest.mark.long
@pytest.mark.default_flags
def test_dense_rows_are_not_copied():
    params, rows = jnp.zeros((32, 16, 512)), jnp.zeros((8, 32, 16, 512))
    tx = surgery.per_leaf(surgery.ppcgrad(8), scan_axis=1)
    program = jax.jit(tx.update).lower(rows, tx.init(params)).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows.nbytes / 2


@pytest.mark.long
def test_factored_rows():
    def loss(w, x):
        return jnp.sin(jnp.einsum("i,ilo->lo", x, w)).sum()

    params, data = random_tree(0, (32, 2, 32)) / 6, random_tree(1, (32,), (ROWS,))
    assert_close(*updates_from(loss, params, data, 1, factored=True), 1e-4)


def test_under_shared_only_with_a_tree_for_all_of_params():
    grads = random_tree(0, SHAPES, (ROWS,))
    inner = surgery.per_leaf(PPCGRAD, scan_axis=AXES)
    update = aggregate(
        surgery.shared_only(inner, {"blocks": True, "head": False}), grads
    )
    assert_close(update, [by_layers(grads["blocks"], 1), grads["head"].sum(0)])


def test_boxes_stay_on_what_is_shaped_like_the_parameter():
    params = {"w": nn.Partitioned(PARAMS["blocks"], ("x", "layers", "y"))}
    tx = surgery.per_leaf(
        surgery.excess_mtl(ROWS),
        scan_axis=lambda p: {"w": p["w"].names.index("layers")},
    )
    grads = jax.tree.map(lambda x: jnp.stack([x] * ROWS), params)
    _, state = tx.update(grads, tx.init(params))
    assert state.task_weights["w"].shape == (2, ROWS)
    assert state.root_sum_squares["w"].names == (None, "x", "layers", "y")
    assert_close(state.root_sum_squares["w"].value, abs(grads["w"].value))


def test_an_equinox_module_of_axes_is_not_called():
    params = eqx.filter(eqx.nn.MLP(3, 2, 2, 0, key=jax.random.key(0)), eqx.is_array)
    for axis, shape in (None, (ROWS,)), (1, (3, ROWS)):
        axes = jax.tree.map(lambda x, axis=axis: axis if x.ndim > 1 else None, params)
        state = surgery.per_leaf(PPCGRAD, scan_axis=axes).init(params)
        assert state.task_norms.layers[0].weight.shape == shape


def test_the_plot_has_a_row_for_each_layer():
    from matplotlib.figure import Figure

    tx = surgery.per_leaf(PPCGRAD, scan_axis=AXES)
    _, state = tx.update(random_tree(0, SHAPES, (ROWS,)), tx.init(PARAMS))
    ax = plots.layer_conflict(state, ax=Figure().subplots())
    labels = [x.get_text() for x in ax.get_yticklabels()]
    assert labels == ["blocks/0", "blocks/1", "head"]


def test_a_tuple_may_hold_one_axis_and_no_more():
    params = {"w": jnp.ones((2, 3, 4))}
    states = [surgery.per_leaf(PPCGRAD, scan_axis=x).init(params) for x in (1, (1,))]
    assert_close(*states, 0)
    with pytest.raises(ValueError, match=r"\['w'\], but per_leaf takes one axis"):
        surgery.per_leaf(PPCGRAD, scan_axis=(0, 1)).init(params)


def test_bad_input():
    with pytest.raises(ValueError, match=r"scan_axis is 2 for leaf \['head'\]"):
        surgery.per_leaf(PPCGRAD, scan_axis=2).init(PARAMS)
    with pytest.raises(TypeError, match="scan_axis must hold Python ints"):
        surgery.per_leaf(PPCGRAD, scan_axis=True).init(PARAMS)
    with pytest.raises(TypeError, match="'scan_axis' in static_args"):
        optax.inject_hyperparams(surgery.per_leaf)(PPCGRAD, scan_axis=0).init(PARAMS)
    state = surgery.per_leaf(PPCGRAD).init(PARAMS)
    with pytest.raises(ValueError, match="Make the state with the same options"):
        surgery.per_leaf(PPCGRAD, scan_axis=AXES).update(
            random_tree(0, SHAPES, (ROWS,)), state
        )
