"""Lets the functions that differentiate take NNX modules, as `nnx.value_and_grad` does.

Each decorator leaves a call without such objects as it is. For any other, it makes the
user's functions pure, with the variables that they set as a second auxiliary value.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._autodiff import mapping
from optax_surgery._autodiff.modules import (
    Modules,
    Slot,
    Values,
    describe_variable,
    flat,
    has_objects,
    is_slot,
    nested,
)
from optax_surgery._core import meshes
from optax_surgery._core.boxes import loaded_nnx
from optax_surgery._core.numerics import per_row
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import inspection

Function = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Function)


def for_tasks(factory: Decorated) -> Decorated:
    """For `value_and_task_grads`."""

    def call(options: dict[str, Any], params: PyTree, args: Any, kwargs: Any) -> Any:
        modules = Modules(params, (args, kwargs))
        fun, has_aux = options["fun"], options["has_aux"]
        args, kwargs = modules.others
        pure = _in_turn(modules, fun, has_aux, {}, args, kwargs)
        differentiate = factory(**options | {"fun": pure, "has_aux": True})
        (losses, extras), grads = differentiate(modules.params, *args, **kwargs)
        aux = _settle(modules, fun, extras)
        return ((losses, aux) if has_aux else losses), grads

    return _around(factory, call)


def for_examples(skipped: int) -> Callable[[Decorated], Decorated]:
    """`skipped` arguments after `params`, such as `task_ids`, aren't the function's."""

    def call(
        factory: Function, options: dict[str, Any], params: PyTree, args: Any, kw: Any
    ) -> Any:
        modules = Modules(params, (args, kw))
        if modules.are_plain:
            return factory(**options)(modules.params, *args, **kw)
        args, kw = modules.others
        rows = _Rows(modules, args[skipped:], kw, options["in_axes"])
        pure = functools.partial(rows.run, options["fun"], options["has_aux"])
        changed = {"fun": pure, "has_aux": True, "in_axes": rows.in_axes}
        (losses, (aux, own)), *others = factory(**options | changed)(
            modules.params, *args[:skipped], *rows.args, **kw
        )
        rows.settle(*own)
        return ((losses, aux) if options["has_aux"] else losses), *others

    return lambda factory: _around(factory, functools.partial(call, factory))


def for_features(factory: Decorated) -> Decorated:
    """For `feature_surgery`."""

    @functools.wraps(factory)
    def make(*given: Any, **named: Any) -> Any:
        plain, options = factory(*given, **named), _options(factory, given, named)
        trunk, heads, has_aux = options["trunk"], options["heads"], options["has_aux"]

        def init(params: PyTree, *args: Any) -> Any:
            if not has_objects((params, args)):
                return plain.init(params, *args)
            modules = Modules(params, args)
            pure = {"trunk": _pure(modules, trunk, has_aux, {}), "has_aux": True}
            return factory(**options | pure).init(modules.params, *modules.others)

        def value_and_grad(params: PyTree, state: Any, *args: Any, **extra: Any) -> Any:
            if not has_objects((params, args)):
                return plain.value_and_grad(params, state, *args, **extra)
            modules = Modules(params, args)
            params, args = modules.params, modules.others
            first = _pure(modules, trunk, has_aux, {})
            features: Any = None
            values: Values = {}
            if not modules.are_plain:
                features, values = _look_ahead(modules, first, {}, args, {})
            second = _in_turn(modules, heads, has_aux, values, (features, *args), {})
            pure = {"trunk": first, "heads": second, "has_aux": True}
            (losses, extras), grads, state = factory(**options | pure).value_and_grad(
                params, state, *args, **extra
            )
            aux = tuple(_settle(modules, *x) for x in zip((trunk, heads), extras))
            return ((losses, aux) if has_aux else losses), grads, state

        return plain._replace(init=init, value_and_grad=value_and_grad)

    return cast(Decorated, make)


def for_mask(find: Decorated) -> Decorated:
    """For `shared_mask`, which takes no step, so leaves the modules as they are."""

    @functools.wraps(find)
    def call(fun: Any, params: PyTree, *args: Any, has_aux: bool = False) -> PyTree:
        modules = Modules(params, args) if has_objects((params, args)) else None
        if modules is None or modules.are_plain or not _are_functions(fun):
            return find(fun, params, *args, has_aux=has_aux)

        def pure(function: Function) -> Function:
            def run(params: PyTree, *args: Any) -> Any:
                values = {k: _concrete(x) for k, x in modules.values.items()}
                return modules.run(function, values, params, args, {})[0]

            return run

        functions, form = _functions(fun)
        fun = form.unflatten(map(pure, functions))
        return find(fun, modules.params, *modules.others, has_aux=has_aux)

    return cast(Decorated, call)


def _concrete(tree: PyTree) -> PyTree:
    """With zeros for what `nnx.eval_shape` leaves in a module."""
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if type(x) is jax.ShapeDtypeStruct else x,
        tree,
    )


def _around(factory: Decorated, with_objects: Function) -> Decorated:
    @functools.wraps(factory)
    def make(*given: Any, **named: Any) -> Function:
        plain = factory(*given, **named)

        @functools.wraps(plain)
        def call(params: PyTree, *args: Any, **kwargs: Any) -> Any:
            if not has_objects((params, args, kwargs)):
                return plain(params, *args, **kwargs)
            return with_objects(_options(factory, given, named), params, args, kwargs)

        return call

    return cast(Decorated, make)


def _options(factory: Function, given: Any, named: Any) -> dict[str, Any]:
    bound = inspect.signature(factory).bind(*given, **named)
    bound.apply_defaults()
    return dict(bound.arguments)


def _functions(fun: Any) -> tuple[list[Function], Any]:
    """One function or several, and the form in which they came."""
    return jax.tree.flatten(fun, is_leaf=lambda x: callable(x) or x is not fun)


def _are_functions(fun: Any) -> bool:
    return all(map(callable, _functions(fun)[0]))


def _beside(result: Any, has_aux: bool, extra: Any) -> Any:
    """`(value, (aux, extra))`. What is no pair is left for the factory to refuse."""
    if not has_aux:
        return result, (None, extra)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    return (result[0], (result[1], extra)) if is_pair else result


def _pure(modules: Modules, fun: Function, has_aux: bool, values: Values) -> Function:
    def pure(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        result, changes = modules.run(fun, values, params, args, kwargs)
        return _beside(result, has_aux, nested(changes))

    return pure


def _look_ahead(
    modules: Modules, pure: Function, values: Values, args: Any, kwargs: Any
) -> tuple[Any, Values]:
    """The value of `pure`, and the variables as it leaves them.

    Under `jit`, all of this pass is dropped but what the next function reads.
    """
    result = pure(modules.params, *args, **kwargs)
    if not isinstance(result, tuple) or len(result) != 2:
        return None, values  # the factory refuses it
    changes = flat(result[1][1])
    return result[0], values | {k: x for k, x in changes.items() if k in modules.values}


def _in_turn(
    modules: Modules, fun: Any, has_aux: bool, values: Values, args: Any, kwargs: Any
) -> Any:
    """Makes each function pure, on the variables as the one before it leaves them."""
    functions, form = _functions(fun)
    pure: list[Function] = []
    for function in functions:
        if pure and not modules.are_plain:
            _, values = _look_ahead(modules, pure[-1], values, args, kwargs)
        pure.append(_pure(modules, function, has_aux, values))
    return form.unflatten(pure)


def _settle(modules: Modules, fun: Any, extras: Any) -> Any:
    """Writes what the functions set, and returns their own auxiliary values."""
    form = _functions(fun)[1]
    aux, changes = zip(*form.flatten_up_to(extras))

    def is_stray(path: tuple[Any, ...], new: Any) -> bool:
        # `nnx.remat` hands back every parameter, which `shard_map` has had us vary.
        return modules.is_differentiated(path) and meshes.varying(
            *jax.tree.leaves(new)
        ) != meshes.varying(*jax.tree.leaves(modules.values[path]))

    for each in changes:
        modules.write({k: x for k, x in flat(each).items() if not is_stray(k, x)})
    return form.unflatten(aux)


class _Rows:
    """Modules under a function that sees one row at a time.

    A mapped object has a state for each row. Of one that all rows share, each stream
    is split among the rows, and anything else may change only if it does so alike for
    all.
    """

    def __init__(
        self, modules: Modules, args: tuple[Any, ...], kwargs: Any, in_axes: Any
    ) -> None:
        self._modules = modules
        filled = self._fill(args, lambda _: True)
        data, _ = mapping.split_arguments(filled, kwargs, in_axes)
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = jax.tree.broadcast(prefix, filled, is_leaf=lambda axis: axis is None)
        self._axes = {
            slot.number: mapped[0]
            for slot in filter(is_slot, jax.tree.leaves(axes, is_leaf=is_slot))
            if (mapped := jax.tree.leaves(slot))
        }
        self.args = _positions(data[0]), *self._fill(args, self._axes.__contains__)
        self.in_axes = (
            0,
            *(prefix if isinstance(prefix, tuple) else [prefix] * len(args)),
        )
        self._counts = [
            path
            for path, x in modules.values.items()
            if isinstance(x, loaded_nnx().RngCount)
            and _key_of(path) in modules.values
            and path[0] not in self._axes
        ]
        self._shared_changes: Callable[[], Values] | None = None

    def _fill(self, args: Any, is_wanted: Callable[[int], bool]) -> Any:
        def fill(x: Any) -> Any:
            if not is_slot(x) or not is_wanted(x.number):
                return x
            return Slot(x.number, self._modules.state_of(x.number))

        return jax.tree.map(fill, args, is_leaf=is_slot)

    def run(
        self, fun: Function, has_aux: bool, params: PyTree, /, *args: Any, **kwargs: Any
    ) -> Any:
        result, changes = self._run(fun, params, args, kwargs)
        if self._shared_changes is None:
            self._shared_changes = self._find_shared(fun, changes, params, args, kwargs)
        own = {path: x for path, x in changes.items() if path[0] in self._axes}
        return _beside(result, has_aux, (nested(own), jnp.array(True)))

    def _run(self, fun: Function, params: PyTree, args: Any, kwargs: Any) -> Any:
        values, streams = self._modules.values, {}
        for path in self._counts:
            key, count = values[_key_of(path)], values[path]
            own = _key_of_row(key.get_raw_value(), count.get_raw_value(), args[0])
            streams[_key_of(path)] = key.copy(own)
            streams[path] = jax.tree.map(jnp.zeros_like, count)
        return self._modules.run(fun, streams, params, args[1:], kwargs)

    def _find_shared(
        self, fun: Function, changes: Values, *arguments: Any
    ) -> Callable[[], Values]:
        """A function that gives the shared variables' new values, outside the rows."""
        values = self._modules.values
        drawn = [path for path in self._counts if path in changes]
        streams = {*self._counts, *map(_key_of, self._counts)}
        paths = [
            path
            for path in changes
            if path[0] not in self._axes
            and path not in streams
            and not self._modules.is_differentiated(path)
        ]

        def new_values(*arguments: Any) -> list[Any]:
            changes = self._run(fun, *arguments)[1]
            return [changes[path] for path in paths]

        # `nnx.scan` and `nnx.remat` set every variable, if only to what it was.
        parts = inspection.constant_parts(new_values, *arguments) if paths else []
        for path, part in zip(paths, parts):
            if part is None:
                raise ValueError(
                    f"fun sets the variable {describe_variable(path)} from one row's "
                    "arguments, but all rows share it. For BatchNorm, set "
                    "use_running_average=True, or use a LayerNorm. Return anything "
                    "else with has_aux=True, or take the whole batch at once with "
                    "value_and_task_grads."
                )

        def compute() -> Values:
            counts = {x: jax.tree.map(lambda n: n + 1, values[x]) for x in drawn}
            return counts | {x: part() for x, part in zip(paths, parts) if part}

        return compute

    def settle(self, own: PyTree, live: jax.Array) -> None:
        """`own` holds each row's new state. Padding, which isn't `live`, has none."""

        def stack(axis: int, new: jax.Array, old: jax.Array | None = None) -> jax.Array:
            if old is not None:
                new = jnp.where(per_row(live, new), new, jnp.moveaxis(old, axis, 0))
            return jnp.moveaxis(new, 0, axis)

        changes = self._shared_changes() if self._shared_changes else {}
        for path, new in flat(own).items():
            old = [self._modules.values[path]] if path in self._modules.values else []
            along = functools.partial(stack, self._axes[path[0]])
            changes[path] = jax.tree.map(along, new, *old)
        self._modules.write(changes)


def _key_of(count: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*count[:-1], "key")


def _key_of_row(key: jax.Array, count: jax.Array, position: jax.Array) -> jax.Array:
    """One draw, split among the rows. Stacked layers hold a stack of streams."""
    if key.ndim:
        return jax.vmap(_key_of_row, (0, 0, None))(key, count, position)
    return jax.random.fold_in(jax.random.fold_in(key, count), position)


def _positions(data: jax.Array) -> jax.Array:
    """Each row's place in the whole batch, divided over the devices as `data` is."""
    positions = jnp.arange(len(data), dtype=jnp.int32)
    if axes := meshes.varying(data):
        positions += len(data) * lax.axis_index(axes)
    return meshes.reshard(positions, meshes.spec(data)[:1], data)
