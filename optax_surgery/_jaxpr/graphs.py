"""Traces a function into a graph of values, each computed only when it is asked for."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core, source_info_util

from optax_surgery._core.paths import PyTree, refill
from optax_surgery._jaxpr.primitives import CHECKPOINT, COPIES, is_known


@dataclasses.dataclass(eq=False)
class Value:
    """A variable's array, or the equation that will give it.

    `per_row` says whether it depends on the arguments of the traced function.
    """

    aval: Any
    per_row: bool
    array: Any = None
    equation: "Equation | None" = None

    @property
    def operation(self) -> str | None:
        return self.equation.operation if self.equation else None

    def get(self) -> Any:
        compute([self])
        return self.array


@dataclasses.dataclass(eq=False)
class Equation:
    """One operation. `position` is its place in the program."""

    position: int
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    has_effects: bool = False
    has_run: bool = False
    context: Callable[[], Any] = contextlib.nullcontext

    @functools.cached_property
    def operation(self) -> str | None:
        """The primitive's name, or None if it or one of its parameters is unknown."""
        name = self.primitive.name
        return name if is_known(name, self.params) else None

    def apply(self, arrays: Sequence[Any], **changes: Any) -> list[Any]:
        params = self.primitive.get_bind_params(self.params | changes)
        with self.context():
            result = self.primitive.bind(*arrays, **params)
        return result if self.primitive.multiple_results else [result]

    def run(self) -> None:
        compute(self.inputs)
        self.fill(self.apply([x.array for x in self.inputs]))

    def fill(self, arrays: Iterable[Any]) -> None:
        self.has_run = True
        for value, array in zip(self.outputs, arrays, strict=True):
            value.array = array


class Scan(NamedTuple):
    """A `scan`'s inputs, and `body(*constants, *carry, *x) -> [*carry, *y]`."""

    constants: Sequence[Value]
    carry: Sequence[Value]
    xs: Sequence[Value]
    ys: Sequence[Value]
    body: Callable[..., list[Any]]


class Graph(NamedTuple):
    """`outputs` is the function's result, with a `Value` for each array.

    `run_as_traced()` has JAX run all of it instead, and gives the arrays.
    """

    equations: list[Equation]
    outputs: PyTree
    run_as_traced: Callable[[], PyTree]

    def run_effects(self) -> None:
        for equation in self.equations:
            if equation.has_effects:
                equation.run()


def trace(
    fn: Callable[..., PyTree],
    *arrays: Any,
    opened: Container[str] = ("jit", CHECKPOINT),
) -> Graph:
    """The equations of the `opened` calls stand in place of the calls."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    inputs = [Value(jax.typeof(x), True, x) for x in arrays]
    equations: list[Equation] = []
    outputs = _inline(jaxpr, inputs, equations, opened)

    def run_as_traced() -> PyTree:
        return refill(shapes, jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays))

    return Graph(equations, refill(shapes, outputs), run_as_traced)


def compute(values: Iterable[Value]) -> None:
    """Runs the equations that `values` still need, in the program's order."""
    needed, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.array is None and value.equation and value.equation not in needed:
            needed.add(value.equation)
            pending += value.equation.inputs
    for equation in sorted(needed, key=lambda equation: equation.position):
        equation.fill(equation.apply([x.array for x in equation.inputs]))


def is_zeros(value: Value) -> bool:
    while value.equation and value.operation in COPIES:
        value = value.equation.inputs[0]
    known = value.array is not None and not isinstance(value.array, jax.core.Tracer)
    return known and value.aval.ndim == 0 and float(value.array) == 0


def read_scan(equation: Equation) -> Scan:
    # JAX versions record the split in different ways, but all show it in the ranks.
    body, inputs, outputs = equation.params["jaxpr"], equation.inputs, equation.outputs
    carried = sum(x.aval.ndim == a.ndim for x, a in zip(outputs, body.out_avals))
    whole = sum(x.aval.ndim == a.ndim for x, a in zip(inputs, body.in_avals))
    first = whole - carried
    constants, carry, xs = inputs[:first], inputs[first:whole], inputs[whole:]
    return Scan(constants, carry, xs, outputs[carried:], core.jaxpr_as_fun(body))


def _inline(
    closed: Any,
    inputs: Sequence[Value],
    equations: list[Equation],
    opened: Container[str],
) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, inputs))
    for variable, constant in zip(jaxpr.constvars, constants):
        values[variable] = Value(variable.aval, False, constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, False, atom.val)
        return values[atom]

    for traced in jaxpr.eqns:
        operands, params = list(map(read, traced.invars)), dict(traced.params)
        name = traced.primitive.name
        if name in opened and is_known(name, params) and not _places_arrays(params):
            if params.get("differentiated"):
                operands = _behind_barrier(operands, params["prevent_cse"], equations)
            results = _inline(params["jaxpr"], operands, equations, opened)
        else:
            equation = Equation(len(equations), traced.primitive, params, operands)
            equation.has_effects = bool(traced.effects)
            equation.context = functools.partial(_as_traced, traced)
            varies = any(x.per_row for x in operands)
            results = [Value(x.aval, varies, None, equation) for x in traced.outvars]
            equation.outputs = results
            equations.append(equation)
        values.update(zip(traced.outvars, results))
    return list(map(read, jaxpr.outvars))


def _places_arrays(params: dict[str, Any]) -> bool:
    given = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return any(isinstance(x, jax.sharding.Sharding) for x in given)


@contextlib.contextmanager
def _as_traced(equation: core.JaxprEqn) -> Iterator[None]:
    """Under the equation's mesh and settings, and its name in profiles."""
    source = equation.source_info
    name = source_info_util.current_name_stack() + source.name_stack
    named = source_info_util.user_context(source.traceback, name_stack=name)
    with named, equation.ctx.manager:
        yield


def _behind_barrier(
    values: list[Value], flags: bool | Sequence[bool], equations: list[Equation]
) -> list[Value]:
    """As JAX lowers a checkpoint, or XLA would keep the forward pass's arrays."""
    flags = [flags] * len(values) if isinstance(flags, bool) else flags
    # In `shard_map`, one barrier takes only arrays that vary over the same axes.
    groups: dict[Any, list[Value]] = {}
    for value in itertools.compress(values, flags):
        if not isinstance(value.aval, jax.ref.AbstractRef):
            groups.setdefault(value.aval.manual_axis_type, []).append(value)
    released: dict[Value, Value] = {}
    for held in groups.values():
        equation = Equation(len(equations), lax.optimization_barrier_p, {}, held)
        equation.outputs = [Value(x.aval, x.per_row, None, equation) for x in held]
        equations.append(equation)
        released |= zip(held, equation.outputs)
    return [released.get(value, value) for value in values]


def all_equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """JAX's own, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        yield from equations_within(equation.params)


def equations_within(params: dict[str, Any]) -> Iterator[core.JaxprEqn]:
    """Those of the programs that an equation's parameters hold."""
    for inner in core.jaxprs_in_params(params):
        yield from all_equations(inner)
