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


def by_name(tree: PyTree) -> dict[tuple[str, ...], Any]:
    return {names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def children(node: Any) -> list[tuple[KeyPath, Any]]:
    return jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)


def map_nodes(fn: Callable[..., Any], is_node: Any, tree: PyTree, *rest: PyTree) -> Any:
    """`fn` of the outermost such nodes. Other leaves come from the last tree."""
    return jax.tree.map(
        lambda *x: fn(*x) if is_node(x[0]) else x[-1], tree, *rest, is_leaf=is_node
    )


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
    several: bool = False,
) -> list[Any]:
    """A value for each leaf of `params`, from a tree, a prefix or a function.

    With `several`, each is a tuple, given as one value, a tuple, a list or None.
    """

    def fits(value: Any) -> bool:
        if isinstance(value, jax.core.Tracer) or np.ndim(value) != 0:
            return False
        return np.asarray(value).dtype.kind == np.dtype(kind).kind

    def is_group(path: KeyPath, node: Any) -> bool:
        if several and type(node) in (tuple, list) and jax.tree_util.all_leaves(node):
            return names(path) not in sequences and all(map(fits, node))
        return several and node is None

    # An Equinox module that holds the values is callable too.
    values = jax.tree.leaves(unboxed(option), is_leaf=lambda x: several and x is None)
    if callable(option) and not (values and all(x is None or fits(x) for x in values)):
        option = option(params)

    given, sequences = {}, _sequences(params) if several else set()
    for path, value in jax.tree.leaves_with_path(unboxed(option), is_group, True):
        if not (is_group(path, value) or fits(value)):
            raise TypeError(
                f"{name} must hold Python {kind.__name__}s, fixed when tracing, but "
                f"{describe(path)} is {value!r}."
            )
        group = tuple(map(kind, jax.tree.leaves(value)))
        given[names(path)] = group if several else group[0]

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
                f"params, or a prefix of one, with a Python {kind.__name__}"
                f"{' or None' if several else ''} for it."
            )
        found.append(given[prefixes[0]])
    if unused:
        raise ValueError(
            f"{name} has an entry at {'/'.join(min(unused))!r}, where params has no "
            "leaf. Give a tree shaped like params, or a prefix of one."
        )
    return found


def _sequences(params: PyTree) -> set[tuple[str, ...]]:
    """Where a tuple is a prefix: at tuples, lists, and NNX's numbered dicts."""
    nodes: dict[tuple[str, ...], Any] = {}
    jax.tree.leaves_with_path(
        unboxed(params), lambda path, x: nodes.setdefault(names(path), x) is None, True
    )
    numbered = {at[:-1] for at in nodes if at and at[-1].isdigit()}
    return numbered | {at for at in nodes if isinstance(nodes[at], tuple | list)}
