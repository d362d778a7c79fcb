"""Runs a backward pass, and hands over each layer's rows as soon as they exist.

A `scan` over layers stacks their gradients, and a few more operations, such as
transposes, casts and a penalty's sum, turn the stack into a leaf. The scan is rebuilt
with those operations and the caller's reduction in its body, so nothing is stacked but
what the reduction returns. The new body is treated in the same way, for nested scans.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import graphs
from optax_surgery._jaxpr.graphs import Step, Value
from optax_surgery._jaxpr.layout import get_in_order
from optax_surgery._jaxpr.slicing import SlicePlan, operand_axes
from optax_surgery._rows.stored import Reduced

# Where a part of a parameter starts, as for `lax.dynamic_slice`.
Starts = Sequence[Any]
# Gives anything else that it computes, and the rows of each leaf by its index.
Program = Callable[[], tuple[PyTree, Mapping[int, jax.Array]]]
Visit = Callable[[int, jax.Array, Starts], Reduced]


class Origin(NamedTuple):
    """Each part of a value along `axis` comes from one step of `scan`."""

    scan: Step
    axis: int


def sweep(
    program: Program, visit: Visit, starts: Mapping[int, Starts]
) -> tuple[PyTree, dict[int, Reduced]]:
    """`starts` says where the program's rows lie in each whole leaf."""
    steps, (others, leaves) = graphs.trace(program)
    origins = find_origins(steps)
    hosts = {i: origins[x].scan for i, x in leaves.items() if is_layered(x, origins)}
    whole: dict[Step | None, list[int]] = {}
    for i in sorted(leaves.keys() - hosts.keys()):
        whole.setdefault(leaves[i].step, []).append(i)

    reduced: dict[int, Reduced] = {}
    for step in [None, *steps]:
        if step and step.name == "scan":
            hosted = {i: leaves[i] for i, host in hosts.items() if host is step}
            reduced |= _rebuild(step, hosted, origins, visit, starts)
        if step and step.has_effects and not step.has_run:
            step.run()
        for i in whole.get(step, ()):
            summary, part = visit(i, jnp.asarray(get_in_order(leaves[i])), starts[i])
            reduced[i] = Reduced(jax.tree.map(lambda x: x[None], summary), part)
    graphs.compute(jax.tree.leaves(others))
    return jax.tree.map(Value.get, others), reduced


def is_layered(leaf: Value, origins: Mapping[Value, Origin]) -> bool:
    # A scan along axis 0 is over chunks of rows.
    return leaf in origins and origins[leaf].axis > 0 and leaf.aval.size > 0


def find_origins(steps: list[Step]) -> dict[Value, Origin]:
    origins: dict[Value, Origin] = {}
    # The position of the last scan or side effect that each value waits for.
    waits_for: dict[Value, int] = {}
    for step in steps:
        last = max((waits_for.get(x, -1) for x in step.inputs), default=-1)
        if step.name == "scan" or step.has_effects:
            last = step.position
        waits_for |= dict.fromkeys(step.outputs, last)
        if step.name == "scan":
            origins |= dict.fromkeys(graphs.read_scan(step).ys, Origin(step, 0))
            continue
        scans = {origins[x].scan for x in step.inputs if x in origins}
        if len(scans) != 1:
            continue
        (scan,) = scans
        others = (x for x in step.inputs if x not in origins)
        if all(waits_for.get(x, -1) < scan.position for x in others):
            for value in step.outputs:
                origins |= _follow(value, step, scan, origins)
    return origins


def cut_into_layers(
    scan: Step, leaves: Iterable[Value], origins: Mapping[Value, Origin]
) -> SlicePlan:
    inside = {value for value, origin in origins.items() if origin.scan is scan}
    plan = SlicePlan(scan.options["length"], inside.__contains__)
    for leaf in leaves:
        plan.add(leaf, origins[leaf].axis)
    return plan


def _follow(
    value: Value, step: Step, scan: Step, origins: Mapping[Value, Origin]
) -> dict[Value, Origin]:
    for axis in range(value.aval.ndim if scan.options["length"] else 0):
        axes = operand_axes(value, axis, scan.options["length"])
        if axes and all(
            origins[x].axis == own for x, own in zip(step.inputs, axes) if x in origins
        ):
            return {value: Origin(scan, axis)}
    return {}


def _rebuild(
    step: Step,
    leaves: Mapping[int, Value],
    origins: Mapping[Value, Origin],
    visit: Visit,
    starts: Mapping[int, Starts],
) -> dict[int, Reduced]:
    scan, length = graphs.read_scan(step), step.options["length"]
    # Parameters that are gathered for the scan are gathered a layer at a time instead.
    inputs = SlicePlan(length, lambda _: False)
    gathered = [x for x in scan.xs if length and _is_gathered(x, length)]
    if not leaves and not gathered:
        return {}
    for x in gathered:
        inputs.add(x, 0)
    results = cut_into_layers(step, leaves.values(), origins)
    axes = {i: origins[leaf].axis for i, leaf in leaves.items()}
    sliced = [x for x in scan.xs if x not in gathered]
    graphs.compute([*scan.constants, *scan.carry, *sliced])
    graphs.compute([*inputs.sources(), *results.sources()])

    def body(carry: list[jax.Array], taken: Any) -> Any:
        index, slices = taken

        def layer() -> Any:
            parts, given = inputs.run(index), dict(zip(sliced, slices))
            xs = [given[x] if x in given else parts[x, 0][0] for x in scan.xs]
            outputs = scan.body(*(x.array for x in scan.constants), *carry, *xs)
            ys = outputs[len(carry) :]
            parts = results.run(index, ((x, y[None]) for x, y in zip(scan.ys, ys)))
            rows = {i: parts[leaf, axes[i]] for i, leaf in leaves.items()}
            return (outputs[: len(carry)], ys), rows

        moved = {i: list(starts[i]) for i in leaves}
        for i, axis in axes.items():
            moved[i][axis - 1] += index * (leaves[i].aval.shape[axis] // length)
        (new_carry, ys), reduced = sweep(layer, visit, moved)
        return new_carry, (ys, reduced)

    # JAX drops whichever of the original results nothing turns out to need.
    with step.context():
        carry, (ys, reduced) = lax.scan(
            body,
            [x.array for x in scan.carry],
            (jnp.arange(length, dtype=jnp.int32), [x.array for x in sliced]),
            reverse=step.options["reverse"],
            unroll=step.options["unroll"],
        )
    step.fill([*carry, *ys])
    return {i: _join(reduced[i], axes[i] - leaves[i].aval.ndim) for i in leaves}


def _is_gathered(value: Value, length: int) -> bool:
    plan = SlicePlan(length, lambda _: False)
    plan.add(value, 0)
    return plan.passes_through("reshard")


def _join(stacked: Reduced, axis: int) -> Reduced:
    """Of all of a scan's steps. `axis` counts from the end."""

    def merge(x: jax.Array, first: int) -> jax.Array:
        return lax.collapse(x, first, first + 2)

    summaries = jax.tree.map(lambda x: merge(x, 0), stacked.summary)
    if stacked.part is None:
        return Reduced(summaries)
    first = stacked.part.ndim + axis - 1
    return Reduced(summaries, merge(jnp.moveaxis(stacked.part, 0, first), first))
