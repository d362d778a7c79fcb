"""Names, counts, `restore` and `carry_over` on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.helpers import assert_close, assert_equal
from tests.sharded.meshes import each_kind, make_mesh, place
from tests.training import released
from tests.training import test_restore as files

SPECS = {"bias": P("model"), "kernel": P(None, "model")}


def assert_placed_like(tree, like):
    for x, y in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def started_on(mesh, tx):
    """Every array is on the mesh, as in a trainer that gives `out_shardings`."""

    def spec(x):
        return getattr(x.sharding, "spec", P())

    state = tx.init(place(mesh, released.PARAMS, SPECS))
    state = place(mesh, state, jax.tree.map(spec, state))
    assert not state.accumulated["kernel"].is_fully_replicated
    return state


def accumulating(tasks):
    tx = optax.chain(surgery.pcgrad(tasks), optax.adam(0.05))
    return surgery.multi_steps(tx, tasks, every_k=4)


@pytest.mark.parametrize(
    "shape_of", [lambda x: x, files.abstract], ids=["whole", "shapes"]
)
@each_kind
def test_an_old_checkpoint_opens_sharded_like_the_target(kind, shape_of):
    name, mesh = "fractional_counts", make_mesh(kind, data=4, model=2)
    plain, expected = files.opened(files.PLAIN)
    target = started_on(mesh, accumulating(released.ROWS))
    for read in files.from_orbax, files.from_flax, files.from_pickle:
        state = files.restore(read, files.PLAIN, plain | {name: shape_of(target)})[name]
        assert_placed_like(state, target)
        assert_equal(state, expected[name])


@pytest.mark.parametrize(
    "shape_of", [lambda x: x, files.abstract], ids=["whole", "shapes"]
)
@each_kind
def test_a_state_is_carried_over_in_place(kind, shape_of):
    mesh, tx = make_mesh(kind, data=4, model=2), accumulating(list("abcd"))
    rows = released.rows_at(0)
    with jax.set_mesh(mesh):
        old = tx.update(rows, started_on(mesh, tx))[1]
        target = started_on(mesh, accumulating(list("dez")))
        state = surgery.carry_over(old, shape_of(target))
    assert_placed_like(state, target)
    expected = np.stack([rows["kernel"][3] / 4, *np.zeros((2, 3, 2))])
    assert_close(state.accumulated["kernel"], expected)


def test_names_survive_pmean():
    def update(tx, w, x):
        def losses(w):
            return {"main": x[0] * w[0], "aux": 10 * x[0] * w[1]}

        w = lax.pcast(w, "data", to="varying")
        grads = lax.pmean(surgery.value_and_task_grads(losses)(w)[1], "data")
        return tx.update(grads, tx.init(jnp.zeros(2)))[0]

    def run(tx):
        specs = dict(in_specs=(P(), P("data")), out_specs=P())
        mesh = make_mesh("Auto", data=8)
        mapped = jax.shard_map(functools.partial(update, tx), mesh=mesh, **specs)
        return jax.jit(mapped)(jnp.zeros(2), jnp.arange(8.0))

    assert_close(
        run(surgery.weighted_sum(["main", "aux"], weights=[1, 0.1])), [3.5] * 2
    )
    with pytest.raises(ValueError, match="goes by position"):
        run(surgery.weighted_sum(2, weights=[1, 0.1]))


@pytest.mark.parametrize("lazy", [False, True], ids=["dense", "lazy"])
def test_mixed_rows_carry_the_whole_batchs_counts(lazy):
    """Task 1 is on one device alone, and task 2 on none."""
    tx, ids = surgery.average(3), jnp.array([0] * 7 + [1])

    @jax.jit
    @functools.partial(
        jax.shard_map,
        mesh=make_mesh("Auto", data=8),
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    def update(w, ids, x):
        grads = surgery.value_and_mixed_grads(jnp.dot, 3, lazy=lazy)(w, ids, x)[1]
        return tx.update(grads, tx.init(w), w)[0]

    assert_close(update(jnp.zeros(2), ids, 6 * jnp.eye(2)[ids]), [3, 3])
