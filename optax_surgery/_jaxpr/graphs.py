"""Traces a function into a graph of values, each computed only when it is asked for.

This and `inspection.py` are the only files that read jaxprs.
"""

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

CHECKPOINT = "remat2"
COPIES = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pvary",
    "reshard",
    "sharding_constraint",
)


@dataclasses.dataclass(eq=False)
class Value:
    """A variable's array, or the step that will give it.

    `per_row` says whether it depends on the arguments of the traced function.
    """

    aval: Any
    per_row: bool
    array: Any = None
    step: "Step | None" = None

    @property
    def operation(self) -> str | None:
        return self.step.name if self.step else None

    def get(self) -> Any:
        compute([self])
        return self.array


@dataclasses.dataclass(eq=False)
class Step:
    """An equation. `position` is its place in the program."""

    position: int
    primitive: core.Primitive
    options: dict[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    has_effects: bool = False
    has_run: bool = False
    context: Callable[[], Any] = contextlib.nullcontext

    @property
    def name(self) -> str:
        return self.primitive.name

    def apply(self, arrays: Sequence[Any], **changes: Any) -> list[Any]:
        options = self.primitive.get_bind_params(self.options | changes)
        with self.context():
            result = self.primitive.bind(*arrays, **options)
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
    """`outputs` is the function's result, with a `Value` for each array."""

    steps: list[Step]
    outputs: PyTree

    def run_effects(self) -> None:
        for step in self.steps:
            if step.has_effects:
                step.run()


def trace(
    fn: Callable[..., PyTree],
    *arrays: Any,
    opened: Container[str] = ("jit", CHECKPOINT),
) -> Graph:
    """The steps of the `opened` calls stand in place of the calls."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    inputs = [Value(jax.typeof(x), True, x) for x in arrays]
    steps: list[Step] = []
    outputs = _inline(jaxpr, inputs, steps, opened)
    return Graph(steps, refill(shapes, outputs))


def compute(values: Iterable[Value]) -> None:
    """Runs the steps that `values` still need, in the program's order."""
    needed, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.array is None and value.step and value.step not in needed:
            needed.add(value.step)
            pending += value.step.inputs
    for step in sorted(needed, key=lambda step: step.position):
        step.fill(step.apply([x.array for x in step.inputs]))


def is_zeros(value: Value) -> bool:
    while value.step and value.step.name in COPIES:
        value = value.step.inputs[0]
    known = value.array is not None and not isinstance(value.array, jax.core.Tracer)
    return known and value.aval.ndim == 0 and float(value.array) == 0


def read_scan(step: Step) -> Scan:
    # JAX versions record the split in different ways, but all show it in the ranks.
    body, inputs, outputs = step.options["jaxpr"], step.inputs, step.outputs
    carried = sum(x.aval.ndim == a.ndim for x, a in zip(outputs, body.out_avals))
    whole = sum(x.aval.ndim == a.ndim for x, a in zip(inputs, body.in_avals))
    return Scan(
        inputs[: whole - carried],
        inputs[whole - carried : whole],
        inputs[whole:],
        outputs[carried:],
        core.jaxpr_as_fun(body),
    )


def replay(
    fn: Callable[..., PyTree],
    *args: PyTree,
    saved: Sequence[tuple[Any, jax.Array]] = (),
    shared: Sequence[Any] = (),
) -> Callable[..., PyTree]:
    """`fn` as it traces here and now, for arguments of the types of `args`.

    Each call gets its own copies of the refs that `fn` uses, except the `shared` ones.
    A copy starts from the last value that `saved` pairs with its ref, or else from the
    present one.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    copied = {id(x) for x in closed.consts if is_ref(x)} - set(map(id, shared))
    starts = {id(x): x[...] for x in closed.consts if id(x) in copied}
    starts |= {id(ref): value for ref, value in saved if id(ref) in copied}

    def run(*args: PyTree) -> PyTree:
        constants = [
            jax.new_ref(starts[id(x)]) if id(x) in starts else x for x in closed.consts
        ]
        results = jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(args))
        return refill(shapes, results)

    return run


def is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


class Detached(NamedTuple):
    """A function that holds no tracers, `run(leaves, others)`, and its types."""

    run: Callable[[list[Any], list[Any]], PyTree]
    leaves: list[jax.ShapeDtypeStruct]
    others: list[jax.ShapeDtypeStruct]
    given_others: list[Any]
    outputs: PyTree
    is_pure: bool


def detach(
    fn: Callable[[list[Any]], PyTree], leaves: list[Any], data: list[Any]
) -> Detached:
    """`others` are the arrays in `fn` that are traced, or typed as one of `data`."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(leaves)
    given = {jax.typeof(x).str_short() for x in data}
    is_other = [
        isinstance(x, jax.core.Tracer) or jax.typeof(x).str_short() in given
        for x in closed.consts
    ]

    def run(leaves: list[Any], others: list[Any]) -> PyTree:
        fresh = iter(others)
        constants = [
            next(fresh) if flag else x for x, flag in zip(closed.consts, is_other)
        ]
        return refill(shapes, jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves))

    def type_of(variable: Any) -> jax.ShapeDtypeStruct:
        aval = variable.aval
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    others = itertools.compress(closed.jaxpr.constvars, is_other)
    is_pure = not closed.effects and not jax.sharding.get_abstract_mesh().manual_axes
    return Detached(
        run,
        list(map(type_of, closed.jaxpr.invars)),
        list(map(type_of, others)),
        list(itertools.compress(closed.consts, is_other)),
        shapes,
        is_pure,
    )


def _inline(
    closed: Any, inputs: Sequence[Value], steps: list[Step], opened: Container[str]
) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, inputs))
    for variable, constant in zip(jaxpr.constvars, constants):
        values[variable] = Value(variable.aval, False, constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, False, atom.val)
        return values[atom]

    for equation in jaxpr.eqns:
        operands, options = list(map(read, equation.invars)), equation.params
        if equation.primitive.name in opened and not _places_arrays(options):
            if options.get("differentiated"):
                operands = _behind_barrier(operands, options["prevent_cse"], steps)
            results = _inline(options["jaxpr"], operands, steps, opened)
        else:
            step = Step(len(steps), equation.primitive, dict(options), operands)
            step.has_effects = bool(equation.effects)
            step.context = functools.partial(_as_traced, equation)
            varies = any(x.per_row for x in operands)
            results = [Value(x.aval, varies, None, step) for x in equation.outvars]
            step.outputs = results
            steps.append(step)
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))


def _places_arrays(options: dict[str, Any]) -> bool:
    given = (*options.get("in_shardings", ()), *options.get("out_shardings", ()))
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
    values: list[Value], flags: bool | Sequence[bool], steps: list[Step]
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
        step = Step(len(steps), lax.optimization_barrier_p, {}, held)
        step.outputs = [Value(x.aval, x.per_row, None, step) for x in held]
        steps.append(step)
        released |= zip(held, step.outputs)
    return [released.get(value, value) for value in values]
