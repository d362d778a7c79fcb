"""Diagnostics from an optimizer's state, as named scalars."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey

from optax_surgery._core import arguments, task_record
from optax_surgery._core.labelled_norms import is_label
from optax_surgery._core.numerics import divide, nan_where
from optax_surgery._core.paths import PyTree, bare_leaves, map_nodes, names
from optax_surgery._core.task_record import Found
from optax_surgery._core.tasks import TaskSet, names_of_entries
from optax_surgery._rows.geometry import TaskStats

_COUNTS = ("steps_at_floor", "steps_at_ceiling", "broken_rows")
_BY_TARGET = ("has_signal", "broken_target_rows")
_TASK_FIELDS = ("task_weights", "task_norms", "task_cosines", *_COUNTS, *_BY_TARGET)
_FIELDS = (*_TASK_FIELDS, "magnitude_norms", "direction_norms", "asked_weights")
_LOGGED_FIELDS = (*_TASK_FIELDS, "asked_weights", "graft_ratio", "graft_layers")

Name = tuple[str, ...]


class LoggedName(NamedTuple):
    """The parts of a key that `metrics` returns."""

    place: Name
    field: str
    rest: Name


def metrics(
    opt_state: PyTree, *, task_names: Any = None, summary: bool = False
) -> dict[str, Any]:
    """The last step's diagnostics as a flat dict of scalars, for a logger.

    The keys are `task_weights/<task>`, `task_norms/<task>`,
    `task_cosines/<task>/<other>`, `steps_at_floor/<task>` and
    `steps_at_ceiling/<task>`. Under `per_leaf`, the leaf's path comes last, and then
    any layer's index. If the state holds a field twice, its keys start with its place
    in the state.

    A graft has `graft_ratio/<leaf>/<layer>`, by which it stretched the direction, and
    `graft_layers/<leaf>`, the number of step sizes in that leaf: 1 if it was read as
    one layer, and 0 if it isn't grafted.

    A steered mixture has `task_weights/<source>`, the part of that which is for each
    target, `asked_weights/<source>/<target>`, and `has_signal/<target>`, which is 1
    once that target steers. `broken_rows/<source>` and `broken_target_rows/<target>`
    count the gradients that were zero or not finite.

    Args:
      opt_state: Any tree that holds the state of an aggregator, a graft, a balancer or
        a steered mixture; or else the result of `task_stats`.
      task_names: Only for a state that doesn't know its tasks' names, whose default is
        each row's index: a list of names, or the tree of losses. Under `jit`, a state
        knows them only if they were its `num_tasks`. Otherwise they are matched to the
        names that it has met, in whatever order they are given.
      summary: In place of each pair's cosine, give `task_cosines/mean`, `/min`,
        `/conflicts` (the share of pairs under 0) and `/alignment`, which is
        `2 |mean of the unit rows|^2 - 1`. They leave out masked and zero rows, and are
        NaN if that leaves no pair. `asked_weights` is left out.

    Returns:
      A dict of Python floats or, under `jit`, of scalar arrays.

    Examples:
      >>> tx, grads = surgery.ppcgrad(2), jnp.array([[2.0, 0.0], [-1.0, 0.0]])
      >>> _, state = tx.update(grads, tx.init(grads[0]))
      >>> logged = surgery.metrics(state, task_names=["depth", "edges"])
      >>> logged["task_norms/depth"], logged["task_cosines/depth/edges"]
      (2.0, -1.0)
    """
    if not (fields := read_fields(opt_state)):
        fields = read_fields(opt_state := as_state(opt_state))
    records = task_record.find(opt_state)
    if not fields:
        raise ValueError(
            "opt_state holds no diagnostics. Pass the state of an aggregator that "
            "weights whole rows, a graft or a loss balancer, or the result of "
            "task_stats. To judge an ordering, use herding_bound."
        )
    scalars = {}
    for (owner, field), arrays in fields.items():
        prefix = owner if sum(other == field for _, other in fields) > 1 else ()
        if field in _TASK_FIELDS:
            record = record_of(owner, records)
            labels = None if field in _BY_TARGET else task_names
            entries = _by_task(field, arrays, record, labels, summary)
        elif field == "magnitude_norms":
            entries = _by_layer(arrays, fields[owner, "direction_norms"])
        elif field == "asked_weights" and not summary:
            entries = _by_target(arrays[()], owner, records, task_names)
        else:
            continue
        for name, value in entries:
            key = "/".join((*prefix, *name))
            scalars[key] = value if arguments.is_traced(value) else float(value)
    return scalars


def split_name(key: str) -> LoggedName | None:
    """The first field counts: what follows is a name, and may hold anything."""
    parts = tuple(key.split("/"))
    for i, part in enumerate(parts[:-1]):
        if part in _LOGGED_FIELDS:
            return LoggedName(parts[:i], part, parts[i + 1 :])
    return None


def read_fields(opt_state: PyTree) -> dict[tuple[Name, str], dict[Name, Any]]:
    """Maps `(place in the state, field)` to that field's arrays by leaf."""
    fields: dict[tuple[Name, str], dict[Name, Any]] = {}
    for path, array in bare_leaves(opt_state, _is_masked):
        for i, key in enumerate(path):
            if isinstance(key, GetAttrKey) and key.name in _FIELDS:
                arrays = fields.setdefault((names(path[:i]), key.name), {})
                leaf = names(path[i + 1 :])
                if key.name not in _TASK_FIELDS or not _is_masked(array):
                    arrays[tuple(x for x in leaf if not is_label(x))] = array
                break
    # One transfer for the lot; slicing on the device would dispatch once per scalar.
    traced = any(map(arguments.is_traced, jax.tree.leaves(fields)))
    held = fields.values() if traced else jax.device_get(list(fields.values()))
    return {key: dict(_layers_as_leaves(key[1], x)) for key, x in zip(fields, held)}


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _layers_as_leaves(field: str, arrays: dict[Name, Any]) -> Iterator[Any]:
    """`per_leaf` gives a leaf that stacks layers one more axis, in front."""
    rank = 2 if field == "task_cosines" else 1
    for leaf, array in arrays.items():
        if leaf and field in _TASK_FIELDS and jnp.ndim(array) == rank + 1:
            yield from (((*leaf, str(i)), x) for i, x in enumerate(array))
        else:
            yield leaf, array


def graft_ratios(magnitudes: dict[Name, Any], directions: dict[Name, Any]) -> Any:
    grafted = (name for name, x in magnitudes.items() if not _is_masked(x))
    ratios = {name: divide(magnitudes[name], directions[name]) for name in grafted}
    traced = any(map(arguments.is_traced, ratios.values()))
    return ratios if traced else jax.device_get(ratios)


def record_of(owner: Name, records: dict[Name, Found]) -> Found | None:
    """That of the nearest state around a field."""
    around = (owner[:i] for i in reversed(range(len(owner) + 1)))
    return next((records[x] for x in around if x in records), None)


def name_tasks(task_names: Any, count: int) -> list[str]:
    if task_names is None:
        return list(map(str, range(count)))
    if isinstance(task_names, Mapping):
        own = TaskSet.of(task_names, limited=False)
        is_flat = own.count != count == len(task_names)  # its values are no losses
        task_names = arguments.task_keys(task_names) if is_flat else own.names
    elif _holds_losses(task_names):
        task_names = names_of_entries(task_names)
    if isinstance(task_names, str | set) or not isinstance(task_names, Iterable):
        raise TypeError(f"task_names must be a sequence or dict, got {task_names!r}.")
    labels = list(map(str, task_names))
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"task_names must be {count} different names, got {labels}.")
    return labels


def _holds_losses(tree: Any) -> bool:
    """Flat floats that are known, such as noise levels, are names instead."""
    leaves = jax.tree.leaves(tree)
    dtypes = (getattr(x, "dtype", type(x)) for x in leaves)
    if not leaves or not all(jnp.issubdtype(x, jnp.floating) for x in dtypes):
        return False
    if leaves[0] is tree:
        return np.ndim(tree) > 1 or arguments.is_traced(tree)
    is_named = TaskSet.of_tree("task_names", tree).names is not None
    return is_named or any(isinstance(x, jax.Array | np.ndarray) for x in leaves)


def with_names(array: Any, record: Found | None, task_names: Any) -> tuple[Any, Any]:
    """The tasks' names, and `array`, whose every axis is by task, in their order."""
    held = record and record.names
    if held and task_names is None:
        return list(held), array
    labels = name_tasks(task_names, len(array))
    if not record or task_names is None:
        return labels, array
    saved = task_record.encoded(held) if held else record.saved
    xp: Any = jnp if arguments.is_traced(saved) else np
    saved = xp.asarray(saved).reshape(-1, *saved.shape[-2:])[0]
    same = (task_record.encoded(labels)[:, None] == saved[None]).all(axis=2)
    differ = saved.any() & ~same.any(axis=1).all()
    if held and differ:
        raise ValueError(
            f"task_names is {labels}, but the state's tasks are {list(held)}. Leave "
            "task_names out."
        )
    order = xp.where(saved.any(), same.argmax(axis=1), xp.arange(len(labels)))
    array = array[order][:, order] if array.ndim == 2 else array[order]
    return labels, nan_where(differ, array.astype(float)) if xp is jnp else array


def _by_task(
    field: str,
    arrays: dict[Name, Any],
    record: Found | None,
    task_names: Any,
    summary: bool,
) -> Iterator[Any]:
    rank = 2 if field == "task_cosines" else 1
    for leaf, array in arrays.items():
        if jnp.ndim(array) != rank:
            raise ValueError(
                f"metrics takes one step's state, but {field} has shape {array.shape}. "
                "Call it inside the scan or vmap, or index the state first."
            )
        labels, array = with_names(array, record, task_names)
        if summary and rank == 2:
            for name, value in _summarize(array).items():
                yield (field, name, *leaf), value
            continue
        for index in itertools.combinations(range(len(array)), rank):
            yield (field, *(labels[i] for i in index), *leaf), array[index]


def _by_target(
    asked: Any, owner: Name, records: dict[Name, Found], task_names: Any
) -> Iterator[Any]:
    for target, row in zip(records[*owner, "targets"].names or (), asked):
        for source, value in zip(*with_names(row, records[owner], task_names)):
            yield ("asked_weights", source, target), value


def _summarize(cosines: Any) -> dict[str, Any]:
    xp: Any = jnp if arguments.is_traced(cosines) else np
    present = xp.diag(cosines) != 0  # a row that isn't finite has NaN there
    pairs = present[:, None] & present[None, :] & ~xp.eye(len(present), dtype=bool)
    totals = xp.array([present.sum(), pairs.sum()], cosines.dtype)
    size, count = xp.maximum(totals, 1)
    values = {
        "mean": cosines.sum(where=pairs) / count,
        "min": cosines.min(where=pairs, initial=1),
        "conflicts": xp.heaviside(-cosines, 0).sum(where=pairs) / count,
        "alignment": 2 * cosines.sum() / size**2 - 1,
    }
    if xp is jnp:
        return {name: nan_where(~pairs.any(), x) for name, x in values.items()}
    return values if pairs.any() else dict.fromkeys(values, np.nan)


class _Probe(NamedTuple):
    task_norms: jax.Array
    task_cosines: jax.Array
    tasks: task_record.Record


def as_state(tree: PyTree) -> PyTree:
    """With the fields of a state for each `TaskStats`."""

    def probe(stats: TaskStats) -> _Probe:
        tasks = TaskSet(len(stats.norms), getattr(stats, "names", None))
        return _Probe(stats.norms, stats.cosines, task_record.new(tasks))

    return map_nodes(probe, lambda x: isinstance(x, TaskStats), tree)


def _by_layer(
    magnitudes: dict[Name, Any], directions: dict[Name, Any]
) -> Iterator[Any]:
    ratios = graft_ratios(magnitudes, directions)
    for leaf in magnitudes:
        yield ("graft_layers", *leaf), ratios[leaf].size if leaf in ratios else 0
    for leaf, array in ratios.items():
        for index in np.ndindex(array.shape):
            yield ("graft_ratio", *leaf, *map(str, index)), array[index]
