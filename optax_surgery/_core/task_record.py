"""A state's record of its tasks, so that it is never taken for other tasks' state.

The record is the dict in a state's `tasks` field. Under "names" it has each name's
bytes, which a checkpoint saves. They are zeros until a state that was built from a
count first meets named rows. A state that was built with names has a second key, made
from them, so Orbax and Flax refuse to restore another's checkpoint into it.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._core import arguments, buffers, paths
from optax_surgery._core.numerics import nan_where
from optax_surgery._core.tasks import TaskSet

Record = dict[str, jax.Array] | None

# A reader's error quotes the key that it didn't find.
FINGERPRINT = "other_tasks_need_carry_over_"
_NAME_BYTES = 64


class Fingerprint(str):
    """The second key. It keeps the tasks, for a state that is traced or abstract."""

    tasks: TaskSet


class Found(NamedTuple):
    """A record within a tree: the bytes, and the tasks that it was built for."""

    saved: Any
    built_for: TaskSet | None

    @property
    def names(self) -> tuple[str, ...] | None:
        """None if the record is blank, or if that can't be told here."""
        return self.built_for.names if self.built_for else decoded(self.saved)


def new(tasks: TaskSet) -> dict[str, jax.Array]:
    if not tasks.names:
        return {"names": jnp.zeros((tasks.count, _NAME_BYTES), jnp.uint8)}
    names = encoded(tasks.names)
    key = Fingerprint(f"{FINGERPRINT}{zlib.crc32(names.tobytes()):08x}")
    key.tasks = tasks
    return {"names": jnp.array(names), key: jnp.array(True)}


def encoded(names: Sequence[str]) -> np.ndarray:
    def fitted(name: bytes) -> bytes:
        if len(name) > _NAME_BYTES:
            start = name[: _NAME_BYTES - 9].decode(errors="ignore")
            return f"{start}~{zlib.crc32(name):08x}".encode()
        return name

    padded = np.array([fitted(x.encode()) for x in names], f"S{_NAME_BYTES}")
    return padded.view(np.uint8).reshape(len(names), _NAME_BYTES)


def decoded(saved: Any) -> tuple[str, ...] | None:
    if arguments.is_traced(saved) or isinstance(saved, jax.ShapeDtypeStruct):
        return None
    first = np.asarray(saved, np.uint8).reshape(-1, *saved.shape[-2:])[0]
    names = tuple(x.tobytes().rstrip(b"\0").decode() for x in first)
    return names if any(names) else None


def find(tree: paths.PyTree) -> dict[tuple[str, ...], Found]:
    """Each record in `tree`, by the path of the state that holds it."""
    saved, built_for = {}, {}
    for path, leaf in paths.bare_leaves(tree):
        parts = paths.names(path)
        for i, key in enumerate(path[1:]):
            if isinstance(getattr(key, "key", None), Fingerprint):
                built_for[parts[:i]] = key.key.tasks
            elif parts[i : i + 2] == ("tasks", "names") and _holds_names(leaf):
                saved[parts[:i]] = leaf
    return {owner: Found(x, built_for.get(owner)) for owner, x in saved.items()}


def is_record(node: Any) -> bool:
    if not isinstance(node, Mapping) or "names" not in node:
        return False
    leaves = jax.tree.leaves(node["names"])
    return bool(leaves) and all(map(_holds_names, leaves))


def stamped(tree: paths.PyTree) -> paths.PyTree:
    """With the values of a new record in each one that was built with names."""

    def filled(value: jax.Array, like: Any) -> Any:
        return buffers.put_like(jnp.broadcast_to(value, like.shape), like)

    def stamp(record: Any) -> Any:
        keys = [key for key in record if isinstance(key, Fingerprint)]
        fill = {x: partial(filled, y) for k in keys for x, y in new(k.tasks).items()}
        return {x: jax.tree.map(fill[x], record[x]) for x in record} if keys else record

    return paths.map_nodes(stamp, is_record, tree)


def _holds_names(leaf: Any) -> bool:
    return np.ndim(leaf) >= 2 and leaf.shape[-1] == _NAME_BYTES


def other_tasks(held: Any, wanted: Any) -> ValueError:
    return ValueError(
        f"The state is for the tasks {held}, and not {wanted}. Restore it with the old "
        "tasks, and call surgery.carry_over(old_state, new_state)."
    )


def checked(record: Record, tasks: TaskSet) -> tuple[Record, jax.Array | None]:
    """The record after a call for `tasks`, and a factor for that call's result.

    The factor is NaN if only traced values show that the tasks differ, and else None
    or 1.
    """
    if record is None:
        raise TypeError(
            "The state has no record of its tasks. If an earlier release saved it, "
            "open it with surgery.restore."
        )
    saved = record["names"]
    if len(saved) != tasks.count:
        raise other_tasks(
            decoded(saved) or f"0 to {len(saved) - 1}",
            tasks.names or f"0 to {tasks.count - 1}",
        )
    if not tasks.names:
        return record, None
    for key in record:
        if isinstance(key, Fingerprint) and key.tasks.names != tasks.names:
            raise other_tasks(key.tasks.names, tasks.names)
    wanted = jnp.asarray(encoded(tasks.names), saved.dtype)
    differ = jnp.any(saved) & jnp.any(saved != wanted)
    if not arguments.is_traced(differ) and differ:
        raise other_tasks(decoded(saved), tasks.names)
    record = {**record, "names": jnp.where(differ, saved, wanted)}
    return record, nan_where(differ, jnp.ones((), jnp.float32))


def times(factor: jax.Array | None, tree: paths.PyTree) -> paths.PyTree:
    if factor is None:
        return tree
    return jax.tree.map(lambda x: x * factor.astype(x.dtype), tree)
