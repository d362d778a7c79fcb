"""Deep models for lazy gradients. Each returns `(loss, params, data, early)`.

`loss(params, x)` sees one row of `data`. `early` is how many leaves are reduced inside
their scan.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from experiments.transformer import Transformer
from tests.helpers import random_tree
from tests.zoo import KEY, ROWS, score

LAYERS, WIDTH = 4, 8
SEQUENCES = random_tree(0, (3, WIDTH), (ROWS,))
STACK = random_tree(1, (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5
TRANSFORMER = Transformer(16, 2, 20, ROWS, 4)
MODELS = {}
# These have a stack whose rows are all made at once, which gives a warning.
FALL_BACK = {
    "one_stack_used_twice",
    "first_layer_used_again",
    "layers_mixed_beforehand",
    "scan_in_a_branch",
}


def model(build):
    MODELS[build.__name__] = build
    return build


def layer(x, w):
    return x + jnp.tanh(x @ w), None


def run(x, stack, body=layer, **options):
    return lax.scan(body, x, stack, **options)[0]


def plain(fn, early, params=STACK):
    return lambda w, x: score(fn(w, x)), params, SEQUENCES, early


@model
def linen_transformer():
    return TRANSFORMER.loss, TRANSFORMER.parameters(), TRANSFORMER.tokens(), 16


@model
def linen_boxes_on_axis_1():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
            return x + jnp.tanh(nn.Dense(WIDTH, kernel_init=init)(x)), None

    module = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 1},
        split_rngs={"params": True},
        length=LAYERS,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    params = jax.jit(module.init)(KEY, SEQUENCES[0], None)
    return plain(lambda p, x: module.apply(p, x, None)[0], 2, params)


@model
def linen_remat_scan():
    module = nn.remat_scan(nn.Dense, lengths=(2, 3))(WIDTH)
    return plain(module.apply, 2, jax.jit(module.init)(KEY, SEQUENCES[0]))


@model
def equinox_transformer():
    def make(key):
        attention = eqx.nn.MultiheadAttention(2, WIDTH, key=key)
        return eqx.nn.LayerNorm(WIDTH), attention, eqx.nn.Linear(WIDTH, WIDTH, key=key)

    blocks = eqx.filter_vmap(make)(jax.random.split(KEY, LAYERS))
    params, static = eqx.partition(blocks, eqx.is_inexact_array)

    @eqx.filter_checkpoint
    def block(x, own):
        norm, attention, linear = eqx.combine(own, static)
        x += attention(*[jax.vmap(norm)(x)] * 3)
        return x + jnp.tanh(jax.vmap(linear)(x)), None

    return plain(lambda p, x: run(x, p, block), 8, params)


@model
def nested_scans_in_jit():
    @jax.checkpoint
    def group(x, stack):
        return jax.jit(run)(x, stack), None

    return plain(jax.jit(lambda w, x: run(x, w.reshape(2, 2, WIDTH, WIDTH), group)), 1)


@model
def reversed_and_unrolled_scan():
    return plain(lambda w, x: run(x, w, reverse=True, unroll=3), 1)


@model
def cast_and_scaled():
    return plain(lambda w, x: run(x, (w / 3).astype(jnp.float16)), 1)


@model
def penalties():
    def loss(w, x):
        return jnp.log(9 + score(run(x, w)) ** 2 + jnp.sum(w**2) + jnp.abs(w).sum())

    return loss, STACK, SEQUENCES, 1


@model
def normalized_weights():
    return plain(lambda w, x: run(x, w / jnp.linalg.norm(w, axis=1, keepdims=True)), 1)


@model
def fused_and_split_weights():
    def apply(p, x):
        halves = jnp.split(p["fused"], 2, axis=2)
        joined = jnp.concatenate([p["top"], p["bottom"]], axis=1)
        stacks = *halves, joined, p["fused"][:, :, 1 : WIDTH + 1]
        return run(x, stacks, lambda x, w: layer(x, w[0] @ w[1] + w[2] * w[3]))

    fused = jnp.concatenate([STACK, STACK[::-1]], axis=2)
    return plain(
        apply, 3, {"fused": fused, "top": STACK[:, :3], "bottom": STACK[:, 3:]}
    )


@model
def split_into_one_under_remat():
    def apply(w, x):
        (stack,) = jnp.split(w, 1)
        return run(x, stack**2)

    return plain(jax.checkpoint(apply), 1)


LORA = {"a": STACK[:, :, :2], "b": STACK[:, :2]}


@model
def lora_on_a_frozen_base():
    def adapted(x, weights):
        base, own = weights
        return x + jnp.tanh(x @ base + x @ own["a"] @ own["b"]), None

    return plain(lambda p, x: run(x, (STACK, p), jax.checkpoint(adapted)), 2, LORA)


@model
def lora_merged_beforehand():
    return plain(lambda p, x: run(x, STACK + p["a"] @ p["b"]), 2, LORA)


@model
def custom_vjp_in_each_layer():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, 2 * r[0].T @ g)
    )
    body = jax.checkpoint(lambda x, w: (jnp.tanh(product(x, w)), None))
    return plain(lambda w, x: run(x, w, body), 1)


@model
def branches_and_dropout():
    def body(x, w):
        keep = jax.random.bernoulli(jax.random.key(x.argmax()), 0.7, x.shape)
        return lax.cond(x[0, 0] > 0, jnp.tanh, jnp.cos, (x * keep) @ w), None

    return plain(lambda w, x: run(x, w, body), 1)


@model
def a_loss_from_each_layer():
    def apply(w, x):
        return lax.scan(lambda x, w: (layer(x, w)[0], jnp.sum(x @ w)), x, w)[1]

    return plain(apply, 1)


@model
def two_stacks_and_an_unused_one():
    params = STACK, STACK[:3] / 2, STACK
    return plain(lambda p, x: run(run(x, p[0]), p[1]), 2, params)


@model
def complex_layers():
    def body(x, w):
        return jnp.abs(x @ w), None

    return plain(lambda w, x: run(x, w, body), 1, (STACK + 1j * STACK[::-1]) / 2)


@model
def unrolled_with_remat():
    def apply(layers, x):
        for w in layers:
            x = jax.checkpoint(layer)(x, w)[0]
        return x

    return plain(apply, 0, list(STACK))


@model
def one_stack_used_twice():
    return plain(lambda w, x: run(x, w) * run(x[::-1], w), 0)


@model
def one_layer_repeated():
    return plain(
        lambda w, x: run(x, None, lambda x, _: layer(x, w), length=3), 0, STACK[0]
    )


@model
def first_layer_used_again():
    return plain(lambda w, x: run(x, w) @ w[0], 0)


@model
def mutable_array():
    def apply(w, x):
        ref = jax.new_ref(x)
        ref[...] += run(x, w)
        return jnp.sin(ref[...])

    return plain(apply, 1)


@model
def layers_mixed_beforehand():
    return plain(lambda w, x: run(x, jnp.cumsum(w, axis=0)), 0)


@model
def layers_convolved_beforehand():
    def apply(w, x):
        kernel, layout = STACK[:3] / 2, ("HNC", "HIO", "HNC")
        smooth = lax.conv_general_dilated(w, kernel, (1,), "SAME", None, None, layout)
        return run(x, smooth)

    return plain(apply, 0)


@model
def scan_in_a_branch():
    return plain(lambda w, x: lax.cond(w[0, 0, 0] < 9, run, lambda x, _: x, x, w), 0)
