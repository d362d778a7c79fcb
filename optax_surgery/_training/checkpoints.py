"""Opens a checkpoint of any format."""

import functools
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from optax_surgery._core import buffers, paths, task_record
from optax_surgery._core.paths import PyTree, map_nodes, refill
from optax_surgery._core.task_record import is_record
from optax_surgery._training import formats

# What Orbax, Flax and pickle raise for a tree of another layout.
_MISMATCH = (AttributeError, ImportError, KeyError, TypeError, ValueError)


def restore(read: Callable[[PyTree], PyTree | bytes], target: PyTree) -> PyTree:
    """Opens a checkpoint that this release saved, or any earlier one.

    `read` is called with today's layout and, if that doesn't fit, with the older ones.
    If none fits, the error says what was wrong with each. A checkpoint of other tasks
    is refused: restore it with those, and then call `carry_over`. An older one has no
    names, and is taken to be of the tasks of `target`.

    Args:
      read: Reads the checkpoint into a tree like the one that it is given, as
        `lambda layout: checkpointer.restore(path, layout)` does for Orbax. For a
        pickle, which you must trust, it returns the file's bytes.
      target: Any tree that holds today's state, concrete or abstract.

    Returns:
      The restored tree, laid out and sharded like `target`.
    """
    if not callable(read):
        raise TypeError(f"read must be a function of a layout, got a {type(read)}.")
    errors: list[tuple[str, Exception]] = []
    best: Any = -1, None
    for name, layout, finish in _attempts(target):
        try:
            state = _like(layout, read(layout))
        except _MISMATCH as error:
            errors.append((name, error))
            continue
        # A lenient reader hands back the layout's own array for one that it lacks.
        pairs = zip(jax.tree.leaves(layout), jax.tree.leaves(state))
        are_read = [x is not y for x, y in pairs if hasattr(x, "shape")]
        if sum(are_read) > best[0]:
            best = sum(are_read), (finish, state)
        if all(are_read):
            break
    if best[1]:
        finish, state = best[1]
        return jax.tree.map(buffers.put_like, finish(target, state), target)
    (_, first), *others = errors
    for note in {f"As {x}: {type(y).__name__}: {y}": 0 for x, y in others}:
        first.add_note(note)
    first.add_note(
        "The checkpoint opens in no format. Give a target like the state that was "
        "saved, with the same tasks; for other tasks, call carry_over afterwards. For "
        "a pickle, let read return its bytes."
    )
    raise first


def _attempts(target: PyTree) -> Iterator[tuple[str, PyTree, Any]]:
    yield "format 3", target, _checked
    # Before the older ones, in which a reader that skips keys would miss the names.
    if any(x.built_for for x in task_record.find(target).values()):
        unmarked = map_nodes(lambda x: {"names": x["names"]}, is_record, target)
        yield "format 3 of any tasks", unmarked, _checked
    for layout in formats.layouts(target):
        yield "format 1 or 2", layout, _from_older


def _like(layout: PyTree, result: PyTree | bytes) -> PyTree:
    """By their paths, since a reader may give dicts for other nodes."""
    if isinstance(result, bytes):
        result = _Unpickler(result, layout).load()
    found, leaves = paths.by_name(result), []
    for name, like in paths.by_name(layout).items():
        if name not in found:
            raise ValueError(f"The checkpoint has nothing at {'/'.join(name)}.")
        x = found.pop(name)
        leaves.append(like if isinstance(x, jax.ShapeDtypeStruct) else x)  # not read
        if hasattr(x, "shape") and hasattr(like, "shape") and x.shape != like.shape:
            raise ValueError(
                f"The checkpoint has shape {x.shape} at {'/'.join(name)}, and the "
                f"target {like.shape}. For other tasks, use carry_over."
            )
    for name in found:
        if not any(x.startswith(task_record.FINGERPRINT) for x in name):
            raise ValueError(f"The target has nothing at {'/'.join(name)}.")
    return refill(layout, leaves)


def _checked(target: PyTree, state: PyTree) -> PyTree:
    """`state`, with the keys of `target`'s records, unless it is of other tasks."""
    saved = task_record.find(state)
    for owner, own in task_record.find(target).items():
        held = task_record.decoded(saved[owner].saved)
        if not (tasks := own.built_for) or not tasks.names:
            continue
        if held and held != task_record.decoded(task_record.encoded(tasks.names)):
            raise task_record.other_tasks(held, tasks.names)
        if not held and tasks.is_list and sorted(tasks.names) != list(tasks.names):
            raise ValueError(
                "The checkpoint doesn't name its tasks, so they may be in the order "
                f"{list(tasks.names)} or sorted. Restore it with num_tasks as it was "
                "then, a dict if they were sorted or else an OrderedDict, and call "
                "carry_over."
            )
    found = paths.by_name(target) | paths.by_name(state)
    return task_record.stamped(refill(target, list(found.values())))


def _from_older(target: PyTree, old: PyTree) -> PyTree:
    zeros = functools.partial(jax.tree.map, lambda x: np.zeros(x.shape, x.dtype))
    blank = map_nodes(zeros, is_record, target)
    return _checked(target, formats.upgraded(blank, old))


class _Unpickler(pickle.Unpickler):
    """A pickle names its classes' modules, which may have moved, or their fields."""

    def __init__(self, data: bytes, layout: PyTree) -> None:
        super().__init__(io.BytesIO(data))
        self._classes: dict[str, Any] = {"_of_rows": lambda box, fields: box(**fields)}

        def note(node: Any) -> bool:
            self._classes.setdefault(type(node).__name__, type(node))
            return False

        jax.tree.leaves(layout, is_leaf=note)

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("optax_surgery."):
            return super().find_class(module, name)
        # Stacked state had a subclass of each box, such as `PartitionedRows`.
        known = self._classes.get(name.removesuffix("Rows"))
        return known or super().find_class(module, name)
