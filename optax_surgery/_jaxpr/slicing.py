"""Computes one of several equal parts of a value from parts of its operands."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax

from optax_surgery._jaxpr.graphs import Step, Value

# For each operand, the axis to cut; None for an operand that is needed whole.
Axes = list[int | None]
Part = tuple[Value, int | None]

# How far to look behind a value that could simply be computed and sliced.
_DEPTH = 12


def operand_axes(value: Value, axis: int, parts: int) -> Axes | None:
    """None if a part of `value` along `axis` takes more than parts of its operands."""
    step = value.step
    if step is None or step.name not in _RULES or value.aval.shape[axis] % parts:
        return None
    axes = _RULES[step.name](step, axis, parts)
    if axes is None:
        return None
    cut = [(x, own) for x, own in zip(step.inputs, axes) if own is not None]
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
        cuts = axis is not None and depth > 0 and value.array is None
        axes = operand_axes(value, axis, self._parts) if cuts else None  # type: ignore[arg-type]
        operands = list(zip(value.step.inputs, axes)) if axes and value.step else None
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
    step, length = value.step, value.aval.shape[axis] // parts
    assert step is not None
    if step.name == "sharding_constraint":
        spec = getattr(step.options["sharding"], "spec", None)
        if spec is None or (axis < len(spec) and spec[axis] is not None):
            return inputs[0]  # one layer can't be divided along the layers
    if step.name == "split" and len(step.outputs) == 1:
        return inputs[0]  # its one size may be that of all parts together
    changes = {
        name: (*sizes[:axis], length, *sizes[axis + 1 :])
        for name in ("shape", "new_sizes", "limit_indices")
        if (sizes := step.options.get(name))
    }
    return step.apply(inputs, **changes)[step.outputs.index(value)]


def _shape(step: Step) -> tuple[int, ...]:
    return step.outputs[0].aval.shape


def _elementwise(step: Step, axis: int, _: int) -> Axes:
    length = _shape(step)[axis]
    return [
        axis if x.aval.ndim and x.aval.shape[axis] == length else None
        for x in step.inputs
    ]


def _broadcast(step: Step, axis: int, _: int) -> Axes:
    kept = list(step.options["broadcast_dimensions"])
    spans = axis in kept and step.inputs[0].aval.shape[kept.index(axis)] > 1
    spans |= axis in kept and _shape(step)[axis] == 1
    return [kept.index(axis) if spans else None]


def _reshape(step: Step, axis: int, parts: int) -> Axes | None:
    old, before = step.inputs[0].aval.shape, math.prod(_shape(step)[:axis])
    for i, length in enumerate(old):
        if math.prod(old[:i]) == before and length % parts == 0:
            return None if step.options["dimensions"] else [i]
    return None


def _dropping(option: str) -> Callable[[Step, int, int], Axes]:
    def rule(step: Step, axis: int, _: int) -> Axes:
        axes = range(step.inputs[0].aval.ndim)
        return [[i for i in axes if i not in step.options[option]][axis]]

    return rule


def _dot(step: Step, axis: int, _: int) -> Axes:
    contracted, batch = step.options["dimension_numbers"]
    left, right = (
        [i for i in range(x.aval.ndim) if i not in (*summed, *shared)]
        for x, summed, shared in zip(step.inputs, contracted, batch)
    )
    pairs: list[Any] = [*zip(*batch), *((i, None) for i in left)]
    return list([*pairs, *((None, i) for i in right)][axis])


def _along_others(step: Step, axis: int, parts: int) -> Axes | None:
    """For operations that join, cut or pad arrays, if they leave `axis` alone."""
    padding = step.options.get("padding_config")
    whole = step.inputs[0].aval.shape[axis]
    if any(x.aval.shape[axis] != whole for x in step.outputs):
        return None
    return None if padding and any(padding[axis]) else _elementwise(step, axis, parts)


def _over_devices(step: Step, axis: int, parts: int) -> Axes | None:
    """Under a named `vmap`, a sum over devices may be over an array's axes too."""
    is_positional = any(isinstance(x, int) for x in step.options["axes"])
    return None if is_positional else _elementwise(step, axis, parts)


_ELEMENTWISE = """
    abs add add_any complex conj convert_element_type copy div eq exp ge gt imag
    integer_pow le log logistic lt max min mul name neg psum_invariant pvary real
    reduce_precision reshard rsqrt select_n sharding_constraint sign sqrt square sub
    tanh
"""
_RULES: dict[str, Callable[[Step, int, int], Axes | None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("concatenate", "pad", "slice", "split"), _along_others),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "psum": _over_devices,
    "reduce_sum": _dropping("axes"),
    "reshape": _reshape,
    "squeeze": _dropping("dimensions"),
    "transpose": lambda step, axis, _: [step.options["permutation"][axis]],
}
