"""Flax's boxes (`nn.Partitioned`, `nnx.Param`), which name an array's mesh axes."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

# Where versions of NNX keep the names.
_NNX_FIELDS = ("out_sharding", "optimizer_sharding", "sharding_names")


def loaded_nnx() -> Any:
    """`flax.nnx`, or None if nothing has imported it, and so nothing comes from it."""
    return sys.modules.get("flax.nnx")


def is_variable(node: Any) -> bool:
    return (nnx := loaded_nnx()) is not None and isinstance(node, nnx.Variable)


def is_hijax(node: Any) -> bool:
    """A variable that JAX takes for a leaf, so that `tree.map` doesn't open it."""
    return is_variable(node) and jax.tree_util.all_leaves([node])


def is_ref(node: Any) -> bool:
    """A variable that holds a mutable array."""
    return is_variable(node) and isinstance(node.get_raw_value(), jax.Ref)


def is_box(node: Any) -> bool:
    is_linen = hasattr(type(node), "unbox") and len(_children(node)) == 1
    return is_linen or is_variable(node)


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def unboxed(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """Drops the boxes, whose names fit only arrays shaped like the parameter."""

    def contents(node: Any) -> Any:
        if is_hijax(node) or is_ref(node):
            return node.get_value()
        return _children(node)[0] if is_box(node) else node

    return jax.tree.map(contents, tree, is_leaf=lambda x: is_box(x) or is_leaf(x))


def metadata(box: Any) -> Mapping[str, Any]:
    """That of an NNX variable, or of the bridge's box around one."""
    return box.get_metadata() if is_variable(box) else getattr(box, "metadata", {})


def axis_names(box: Any) -> tuple[Any, ...]:
    """An entry for each leading axis: None, a name or a tuple of names."""
    if hasattr(box, "unbox") and hasattr(box, "names"):
        return tuple(box.names)
    given = next(filter(None, map(metadata(box).get, _NNX_FIELDS)), ())
    return (given,) if isinstance(given, str) else tuple(getattr(given, "spec", given))


def without_hijax(tree: Any) -> Any:
    """With arrays for hijax variables, which is what Optax makes of them in a state."""
    if loaded_nnx() is None or not any(map(is_hijax, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: x.get_value() if is_hijax(x) else x, tree)


def reboxed(tree: Any, leaves: list[Any]) -> Any:
    """A tree like `tree` that holds `leaves`, in variables of the kinds that it has."""
    old, structure = jax.tree.flatten(tree, is_leaf=is_variable)
    new = [x.copy(y) if is_variable(x) else y for x, y in zip(old, leaves, strict=True)]
    return jax.tree.unflatten(structure, new)


def boxed_rows(param: Any, rows: jax.Array) -> Any:
    """`[rows, *param.shape]`, boxed as `param` is, with no mesh axis for the rows."""
    box = jax.tree.map(lambda _: rows, param)
    if is_variable(param):
        box.set_metadata(_metadata_of_rows(param.get_metadata()))
        return box
    if hasattr(box, "to_nnx_variable"):  # the bridge's box, whose add_axis does nothing
        return box.replace(metadata=_metadata_of_rows(box.metadata))
    try:
        is_linen = hasattr(type(box), "add_axis")
        return box.add_axis(0, {"partition_name": None}) if is_linen else rows
    except (KeyError, NotImplementedError) as error:
        warnings.warn(
            f"{type(box).__name__}.add_axis raised {error!r}, so stacked state has no "
            "box, and may be replicated. Let it add an axis whose partition_name is "
            "None.",
            stacklevel=2,
        )
        return rows


def _metadata_of_rows(old: Mapping[str, Any]) -> dict[str, Any]:
    """From that of an NNX variable."""
    named = (field for field in _NNX_FIELDS if old.get(field))
    return {**old, **{field: with_row_axis(old[field]) for field in named}}


def with_row_axis(where: Any) -> Any:
    """A sharding, a spec or a tuple of names, with None in front."""
    if isinstance(where, NamedSharding):
        return where.update(spec=with_row_axis(where.spec))
    if isinstance(where, PartitionSpec):
        return PartitionSpec(None, *where)
    return (None, *where)
