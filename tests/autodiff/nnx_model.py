"""An NNX module with statistics and a random stream, and losses of it."""

import jax.numpy as jnp
from flax import nnx

from tests.helpers import random_tree

X = random_tree(0, (4, 3))


class Noisy(nnx.Module):
    def __init__(self, frozen=False):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, use_running_average=frozen, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def both(model, x):
    y = model(x)
    return jnp.stack([jnp.sin(y).sum(), (y**2).mean()])


def one(model, x):
    return both(model, x)[0]


def each_example(model, loss=one):
    """From Flax's own way to give each example a random stream."""
    axes = nnx.StateAxes({nnx.RngState: 0, ...: None})
    with nnx.split_rngs(model, splits=len(X)):
        return nnx.vmap(nnx.value_and_grad(loss), in_axes=(axes, 0))(model, X)
