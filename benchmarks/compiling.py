"""How long an update takes to trace and compile, on a model of many leaves."""

import time

import jax
import optax

import optax_surgery as surgery
from benchmarks.timing import table

LEAVES, ROWS = 200, 8
SHAPES = [(64, 64), (256, 256)]


def seconds(tx: optax.GradientTransformation, shape: tuple, rows: tuple) -> float:
    params = [jax.ShapeDtypeStruct(shape, "float32")] * LEAVES
    grads = [jax.ShapeDtypeStruct((*rows, *shape), "float32")] * LEAVES
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(tx.update).lower(grads, state, params).compile()
    return time.perf_counter() - start


def report() -> str:
    adam = optax.adam(1e-3)
    contenders = {
        "`pcgrad`": (optax.chain(surgery.pcgrad(ROWS), adam), (ROWS,)),
        "`grab`": (optax.chain(surgery.grab(64), adam), (ROWS,)),
        "`pair_grab`": (optax.chain(surgery.pair_grab(64), adam), (ROWS,)),
        "`cd_grab`": (optax.chain(surgery.cd_grab(64, 2), adam), (ROWS,)),
        "`graft`": (surgery.graft(adam, optax.sgd(1.0, momentum=0.9)), ()),
    }
    columns = []
    for shape in SHAPES:
        # The median of three, since all else is divided by it and the first warms up.
        base = sorted(seconds(adam, shape, ()) for _ in range(3))[1]
        ratios = [seconds(tx, shape, rows) / base for tx, rows in contenders.values()]
        columns.append([f"{base:.1f} s", *(f"{ratio:.1f}" for ratio in ratios)])
    header = ["", *(f"Leaves of {a} x {b}" for a, b in SHAPES)]
    lines = list(map(list, zip(["Adam alone", *contenders], *columns)))
    return f"### Tracing and compiling {LEAVES} leaves\n\n{table(header, lines)}"
