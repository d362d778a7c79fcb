import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests import oracles
from tests.catalog import METHODS, ROWS
from tests.helpers import as_matrix, assert_close, is_finite, random_tree

PARAMS = random_tree(0, {"trunk": (3, 5), "heads": (ROWS, 5)})
X = random_tree(1, (6, 3))


def trunk(params, x):
    return jnp.tanh(x @ params["trunk"])


def heads(params, features, x):
    return jnp.mean((features @ params["heads"].T - x[:, :1]) ** 2, axis=0)


def step(method, **extra_args):
    return jax.jit(method.value_and_grad)(
        PARAMS, method.init(PARAMS, X), X, **extra_args
    )


def test_surgery_happens_at_the_features():
    features, pullback = jax.vjp(lambda p: trunk(p, X), PARAMS)
    rows = as_matrix(jax.jacrev(heads, argnums=1)(PARAMS, features, X))
    resolved = jnp.asarray(oracles.upgrad(rows)).reshape(features.shape)
    losses, grads, state = step(
        surgery.feature_surgery(trunk, heads, surgery.upgrad(ROWS))
    )
    assert_close(losses, heads(PARAMS, features, X))
    assert_close(grads["trunk"], pullback(resolved)[0]["trunk"], 1e-4)
    assert_close(
        grads["heads"], jax.grad(lambda p: heads(p, features, X).sum())(PARAMS)["heads"]
    )
    assert_close(state.task_norms, oracles.norms(rows))


@pytest.mark.parametrize("row", METHODS, ids=str)
def test_every_method_fits(row):
    method = surgery.feature_surgery(trunk, heads, row.tx)
    state = method.init(PARAMS, X)
    _, grads, new_state = jax.eval_shape(method.value_and_grad, PARAMS, state, X)
    assert jax.tree.map(jnp.shape, (grads, new_state)) == jax.tree.map(
        jnp.shape, (PARAMS, state)
    )


def test_separate_heads_keep_a_masked_nan_out():
    def head(i):
        return lambda p, h, x: heads(p, h, x)[i] * (jnp.nan if i == 1 else 1)

    mask, tx = jnp.array([True, False, True, True]), surgery.pcgrad(ROWS)
    apart = surgery.feature_surgery(trunk, {str(i): head(i) for i in range(ROWS)}, tx)
    losses, grads, _ = step(apart, row_mask=dict(zip("0123", mask)))
    assert list(losses) == ["0", "1", "2", "3"] and is_finite(grads)
    assert_close(
        grads, step(surgery.feature_surgery(trunk, heads, tx), row_mask=mask)[1]
    )
    assert not grads["heads"][1].any()


def test_a_tree_of_features_with_dropout_batch_norm_and_a_tied_weight():
    class Trunk(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.BatchNorm(use_running_average=False)(nn.Dense(3, use_bias=False)(x))
            return {
                "h": nn.Dropout(0.5, deterministic=False)(h),
                "skip": h,
                "mask": x > 0,
            }

    key = jax.random.key(0)
    variables = Trunk().init(key, X)

    def run_trunk(params, x, key):
        return Trunk().apply(
            {**variables, "params": params},
            x,
            rngs={"dropout": key},
            mutable="batch_stats",
        )

    def run_heads(params, features, x, key):
        tied = features["h"] @ params["Dense_0"]["kernel"].T
        losses = {
            "a": jnp.sum(tied**2 * features["mask"]),
            "b": jnp.sin(features["skip"]).sum(),
        }
        return losses, tied

    def total(params):
        features, stats = run_trunk(params, X, key)
        losses, tied = run_heads(params, features, X, key)
        return losses["a"] + losses["b"], (losses, (stats, tied))

    params = variables["params"]
    method = surgery.feature_surgery(
        run_trunk, run_heads, surgery.weighted_sum(2), has_aux=True
    )
    value, grads, _ = method.value_and_grad(params, method.init(params, X, key), X, key)
    assert_close((grads, value), jax.grad(total, has_aux=True)(params), 1e-4)
    assert np.any(value[1][0]["batch_stats"]["BatchNorm_0"]["mean"])


def test_chunk_size_changes_no_result():
    def run(chunk_size, w):
        method = surgery.feature_surgery(
            jnp.sin,
            lambda w, h: jnp.cumsum(h * w) ** 2,
            surgery.ppcgrad(3),
            chunk_size=chunk_size,
        )
        return method.value_and_grad(w, method.init(w))

    w = jnp.array([1.0, -2.0, 3.0])
    chunked = jax.jit(run, static_argnums=0)
    assert_close(chunked(2, w), chunked(None, w))
    assert "scan" in str(chunked.trace(2, w).jaxpr)
    assert "scan" not in str(chunked.trace(None, w).jaxpr)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        run(0, w)
