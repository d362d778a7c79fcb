"""The model, tasks and data of `pod_training.py`: the part to replace with your own."""

from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY = 16
LENGTH = 16
TASKS = ("majority", "next_token", "stride")


class Block(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        options = dict(dtype=self.dtype, use_bias=False)
        attention = nn.MultiHeadAttention(num_heads=4, **options)
        x += attention(nn.RMSNorm(dtype=self.dtype)(x), mask=mask)
        hidden = nn.Dense(4 * x.shape[-1], **options)(nn.RMSNorm(dtype=self.dtype)(x))
        return x + nn.Dense(x.shape[-1], **options)(nn.gelu(hidden)), None


class Trunk(nn.Module):
    width: int
    depth: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        # A product with one-hot rows shards well, where a look-up's gradient doesn't.
        embed = nn.Dense(self.width, use_bias=False, dtype=self.dtype, name="embed")
        shape = (LENGTH, self.width)
        positions = self.param("positions", nn.initializers.normal(0.1), shape)
        x = embed(nn.one_hot(tokens, VOCABULARY)) + positions.astype(self.dtype)
        layers = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        x, _ = layers(self.dtype, name="layers")(x, nn.make_causal_mask(tokens))
        return nn.RMSNorm(dtype=jnp.float32)(x)


class Transformer(nn.Module):
    """A causal trunk that computes in `dtype`. Parameters and heads are float32."""

    width: int
    depth: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> dict[str, jax.Array]:
        x = Trunk(self.width, self.depth, self.dtype, name="trunk")(tokens)
        pooled = x.mean(axis=-2)
        return {
            "majority": nn.Dense(2, name="majority")(pooled),
            "next_token": nn.Dense(VOCABULARY, name="next_token")(x),
            "stride": nn.Dense(4, name="stride")(pooled),
        }


def scan_axis(params: optax.Params) -> Any:
    """The axis that indexes each leaf's layers, or None outside the scan."""
    in_scan = jax.tree_util.DictKey("layers")
    return jax.tree.map_with_path(lambda at, _: 0 if in_scan in at else None, params)


def example_losses(
    apply_fn: Callable[..., Any], params: optax.Params, examples: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """Each task's loss: scalars for one example, or `[batch]` arrays for a batch."""
    logits = apply_fn({"params": params}, examples["tokens"])
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    losses = {task: cross_entropy(logits[task], examples[task]) for task in TASKS}
    return losses | {"next_token": losses["next_token"].mean(axis=-1)}


def read_examples(ids: Iterable[int]) -> dict[str, np.ndarray]:
    """Stands in for a random-access data set: an example depends on its id alone."""
    examples = [_make_example(np.random.default_rng(index)) for index in ids]
    return {name: np.int32([x[name] for x in examples]) for name in examples[0]}


def _make_example(rng: np.random.Generator) -> dict[str, Any]:
    """Counts upwards by a stride of 1 to 4, with a tenth of the tokens corrupted."""
    start, stride = rng.integers(VOCABULARY), rng.integers(4)
    clean = (start + (stride + 1) * np.arange(LENGTH + 1)) % VOCABULARY
    noise = rng.integers(VOCABULARY, size=LENGTH)
    tokens = np.where(rng.random(LENGTH) < 0.1, noise, clean[:-1])
    return {
        "tokens": tokens,
        "majority": np.mean(tokens % 2) > 0.5,  # are most of the tokens odd?
        "next_token": clean[1:],
        "stride": stride,
    }
