"""Differentiation that gives one gradient for each task or example."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, cast, overload

import jax
import jax.numpy as jnp

from optax_surgery._autodiff import factoring, mapping, passes, vmapping, with_modules
from optax_surgery._core import arguments, meshes
from optax_surgery._core.chunks import map_each
from optax_surgery._core.paths import PyTree, Vector, describe
from optax_surgery._jaxpr import layout

Function = Callable[..., Any]
Functions = Function | Sequence[Function] | Mapping[Any, Function]
Arguments = ParamSpec("Arguments")


@overload
def value_and_task_grads(
    fun: Callable[Arguments, Any],
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    lazy: bool = False,
) -> Callable[Arguments, tuple[Any, PyTree]]: ...


@overload
def value_and_task_grads(
    fun: Sequence[Callable[Arguments, Any]] | Mapping[Any, Callable[Arguments, Any]],
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    lazy: bool = False,
) -> Callable[Arguments, tuple[Any, PyTree]]: ...


@with_modules.for_tasks
def value_and_task_grads(
    fun: Functions,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    lazy: bool = False,
) -> Function:
    """Like `jax.value_and_grad` for several losses, with a gradient for each.

    Args:
      fun: `fun(params, *args)` returns an array of losses, or any tree of them. Each
        entry is a task, in JAX's order. That takes one forward pass and a vmapped
        backward pass. Or a sequence or dict of scalar functions, differentiated one by
        one: cheaper where each task has its own batch, and one task's NaN stays in its
        own row.
      has_aux: `fun` returns `(losses, aux)`, and `f` returns `((losses, aux), grads)`.
        Of several functions, each returns `(loss, aux)`, and `aux` has their form.
      chunk_size: How many backward passes to run at once. 1 uses no `vmap`, and with
        `lazy`, sketches, norms and `inner` then hold one row at a time.
      lazy: Run only the forward pass, and leave the backward pass to whatever reads
        `grads`. Only this library's functions can, inside the same `jit`.

    Returns:
      `f(params, *args) -> (losses, grads)`. `losses` has the form that `fun` gave it,
      and `grads` is a tree like `params` whose leaves are `[tasks, *param.shape]`.

    Examples:
      >>> losses = lambda w, x: {"fit": (w @ x - 1) ** 2, "size": w @ w}
      >>> f = surgery.value_and_task_grads(losses)
      >>> values, grads = f(jnp.ones(2), jnp.array([2.0, 0.0]))
      >>> grads.tolist()
      [[4.0, 0.0], [2.0, 2.0]]
    """
    check_chunk_size(chunk_size)
    functions = None if callable(fun) else split_functions("fun", fun)

    def together(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        losses_of = with_aux(lambda p: fun(p, *args, **kwargs), has_aux)  # type: ignore[operator]
        varied = vary_with_losses(params, losses_of)
        losses, pullback, aux = jax.vjp(losses_of, varied, has_aux=True)
        if lazy:
            check_differentiable(params)
            grads = passes.of_tasks(varied, losses, pullback, chunk_size).as_grads(
                params
            )
        else:
            _, (grads,) = layout.in_order(
                lambda: (
                    None,
                    mapping.pull_back_each(
                        pullback,
                        losses,
                        chunk_size,
                        may_unroll=not meshes.any_mesh(varied),
                    ),
                ),
                varied,
            )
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

    def lazily(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        def bind(function: Function) -> Function:
            return with_aux(lambda p: function(p, *args, **kwargs), has_aux)

        bound = list(map(bind, functions or ()))
        varied = vary_with_losses(params, lambda p: ([f(p)[0] for f in bound], None))
        check_differentiable(params)
        values, pullbacks, extras = zip(
            *(jax.vjp(scalar_loss(f), varied, has_aux=True) for f in bound)
        )
        losses, aux = refill_functions(fun, values), refill_functions(fun, extras)
        grads = passes.of_functions(varied, values, pullbacks, chunk_size).as_grads(
            params
        )
        return ((losses, aux) if has_aux else losses), grads

    return together if functions is None else lazily if lazy else one_by_one


@with_modules.for_examples(skipped=0)
def value_and_example_grads(
    fun: Callable[Arguments, Any],
    *,
    has_aux: bool = False,
    in_axes: Any = 0,
    chunk_size: int | None = None,
    factored: bool = False,
    lazy: bool = False,
) -> Callable[Arguments, tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, with a gradient for each example of a batch.

    Args:
      fun: `fun(params, *args)` sees one row's data and returns a scalar. A row may be
        one task's whole batch.
      has_aux: `fun` returns `(loss, aux)`, and `f` returns `((losses, aux), grads)`.
      in_axes: As for `jax.vmap`, for the positional arguments after `params`. Keyword
        arguments are mapped along axis 0, except for numbers and other non-arrays. A
        key is mapped, so pass one for each row.
      chunk_size: As for `value_and_task_grads`. With 1, `fun` is never under `vmap`, so
        it may be a trainer's own loss on a whole batch.
      factored: Hold the gradients of dense layers and embeddings as factors wherever
        that is cheaper. Only this library's functions can read such a leaf;
        `is_factored` shows which they are.
      lazy: As for `value_and_task_grads`. It suits deep models and long sequences,
        where `factored` suits MLPs.

    Returns:
      `f(params, *args) -> (losses, grads)`. `losses` is `[rows]`, and `grads` is a tree
      like `params` whose leaves are `[rows, *param.shape]`.

    Examples:
      >>> f = surgery.value_and_example_grads(lambda w, x, y: (w @ x - y) ** 2)
      >>> losses, grads = f(jnp.ones(2), jnp.eye(2), jnp.array([0.0, 3.0]))
      >>> losses.tolist(), (grads + 0).tolist()
      ([1.0, 4.0], [[2.0, 0.0], [0.0, -4.0]])
    """
    check_options(fun, chunk_size)
    if lazy and factored:
        raise ValueError(
            "lazy and factored are two ways to hold the rows: choose one. Use lazy for "
            "deep models and long sequences, and factored for MLPs."
        )

    def differentiate(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        data, loss_of = by_row(fun, has_aux, args, kwargs, in_axes)
        if not len(data[0]):  # no row to trace with, and none to save memory on
            of_none = jax.vmap(jax.value_and_grad(loss_of, has_aux=True), (None, 0))
            value, grads = of_none(params, data)
            return (value if has_aux else value[0]), grads
        if lazy:
            check_differentiable(params)
        with taking_rows(loss_of, params, data, chunk_size) as size:
            take = _lazy_rows if lazy else _factored_rows if factored else _dense_rows
            value, grads = take(loss_of, params, data, size)
        return (value if has_aux else value[0]), grads

    return cast(Any, differentiate)


def _lazy_rows(
    loss_of: passes.RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> Any:
    varied = _vary_with_rows(loss_of, params, data)
    value, backward = passes.of_examples(scalar_loss(loss_of), varied, data, chunk_size)
    return value, backward.as_grads(params)


def _factored_rows(
    loss_of: passes.RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> Any:
    params = _vary_with_rows(loss_of, mapping.free_row_axes(params, data[0]), data)
    value_and_grad = jax.value_and_grad(loss_of, has_aux=True)
    return factoring.map_grads(value_and_grad, params, data, chunk_size)


def _dense_rows(
    loss_of: passes.RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> Any:
    params = _vary_with_rows(loss_of, mapping.free_row_axes(params, data[0]), data)
    of_row = functools.partial(jax.value_and_grad(loss_of, has_aux=True), params)
    return layout.in_order(lambda: map_each(of_row, data, chunk_size), (params, data))


def _vary_with_rows(loss_of: passes.RowLoss, params: PyTree, data: Vector) -> PyTree:
    return vary_with_losses(params, lambda p: loss_of(p, mapping.first_row(data)))


@contextlib.contextmanager
def taking_rows(
    loss_of: passes.RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> Iterator[int | None]:
    """Gives the chunk size to use, and explains a failure of `vmap`."""

    def first_loss(params: PyTree = params) -> Any:
        return loss_of(params, mapping.first_row(data))[0]

    size = vmapping.chunk_size_for(first_loss, chunk_size=chunk_size, is_example=True)
    with vmapping.blamed(lambda: jax.grad(first_loss)(params), size):
        yield size


def check_options(fun: Function, chunk_size: int | None) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be a function of (params, *args), got {fun!r}.")
    check_chunk_size(chunk_size)


def check_differentiable(params: PyTree) -> None:
    """`jax.grad` checks this, and the parts that it is made of don't."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"params must be floating-point arrays, but {describe(path)} is "
                f"{jnp.result_type(leaf)}. Convert it, or pass it as another argument."
            )


def scalar_loss(loss_of: Function) -> Function:
    def checked(*args: Any) -> Any:
        loss, aux = loss_of(*args)
        is_array = jax.tree_util.all_leaves([loss])
        if not is_array or jnp.ndim(loss) or jnp.result_type(loss).kind in "biuc":
            raise TypeError(
                "fun must return one real scalar, got "
                f"{jax.tree.map(jax.typeof, loss)}. Take the mean, and set "
                "has_aux=True if anything else is returned."
            )
        return jnp.asarray(loss), aux

    return checked


def by_row(
    fun: Function,
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    in_axes: Any,
) -> tuple[list[jax.Array], passes.RowLoss]:
    """The mapped arrays, rows first, and `loss_of(params, row) -> (loss, aux)`."""
    data, with_row = mapping.split_arguments(args, kwargs, in_axes)

    def loss_of(params: PyTree, row: list[jax.Array]) -> Any:
        args, kwargs = with_row(row)
        bound = functools.partial(fun, **kwargs)
        return with_aux(bound, has_aux)(_reboxed(params), *args)

    return data, loss_of


def _reboxed(params: PyTree) -> PyTree:
    """NNX's transforms refuse a variable that was made outside the current trace."""
    return jax.tree.map(lambda x: x, params)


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
    listed = arguments.in_task_order(functions)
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


def vary_with_losses(params: PyTree, losses_of: Function) -> PyTree:
    """In `shard_map`, stops JAX from summing the gradients of each device's losses."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return params
    losses = jax.eval_shape(lambda: losses_of(_reboxed(params))[0])
    axes = meshes.varying(*jax.tree.leaves(losses))
    return jax.tree.map(lambda param: meshes.vary(param, axes), params)


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None:
        arguments.integer("chunk_size", chunk_size)
