"""Runs a forward pass, and keeps the ways back from it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._autodiff import later, mapping
from optax_surgery._core import arguments, meshes
from optax_surgery._core.arrays import take_rows
from optax_surgery._core.chunks import map_each
from optax_surgery._core.numerics import as_multiplier, real_dtype, widen
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._jaxpr import inspection
from optax_surgery._rows.lazy.leaf import Backward
from optax_surgery._rows.lazy.weight_range import WeightRange

# `loss_of(params, row) -> (loss, aux)`
RowLoss = Callable[[PyTree, Vector], tuple[jax.Array, Any]]


def of_tasks(
    params: PyTree, losses: Any, pullback: Callable[..., Any], chunk_size: int | None
) -> Backward:
    mapping.count_tasks(losses)
    return _of_pullback(params, losses, later.keep(pullback, losses), chunk_size)


def _of_pullback(
    params: PyTree, losses: Any, back: later.Pullback, chunk_size: int | None
) -> Backward:
    def weighted(weights: jax.Array, _: Any) -> Vector:
        return jax.tree.leaves(back.ordinary(mapping.cotangent(losses, weights)))

    def terms() -> Vector:
        rows = mapping.pull_back_each(back.measuring, losses, chunk_size)
        return jax.tree.leaves(rows)

    def row(index: jax.Array) -> Vector:
        weights = jax.nn.one_hot(index, mapping.count_tasks(losses))
        return jax.tree.leaves(back.measuring(mapping.cotangent(losses, weights)))

    return Backward(
        mapping.count_tasks(losses),
        jax.tree.leaves(params),
        weighted,
        terms,
        in_chunks=chunk_size is not None,
        weight_range=back.weight_range,
        loss_axes=meshes.varying(*jax.tree.leaves(losses)),
        row=row if chunk_size == 1 else None,
    )


def of_functions(
    params: PyTree,
    losses: Sequence[jax.Array],
    pullbacks: Sequence[Any],
    chunk_size: int | None,
) -> Backward:
    backs = list(map(later.keep, pullbacks, losses))

    def weighted(weights: jax.Array, mask: jax.Array | None) -> Vector:
        def term(i: int) -> Vector:
            # Each has a pass of its own, so a tiny weight beside a large one is kept.
            multiplier = backs[i].weight_range.multiplier(weights[i])
            weight = (weights[i] * multiplier).astype(losses[i].dtype)
            row = backs[i].ordinary(meshes.place_like(weight, losses[i]))
            parts = [
                x * as_multiplier(1 / multiplier, x.dtype)
                for x in map(widen, jax.tree.leaves(row))
            ]
            return parts if mask is None else [jnp.where(mask[i], x, 0) for x in parts]

        terms = map(term, range(len(losses)))
        return [functools.reduce(jnp.add, parts) for parts in zip(*terms)]

    def row_of(i: int) -> Vector:
        return jax.tree.leaves(backs[i].measuring(jnp.ones_like(losses[i])))

    def terms() -> Vector:
        return list(map(jnp.stack, zip(*map(row_of, range(len(losses))))))

    def row(index: jax.Array) -> Vector:
        if not arguments.is_traced(index):
            return row_of(int(index))
        return lax.switch(
            index, [functools.partial(row_of, i) for i in range(len(losses))]
        )

    return Backward(
        len(losses),
        jax.tree.leaves(params),
        weighted,
        terms,
        row=row if chunk_size == 1 else None,
        weight_range=WeightRange.of([real_dtype(jax.tree.leaves(params))]),
        loss_axes=meshes.varying(*losses),
    )


def of_examples(
    loss_of: RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> tuple[Any, Backward]:
    """Returns `(losses, aux)` too."""
    if chunk_size is None and _can_share_forward_pass(loss_of, params, data):
        return _with_one_forward_pass(loss_of, params, data)
    value, backward, saved = forward(loss_of, params, data, chunk_size)
    # Ones that wait for the losses, or XLA copies donated parameters for their pass.
    ones = 1 + 0 * jnp.isnan(value[0]).astype(value[0].dtype)

    def scaled(params: PyTree, row: Vector) -> Any:
        return row[-1] * loss_of(params, row[:-1])[0], None

    def terms() -> Vector:
        return example_grads(scaled, params, [*data, ones], chunk_size)

    def row(index: jax.Array) -> Vector:
        own = [take_rows(meshes.gather_rows(x, ()), index[None])[0] for x in data]
        return jax.tree.leaves(jax.grad(lambda p: loss_of(p, own)[0])(params))

    return value, dataclasses.replace(
        backward,
        terms=later.fixed(terms, saved),
        row=later.fixed(row, saved, jnp.zeros((), int)) if chunk_size == 1 else None,
        by_example=True,
    )


def forward(
    loss_of: RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> tuple[Any, Backward, later.Saved]:
    """The batch's `(losses, aux)`, its ways back, and the refs as they were before."""

    def losses_of(params: PyTree) -> Any:
        return map_each(functools.partial(loss_of, params), data, chunk_size)

    before = later.save_refs(lambda: loss_of(params, mapping.first_row(data))[0])
    losses, pullback, aux = jax.vjp(losses_of, params, has_aux=True)
    back = later.keep(pullback, losses)
    backward = _of_pullback(params, losses, back, chunk_size)
    return (losses, aux), backward, [*back.saved, *before]


def example_grads(
    loss_of: RowLoss, params: PyTree, data: Vector, chunk_size: int | None
) -> Vector:
    grad = jax.grad(lambda *args: loss_of(*args)[0])
    of_row = functools.partial(grad, mapping.free_row_axes(params, data[0]))
    return jax.tree.leaves(map_each(of_row, data, chunk_size))


def contents(loss_of: RowLoss, params: PyTree, data: Vector) -> inspection.Contents:
    return inspection.contents(lambda: loss_of(params, mapping.first_row(data))[0])


def _can_share_forward_pass(loss_of: RowLoss, params: PyTree, data: Vector) -> bool:
    # On Explicit axes, each way back needs a linearization with its own shardings.
    arrays = jax.tree.leaves((params, data))
    is_explicit = any(meshes.mesh_of(x).explicit_axes for x in arrays)
    if is_explicit or not arguments.is_tracing():
        return False
    return contents(loss_of, params, data).transposes_late


def _with_one_forward_pass(
    loss_of: RowLoss, params: PyTree, data: Vector
) -> tuple[Any, Backward]:
    """Keeps each row's linearization, whose transposes are both ways back."""
    structure: Any = None

    def linearize(row: Vector) -> Any:
        nonlocal structure
        loss, linear, aux = jax.linearize(
            lambda p: loss_of(p, row), params, has_aux=True
        )
        residuals, structure = jax.tree.flatten(linear)
        mapped = _is_mapped(residuals)
        own = [x if flag else None for x, flag in zip(residuals, mapped)]
        common = [None if flag else x for x, flag in zip(residuals, mapped)]
        return ((loss, aux), own), common

    ((losses, aux), own), common = jax.vmap(linearize, out_axes=(0, None))(data)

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
    return (losses, aux), backward


def _is_mapped(arrays: list[Any]) -> list[bool]:
    """Inside `vmap`, which arrays differ from row to row."""
    flags = [False] * len(arrays)
    probe = jax.custom_batching.custom_vmap(lambda arrays: [])

    @probe.def_vmap
    def record(_: int, is_mapped: Any, __: Any) -> Any:
        flags[:] = is_mapped[0]
        return [], []

    probe(arrays)
    return list(flags)
