"""Differentiation that gives one gradient for each task or example."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery import _arguments, _mesh
from optax_surgery._paths import PyTree, refill
from optax_surgery._stacked import find_factors

Function = Callable[..., Any]
Functions = Function | Sequence[Function] | Mapping[Any, Function]


def value_and_task_grads(
    fun: Functions, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """Makes `f(params, *args) -> (losses, grads)`, with a row for each task.

    Args:
      fun: `fun(params, *args)` returns a `[tasks]` array, or a tuple, list or dict of
        scalars. That takes one forward pass and a vmapped backward pass. Or a sequence
        or dict of scalar functions, differentiated one by one: cheaper where each task
        has its own batch, and one task's NaN stays in its own row.
      has_aux: `fun` returns `(losses, aux)`, and `f` returns `((losses, aux), grads)`.
        Of several functions, each returns `(loss, aux)`, and `aux` has their form.
      chunk_size: How many backward passes to run at once. 1 uses no `vmap`.

    Examples:
      >>> losses = lambda w, x: {"fit": (w @ x - 1) ** 2, "size": w @ w}
      >>> f = surgery.value_and_task_grads(losses)
      >>> values, grads = f(jnp.ones(2), jnp.array([2.0, 0.0]))
      >>> grads.tolist()
      [[4.0, 0.0], [2.0, 2.0]]
    """
    _check_chunk_size(chunk_size)
    functions = None if callable(fun) else split_functions("fun", fun)

    def together(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        losses_of = with_aux(lambda p: fun(p, *args, **kwargs), has_aux)  # type: ignore[operator]
        params = vary_with_losses(params, losses_of)
        losses, pullback, aux = jax.vjp(losses_of, params, has_aux=True)
        (grads,) = pull_back_each(pullback, losses, chunk_size)
        return ((losses, aux) if has_aux else losses), grads

    def one_by_one(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        def differentiate(function: Function) -> Any:
            loss_of = with_aux(lambda p: function(p, *args, **kwargs), has_aux)
            varied = vary_with_losses(params, loss_of)
            return jax.value_and_grad(loss_of, has_aux=True)(varied)

        values, rows = zip(*map(differentiate, functions or ()))
        losses, aux = (refill_functions(fun, parts) for parts in zip(*values))
        grads = jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)
        return ((losses, aux) if has_aux else losses), grads

    return together if functions is None else one_by_one


def value_and_example_grads(
    fun: Function,
    *,
    has_aux: bool = False,
    in_axes: Any = 0,
    chunk_size: int | None = None,
    factored: bool = False,
) -> Function:
    """Makes `f(params, *args) -> (losses, grads)`, with a row for each example.

    Args:
      fun: `fun(params, *args)` sees one row's data and returns a scalar. A row may be
        one task's whole batch.
      has_aux: `fun` returns `(loss, aux)`, and `f` returns `((losses, aux), grads)`.
      in_axes: As for `jax.vmap`, for the arguments after `params`.
      chunk_size: How many rows to run at once. 1 uses no `vmap`.
      factored: Hold the gradients of dense layers and embeddings as factors wherever
        that is cheaper. Only this library's functions can read such a leaf;
        `is_factored` shows which they are.

    Examples:
      >>> f = surgery.value_and_example_grads(lambda w, x, y: (w @ x - y) ** 2)
      >>> losses, grads = f(jnp.ones(2), jnp.eye(2), jnp.array([0.0, 3.0]))
      >>> losses.tolist(), (grads + 0).tolist()
      ([1.0, 4.0], [[2.0, 0.0], [0.0, -4.0]])
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function of (params, *args), got {fun!r}.")
    _check_chunk_size(chunk_size)

    def differentiate(params: PyTree, *args: Any) -> Any:
        data, with_row = _split_arguments(args, in_axes)

        def loss_of(params: PyTree, row: list[jax.Array]) -> Any:
            return with_aux(fun, has_aux)(params, *with_row(row))

        params = _free_row_axes(params, data[0])
        params = vary_with_losses(params, lambda p: loss_of(p, [x[0] for x in data]))
        value_and_grad = jax.value_and_grad(loss_of, has_aux=True)
        over_rows = functools.partial(_map_rows, chunk_size=chunk_size)
        if factored:
            value, grads = find_factors.map_grads(
                value_and_grad, params, data, over_rows
            )
        else:
            (value, grads), _ = over_rows(
                lambda row: (value_and_grad(params, row), None), data
            )
        return (value if has_aux else value[0]), grads

    return differentiate


def with_aux(fun: Function, has_aux: bool, name: str = "fun") -> Function:
    """Makes `fun` return `(value, aux)` in either case."""

    def wrapped(*args: Any) -> tuple[Any, Any]:
        result = fun(*args)
        if not has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"With has_aux=True, {name} must return a pair (value, aux), got "
                f"{jax.tree.structure(result)}."
            )
        return result[0], result[1]

    return wrapped


def split_functions(name: str, functions: Any) -> list[Function]:
    listed = _arguments.in_task_order(functions)
    if not (isinstance(listed, Sequence) and listed and all(map(callable, listed))):
        raise TypeError(
            f"{name} must be a function, or a non-empty sequence or dict of functions, "
            f"got {functions!r}."
        )
    return list(listed)


def refill_functions(functions: Any, values: Sequence[Any]) -> Any:
    """`values` in the form in which the functions came."""
    structure = jax.tree.structure(functions, is_leaf=lambda x: x is not functions)
    return jax.tree.unflatten(structure, values)


def count_tasks(losses: Any) -> int:
    shapes = [jnp.shape(loss) for loss in jax.tree.leaves(losses)]
    if isinstance(losses, jax.Array):
        if losses.ndim == 1 and len(losses):
            return len(losses)
    elif shapes and not any(shapes) and not hasattr(losses, "dtype"):
        return len(shapes)
    rule = "The losses must be a [tasks] array, or a tuple, list or dict of scalars"
    if shapes == [()]:
        raise ValueError(f"{rule}, got one scalar. Return each loss, not their sum.")
    raise ValueError(
        f"{rule}, got {jax.tree.map(jnp.shape, losses)} as their shapes. Reduce each "
        "task's loss to a scalar, and set has_aux=True if anything else is returned."
    )


def cotangent(losses: Any, weights: jax.Array) -> Any:
    """A cotangent for `losses` that gives each task its weight."""
    leaves = jax.tree.leaves(losses)
    parts = [weights] if isinstance(losses, jax.Array) else list(weights)
    parts = [
        _mesh.place_like(part.astype(jnp.result_type(loss)), loss)
        for part, loss in zip(parts, leaves)
    ]
    return refill(losses, parts)


def pull_back_each(pullback: Function, losses: Any, chunk_size: int | None) -> Any:
    basis = jnp.eye(count_tasks(losses))
    return _map_rows(
        lambda row: (pullback(cotangent(losses, row)), None), basis, chunk_size
    )[0]


def vary_with_losses(params: PyTree, losses_of: Function) -> PyTree:
    """In `shard_map`, stops JAX from summing the gradients of each device's losses."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return params
    losses = jax.eval_shape(lambda: losses_of(params)[0])
    axes = _mesh.varying(*jax.tree.leaves(losses))
    return jax.tree.map(lambda param: _mesh.vary(param, axes), params)


def _free_row_axes(params: PyTree, data: jax.Array) -> PyTree:
    """An Explicit axis can't divide both a gradient's rows and another dimension."""
    row_axes = _mesh.spec(data)[0]
    if not row_axes:
        return params

    def free(param: jax.Array) -> jax.Array:
        spec = [
            tuple(a for a in axes if a not in row_axes) for axes in _mesh.spec(param)
        ]
        return _mesh.reshard(param, spec)

    return jax.tree.map(free, params)


def _check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None:
        _arguments.integer("chunk_size", chunk_size)


def _map_rows(fn: Function, rows: PyTree, chunk_size: int | None) -> Any:
    """Maps `fn(row) -> (stacked, common)`, where `common` is the same for all rows."""
    if chunk_size is None:
        return jax.vmap(fn, out_axes=(0, None))(rows)
    rows = jax.tree.map(lambda x: _mesh.gather_rows(x, ()), rows)
    count = len(jax.tree.leaves(rows)[0])
    if not _arguments.is_traced(jnp.arange(count)):
        return _map_eagerly(fn, rows, count, chunk_size)
    batch_size = None if chunk_size == 1 else chunk_size
    has_common = False

    def stacked_only(row: PyTree) -> PyTree:
        nonlocal has_common
        stacked, common = fn(row)
        has_common = bool(jax.tree.leaves(common))
        return stacked

    stacked = lax.map(stacked_only, rows, batch_size=batch_size)
    return stacked, fn(jax.tree.map(lambda x: x[0], rows))[1] if has_common else None


def _map_eagerly(fn: Function, rows: PyTree, count: int, chunk_size: int) -> Any:
    """Outside `jit`, `lax.map` would compile `fn` again at every call."""

    def run_chunk(start: int) -> Any:
        if chunk_size > 1:
            chunk = jax.tree.map(lambda x: x[start : start + chunk_size], rows)
            return _map_rows(fn, chunk, None)
        stacked, common = fn(jax.tree.map(lambda x: x[start], rows))
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), stacked), common

    chunks, common = zip(*map(run_chunk, range(0, count, chunk_size)))
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *chunks), common[0]


def _split_arguments(
    args: tuple[Any, ...], in_axes: Any
) -> tuple[list[jax.Array], Function]:
    """Returns the mapped arrays, rows first, and a function from a row to `args`."""
    leaves = jax.tree.leaves(args)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        whole = jax.tree.broadcast(prefix, args, is_leaf=lambda axis: axis is None)
        axes = jax.tree.structure(args).flatten_up_to(whole)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(
            f"in_axes must be an int, or have an entry for each of the {len(args)} "
            f"arguments after params, got {in_axes!r}."
        ) from error
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    shapes = [jnp.shape(leaves[i]) for i in mapped]
    sizes = {
        shape[axes[i]] if -len(shape) <= axes[i] < len(shape) else None
        for i, shape in zip(mapped, shapes)
    }
    if len(sizes) != 1 or None in sizes:
        raise ValueError(
            "The mapped arguments must have one number of rows, but their shapes are "
            f"{shapes} with in_axes={in_axes!r}. Map at least one argument, and give "
            "None in in_axes for each that all rows share."
        )

    def with_row(row: list[jax.Array]) -> tuple[Any, ...]:
        values = dict(zip(mapped, row))
        return refill(args, [values.get(i, x) for i, x in enumerate(leaves)])

    return [jnp.moveaxis(leaves[i], axes[i], 0) for i in mapped], with_row
