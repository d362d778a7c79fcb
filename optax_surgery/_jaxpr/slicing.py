"""Computes one of several equal parts of a value from parts of its operands.

A rule answers one question about an operation: to get a slice of the result along this
axis, along which axis is each operand sliced? So one layer's part of a gradient can be
computed inside a loop, from that layer's part of a stack.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax

from optax_surgery._jaxpr.graphs import Equation, Value
from optax_surgery._jaxpr.primitives import ELEMENTWISE

# For each operand, the axis to cut; None for an operand that is needed whole.
Axes = list[int | None]
Part = tuple[Value, int | None]

# How far to look behind a value that could simply be computed and sliced.
_DEPTH = 12


def operand_axes(value: Value, axis: int, parts: int) -> Axes | None:
    """None if a part of `value` along `axis` takes more than parts of its operands."""
    equation = value.equation
    if equation is None or equation.operation not in _RULES:
        return None
    if value.aval.shape[axis] % parts:
        return None
    axes = _RULES[equation.operation](equation, axis, parts)
    if axes is None:
        return None
    cut = [(x, own) for x, own in zip(equation.inputs, axes) if own is not None]
    if any(_is_divided(*part) for part in [(value, axis), *cut]):
        return None
    # An array can be sliced only under the kinds of mesh axis that it was made with.
    meshes = {x.aval.sharding.mesh for x, _ in [(value, axis), *cut]}
    return axes if sum(not mesh.empty for mesh in meshes) <= 1 else None


def _is_divided(value: Value, axis: int) -> bool:
    spec = value.aval.sharding.spec
    return axis < len(spec) and spec[axis] is not None


class SlicePlan:
    """Plans, outside a loop, the parts that each of its steps will compute.

    `inside` holds the values that lead back to the loop's own results.
    """

    def __init__(self, parts: int, inside: Callable[[Value], bool]) -> None:
        self._parts, self._inside = parts, inside
        self._plan: dict[Part, list[Part] | None] = {}

    def add(self, value: Value, axis: int | None, depth: int = _DEPTH) -> None:
        if (value, axis) in self._plan:
            return
        depth = _DEPTH if self._inside(value) else depth - 1
        operands = None
        if axis is not None and depth > 0 and value.array is None and value.equation:
            axes = operand_axes(value, axis, self._parts)
            operands = list(zip(value.equation.inputs, axes)) if axes else None
        for operand in operands or ():
            self.add(*operand, depth)
        self._plan[value, axis] = operands

    def passes_through(self, name: str) -> bool:
        return any(x.operation == name for (x, _), cut in self._plan.items() if cut)

    def sources(self) -> list[Value]:
        """What must be computed whole before the loop."""
        uncut = (x for (x, _), cut in self._plan.items() if cut is None)
        return [x for x in uncut if not self._inside(x)]

    def run(
        self, index: jax.Array, given: Iterable[tuple[Value, jax.Array]] = ()
    ) -> dict[Part, jax.Array]:
        """Part `index` of all that was added. `given` are parts along axis 0."""
        arrays: dict[Part, jax.Array] = {(value, 0): part for value, part in given}
        for (value, axis), operands in self._plan.items():
            if axis is None:
                arrays[value, axis] = value.array
            elif operands:
                inputs = [arrays[x] for x in operands]
                arrays[value, axis] = _apply(value, axis, self._parts, inputs)
            elif (value, axis) not in arrays:
                length = value.aval.shape[axis] // self._parts
                arrays[value, axis] = lax.dynamic_slice_in_dim(
                    value.array, index * length, length, axis
                )
        return arrays


def _apply(value: Value, axis: int, parts: int, inputs: list[jax.Array]) -> jax.Array:
    equation, length = value.equation, value.aval.shape[axis] // parts
    assert equation is not None
    if equation.operation == "sharding_constraint":
        spec = getattr(equation.params["sharding"], "spec", None)
        if spec is None or (axis < len(spec) and spec[axis] is not None):
            return inputs[0]  # one layer can't be divided along the layers
    if equation.operation == "split" and len(equation.outputs) == 1:
        return inputs[0]  # its one size may be that of all parts together
    changes = {
        name: (*sizes[:axis], length, *sizes[axis + 1 :])
        for name in ("shape", "new_sizes", "limit_indices")
        if (sizes := equation.params.get(name))
    }
    return equation.apply(inputs, **changes)[equation.outputs.index(value)]


def _shape(equation: Equation) -> tuple[int, ...]:
    return equation.outputs[0].aval.shape


def _elementwise(equation: Equation, axis: int, _: int) -> Axes:
    length = _shape(equation)[axis]
    return [
        axis if x.aval.ndim and x.aval.shape[axis] == length else None
        for x in equation.inputs
    ]


def _broadcast(equation: Equation, axis: int, _: int) -> Axes:
    kept = list(equation.params["broadcast_dimensions"])
    spans = axis in kept and equation.inputs[0].aval.shape[kept.index(axis)] > 1
    spans |= axis in kept and _shape(equation)[axis] == 1
    return [kept.index(axis) if spans else None]


def _reshape(equation: Equation, axis: int, parts: int) -> Axes | None:
    old, before = equation.inputs[0].aval.shape, math.prod(_shape(equation)[:axis])
    for i, length in enumerate(old):
        if math.prod(old[:i]) == before and length % parts == 0:
            return None if equation.params["dimensions"] else [i]
    return None


def _dropping(name: str) -> Callable[[Equation, int, int], Axes]:
    def rule(equation: Equation, axis: int, _: int) -> Axes:
        axes = range(equation.inputs[0].aval.ndim)
        return [[i for i in axes if i not in equation.params[name]][axis]]

    return rule


def _dot(equation: Equation, axis: int, _: int) -> Axes:
    contracted, batch = equation.params["dimension_numbers"]
    left, right = (
        [i for i in range(x.aval.ndim) if i not in (*summed, *shared)]
        for x, summed, shared in zip(equation.inputs, contracted, batch)
    )
    pairs: list[Any] = [*zip(*batch), *((i, None) for i in left)]
    return list([*pairs, *((None, i) for i in right)][axis])


def _along_others(equation: Equation, axis: int, parts: int) -> Axes | None:
    """For operations that join, cut or pad arrays, if they leave `axis` alone."""
    padding = equation.params.get("padding_config")
    whole = equation.inputs[0].aval.shape[axis]
    if any(x.aval.shape[axis] != whole for x in equation.outputs):
        return None
    if padding and any(padding[axis]):
        return None
    return _elementwise(equation, axis, parts)


def _over_devices(equation: Equation, axis: int, parts: int) -> Axes | None:
    """Under a named `vmap`, a sum over devices may be over an array's axes too."""
    is_positional = any(isinstance(x, int) for x in equation.params["axes"])
    return None if is_positional else _elementwise(equation, axis, parts)


# Each takes an equation, an axis of its result, and the number of parts along that.
_RULES: dict[str | None, Callable[[Equation, int, int], Axes | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("concatenate", "pad", "slice", "split"), _along_others),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "psum": _over_devices,
    "reduce_sum": _dropping("axes"),
    "reshape": _reshape,
    "squeeze": _dropping("dimensions"),
    "transpose": lambda equation, axis, _: [equation.params["permutation"][axis]],
}
