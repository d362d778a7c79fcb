"""How states were laid out in formats 1 and 2, and how they become today's.

A state is known by its fields, since `nnx.state` turns its class into a mapping.

Format 2 put some kinds of partitioning box around the stacked state of `multi_steps`
and `excess_mtl`. Format 3 has every kind, a record of the tasks, the fields in
`_CHANGES` and `_ADDED`, and a graft's norms for each layer that metadata names.

Two things in an older `amortized` or `gradient_balancer` state depend on options that
it doesn't hold. A pending measurement is taken to follow a jump, and missed ones are
counted as at the default `decay`. Either may move an extra measurement.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.labelled_norms import is_labelled
from optax_surgery._core.numerics import divide
from optax_surgery._core.paths import PyTree, children, map_nodes, refill
from optax_surgery._core.task_record import is_record

Fields = dict[Any, Any]

_STACKED = ("accumulated", "root_sum_squares")
# Sums that `multi_steps` didn't keep. At 0, they are of the group's remaining calls.
_ADDED = ("accumulated_losses", "loss_totals", "other_accumulated", "other_totals")


def _from_phase(phase: jax.Array, _: Fields) -> Fields:
    """A negative phase asked for a measurement. Its remainder still counts the calls.

    Only `every_k`, which no state holds, could tell whether that was after a jump.
    """
    since = jnp.where(phase < 0, 1, jnp.iinfo("int32").max)
    when = dict(calls=phase, measures_next=phase < 0, calls_since_jump=since)
    return when | dict(extra_measurements=jnp.zeros_like(phase))


def _from_gram(gram: jax.Array, _: Fields) -> Fields:
    """Tasks that were never measured together had a product of exactly 0."""
    roots = jnp.sqrt(jnp.diagonal(gram, 0, -2, -1))
    cosines = divide(divide(gram, roots[..., None]), roots[..., None, :])
    ridge = jnp.zeros(gram.shape[:-2])
    return dict(cosines=jnp.clip(cosines, -1, 1), paired=gram != 0, ridge=ridge)


def _from_factors(factors: jax.Array, others: Fields) -> Fields:
    """The Gram matrix was that of the rows times these."""
    squares = jnp.diagonal(others["gram"], 0, -2, -1)
    roots, factors = (
        jnp.where(squares > 0, x, 1) for x in (jnp.sqrt(squares), factors)
    )
    return dict(log_norms=jnp.log(roots) - jnp.log(factors))


def _from_presence(presence: jax.Array, _: Fields) -> Fields:
    """Each miss halved it, at the default decay, and took 1% off a faint one."""
    known, faint = jnp.where(presence > 0, presence, 1), 2.0**-50
    missed = jnp.log2(0.5 / jnp.maximum(known, faint))
    missed += jnp.log(jnp.minimum(known / faint, 1)) / jnp.log(0.99)
    missed = jnp.maximum(jnp.round(missed), 0)
    return dict(outliers=jnp.zeros_like(presence), missed=missed)


def _from_row_counts(counts: jax.Array, _: Fields) -> Fields:
    """A count that int32 couldn't hold was the bits of a negative float32."""
    floats = -lax.bitcast_convert_type(jnp.minimum(counts, 0), "float32")
    return dict(row_totals=jnp.where(counts < 0, floats, counts.astype("float32")))


def _from_running_mean(mean: jax.Array, others: Fields) -> Fields:
    """It was -2**-120 for a task that had been absent so far in the epoch.

    Any other had been filled in for each step that lacked it.
    """
    steps = jnp.expand_dims(others["step_in_epoch"], -1)
    seen = jnp.where(mean == -(2.0**-120), 0, steps)
    return dict(partial_mean=jnp.where(seen > 0, mean, 0), steps_seen=seen)


def _from_seen(seen: jax.Array, _: Fields) -> Fields:
    """The steps weren't counted. After two, a loss's range is no longer provisional."""
    return dict(steps=2 * seen)


def _from_peak_losses(peaks: jax.Array, others: Fields) -> Fields:
    """A loss's range was taken to start at 0."""
    lowest = jnp.minimum(others["last_losses"], 0)
    return dict(highest_losses=peaks, lowest_losses=lowest)


def _from_log_multipliers(logs: jax.Array, _: Fields) -> Fields:
    """Only a held loss's ever left 0."""
    return dict(log_multipliers=logs, is_held=logs != 0)


def _from_mean_excess(mean: jax.Array, others: Fields) -> Fields:
    """With its discount for noise, so that the weight is as it was."""
    return dict(scaled_excess=mean / jnp.sqrt(1 + 3 * others["excess_variance"]))


def _from_excess_variance(variance: jax.Array, _: Fields) -> Fields:
    """It was in units of the budget, which no state holds. A few steps relearn it."""
    return dict(loss_noise=jnp.zeros_like(variance))


class _Change(NamedTuple):
    """In a state with `mark`, the field `old` stood where the first of `new` does."""

    mark: str
    old: str
    new: tuple[str, ...]
    convert: Callable[[jax.Array, Fields], Fields]
    dtype: str | None = None


def _added(name: str, *, after: str) -> _Change:
    """A field of zeros, shaped like the one before it."""
    return _Change(name, after, (after, name), lambda x, _: {after: x, name: 0 * x})


_CHANGES = [
    _Change(
        "calls",
        "phase",
        ("calls", "measures_next", "calls_since_jump", "extra_measurements"),
        _from_phase,
    ),
    _Change("paired", "gram", ("cosines", "paired", "ridge"), _from_gram),
    _Change("paired", "factors", ("log_norms",), _from_factors),
    _Change("paired", "presence", ("outliers", "missed"), _from_presence),
    _Change("microbatch", "row_counts", ("row_totals",), _from_row_counts, "int32"),
    _Change(
        "ratios", "running_mean", ("partial_mean", "steps_seen"), _from_running_mean
    ),
    _added("steps_to_wait", after="steps_at_floor"),
    _added("steps_to_wait", after="log_scales"),
    _Change("is_held", "seen", ("steps",), _from_seen, "bool"),
    _Change(
        "is_held", "peak_losses", ("highest_losses", "lowest_losses"), _from_peak_losses
    ),
    _Change(
        "is_held",
        "log_multipliers",
        ("log_multipliers", "is_held"),
        _from_log_multipliers,
    ),
    _Change("is_held", "mean_excess", ("scaled_excess",), _from_mean_excess),
    _Change("is_held", "excess_variance", ("loss_noise",), _from_excess_variance),
]


def layouts(target: PyTree) -> Iterator[PyTree]:
    """The ways in which an earlier release may have saved `target`."""
    stacked: list[PyTree] = []
    _older(target, stacked.append)
    for choice in itertools.product(*map(_with_fewer_boxes, stacked)):
        yield _older(_with_whole_norms(target), functools.partial(next, iter(choice)))


def _with_whole_norms(target: PyTree) -> PyTree:
    """`graft` didn't read metadata, so it kept one norm for all of a leaf's layers."""

    def whole(norms: Mapping[str, Any]) -> Any:
        return jax.tree.map(lambda x: np.zeros((), x.dtype), *norms.values())

    return map_nodes(whole, is_labelled, target)


def _shared_among_layers(norms: Mapping[str, Any], whole: Any) -> Any:
    """In equal parts, which keep the leaf's norm and the ratio that was applied."""
    (like,), (total,) = jax.tree.leaves(norms), jax.tree.leaves(whole)
    return refill(
        norms, [jnp.full(like.shape, total / math.sqrt(like.size), like.dtype)]
    )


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
            if name not in ("tasks", *_ADDED) and (name, x) != ("budget", None)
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
    state = _upgraded(_with_whole_norms(target), old)
    return map_nodes(_shared_among_layers, is_labelled, target, state)


def _upgraded(target: PyTree, old: PyTree) -> PyTree:
    def convert(state: Any, saved: Any) -> Any:
        fields, before = _fields(state), _fields(saved)
        # Under `per_leaf`, each field has an array for each leaf.
        columns = {name: jax.tree.leaves(x) for name, x in before.items()}
        for change in _changes(fields):
            held = jax.tree.leaves(before.pop(change.old))
            alike = {name: x for name, x in columns.items() if len(x) == len(held)}
            others = (dict(zip(alike, each)) for each in zip(*alike.values()))
            results = list(map(change.convert, held, others))
            for name in change.new:
                pairs = zip(results, jax.tree.leaves(fields[name]))
                arrays = [x[name].astype(like.dtype) for x, like in pairs]
                fields[name] = refill(fields[name], arrays)
        for name in fields.keys() & _ADDED:
            zeros = [np.zeros(x.shape, x.dtype) for x in jax.tree.leaves(fields[name])]
            fields[name] = refill(fields[name], zeros)
        for name, x in before.items():
            if name in _STACKED:
                fields[name] = refill(fields[name], jax.tree.leaves(x))
            else:
                fields[name] = _upgraded(fields[name], x)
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
