"""Large leaves, which are read in tiles, in the CPU's form and the accelerators'."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from tests import oracles, zoo
from tests.helpers import as_matrix, as_vector, assert_close, random_tree

# Sizes that no tile divides, and more dimensions than a tile needs.
SHAPES = {"odd": (131, 257), "deep": (3, 8, 1031), "small": (5,)}


@pytest.fixture(scope="module", params=["cpu", "default"])
def backend(request):
    """Runs the code that is meant for one kind of backend, whatever this one is."""

    def choose(**branches):
        return branches.get(request.param, branches["default"])()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", choose)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.long
@pytest.mark.parametrize(("count", "dtype"), [(6, "float32"), (18, "bfloat16")])
def test_any_scale_beside_a_broken_row(backend, count, dtype):
    sizes = np.resize([1e25, 1, np.nan, 1e-25, 0, 1e-36], count)
    grads = jax.tree.map(
        lambda x: (x.T * sizes.astype("float32")).T.astype(dtype),
        jax.tree.map(lambda x: x + jnp.sign(x), random_tree(0, SHAPES, (count,))),
    )
    sound = ~np.isnan(sizes)
    rows = as_matrix(grads)[sound]
    norms, cosines = map(np.asarray, surgery.task_stats(grads))
    assert np.isnan(norms[~sound]).all()
    np.testing.assert_allclose(norms[sound], oracles.norms(rows), rtol=1e-5)
    assert_close(cosines[sound][:, sound], oracles.units(rows) @ oracles.units(rows).T)

    tx, kept = surgery.weighted_sum(count), sizes <= 1
    update, _ = tx.update(grads, tx.init(grads), row_mask=kept)
    tolerance = 1e-5 if dtype == "float32" else 2**-8
    expected = jax.tree.map(lambda x: np.asarray(x, float)[kept].sum(0), grads)
    assert_close(update, expected, tolerance)


@pytest.mark.parametrize("count", [49, 100])
def test_a_gram_matrix_that_is_put_together_from_blocks(count):
    grads = random_tree(0, (37, 131), (count,))
    assert_close(jax.jit(surgery.gram)(grads), as_matrix(grads) @ as_matrix(grads).T)


def test_task_stats_can_be_differentiated(backend):
    rows = random_tree(0, SHAPES["odd"], (4,))
    gradient = jax.jit(jax.grad(lambda x: surgery.task_stats(x).norms.sum()))(rows)
    assert_close(as_matrix(gradient), oracles.units(as_matrix(rows)))


def test_derivatives_of_an_update_do_not_depend_on_scale(backend):
    def derivative(tx, params):
        return jax.jit(jax.grad(lambda x: tx.update(x, tx.init(params))[0].sum()))

    rows = jnp.array([[1.0, 2.0], [-3.0, 1.0]])
    of_surgery = derivative(surgery.ppcgrad(2), rows[0])
    of_graft = derivative(surgery.graft(optax.sgd(0.1), optax.sgd(1.0)), rows)
    for scale in (1e-15, 1e-11, 1e-5, 1e6):
        assert_close(of_surgery(scale * rows), of_surgery(rows))
    for scale in (1e-12, 1, 1e13, 1e15):
        assert_close(of_graft(scale * rows), np.full((2, 2), -0.1))


@pytest.mark.parametrize("norm", ["leaf", "global"])
def test_graft_at_any_scale(backend, norm):
    grads = random_tree(0, SHAPES)
    for m, d in [(1e-25, 1e25), (1e25, 1e-25), (2, 3)]:
        tx = surgery.graft(optax.scale(m), optax.scale(d), norm=norm)
        assert_close(tx.update(grads, tx.init(grads))[0], optax.tree.scale(m, grads))


@pytest.mark.parametrize("dtypes", [("float64", "float64"), ("float32", "float64")])
def test_float64_at_any_scale(dtypes):
    size = 1e200 if dtypes[0] == "float64" else 1e30
    with jax.enable_x64():
        rows = np.array([[3.0, 4.0], [-3.0, 4.0]]) * [[size], [1 / size]]
        stats = surgery.task_stats([jnp.asarray(*x) for x in zip(rows.T, dtypes)])
        np.testing.assert_allclose(stats.norms, [5 * size, 5 / size], rtol=1e-6)
        assert_close(stats.cosines, [[1, 0.28], [0.28, 1]])


def bfloat16_layer():
    def loss(w, x):
        return (x @ w.astype(x.dtype)) @ x[::-1]

    data = zoo.VECTORS.astype(jnp.bfloat16)
    grads = surgery.value_and_example_grads(loss, factored=True)(zoo.SQUARE, data)[1]
    exact = np.asarray(data, float)
    return grads, np.einsum("ri,rj->rij", exact, exact[:, ::-1]).reshape(len(data), -1)


def test_bfloat16_factors_lose_no_digits(backend):
    (grads, rows), weights = bfloat16_layer(), random_tree(0, (zoo.ROWS,))
    assert_close(surgery.gram(grads), rows @ rows.T, 1e-6)
    assert_close(surgery.inner(grads, zoo.SQUARE), rows @ as_vector(zoo.SQUARE), 1e-6)
    assert_close(as_vector(surgery.combine(grads, weights)), weights @ rows, 1e-6)


def for_a_gpu(tx, grads, params):
    export = jax.export.export(jax.jit(tx.update), platforms=["cuda"])
    return export(grads, tx.init(params), params).mlir_module()


class TestOnAGpu:
    """What JAX hands to the GPU's compiler."""

    @pytest.mark.parametrize("name", ["pcgrad", "pair_grab"])
    def test_bfloat16_factors_are_multiplied_in_bfloat16(self, name):
        text = for_a_gpu(
            getattr(surgery, name)(zoo.ROWS), bfloat16_layer()[0], zoo.SQUARE
        )
        operands = re.findall(r"dot_general.*: \(tensor<(\w+)>", text)
        wide = [x for x in operands if re.fullmatch(rf"\d+x\d+x{zoo.WIDTH}x\w+", x)]
        assert {x.split("x")[-1] for x in wide} == {"bf16"}

    def test_per_leaf_has_one_branch_and_graft_none(self):
        params, grads = random_tree(0, SHAPES), random_tree(0, SHAPES, (4,))

        def branches(tx, grads):
            """A choice of platform is a `case` too, but not on a bool."""
            text = for_a_gpu(tx, grads, params)
            return len(re.findall(r'tensor<i1>.*\n.*"stablehlo.case"', text))

        assert branches(surgery.per_leaf(surgery.ppcgrad(4)), grads) == 1
        assert branches(surgery.graft(optax.sgd(1.0), optax.sgd(1.0)), params) == 0
