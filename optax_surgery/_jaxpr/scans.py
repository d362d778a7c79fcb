"""Runs a backward pass, and hands over each layer's rows as soon as they exist.

A `scan` over layers stacks their gradients, and a few more operations, such as
transposes, casts and a penalty's sum, turn the stack into a leaf. The scan is rebuilt
with those operations and the caller's reduction in its body, so nothing is stacked but
what the reduction returns. The new body is treated in the same way, for nested scans.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import graphs, origins
from optax_surgery._jaxpr.graphs import Equation, Value
from optax_surgery._jaxpr.layout import get_in_order
from optax_surgery._jaxpr.origins import Origin, Whole
from optax_surgery._jaxpr.slicing import SlicePlan

# Where a part of a parameter starts, as for `lax.dynamic_slice`.
Starts = Sequence[Any]
# Gives anything else that it computes, and the rows of each leaf by its index.
Program = Callable[[], tuple[PyTree, Mapping[int, jax.Array]]]
# What is kept of some rows: a tree of small arrays, and one that ends in their axes.
Kept = tuple[PyTree, Any]
Visit = Callable[[int, jax.Array, Starts], Kept]


def sweep(
    program: Program,
    visit: Visit,
    starts: Mapping[int, Starts],
    on_whole: Callable[[int, Whole], None] | None = None,
) -> tuple[PyTree, dict[int, Kept]]:
    """`starts` says where the program's rows lie in each whole leaf.

    `on_whole` is told of each leaf whose rows are all made at once.
    """
    equations, (others, leaves), _ = graphs.trace(program)
    found = origins.find(equations)
    for i, leaf in leaves.items():
        if on_whole and (why := origins.why_whole(leaf, found)):
            on_whole(i, why)
    layered = (i for i, x in leaves.items() if origins.is_layered(x, found))
    hosts = {i: found[leaves[i]].scan for i in layered}
    whole: dict[Equation | None, list[int]] = {}
    for i in sorted(leaves.keys() - hosts.keys()):
        whole.setdefault(leaves[i].equation, []).append(i)

    kept: dict[int, Kept] = {}
    for equation in [None, *equations]:
        if equation and equation.operation == "scan":
            hosted = {i: leaves[i] for i, host in hosts.items() if host is equation}
            kept |= _rebuild(equation, hosted, found, visit, starts)
        if equation and equation.has_effects and not equation.has_run:
            equation.run()
        for i in whole.get(equation, ()):
            summary, part = visit(i, jnp.asarray(get_in_order(leaves[i])), starts[i])
            kept[i] = jax.tree.map(lambda x: x[None], summary), part
    graphs.compute(jax.tree.leaves(others))
    return jax.tree.map(Value.get, others), kept


def _rebuild(
    equation: Equation,
    leaves: Mapping[int, Value],
    found: Mapping[Value, Origin],
    visit: Visit,
    starts: Mapping[int, Starts],
) -> dict[int, Kept]:
    scan, length = graphs.read_scan(equation), equation.params["length"]
    # Parameters that are gathered for the scan are gathered a layer at a time instead.
    inputs = SlicePlan(length, lambda _: False)
    gathered = [x for x in scan.xs if length and _is_gathered(x, length)]
    if not leaves and not gathered:
        return {}
    for x in gathered:
        inputs.add(x, 0)
    results = origins.cut_into_layers(equation, leaves.values(), found)
    axes = {i: found[leaf].axis for i, leaf in leaves.items()}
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
        (new_carry, ys), kept = sweep(layer, visit, moved)
        return new_carry, (ys, kept)

    # JAX drops whichever of the original results nothing turns out to need.
    with equation.context():
        carry, (ys, kept) = lax.scan(
            body,
            [x.array for x in scan.carry],
            (jnp.arange(length, dtype=jnp.int32), [x.array for x in sliced]),
            reverse=equation.params["reverse"],
            unroll=equation.params["unroll"],
        )
    equation.fill([*carry, *ys])
    return {i: _join(kept[i], axes[i] - leaves[i].aval.ndim) for i in leaves}


def _is_gathered(value: Value, length: int) -> bool:
    plan = SlicePlan(length, lambda _: False)
    plan.add(value, 0)
    return plan.passes_through("reshard")


def _join(stacked: Kept, axis: int) -> Kept:
    """Of all of a scan's steps. `axis` counts from the end."""
    summaries, parts = stacked
    summaries = jax.tree.map(lambda x: lax.collapse(x, 0, 2), summaries)
    if parts is None:
        return summaries, None
    first = parts.ndim + axis - 1
    return summaries, lax.collapse(jnp.moveaxis(parts, 0, first), first, first + 2)


def explain(rows: Callable[[], list[jax.Array]]) -> list[tuple[Any, Whole | None]]:
    """Each leaf's type, and why `sweep` would make all of its rows at once, if so."""
    equations, leaves, _ = graphs.trace(rows)
    found = origins.find(equations)
    return [(leaf.aval, origins.why_whole(leaf, found)) for leaf in leaves]
