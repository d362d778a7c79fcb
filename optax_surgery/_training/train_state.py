"""A step of Flax's `TrainState` that passes extra arguments on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import per_row
from optax_surgery._core.paths import FP8, PyTree, is_fp8, map_nodes, refill
from optax_surgery._rows.lazy.leaf import is_lazy
from optax_surgery._rows.named import Named
from optax_surgery._rows.reading import read_rows


def apply_gradients(train_state: Any, grads: PyTree, **extra_args: Any) -> Any:
    """`train_state.apply_gradients(grads=grads)`, with `extra_args` for the optimizer.

    Flax's method can't pass `row_mask` or `task_losses` on. Set other fields, such as
    batch statistics, with `.replace` on the result.

    Flax's fp8 layers return their new scales and maxima as gradients, for `TrainState`
    to copy into the parameters. This copies the largest over the rows that count.

    Returns:
      The next train state.
    """
    if not all(hasattr(train_state, name) for name in ("tx", "replace", "params")):
        raise TypeError(
            f"train_state must be a Flax TrainState, got {type(train_state).__name__}. "
            "An nnx.Optimizer takes extra arguments in its own update method."
        )
    tx = arguments.transformation("train_state.tx", train_state.tx)
    bound = tx._replace(update=functools.partial(tx.update, **extra_args))
    if is_fp8(grads):
        old = train_state.params[FP8]
        rest = {x: grads[x] for x in grads if x != FP8}
        rest = map_nodes(_without_scales, lambda x: isinstance(x, Named), rest)
        grads = {**rest, FP8: _largest(grads[FP8], old, extra_args)}
    stepped = train_state.replace(tx=bound).apply_gradients(grads=grads)
    return stepped.replace(tx=train_state.tx)


def _without_scales(x: Named) -> Named:
    return Named(x.rows, x.counts, x.label._replace(is_beside_scales=False))


def _largest(stacked: PyTree, old: PyTree, extra_args: dict[str, Any]) -> PyTree:
    leaves, before = jax.tree.leaves(stacked), jax.tree.leaves(old)
    if is_lazy(leaves):
        raise TypeError(
            "Flax's fp8 layers fit their scales to one backward pass, and lazy rows "
            "take passes of different sizes. Use lazy=False."
        )
    if list(map(jnp.shape, leaves)) == list(map(jnp.shape, before)):
        return stacked
    masks = {x: extra_args.get(x) for x in ("row_mask", "row_counts")}
    rows = read_rows(stacked, old, masks).stored()

    def reduce(x: jax.Array, otherwise: jax.Array) -> jax.Array:
        largest = jnp.max(x, axis=0, where=per_row(rows.live, x), initial=0)
        return jnp.where(rows.live.any(), largest, otherwise)

    return refill(old, list(map(reduce, rows.arrays(), before)))
