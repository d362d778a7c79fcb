"""Leaves that stack their layers along an axis, as a scan over layers makes them."""

import re
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optax_surgery._core import boxes, meshes
from optax_surgery._core.norms import Axes
from optax_surgery._core.paths import PyTree, describe, option_per_leaf

ScanAxis: TypeAlias = PyTree | Callable[[PyTree], PyTree]

# Flax records only an axis's name. These are what its own docs, T5X and MaxText choose.
_LAYERS = re.compile(r"(\w+_)?(layers|repeats|blocks)(_\w+)?|layer|stack|scan")


def check(scan_axis: ScanAxis) -> None:
    if isinstance(scan_axis, jax.Array):
        raise TypeError(
            f"scan_axis must be a Python int, got {scan_axis!r}. Under "
            "optax.inject_hyperparams, put 'scan_axis' in static_args."
        )


def read(
    scan_axis: ScanAxis,
    params: PyTree,
    one: bool = False,
    where: Sequence[bool] | None = None,
) -> list[Axes]:
    """Each leaf's axes, from the front and in rising order, for the leaves `where`."""
    given = option_per_leaf("scan_axis", scan_axis, params, int, several=True)
    found = []
    entries = zip(given, jax.tree.leaves_with_path(params))
    for axes, (path, leaf) in compress(entries, where or repeat(True)):
        shape, ndim = jnp.shape(leaf), jnp.ndim(leaf)
        kept = {i % ndim for i in axes if -ndim <= i < ndim and shape[i]}
        if len(kept) < len(axes):
            raise ValueError(
                f"scan_axis is {axes if axes[1:] else axes[0]} for {describe(path)}, "
                f"whose shape is {shape}. Name only axes that hold layers, each once, "
                "and give a tree with None for leaves that aren't stacked."
            )
        if one and len(axes) > 1:
            raise ValueError(
                f"scan_axis is {axes} for {describe(path)}, but per_leaf takes one "
                "axis for each leaf. Give one of them."
            )
        found.append(tuple(sorted(kept)))
    return found


def from_metadata(params: PyTree) -> list[Axes]:
    """Each leaf's axes that its Flax box names as those of layers."""

    def of(box: Any, leaf: Any) -> Axes:
        names, extra = boxes.axis_names(box), boxes.metadata(box)
        own = extra.get("partition_name")
        axes = [
            i
            for i, entry in enumerate(names)
            if any(
                x == own or _LAYERS.fullmatch(str(x)) for x in jax.tree.leaves(entry)
            )
        ]
        if not axes and "param_scan_axis" in extra:  # MaxText's, if it names no axes
            axes = [extra["param_scan_axis"]]
        return tuple(i for i in axes if i < jnp.ndim(leaf) and jnp.shape(leaf)[i])

    return [
        of(node, leaf) if boxes.is_box(node) else ()
        for node in jax.tree.leaves(params, is_leaf=boxes.is_box)
        for leaf in jax.tree.leaves(boxes.unboxed(node))
    ]


def per_leaf(scan_axis: ScanAxis, params: PyTree) -> list[int | None]:
    """Each leaf's one axis, counted from the front, or None if it isn't stacked."""
    return [axes[0] if axes else None for axes in read(scan_axis, params, one=True)]


def check_state(layers: tuple[int, ...], held: tuple[int, ...]) -> None:
    """A sum over the devices of a `shard_map` would mix one's layers with another's."""
    if layers != held:
        raise ValueError(
            f"A leaf has layers of shape {layers}, but its state is for {held}. Make "
            "the state with the same options and, in shard_map, give each device all "
            "of the layers."
        )


def replicated(per_layer: jax.Array) -> jax.Array:
    """Keeps the layers' sharding off a small array that goes into a state."""
    if not per_layer.ndim:
        return per_layer
    return meshes.replicate_leading(per_layer, per_layer.ndim)


def unstack(x: jax.Array, axis: int | None) -> Sequence[jax.Array]:
    """The layers, of which a leaf that isn't stacked has one."""
    return [x] if axis is None else _unstack(x, axis)


@jax.jit(static_argnums=1)
def _unstack(x: jax.Array, axis: int) -> Sequence[jax.Array]:
    whole = [() if i == axis else axes for i, axes in enumerate(meshes.spec(x))]
    return jnp.unstack(meshes.reshard(x, whole), axis=axis)


def stack(layers: Sequence[jax.Array], axis: int | None) -> jax.Array:
    return layers[0] if axis is None else jnp.stack(layers, axis)
