"""Utilities for trees of gradients and parameters."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from optax_surgery._core import arguments, buffers
from optax_surgery._core.boxes import unboxed, without_hijax
from optax_surgery._core.numerics import promoting, widen
from optax_surgery._core.paths import PyTree, children, names, refill
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.trees import as_update, refill_grads


def zero_grad_like(grad: PyTree) -> PyTree:
    """Zeros like `grad`, even where it holds an infinity or NaN.

    Returns:
      A tree of zeros, with the shapes and dtypes of `grad`.
    """
    return buffers.zeros_like(without_hijax(grad))


@promoting
def grad_sum_minibatch(grad: PyTree) -> PyTree:
    """Sums every leaf over axis 0, whose length must be the same for all.

    Returns:
      A tree like `grad`, without that axis.

    Examples:
      >>> surgery.grad_sum_minibatch({"w": jnp.ones((3, 2))})["w"].tolist()
      [3.0, 3.0]
    """
    rows = read_rows(grad, local=True)
    return as_update(rows.combine(jnp.ones(rows.count)), grad, None)


@promoting
def grad_accumulate(grad: PyTree, accum: PyTree, weight: arguments.Scalar) -> PyTree:
    """Adds a minibatch's rows, times `weight`, to a running total.

    `accum` may be None, for the first minibatch.

    Returns:
      `accum + weight * grad_sum_minibatch(grad)`, in at least float32.

    Examples:
      >>> total = surgery.grad_accumulate(jnp.ones((3, 2)), None, 0.5)
      >>> surgery.grad_accumulate(jnp.ones((1, 2)), total, 1.0).tolist()
      [2.5, 2.5]
    """
    arguments.number("weight", weight)
    rows = read_rows(grad, accum, like="accum", local=True)
    sums = rows.combine(jnp.full(rows.count, weight, rows.dtype))
    if accum is None:
        return refill_grads(grad, sums)
    return refill(accum, [widen(a) + b for a, b in zip(jax.tree.leaves(accum), sums)])


def weight_mask(params: PyTree) -> PyTree:
    """True for the weights to decay, as in `optax.adamw(..., mask=weight_mask)`.

    Those are Haiku's `w`, Flax's `kernel`, and Equinox's `weight`, `weight_ih` and
    `weight_hh` matrices. Biases, norms' scales and embeddings are False, stacked or
    not.

    Returns:
      A tree of bools like `params`.

    Examples:
      >>> surgery.weight_mask({"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)})
      {'bias': False, 'kernel': True}
    """
    return refill(params, _weight_flags(unboxed(params), (), None))


def _weight_flags(node: Any, path: KeyPath, parent: Any) -> list[bool]:
    if jax.tree_util.all_leaves([node]):
        return [_is_weight(node, path, parent)]
    nested = [_weight_flags(child, path + key, node) for key, child in children(node)]
    return [flag for flags in nested for flag in flags]


def _is_weight(leaf: Any, path: KeyPath, parent: Any) -> bool:
    # A flattened dict has the whole path in one key, as "a/b" or ("a", "b").
    words = re.findall(r"\w+", "/".join(names(path)))
    if not words or not hasattr(leaf, "shape"):
        return False
    if words[-1] in ("w", "kernel"):
        return True
    # Equinox calls a norm's scale and an embedding table `weight` too.
    kinds = [kind.__name__ for kind in type(parent).__mro__]
    exempt = any(kind.endswith(("Norm", "Embedding", "PReLU")) for kind in kinds)
    is_named = words[-1] in ("weight", "weight_ih", "weight_hh")
    return is_named and len(leaf.shape) >= 2 and not exempt
