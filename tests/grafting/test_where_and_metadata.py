"""Which leaves are grafted, and how their layers are found."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests.grafting.test_graft import ADAM, MOMENTUM, PARAMS, graft_leaf, run
from tests.helpers import DATA, assert_close, assert_equal, random_tree
from tests.training.test_restore import from_flax, from_orbax, from_pickle, restore


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


@pytest.mark.parametrize("norm", ["leaf", "global"])
@pytest.mark.parametrize("where", [matrices, {"bias": False, "layers": True}])
def test_other_leaves_take_the_magnitudes_update(where, norm):
    options = dict(where=where, norm=norm, learning_rate=2.0, start_step=1)
    updates, state = run(surgery.graft(ADAM, MOMENTUM, **options))
    (m, adam_state), (d, _) = run(ADAM), run(MOMENTUM)
    assert_close(updates[0], optax.tree.scale(2, m[0]))
    assert_close(updates[2]["bias"], 2 * m[2]["bias"])
    assert_close(updates[2]["layers"], 2 * graft_leaf(m[2]["layers"], d[2]["layers"]))
    assert_equal(state.magnitude_state, adam_state)
    assert [x.shape for x in jax.tree.leaves(state.direction_state)] == [(2, 3, 4)]


@pytest.mark.parametrize("norm", ["leaf", "global"])
def test_no_leaf_need_be_grafted(norm):
    where = dict.fromkeys(PARAMS, False)
    updates, _ = run(surgery.graft(ADAM, MOMENTUM, where=where, norm=norm))
    assert_close(updates, run(ADAM)[0])


def test_muon_keeps_no_adam_of_its_own():
    params = random_tree(0, {"bias": (3,), "kernel": (5, 3)})
    muon = optax.contrib.muon(1.0)
    tx = surgery.graft(ADAM, muon, where=matrices)
    update, state = jax.jit(tx.update)(params, tx.init(params), params)
    m, d = (x.update(params, x.init(params), params)[0] for x in (ADAM, muon))
    assert_close(update, m | {"kernel": graft_leaf(m["kernel"], d["kernel"])}, 1e-4)
    shapes = [x.shape for x in jax.tree.leaves(state)]
    assert (shapes.count((3,)) - 1, shapes.count((5, 3))) == (2, 3)  # less Muon's terms


@pytest.mark.parametrize("wrap", [lambda x: x, optax.chain], ids=["alone", "chained"])
def test_a_kernel_that_muon_would_leave_to_adam_is_refused(wrap):
    tx = surgery.graft(ADAM, wrap(optax.contrib.muon(1.0)), where=matrices)
    with pytest.raises(ValueError, match=r"\['layers'\], of shape \(2, 3, 4\).*Adam"):
        tx.init(PARAMS)

    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.muon(1.0, muon_weight_dimension_numbers=axes)
    tx = surgery.graft(ADAM, wrap(muon), where=matrices, scan_axis=0)
    tree = {"layers": random_tree(0, (2, 3, 4))}
    found, m, d = (
        x.update(tree, x.init(tree), tree)[0]["layers"] for x in (tx, ADAM, muon)
    )
    assert_close(found, np.stack(list(map(graft_leaf, m, d))), 1e-4)


@pytest.mark.parametrize("where", [matrices, lambda x: jax.tree.map(lambda _: True, x)])
def test_inject_hyperparams_cannot_take_where_for_a_schedule(where):
    inject = functools.partial(optax.inject_hyperparams, surgery.graft)
    with pytest.raises(ValueError, match="put 'where' in static_args"):
        inject()(ADAM, MOMENTUM, where=where).init(PARAMS)
    found = run(inject(static_args="where")(ADAM, MOMENTUM, where=where))[0]
    assert_close(found, run(surgery.graft(ADAM, MOMENTUM, where=where))[0])


def test_only_grafted_leaves_need_the_scan_axis_and_the_sign():
    parts = {"down": MOMENTUM, "up": optax.scale_by_rms()}
    mixed = optax.partition(parts, {"bias": "up", "layers": "down"})
    _, state = run(surgery.graft(mixed, MOMENTUM, scan_axis=1, where=matrices))
    logged = surgery.metrics(state)
    assert (logged.pop("graft_layers/bias"), logged.pop("graft_layers/layers")) == (
        0,
        3,
    )
    assert list(logged) == [f"graft_ratio/layers/{i}" for i in range(3)]
    with pytest.raises(ValueError, match=r"At leaf \['layers'\]"):
        surgery.graft(ADAM, optax.scale_by_rms(), where=matrices).init(PARAMS)


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ({"layers": True}, ValueError, r"where says nothing about leaf \['bias'\]"),
        ({"bias": "adam", "layers": "muon"}, TypeError, "where must hold Python bools"),
    ],
)
def test_bad_where(where, error, message):
    with pytest.raises(error, match=message):
        surgery.graft(ADAM, MOMENTUM, where=where).init(PARAMS)


def test_a_state_for_other_leaves_is_refused():
    state = surgery.graft(ADAM, MOMENTUM).init(PARAMS)
    with pytest.raises(ValueError, match="with the same where"):
        surgery.graft(ADAM, MOMENTUM, where=matrices).update(PARAMS, state, PARAMS)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_logical_partitioning(nn.initializers.normal(), ("in", "out"))
        return nn.Dense(3, use_bias=False, kernel_init=init)(x), None


def scanned(axis=1):
    """Every axis has the same length, so that no shape gives the layers' away."""
    layers = nn.scan(
        Layer,
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: "layers"},
    )
    return layers().init(jax.random.key(0), jnp.ones(3), None)["params"]["Dense_0"]


SIGNED = optax.sgd(1.0), optax.sign_sgd(1.0)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("later", [lambda x: x, nn.unbox], ids=["boxed", "unboxed"])
def test_a_linen_scan_is_grafted_layer_by_layer(axis, later):
    params, tx = scanned(axis) | {"scale": jnp.ones(3)}, surgery.graft(*SIGNED)
    grads, state = later((params, tx.init(params)))
    update, state = jax.jit(tx.update)(grads, state)
    found, given = (
        np.moveaxis(nn.unbox(x)["kernel"], axis, 0) for x in (update, grads)
    )
    assert_close(found, np.stack([graft_leaf(x, -np.sign(x)) for x in given]))
    logged = surgery.metrics(state)
    assert (logged["graft_layers/kernel"], logged["graft_layers/scale"]) == (3, 1)
    assert_close(logged["graft_ratio/kernel/2"], np.linalg.norm(given[2]) / 3)


@pytest.mark.parametrize(
    ("names", "options", "shape"),
    [
        (("embed", "moe_layers", None), {}, (3,)),
        (("circular_repeats", "embed", ("layers", "stage")), {}, (2, 4)),
        (("stack",), {}, (2,)),
        (("layer_norm", "players", "block_size"), {}, ()),
        (("layers", None, None), {"scan_axis": 2}, (4,)),
        (("layers", None, None), {"scan_axis": ()}, ()),
        (("layers", None, None), {"norm": "global"}, ()),
    ],
)
def test_which_names_mean_layers(names, options, shape):
    params = {"w": nn.Partitioned(jnp.ones((2, 3, 4)), names)}
    tx = surgery.graft(*SIGNED, **options)
    _, state = tx.update(params, tx.init(params))
    assert [x.shape for x in jax.tree.leaves(state.direction_norms)] == [shape]


def test_optaxs_tools_take_a_state_from_metadata():
    params = scanned() | {"scale": nn.Partitioned(jnp.ones(3), ("layers",))}
    graft = surgery.graft(ADAM, MOMENTUM)
    state = optax.tree.map_params(graft, jnp.ones_like, graft.init(params))
    assert nn.unbox(state.direction_state[0].trace["scale"]).all()
    tx = optax.masked(graft, {"kernel": False, "scale": True})
    logged = surgery.metrics(tx.update(params, tx.init(params), params)[1])
    assert (logged["graft_layers/kernel"], logged["graft_layers/scale"]) == (0, 3)


@pytest.mark.parametrize("read", [from_flax, from_orbax, from_pickle])
def test_a_release_that_ignored_the_metadata_is_restored(read):
    """The checkpoint is from one step of `tx`, with `params` as the gradient."""
    params = {"w": nn.Partitioned(jnp.arange(24.0).reshape(2, 3, 4), (None, "layers"))}
    tx = surgery.graft(ADAM, MOMENTUM)
    state = restore(read, DATA / "graft_with_metadata", tx.init(params))
    _, expected = tx.update(params, tx.init(params), params)
    assert_close(state[:3], expected[:3])
    for norms, own in zip(state[3:], expected[3:]):
        assert_close(optax.tree.norm(norms), optax.tree.norm(own))
    assert_close(tx.update(params, state, params), tx.update(params, expected, params))
