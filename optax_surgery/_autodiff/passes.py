"""Makes lazy rows: runs the forward pass now, and leaves the backward passes for later.

Each `of_*` function returns the losses, with their auxiliary values, and a `Backward`.
That holds three ways to go back: `weighted` gives a weighted sum of the rows, `terms`
gives all of them, and `row` gives one. An aggregator runs whichever it needs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._autodiff import by_task, later, mapping
from optax_surgery._autodiff.binding import Examples
from optax_surgery._core import arguments, meshes
from optax_surgery._core.chunks import Function, map_each
from optax_surgery._core.numerics import as_multiplier, real_dtype, widen
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._jaxpr import inspection
from optax_surgery._rows.lazy.leaf import Backward
from optax_surgery._rows.lazy.weight_range import WeightRange


def of_tasks(
    losses_of: Function, params: PyTree, chunk_size: int | None
) -> tuple[Any, Backward, later.Saved]:
    """For one function that gives every loss. Also returns the refs that it saved."""
    losses, pullback, extras = jax.vjp(losses_of, params, has_aux=True)
    count, back = mapping.count_tasks(losses), later.keep(pullback, losses)

    def weighted(weights: jax.Array, _: Any) -> Vector:
        return jax.tree.leaves(back.ordinary(mapping.cotangent(losses, weights)))

    def terms() -> Vector:
        rows = mapping.pull_back_each(back.measuring, losses, chunk_size)
        return jax.tree.leaves(rows)

    def row(index: jax.Array) -> Vector:
        weights = jax.nn.one_hot(index, count)
        return jax.tree.leaves(back.measuring(mapping.cotangent(losses, weights)))

    backward = Backward(
        count,
        jax.tree.leaves(params),
        weighted,
        terms,
        in_chunks=chunk_size is not None,
        weight_range=back.weight_range,
        loss_axes=meshes.varying(*jax.tree.leaves(losses)),
        row=row if chunk_size == 1 else None,
    )
    return (losses, extras), backward, back.saved


def of_functions(
    functions: list[Function], params: PyTree, chunk_size: int | None
) -> tuple[Any, Backward]:
    """For a function for each task. It returns a `(loss, extras)` for each."""
    forward = [jax.vjp(f, params, has_aux=True) for f in functions]
    losses, pullbacks, extras = zip(*forward)
    backs, tasks = list(map(later.keep, pullbacks, losses)), range(len(losses))

    def weighted(weights: jax.Array, mask: jax.Array | None) -> Vector:
        def term(i: int) -> Vector:
            # A tiny weight would underflow inside the pass. So it goes in scaled up,
            # and the gradient is scaled back down.
            multiplier = backs[i].weight_range.multiplier(weights[i])
            weight = (weights[i] * multiplier).astype(losses[i].dtype)
            row = backs[i].ordinary(meshes.place_like(weight, losses[i]))
            wide = map(widen, jax.tree.leaves(row))
            parts = [x * as_multiplier(1 / multiplier, x.dtype) for x in wide]
            return parts if mask is None else [jnp.where(mask[i], x, 0) for x in parts]

        return [functools.reduce(jnp.add, parts) for parts in zip(*map(term, tasks))]

    def row_of(i: int) -> Vector:
        return jax.tree.leaves(backs[i].measuring(jnp.ones_like(losses[i])))

    def terms() -> Vector:
        return list(map(jnp.stack, zip(*map(row_of, tasks))))

    def row(index: jax.Array) -> Vector:
        if not arguments.is_traced(index):
            return row_of(int(index))
        return lax.switch(index, [functools.partial(row_of, i) for i in tasks])

    return list(zip(losses, extras)), Backward(
        len(losses),
        jax.tree.leaves(params),
        weighted,
        terms,
        row=row if chunk_size == 1 else None,
        weight_range=WeightRange.of([real_dtype(jax.tree.leaves(params))]),
        loss_axes=meshes.varying(*losses),
    )


def of_examples(examples: Examples, chunk_size: int | None) -> tuple[Any, Backward]:
    """A row for each example."""
    if chunk_size is None and _can_share_forward_pass(examples):
        return _with_one_forward_pass(examples)
    params, data = examples.params, examples.data
    value, backward, saved = _forward(examples, chunk_size)
    # The rows need a second forward pass. If XLA were free to run it before the first,
    # it would copy donated parameters. Multiplying by these ones fixes the order.
    ones = 1 + 0 * jnp.isnan(value[0]).astype(value[0].dtype)
    scaled = examples.scaled_loss, params, [*data, ones]
    rows = functools.partial(mapping.example_grads, *scaled, chunk_size)
    row = functools.partial(mapping.example_grad, examples.loss, params, data)
    terms = later.fixed(rows, saved)
    one = later.fixed(row, saved, jnp.zeros((), int)) if chunk_size == 1 else None
    return value, dataclasses.replace(backward, terms=terms, row=one, by_example=True)


def of_mixed(
    examples: Examples, tasks: by_task.Assignment, chunk_size: int | None
) -> tuple[Any, Backward]:
    """A row for each task, though `weighted` takes a weight for each example."""
    first, count = examples.data[0], tasks.num_tasks
    are_few = chunk_size is None and by_task.block_size(first, count) == 1
    # Sorting the examples by task saves work, unless a random draw depends on an
    # example's position: its gradient and its loss would see different dropout masks.
    if are_few or inspection.contents(examples.first_loss).draws_by_position:
        value, backward = of_examples(examples, chunk_size)
        return value, dataclasses.replace(backward, to_rows=tasks.to_rows, row=None)
    value, backward, saved = _forward(examples, chunk_size)
    make = functools.partial(dataclasses.replace, backward, count=count)
    if chunk_size is None:
        terms, blocks = by_task.by_blocks(examples, examples.data, tasks)
        return value, make(terms=later.fixed(terms, saved), to_rows=blocks.to_rows)
    rows = functools.partial(by_task.by_chunks, examples, tasks, chunk_size)
    row = functools.partial(by_task.one_row, examples, tasks)
    # Outside `jit`, the loop in `one_row` would be compiled at every call.
    by_row = chunk_size == 1 and arguments.is_tracing()
    one = later.fixed(row, saved, jnp.zeros((), int)) if by_row else None
    return value, make(terms=later.fixed(rows, saved), row=one)


def _forward(
    examples: Examples, chunk_size: int | None
) -> tuple[Any, Backward, later.Saved]:
    """Treats each example as a task. Also returns the refs' values from before."""

    def losses_of(params: PyTree) -> Any:
        of_row = functools.partial(examples.loss_and_extras, params)
        return map_each(of_row, examples.data, chunk_size)

    before = later.save_refs(examples.first_loss)
    value, backward, saved = of_tasks(losses_of, examples.params, chunk_size)
    return value, backward, [*saved, *before]


def _can_share_forward_pass(examples: Examples) -> bool:
    # On Explicit axes, the sum's pass and the rows' need different shardings.
    arrays = jax.tree.leaves((examples.params, examples.data))
    is_explicit = any(meshes.mesh_of(x).explicit_axes for x in arrays)
    if is_explicit or not arguments.is_tracing():
        return False
    return inspection.contents(examples.first_loss).transposes_late


def _with_one_forward_pass(examples: Examples) -> tuple[Any, Backward]:
    """Linearizes each example's loss once, for both the weighted sum and the rows.

    A backward pass is the transpose of the linearized loss. Transposing all examples'
    together gives the weighted sum, and transposing one gives its row. The arrays saved
    for that are split into each example's `own`, such as activations, and the `common`
    ones, such as weights, so that those aren't copied for every example.
    """
    params = examples.params
    structure: Any = None

    def linearize(row: Vector) -> Any:
        nonlocal structure
        loss, linear, extras = jax.linearize(
            lambda p: examples.loss_and_extras(p, row), params, has_aux=True
        )
        residuals, structure = jax.tree.flatten(linear)
        mapped = _is_mapped(residuals)
        own = [x if flag else None for x, flag in zip(residuals, mapped)]
        common = [None if flag else x for x, flag in zip(residuals, mapped)]
        return ((loss, extras), own), common

    ((losses, extras), own), common = jax.vmap(linearize, 0, (0, None))(examples.data)

    def linear(own: Vector, tangents: PyTree) -> jax.Array:
        residuals = [b if a is None else a for a, b in zip(own, common)]
        return jax.tree.unflatten(structure, residuals)(tangents)

    def weighted(weights: jax.Array, _: Any) -> Vector:
        def all_rows(tangents: PyTree) -> jax.Array:
            return jax.vmap(lambda own, _: linear(own, tangents))(own, losses)

        pullback = jax.linear_transpose(all_rows, params)
        return jax.tree.leaves(pullback(mapping.cotangent(losses, weights)))

    def one_row(own: Vector, loss: jax.Array) -> Vector:
        pullback = jax.linear_transpose(functools.partial(linear, own), params)
        one = meshes.place_like(jnp.ones((), loss.dtype), loss)
        return jax.tree.leaves(pullback(one))

    backward = Backward(
        len(losses),
        jax.tree.leaves(params),
        weighted,
        lambda: jax.vmap(one_row)(own, losses),
        by_example=True,
        loss_axes=meshes.varying(losses),
    )
    return (losses, extras), backward


def _is_mapped(arrays: list[Any]) -> list[bool]:
    """Inside `vmap`, which arrays differ by row. JAX tells only a batching rule."""
    flags = [False] * len(arrays)
    probe = jax.custom_batching.custom_vmap(lambda arrays: [])

    @probe.def_vmap
    def record(_: int, is_mapped: Any, __: Any) -> Any:
        flags[:] = is_mapped[0]
        return [], []

    probe(arrays)
    return list(flags)
