"""Norms that say which axes of their leaf hold the layers.

`nnx.Optimizer` shows a parameter's metadata to `init` alone. So where `graft` found the
axes there, it holds the norms as `{"layers_along_0_2": array}`, for `update` to read.
"""

import re
from collections.abc import Mapping
from typing import Any

import jax

from optax_surgery._core.norms import Axes
from optax_surgery._core.paths import PyTree, bare_leaves, names

_PREFIX = "layers_along"


def labelled(norms: jax.Array, axes: Axes) -> Any:
    return {"_".join([_PREFIX, *map(str, axes)]): norms} if axes else norms


def is_label(key: Any) -> bool:
    return isinstance(key, str) and bool(re.fullmatch(rf"{_PREFIX}(_\d+)+", key))


def is_labelled(node: Any) -> bool:
    return isinstance(node, Mapping) and len(node) == 1 and is_label(*node)


def axes_of(norms: PyTree) -> list[Axes]:
    """For each array of a tree of norms."""
    keys = ("".join(names(path[-1:])) for path, _ in bare_leaves(norms))
    return [tuple(map(int, re.findall(r"\d+", x))) if is_label(x) else () for x in keys]
