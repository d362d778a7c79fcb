"""JAX's debugging modes, for what isn't a transform. `test_contract.py` has those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests.catalog import BALANCERS, build_balancer
from tests.helpers import is_finite, random_tree

pytestmark = pytest.mark.long

MASK = np.array([True, False, True, True])


def loss(w, x):
    return jnp.tanh(x @ w).sum() + jnp.sum(w**2)


def products(dtype, **form):
    w, x = random_tree(0, [(64, 64), (4, 2, 64)], dtype=dtype)
    if form.pop("mixed", False):
        grads = surgery.value_and_mixed_grads(loss, 4, **form)(
            w, jnp.array([0, 0, -1, 3]), x
        )[1]
    else:
        grads = surgery.value_and_example_grads(loss, **form)(w, x)[1]
    return [
        surgery.gram(grads),
        surgery.inner(grads, w),
        surgery.combine(grads, jnp.ones(4), row_mask=MASK),
        surgery.task_stats(grads, row_mask=MASK),
        surgery.row_norms(grads),
        surgery.sketch(grads, 8),
        surgery.to_dense(grads),
        surgery.herding_bound(grads),
        surgery.grad_accumulate(grads, w, 0.5),
    ]


def balancers(dtype):
    losses = jnp.array([1.0, 0.0, 0.0, 2.0], dtype)
    for name in BALANCERS:
        balancer = build_balancer(name, 4)
        for mask in (None, MASK, MASK & False):
            state = balancer.update(balancer.init(), losses, losses, row_mask=mask)
            yield jax.value_and_grad(balancer.loss, 1)(state, losses, row_mask=mask)


def samplers(_):
    sampler = surgery.annealing_sampler([0, 1, 1e9], steps_per_epoch=2, total_steps=9)
    return sampler.sample(0, 3), sampler.schedule(4)


def epochs(dtype):
    for tx in (surgery.grab(4), surgery.cd_grab(4, 2), surgery.reshuffle(4)):
        state = surgery.next_epoch(tx.init(jnp.zeros(2, dtype)))
        yield surgery.epoch_batches(state, 4)


def features(dtype):
    method = surgery.feature_surgery(jnp.tanh, lambda _, h: h**2, surgery.pcgrad(4))
    w = jnp.ones(4, dtype)
    return method.value_and_grad(w, method.init(w), row_mask=MASK)


USES = {
    "dense": products,
    "factored": lambda dtype: products(dtype, factored=True),
    "lazy": lambda dtype: products(dtype, lazy=True),
    "mixed": lambda dtype: products(dtype, mixed=True),
    "lazy mixed": lambda dtype: products(dtype, mixed=True, lazy=True),
    **{use.__name__: use for use in (balancers, samplers, epochs, features)},
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strict_dtype_promotion(name, dtype):
    def trace():
        return jax.eval_shape(lambda: list(USES[name](dtype)))

    with jax.numpy_dtype_promotion("strict"):
        strict = trace()
    assert strict == trace()


@pytest.mark.parametrize("name", USES)
def test_debug_nans_finds_none_in_clean_input(name):
    with jax.debug_nans(), jax.disable_jit():
        assert is_finite(list(USES[name]("float32")))
