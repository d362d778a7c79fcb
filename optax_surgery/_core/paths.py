"""Paths into parameter trees, and options given leaf by leaf.

Flax boxes its arrays (`nnx.Param`, `nn.Partitioned`), and `nnx.Optimizer` hands boxed
parameters to `init` but bare ones to `update`. So trees are matched here by the names
along their paths, with boxes left out, and never by their structure.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from optax_surgery._core.boxes import unboxed

PyTree = Any
# Shaped like the parameters, and flat: an array for each leaf.
Vector = list[jax.Array]

# The collection in which Flax's fp8 layers keep their scales.
FP8 = "_overwrite_with_gradient"


def bare_leaves(
    tree: PyTree, is_leaf: Callable[[Any], bool] = lambda _: False
) -> list[tuple[KeyPath, Any]]:
    """The leaves, with paths that leave out the boxes."""
    return jax.tree.leaves_with_path(unboxed(tree, is_leaf), is_leaf=is_leaf)


def names(path: KeyPath) -> tuple[str, ...]:
    """Of a path from `bare_leaves`."""
    return tuple(keystr((key,), simple=True) for key in path)


def describe(path: KeyPath) -> str:
    return f"leaf {keystr(path)}" if path else "the root leaf"


def is_fp8(params: PyTree) -> bool:
    return isinstance(params, Mapping) and FP8 in params


def refill(tree: PyTree, leaves: list[Any]) -> PyTree:
    """A tree like `tree` that holds `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def option_per_leaf(
    name: str,
    option: PyTree | Callable[[PyTree], PyTree],
    params: PyTree,
    kind: type,
    *,
    optional: bool = False,
) -> list[Any]:
    """A value for each leaf of `params`, from a tree, a prefix or a function.

    With `optional`, None is a value too.
    """

    def is_unset(value: Any) -> bool:
        return optional and value is None

    def fits(value: Any) -> bool:
        if is_unset(value):
            return True
        if isinstance(value, jax.core.Tracer) or np.ndim(value) != 0:
            return False
        return np.asarray(value).dtype.kind == np.dtype(kind).kind

    # An Equinox module that holds the values is callable too.
    values = jax.tree.leaves(unboxed(option), is_leaf=is_unset)
    if callable(option) and not (values and all(map(fits, values))):
        option = option(params)

    given = {}
    for path, value in bare_leaves(option, is_leaf=is_unset):
        if not fits(value):
            raise TypeError(
                f"{name} must hold Python {kind.__name__}s, fixed when tracing, but "
                f"{describe(path)} is {value!r}."
            )
        given[names(path)] = None if value is None else kind(value)

    unused, found = set(given), []
    for path, leaf in bare_leaves(params, is_leaf=lambda x: x is None):
        parts = names(path)
        prefixes = [parts[:i] for i in range(len(parts) + 1) if parts[:i] in given]
        unused.difference_update(prefixes)
        if leaf is None:
            continue
        if not prefixes:
            raise ValueError(
                f"{name} says nothing about {describe(path)}. Give a tree shaped like "
                "params, or a prefix of one."
            )
        found.append(given[prefixes[0]])
    if unused:
        raise ValueError(
            f"{name} has an entry at {'/'.join(min(unused))!r}, where params has no "
            "leaf. Give a tree shaped like params, or a prefix of one."
        )
    return found
