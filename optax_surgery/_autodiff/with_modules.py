"""Lets `feature_surgery` and `shared_mask` take NNX modules.

Each decorator leaves a call without such objects as it is. For any other, it hands on
pure functions in place of the user's.
"""

import functools
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from optax_surgery._autodiff.binding import Call
from optax_surgery._autodiff.differentiation import refill_functions, split_functions
from optax_surgery._autodiff.modules import Modules, has_objects
from optax_surgery._core import arguments
from optax_surgery._core.chunks import Function
from optax_surgery._core.paths import PyTree

Decorated = TypeVar("Decorated", bound=Function)


def for_features(factory: Decorated) -> Decorated:
    """For `feature_surgery`."""

    @functools.wraps(factory)
    def make(
        trunk: Function, heads: Any, *given: Any, has_aux: bool = False, **named: Any
    ) -> Any:
        plain = factory(trunk, heads, *given, has_aux=has_aux, **named)
        functions = split_functions("heads", heads)

        def init(params: PyTree, *args: Any) -> Any:
            if not has_objects((params, args)):
                return plain.init(params, *args)
            call = Call(params, args, {}, has_aux)
            first = call.bind(trunk, "trunk")
            return factory(first, heads, *given, has_aux=True, **named).init(
                call.params
            )

        def value_and_grad(params: PyTree, state: Any, *args: Any, **extra: Any) -> Any:
            if not has_objects((params, args)):
                return plain.value_and_grad(params, state, *args, **extra)
            call = Call(params, args, {}, has_aux)
            first = call.bind(trunk, "trunk")
            rest = call.in_turn(functions, call.look_ahead(first), name="heads")
            second = refill_functions(heads, rest)
            pure = factory(first, second, *given, has_aux=True, **named)
            (losses, (of_trunk, of_heads)), grads, state = pure.value_and_grad(
                call.params, state, **extra
            )
            each = [of_heads] if callable(heads) else arguments.in_task_order(of_heads)
            trunk_aux, *heads_aux = map(call.settle, [of_trunk, *each])
            aux = trunk_aux, refill_functions(heads, heads_aux)
            return ((losses, aux) if has_aux else losses), grads, state

        return plain._replace(init=init, value_and_grad=value_and_grad)

    return cast(Decorated, make)


def for_mask(find: Decorated) -> Decorated:
    """For `shared_mask`, which takes no step, so leaves the modules as they are."""

    @functools.wraps(find)
    def call(fun: Any, params: PyTree, *args: Any, has_aux: bool = False) -> PyTree:
        modules = Modules(params, args) if has_objects((params, args)) else None
        if modules is None or modules.are_plain:
            return find(fun, params, *args, has_aux=has_aux)

        def run(function: Function, params: PyTree, *args: Any) -> Any:
            values = {k: jax.tree.map(_concrete, x) for k, x in modules.values.items()}
            return modules.run(function, values, params, args, {})[0]

        pure = [functools.partial(run, x) for x in split_functions("fun", fun)]
        fun = refill_functions(fun, pure)
        return find(fun, modules.params, *modules.others, has_aux=has_aux)

    return cast(Decorated, call)


def _concrete(x: Any) -> Any:
    """Zeros for what `nnx.eval_shape` leaves in a module."""
    return jnp.zeros(x.shape, x.dtype) if type(x) is jax.ShapeDtypeStruct else x
