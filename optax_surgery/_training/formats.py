"""How states were laid out in formats 1 and 2, and how they become today's.

A state is known by its fields, since `nnx.state` turns its class into a mapping.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.paths import PyTree, children, map_nodes, refill
from optax_surgery._core.task_record import is_record
from optax_surgery._multitask.wrappers.average_gram import FAINT

Fields = dict[Any, Any]

_STACKED = ("accumulated", "root_sum_squares")


def _from_phase(phase: jax.Array, _: Fields) -> Fields:
    """A negative phase asked for a measurement. Its remainder still counts the calls.

    Only `every_k`, which no state holds, could tell whether that was after a jump.
    """
    return dict(calls=phase, measures_next=phase < 0, is_confirming=phase < 0)


def _from_presence(presence: jax.Array, _: Fields) -> Fields:
    """Each miss halved it, at the default decay, and took 1% off a faint one."""
    known = jnp.where(presence > 0, presence, 1)
    missed = jnp.log2(0.5 / jnp.maximum(known, FAINT))
    missed += jnp.log(jnp.minimum(known / FAINT, 1)) / jnp.log(0.99)
    presence = jnp.where(presence > 0, jnp.maximum(presence, FAINT), 0)
    return dict(presence=presence, missed=jnp.maximum(jnp.round(missed), 0))


def _from_row_counts(counts: jax.Array, _: Fields) -> Fields:
    """A count that int32 couldn't hold was the bits of a negative float32."""
    floats = -lax.bitcast_convert_type(jnp.minimum(counts, 0), "float32")
    return dict(row_totals=jnp.where(counts < 0, floats, counts.astype("float32")))


def _from_running_mean(mean: jax.Array, others: Fields) -> Fields:
    """It was -2**-120 for a task that had been absent so far in the epoch."""
    (step,) = jax.tree.leaves(others["step_in_epoch"])
    seen = (jnp.expand_dims(step, -1) > 0) & (mean != -(2.0**-120))
    return dict(partial_mean=jnp.where(seen, mean, 0), seen=seen)


class _Change(NamedTuple):
    """In a state with `mark`, the field `old` stood where the first of `new` does."""

    mark: str
    old: str
    new: tuple[str, ...]
    convert: Callable[[jax.Array, Fields], Fields]
    dtype: str | None = None


_CHANGES = [
    _Change("calls", "phase", ("calls", "measures_next", "is_confirming"), _from_phase),
    _Change("gram", "presence", ("presence", "missed"), _from_presence),
    _Change("microbatch", "row_counts", ("row_totals",), _from_row_counts, "int32"),
    _Change("seen", "running_mean", ("partial_mean", "seen"), _from_running_mean),
]


def layouts(target: PyTree) -> Iterator[PyTree]:
    """The ways in which an earlier release may have saved `target`."""
    stacked: list[PyTree] = []
    _older(target, stacked.append)
    for choice in itertools.product(*map(_with_fewer_boxes, stacked)):
        yield _older(target, functools.partial(next, iter(choice)))


def _with_fewer_boxes(stacked: PyTree) -> list[PyTree]:
    """Which boxes were saved went by the release, its options and the kind of file."""

    def if_partitioned(box: Any) -> Any:
        kinds = (kind.__name__ for kind in type(box).__mro__)
        return box if "Partitioned" in kinds else unboxed(box)

    ways = stacked, map_nodes(if_partitioned, is_box, stacked), unboxed(stacked)
    return list({jax.tree.structure(x): x for x in ways}.values())


def _older(tree: PyTree, box: Callable[[PyTree], PyTree]) -> PyTree:
    def convert(state: Any) -> Any:
        fields = {
            name: box(x) if name in _STACKED else _older(x, box)
            for name, x in _fields(state).items()
            if name != "tasks"
        }
        for _, old, (first, *added), _, dtype in _changes(fields):
            fields[first] = jax.tree.map(functools.partial(_cast, dtype), fields[first])
            kept = (x for x in fields if x not in added)
            fields = {old if x == first else x: fields[x] for x in kept}
        if isinstance(state, Mapping):
            return type(state)(fields)  # type: ignore[call-arg]
        return collections.namedtuple(type(state).__name__, fields)(**fields)

    return map_nodes(convert, _is_state, tree)


def upgraded(target: PyTree, old: PyTree) -> PyTree:
    """`old`, in one of the `layouts` of `target`, as that is. The records are its."""

    def convert(state: Any, saved: Any) -> Any:
        fields, before = _fields(state), _fields(saved)
        for change in _changes(fields):
            held = jax.tree.leaves(before.pop(change.old))
            results = [change.convert(x, before) for x in held]
            for name in change.new:
                pairs = zip(results, jax.tree.leaves(fields[name]))
                arrays = [x[name].astype(like.dtype) for x, like in pairs]
                fields[name] = refill(fields[name], arrays)
        for name, x in before.items():
            if name in _STACKED:
                fields[name] = refill(fields[name], jax.tree.leaves(x))
            else:
                fields[name] = upgraded(fields[name], x)
        is_mapping = isinstance(state, Mapping)
        return type(state)(fields) if is_mapping else type(state)(**fields)

    return map_nodes(convert, _is_state, target, old)


def _fields(node: Any) -> Fields:
    return {getattr(key, "name", None) or key.key: x for (key,), x in children(node)}


def _changes(fields: Any) -> list[_Change]:
    return [x for x in _CHANGES if {x.mark, *x.new} <= {*fields}]


def _is_state(node: Any) -> bool:
    """Whether it is one of ours that was laid out in another way."""
    if isinstance(node, Mapping):
        has_record, fields = is_record(node.get("tasks")), [*node]
    elif type(node).__module__.startswith("optax_surgery."):
        fields = getattr(node, "_fields", [])
        has_record = "tasks" in fields
    else:
        return False
    return has_record or bool(_changes(fields))


def _cast(dtype: str | None, x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=dtype or x.dtype)
    return x.astype(dtype) if dtype else x
