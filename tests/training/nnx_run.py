"""The run whose `nnx.state(optimizer)` is in `tests/data/released/*/nnx`."""

import jax
import numpy as np
import optax
from flax import nnx

import optax_surgery as surgery
from tests.training.released import ROWS, rows_at


def build(tasks=ROWS):
    model = nnx.Linear(3, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    weighting = surgery.amortized(surgery.pcgrad(tasks), every_k=5)
    tx = surgery.multi_steps(optax.chain(weighting, optax.adam(0.05)), tasks, every_k=2)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def train(model, optimizer, steps):
    """The kernel after the steps."""
    update = nnx.jit(lambda m, o, g, n: o.update(m, g, row_counts=n))
    for step in steps:
        grads = rows_at(step, jax.device_get(nnx.state(model)))
        update(model, optimizer, grads, np.float32([0.5, 1, 2.5, 0]))
    return model.kernel[...].ravel().tolist()
