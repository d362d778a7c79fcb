"""Factored and lazy rows of models that are written in Flax NNX."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_surgery as surgery
from tests import zoo
from tests.helpers import as_vector, assert_close
from tests.rows.factored.checks import (
    assert_equals_dense,
    assert_steps_alike,
)
from tests.rows.lazy import checks as lazy_checks
from tests.rows.products import sizes_of


def embedding():
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(50, zoo.WIDTH, rngs=rngs), nnx.RMSNorm(zoo.WIDTH, rngs=rngs)
    general = nnx.LinearGeneral(zoo.WIDTH, (4, 8), rngs=rngs)
    graph, params, rest = nnx.split(nnx.Sequential(*layers, general), nnx.Param, ...)
    return lambda p, x: zoo.score(nnx.merge(graph, p, rest)(x)), params, zoo.TOKENS


def test_factored_equals_dense():
    assert_equals_dense(*embedding(), count=2)


def test_an_nnx_optimizer_takes_factors():
    loss, params, data = embedding()

    def step(tx, grads):
        model = nnx.clone(params)
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
        return model

    assert_steps_alike(step, loss, params, data)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.mix = nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.mix(self.attention(self.norm(x))))


class Transformer(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(5, 8, rngs=nnx.Rngs(0))
        keys = jax.random.split(zoo.KEY, 3)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def run(x, block):
            return block(x)

        return self.embed.attend(run(self.embed(tokens), self.blocks))


@pytest.mark.long
def test_lazy_rows_of_a_scanned_transformer():
    graph, params = nnx.split(Transformer())
    tokens = zoo.TOKENS % 5

    def loss(params, tokens):
        return zoo.score(nnx.merge(graph, params)(tokens))

    lazy_checks.assert_equals_dense(loss, params, tokens, 12)
    in_blocks = surgery.value_and_mixed_grads(loss, 1)(params, tokens[:, 0] * 0, tokens)
    assert_close(in_blocks[0], [jax.vmap(loss, (None, 0))(params, tokens).mean()])

    @nnx.jit(static_argnums=2)
    def step(model, optimizer, lazy):
        f = surgery.value_and_mixed_grads(loss, 3, lazy=lazy)
        _, grads, counts = f(nnx.state(model), tokens[:, 0] % 2, tokens)
        optimizer.update(model, grads, row_counts=counts)

    tx = optax.chain(surgery.amortized(surgery.pcgrad(3), every_k=2), optax.sgd(0.01))
    models = Transformer(), Transformer()
    for model, lazy in zip(models, (True, False)):
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer, lazy)
    moves = [jax.tree.map(jnp.subtract, nnx.state(x), params) for x in models]
    assert as_vector(moves[1]).any()
    assert_close(*moves, 1e-4, sizes=sizes_of(moves[1]))
