"""A pre-norm language model with tied embeddings, under `nn.scan` and `nn.remat`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        length, width = x.shape[-2:]
        normed = nn.LayerNorm()(x)
        heads = (*x.shape[:-1], -1, min(width // 4, 128))
        q, k, v = (_dense(width)(normed).reshape(heads) for _ in range(3))
        causal = jnp.tri(length, dtype=bool)
        attended = nn.dot_product_attention(q, k, v, mask=causal)
        x += _dense(width)(attended.reshape(x.shape))
        return x + _dense(width)(nn.gelu(_dense(4 * width)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    """Takes one sequence, or any number of batch axes."""

    width: int
    layers: int
    vocabulary: int
    sequences: int
    length: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = self.param("table", _small, (self.vocabulary, self.width))
        places = self.param("places", _small, (self.length, self.width))
        blocks = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layers,
        )
        x, _ = blocks(name="blocks")(_look_up(table, tokens) + _whole(places), None)
        return nn.LayerNorm()(x) @ _whole(table).T

    @nn.nowrap
    def tokens(self) -> np.ndarray:
        shape = self.sequences, self.length + 1
        return np.random.default_rng(0).integers(
            self.vocabulary, size=shape, dtype="i4"
        )

    @nn.nowrap
    def parameters(self) -> Any:
        return jax.jit(self.init)(jax.random.key(0), self.tokens()[0, 1:])

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        logits = self.apply(params, tokens[..., :-1])
        labels = tokens[..., 1:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


_small = nn.initializers.normal(0.02)


def _look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """On Explicit axes, a look-up must be told its result's sharding."""
    where = jax.typeof(tokens).sharding
    return table.at[tokens].get(
        out_sharding=where if where.mesh.explicit_axes else None
    )


def _whole(x: jax.Array) -> jax.Array:
    """Gathers a weight to use it, or XLA may divide the activations instead."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.sharding.reshard(x, jax.P())
    return lax.with_sharding_constraint(x, jax.P()) if mesh.auto_axes else x


def _dense(features: int) -> nn.Dense:
    def product(x: jax.Array, kernel: jax.Array, *args: Any, **options: Any) -> Any:
        return lax.dot_general(x, _whole(kernel), *args, **options)

    return nn.Dense(features, dot_general=product)


SMALL = Transformer(256, 6, 1024, 8, 256)
MEDIUM = Transformer(1024, 24, 32_000, 16, 1024)
LARGE = Transformer(2048, 24, 32_000, 16, 1024)
SEVEN_BILLION = Transformer(4096, 34, 32_000, 64, 2048)
