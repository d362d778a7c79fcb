"""Linen's boxes for stacked state. `flax.serialization` writes them as bare arrays.

That is how checkpoints of format 1 hold this state, so they open unchanged.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, serialization, struct

from optax_surgery._core.boxes import metadata_of_rows
from optax_surgery._core.paths import refill


def boxed_rows(param: Any, rows: jax.Array, all_boxes: bool) -> Any:
    if not isinstance(param, linen.meta.AxisMetadata):
        return rows
    # Orbax writes a key for a box, which existing checkpoints lack for other kinds.
    if not all_boxes and not isinstance(param, linen.Partitioned):
        if _names_an_axis(param):
            warnings.warn(
                f"Stacked state doesn't keep {type(param).__name__} boxes, so "
                "get_partition_spec would put all of it on every device. Pass "
                "all_boxes=True to multi_steps and excess_mtl, and open an Orbax "
                "checkpoint that was saved without it through restore_format_1.",
                stacklevel=2,
            )
        return rows
    box = refill(param, [rows])
    if hasattr(box, "to_nnx_variable"):  # the bridge's box, whose add_axis does nothing
        box = box.replace(metadata=metadata_of_rows(box.metadata))
    else:
        try:
            box = box.add_axis(0, {linen.PARTITION_NAME: None})
        except (KeyError, NotImplementedError) as error:
            warnings.warn(
                f"{type(box).__name__}.add_axis raised {error!r}, so stacked state "
                "has no box, and may be replicated. Let it add an axis whose "
                "partition_name is None.",
                stacklevel=2,
            )
            return rows
    is_written = serialization.to_state_dict(box) is not box
    if not is_written or not dataclasses.is_dataclass(box):
        return box
    return _of_rows(type(box), _fields(box))


def _names_an_axis(box: Any) -> bool:
    if hasattr(box, "to_nnx_variable"):
        return metadata_of_rows(box.metadata) != box.metadata
    return hasattr(box, "get_partition_spec") and any(box.get_partition_spec())


def _fields(box: Any) -> dict[str, Any]:
    return {x.name: getattr(box, x.name) for x in dataclasses.fields(box) if x.init}


def _of_rows(base: type, fields: dict[str, Any]) -> Any:
    return _kind_of_rows(base)(**fields)


@functools.cache
def _kind_of_rows(base: type) -> type:
    """A subclass, since `flax.serialization` has one way to write each type."""

    def restore(box: Any, saved: Any) -> Any:
        # Orbax writes every box as a dict, and gives that back if it has no target.
        if isinstance(saved, Mapping):
            read = serialization.from_state_dict(base(**_fields(box)), dict(saved))
            (saved,) = jax.tree.leaves(read)
        return refill(box, [saved])

    members = {
        "__module__": __name__,
        "__reduce__": lambda box: (_of_rows, (base, _fields(box))),
    }
    kind = struct.dataclass(type(f"{base.__name__}Rows", (base,), members))
    serialization.register_serialization_state(
        kind, lambda box: jax.tree.leaves(box)[0], restore, override=True
    )
    return kind


# Pickles name these two.
PartitionedRows = _kind_of_rows(linen.Partitioned)
LogicallyPartitionedRows = _kind_of_rows(linen.LogicallyPartitioned)
