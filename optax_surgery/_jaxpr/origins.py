"""Follows a scan's stacked results to the gradients that are made of them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from optax_surgery._jaxpr import graphs
from optax_surgery._jaxpr.graphs import Equation, Value
from optax_surgery._jaxpr.slicing import SlicePlan, operand_axes

# These make a gradient out of a layer's inputs and cotangents.
_FROM_ACTIVATIONS = ("conv_general_dilated", "dot_general", "reduce_sum", "scatter-add")


class Whole(NamedTuple):
    """Why all of a leaf's rows are made at once, and whether a scan stacks them."""

    reason: str
    is_scanned: bool = False


class Origin(NamedTuple):
    """Each part of a value along `axis` comes from one step of `scan`."""

    scan: Equation
    axis: int


def find(equations: list[Equation]) -> dict[Value, Origin]:
    origins: dict[Value, Origin] = {}
    # The position of the last scan or side effect that each value waits for.
    waits_for: dict[Value, int] = {}
    for equation in equations:
        last = max((waits_for.get(x, -1) for x in equation.inputs), default=-1)
        if equation.operation == "scan" or equation.has_effects:
            last = equation.position
        waits_for |= dict.fromkeys(equation.outputs, last)
        if equation.operation == "scan":
            origins |= dict.fromkeys(graphs.read_scan(equation).ys, Origin(equation, 0))
            continue
        scans = {origins[x].scan for x in equation.inputs if x in origins}
        if len(scans) != 1:
            continue
        (scan,) = scans
        others = (x for x in equation.inputs if x not in origins)
        if all(waits_for.get(x, -1) < scan.position for x in others):
            for value in equation.outputs:
                origins |= _follow(value, equation, scan, origins)
    return origins


def _follow(
    value: Value, equation: Equation, scan: Equation, origins: Mapping[Value, Origin]
) -> dict[Value, Origin]:
    for axis in range(value.aval.ndim if scan.params["length"] else 0):
        axes = operand_axes(value, axis, scan.params["length"])
        pairs = zip(equation.inputs, axes or ())
        if axes and all(origins[x].axis == own for x, own in pairs if x in origins):
            return {value: Origin(scan, axis)}
    return {}


def is_layered(leaf: Value, origins: Mapping[Value, Origin]) -> bool:
    # A scan along axis 0 is over chunks of rows.
    return leaf in origins and origins[leaf].axis > 0 and leaf.aval.size > 0


def cut_into_layers(
    scan: Equation, leaves: Iterable[Value], origins: Mapping[Value, Origin]
) -> SlicePlan:
    inside = {value for value, origin in origins.items() if origin.scan is scan}
    plan = SlicePlan(scan.params["length"], inside.__contains__)
    for leaf in leaves:
        plan.add(leaf, origins[leaf].axis)
    return plan


def why_whole(leaf: Value, origins: Mapping[Value, Origin]) -> Whole | None:
    """None if the leaf can be reduced a layer at a time."""
    if is_layered(leaf, origins):
        others = cut_into_layers(origins[leaf].scan, [leaf], origins).sources()
        if not any(sorted(x.aval.shape) == sorted(leaf.aval.shape) for x in others):
            return None
    # Goes back through the values that are as large as the leaf's rows, or parts.
    pending, seen = [leaf], set()
    while pending:
        value = pending.pop()
        equation = value.equation
        if equation is None or equation in seen:
            continue
        seen.add(equation)
        name = equation.primitive.name
        if equation.operation == "scan":
            starts = dict(zip(equation.outputs, graphs.read_scan(equation).carry))
            if value in starts and graphs.is_zeros(starts[value]):
                return Whole("it is summed over the steps of a loop, which all use it")
            continue
        is_scanned = _hides_a_scan(equation, leaf)
        if is_scanned or name in ("cond", "while", "shard_map"):
            return Whole(f"it is made inside a {name}, which isn't opened", is_scanned)
        if name not in _FROM_ACTIVATIONS:
            scans = {origins[x].scan for x in equation.inputs if x in origins}
            if len(scans) > 1:
                reason = "it is used by more than one scan; run the layers once"
                return Whole(reason, True)
            if scans and name == "add_any":
                reason = "it is also used outside its scan, and not layer by layer"
                return Whole(reason, True)
            if scans and value not in origins:
                return Whole(f"`{name}` stands between its scan and its gradient", True)
            pending += [x for x in equation.inputs if x.aval.ndim >= leaf.aval.ndim]
    return Whole("it is not stacked for a scan")


def _hides_a_scan(equation: Equation, leaf: Value) -> bool:
    """Whether it is or holds a loop, under any name, that stacks as much as `leaf`."""
    loops: list[Any] = [(equation.params, equation.outputs)]
    loops += [(x.params, x.outvars) for x in graphs.equations_within(equation.params)]
    return any(
        x.aval.shape[:1] == (params["length"],) and x.aval.size == leaf.aval.size > 0
        for params, outputs in loops
        if "length" in params
        for x in outputs
    )
