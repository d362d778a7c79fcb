"""Surgery layer by layer."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments, scan_axes
from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.paths import PyTree, Vector, describe, refill
from optax_surgery._core.transformation import is_empty, transformation
from optax_surgery._multitask import lift
from optax_surgery._multitask.wrappers import leaf_keys
from optax_surgery._multitask.wrappers.layer_states import Layers
from optax_surgery._rows import by_layer
from optax_surgery._rows.geometry import Geometry, from_gram
from optax_surgery._rows.lazy.rows import LazyRows
from optax_surgery._rows.products import to_dense
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.trees import as_update, is_factored_leaf, row_like


def per_leaf(
    aggregator: lift.Aggregator, *, scan_axis: scan_axes.ScanAxis = None
) -> lift.Aggregator:
    """Runs `aggregator` on each leaf alone, with a state and a random key of its own.

    `optax.tree.get(state, "task_cosines")` shows the conflict in each leaf.

    Args:
      aggregator: Sees one leaf, or one layer, at a time.
      scan_axis: The axis along which a leaf stacks its layers, each of which is then
        treated as a leaf: an int, a tree or prefix with None for leaves that aren't
        stacked, or a function from `params` to either. Such a leaf's diagnostics have
        the layers along a new first axis.

    Returns:
      An aggregator. Its state is `aggregator`'s, with a tree like `params` in place of
      each array.

    Examples:
      >>> grads = {"a": jnp.array([1.0, -1.0]), "b": jnp.array([1.0, 1.0])}
      >>> tx = surgery.per_leaf(surgery.pcgrad(2))
      >>> update, state = tx.update(grads, tx.init({"a": 0.0, "b": 0.0}))
      >>> jax.tree.map(float, update)
      {'a': 0.0, 'b': 1.0}
    """
    inner = arguments.transformation("aggregator", aggregator)
    stages = lift.stages_of(inner)
    scan_axes.check(scan_axis)

    def find_layers(params: PyTree) -> list[Layers]:
        pairs = zip(jax.tree.leaves(params), scan_axes.per_leaf(scan_axis, params))
        return [Layers(inner.init, jnp.shape(x), axis) for x, axis in pairs]

    def init(params: PyTree) -> Any:
        if is_empty(params):
            return inner.init(jnp.zeros(()))
        bare, layers = unboxed(params), find_layers(params)
        # Our own state keeps a box around what is sharded as the parameter is.
        leaves = jax.tree.leaves(params if stages else bare, is_leaf=is_box)
        leaves = [x for x in leaves if not is_empty(x)]
        columns = zip(*map(Layers.start, layers, leaves, _starts(layers)))
        if layers[0].axis is not None and jax.tree_util.all_leaves([bare]):
            bare = {"layers": bare}  # or `metrics` would take them for many steps
        return refill(_blank(inner), [refill(bare, list(x)) for x in columns])

    def split(state: Any, layers: list[Layers]) -> list[Any]:
        like, arrays = _blank(inner), jax.tree.leaves(state)
        states = [refill(like, arrays[i :: len(layers)]) for i in range(len(layers))]
        for leaf, own in zip(layers, states):
            leaf.check(own)
        return states

    def step(
        own: lift.Stages,
        layers: list[Layers] | None,
        rows: Rows,
        state: Any,
        extra_args: lift.ExtraArgs,
    ) -> tuple[Vector, Any]:
        layers = layers or [Layers(inner.init, (), None)] * rows.num_leaves
        states, axes = split(state, layers), [x.axis for x in layers]
        if own.rule:
            weights, states = zip(*_solve_each(own, rows, layers, states, extra_args))
            vector = by_layer.reduce(lift.Weights.apply, list(weights), rows, axes)
            return vector, _merge(state, states)
        # In memory, or lazy rows would take a pass for each leaf.
        flat = by_layer.unstacked(rows, axes)

        def run(i: int, state: Any) -> tuple[jax.Array, Any]:
            (part,), state = own.step(flat.subset([i]), state, extra_args)
            return part, state

        vector, states = _in_turn(run, layers, states)
        return vector, _merge(state, states)

    def around_any(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        if isinstance(read_rows(updates, params), LazyRows):
            updates = to_dense(updates)
        layers = find_layers(row_like(updates) if params is None else params)
        entries = jax.tree.leaves_with_path(updates, is_leaf=is_factored_leaf)
        weights = [None] * len(entries) if params is None else jax.tree.leaves(params)
        calls: list[Any] = []
        for (path, leaf), param, own in zip(entries, weights, layers):
            grads, parts = [leaf], [param] * own.count
            if own.axis is not None:
                grads = list(scan_axes.unstack(to_dense(leaf), own.axis + 1))
            if param is not None:
                parts = list(scan_axes.unstack(param, own.axis))
            calls += zip(itertools.repeat(path), grads, parts)

        def run(i: int, own: Any) -> Any:
            path, leaf, param = calls[i]
            try:
                return inner.update(leaf, own, param, **extra_args)
            except ValueError as error:
                raise ValueError(
                    f"In per_leaf, at {describe(path)}: {error}"
                ) from error

        vector, states = _in_turn(run, layers, split(state, layers))
        return as_update(vector, updates, params), _merge(state, states)

    def on_layers(
        own: lift.Stages,
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        rows = read_rows(updates, params, extra_args, task_set=own.task_set)
        layers = find_layers(row_like(updates) if params is None else params)
        each = lift.Stages(own.task_set, functools.partial(step, own, layers))
        vector, state = each.run(rows, state, extra_args)
        return as_update(vector, updates, params), state

    if not stages:
        return transformation(init, around_any)
    if scan_axis is not None:  # it needs the tree, which stages don't see
        return transformation(init, functools.partial(on_layers, stages))
    each = functools.partial(step, stages, None)
    return lift.aggregator(init, lift.Stages(stages.task_set, each))


def _blank(inner: lift.Aggregator) -> Any:
    """The structure of one leaf's state."""
    return jax.eval_shape(inner.init, jax.ShapeDtypeStruct((), "float32"))


def _starts(layers: list[Layers]) -> list[int]:
    """The number of each leaf's first layer among all, and then their count."""
    return list(itertools.accumulate((x.count for x in layers), initial=0))


def _in_turn(
    run: Callable[[int, Any], tuple[jax.Array, Any]],
    layers: list[Layers],
    states: list[Any],
) -> tuple[Vector, Any]:
    """Each leaf's update and state, from `run(number, state)` of each layer."""
    flat = [x for leaf, state in zip(layers, states) for x in leaf.unstack(state)]
    own = leaf_keys.apart(flat[0], functools.partial(run, 0))
    results = (run(i, own(state, i)) for i, state in enumerate(flat))
    vector, new_states = [], []
    for leaf, state in zip(layers, states):
        parts, news = zip(*itertools.islice(results, leaf.count))
        vector.append(scan_axes.stack(parts, leaf.axis))
        new_states.append(leaf.stack(news, state))
    return vector, new_states


def _solve_each(
    stages: Any,
    rows: Rows,
    layers: list[Layers],
    states: list[Any],
    extra_args: lift.ExtraArgs,
) -> list[tuple[lift.Weights, Any]]:
    """For all layers at once, since a GPU waits for the host at every branch."""
    grams = by_layer.scaled_grams(rows, [x.axis for x in layers])
    tasks = jax.vmap(from_gram, (0, None))(grams, rows.live)
    count = len(grams.scale)

    def join(*arrays: jax.Array) -> jax.Array:
        pairs = zip(arrays, layers)
        return jnp.concatenate(
            [jnp.expand_dims(x, 0) if leaf.axis is None else x for x, leaf in pairs]
        )

    def cut(x: jax.Array) -> list[jax.Array]:
        pairs = zip(lax.split(x, [leaf.count for leaf in layers]), layers)
        return [part.squeeze(0) if leaf.axis is None else part for part, leaf in pairs]

    def rule(tasks: Geometry, state: Any) -> tuple[lift.Weights, Any]:
        return stages.rule(tasks, state, extra_args)

    stacked = jax.tree.map(join, *states)
    first_tasks, first = jax.tree.map(lambda x: x[0], (tasks, stacked))
    own = leaf_keys.apart(first, functools.partial(rule, first_tasks))
    stacked = jax.vmap(own)(stacked, jnp.arange(count, dtype=jnp.int32))
    if stages.can_vmap:
        solved = jax.vmap(rule)(tasks, stacked)
    else:
        each = [rule(*x) for x in _split(jnp.unstack, (tasks, stacked))]
        solved = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
    return _split(cut, rows.replicate(solved, axes=3))


def _split(cut: Callable[[jax.Array], Any], tree: PyTree) -> list[PyTree]:
    """A tree for each of the parts into which `cut` takes every array."""
    return [refill(tree, list(x)) for x in zip(*map(cut, jax.tree.leaves(tree)))]


def _merge(state: Any, states: Any) -> Any:
    """A state like `state`, from each leaf's."""
    fields = zip(*map(jax.tree.leaves, states))
    return refill(state, [array for field in fields for array in field])
