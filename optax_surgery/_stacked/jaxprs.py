"""The only file that reads jaxprs."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax.extend import core

from optax_surgery._paths import PyTree


@dataclasses.dataclass(eq=False)
class Value:
    """A variable's value, or the equation that will give it.

    `per_row` says whether it depends on the arguments of the traced function.
    """

    aval: Any
    per_row: bool
    array: Any = None
    equation: core.JaxprEqn | None = None
    inputs: Sequence["Value"] = ()

    @property
    def operation(self) -> str | None:
        return self.equation.primitive.name if self.equation else None

    @property
    def options(self) -> dict[str, Any]:
        return self.equation.params if self.equation else {}

    @property
    def context(self) -> contextlib.AbstractContextManager[Any]:
        """The mesh and the other settings under which the equation was traced."""
        return self.equation.ctx.manager if self.equation else contextlib.nullcontext()

    def get(self) -> Any:
        pending = [self]  # no recursion: a weight may be used thousands of times
        while pending:
            value = pending[-1]
            waiting = [x for x in value.inputs if x.array is None]
            if waiting:
                pending += waiting
            elif pending.pop().array is None:
                assert value.equation is not None
                (value.array,) = _apply(value.equation, [x.array for x in value.inputs])
        return self.array


def run_lazily(
    fn: Callable[..., PyTree], arrays: list[jax.Array], postponed: Container[str]
) -> tuple[list[Value], PyTree]:
    """Runs `fn(arrays)`, but puts off the `postponed` operations until they're needed.

    Returns the leaves of the result, and the result's tree of shapes.
    """
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(arrays)
    inputs = [Value(jax.typeof(x), True, x) for x in arrays]
    return _run(jaxpr, inputs, postponed), shapes


def inputs_used(
    fn: Callable[[list[jax.Array]], list[jax.Array]], arrays: list[Any]
) -> list[list[bool]]:
    """For each output of `fn`, the inputs that its derivative depends on."""
    # JAX has no supported form of this. Should it go, only `shared_mask` is lost.
    from jax.interpreters.partial_eval import dce_jaxpr

    def tangents(primals: list[jax.Array], directions: list[jax.Array]) -> Any:
        return jax.linearize(fn, primals)[1](directions)

    jaxpr = jax.make_jaxpr(tangents)(arrays, arrays).jaxpr
    outputs = range(len(jaxpr.outvars))
    used = [dce_jaxpr(jaxpr, [i == j for j in outputs])[1] for i in outputs]
    return [flags[-len(arrays) :] for flags in used]


def _apply(equation: core.JaxprEqn, arrays: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _run(
    closed: core.ClosedJaxpr, inputs: Sequence[Value], postponed: Container[str]
) -> list[Value]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, inputs))
    for variable, constant in zip(jaxpr.constvars, closed.consts):
        values[variable] = Value(variable.aval, False, constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, False, atom.val)
        return values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        varies = any(operand.per_row for operand in operands)
        avals = [variable.aval for variable in equation.outvars]
        if equation.primitive.name == "jit":
            results = _run(equation.params["jaxpr"], operands, postponed)
        elif equation.primitive.name in postponed:
            results = [Value(avals[0], varies, None, equation, operands)]
        else:
            arrays = _apply(equation, [operand.get() for operand in operands])
            results = [Value(a, varies, array) for a, array in zip(avals, arrays)]
        values.update(zip(equation.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]
