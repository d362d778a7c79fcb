"""How long a step on lazy rows takes to compile, if the layers aren't scanned."""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax

import optax_surgery as surgery
from benchmarks.timing import table
from experiments.transformer import Block

LAYERS, ROWS = 48, 8
BATCH = jax.ShapeDtypeStruct((ROWS, 32, 256), "float32")


class Unrolled(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(LAYERS):
            x, _ = Block()(x, None)
        return (x**2).mean()


def seconds(differentiate: Callable[..., Any], *first: Any) -> float:
    tx = optax.chain(*first, optax.adam(1e-3))

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = tx.update(differentiate(params, batch)[1], state, params)
        return optax.apply_updates(params, updates), state

    params = jax.eval_shape(Unrolled().init, jax.random.key(0), BATCH)
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(step).lower(params, state, BATCH).compile()
    return time.perf_counter() - start


def report() -> str:
    plain = jax.value_and_grad(Unrolled().apply)
    lazy = surgery.value_and_example_grads(Unrolled().apply, lazy=True)
    before = seconds(plain)
    own = seconds(lazy, surgery.pcgrad(ROWS))
    base = (before + seconds(plain)) / 2
    lines = [["Plain step", f"{base:.1f} s"], ["`pcgrad`, lazy", f"{own / base:.1f}"]]
    return f"### Compiling {LAYERS} unrolled layers\n\n{table(['', 'Time'], lines)}"
