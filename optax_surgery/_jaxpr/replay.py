"""Traces a function now, to run it later or on other arrays."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from optax_surgery._core.paths import PyTree, refill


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
        refs = {key: jax.new_ref(start) for key, start in starts.items()}
        constants = [refs.get(id(x), x) for x in closed.consts]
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
        pairs = zip(closed.consts, is_other)
        constants = [next(fresh) if flag else x for x, flag in pairs]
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


def run_now(fn: Callable[..., Any], *args: Any) -> Any:
    """Compiled ahead of time, it runs even if the caller is being traced."""
    with jax.debug_nans(False), jax.debug_infs(False):
        return jax.device_get(jax.jit(fn).lower(*args).compile()(*args))
