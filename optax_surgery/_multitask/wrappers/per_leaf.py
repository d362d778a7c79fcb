"""Surgery layer by layer."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import scan_axes
from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.paths import PyTree, Vector, describe, refill
from optax_surgery._core.transformation import is_empty
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method, Rule
from optax_surgery._multitask.wrappers.layer_states import Layers
from optax_surgery._rows import by_layer
from optax_surgery._rows.geometry import Geometry, from_gram


def per_leaf(
    aggregator: Aggregator, *, scan_axis: scan_axes.ScanAxis = None
) -> Aggregator:
    """Runs `aggregator` on each leaf alone, with a state and a random key of its own.

    `optax.tree.get(state, "task_cosines")` shows the conflict in each leaf. A raw
    random key in a state of your own needs a name that ends in "key" or "rng".

    A method that needs only the Gram matrix solves all layers at once, and lazy rows
    stay lazy, though on Auto mesh axes it may copy a leaf of dense rows. Any other
    aggregator, `amortized` and chains included, takes the layers in turn: it compiles
    as slowly as on an unstacked model, and gathers layers that a mesh divides. A
    factored leaf that stacks layers is made dense. In `shard_map`, each device must
    hold a part of every layer.

    Args:
      aggregator: Sees one leaf, or one layer, at a time.
      scan_axis: The axis along which a leaf stacks its layers, each of which is then
        treated as a leaf: an int, a tree or prefix with None for leaves that aren't
        stacked, or a function from `params` to either. Such a leaf's diagnostics have
        the layers along a new first axis, and state that is shaped like the parameter
        has them where it does. One bare array's state is under the key `"layers"`.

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
    inner = Method.of(aggregator)
    scan_axes.check(scan_axis)

    def find_layers(params: PyTree) -> list[Layers]:
        pairs = zip(jax.tree.leaves(params), scan_axes.per_leaf(scan_axis, params))
        return [Layers(inner.init, jnp.shape(x), axis) for x, axis in pairs]

    def init(params: PyTree) -> Any:
        if is_empty(params):
            return inner.init(jnp.zeros(()))
        bare, layers = unboxed(params), find_layers(params)
        # Our own state keeps a box around what is sharded as the parameter is.
        leaves = jax.tree.leaves(params if inner.task_set else bare, is_leaf=is_box)
        leaves = [x for x in leaves if not is_empty(x)]
        firsts = itertools.accumulate((x.count for x in layers), initial=0)
        columns = zip(*map(Layers.start, layers, leaves, firsts))
        if layers[0].axis is not None and jax.tree_util.all_leaves([bare]):
            # With no path, `metrics` would read the layers' axis as one of steps.
            bare = {"layers": bare}
        return refill(_blank(inner), [refill(bare, list(x)) for x in columns])

    def split(state: Any, layers: list[Layers]) -> list[Any]:
        like, arrays = _blank(inner), jax.tree.leaves(state)
        states = [refill(like, arrays[i :: len(layers)]) for i in range(len(layers))]
        for leaf, own in zip(layers, states):
            leaf.check(own)
        return states

    def step(call: Call, state: Any) -> tuple[Vector, Any]:
        layers = find_layers(call.like_params())
        states = split(state, layers)
        if inner.rule and not inner.rule.masks:
            vector, states = _at_once(inner.rule, call, layers, states)
        else:
            vector, states = _in_turn(inner, call, layers, states)
        fields = zip(*map(jax.tree.leaves, states))
        return vector, refill(state, [array for field in fields for array in field])

    return Method(init, step, inner.task_set, inner.is_paired).as_aggregator()


def _blank(inner: Method) -> Any:
    """The structure of one leaf's state."""
    return jax.eval_shape(inner.init, jax.ShapeDtypeStruct((), "float32"))


def _in_turn(
    method: Method, call: Call, layers: list[Layers], states: list[Any]
) -> tuple[Vector, Any]:
    """Each leaf's update and state, from a step on each of its layers."""
    axes = [leaf.axis for leaf in layers]
    # In memory, or lazy rows would take a pass for each leaf.
    rows = by_layer.unstacked(call.rows, axes)
    others = call.other_rows and by_layer.unstacked(call.other_rows, axes)
    entries = jax.tree.leaves_with_path(call.like_params())
    params = [
        (path, None if call.params is None else part)
        for (path, param), axis in zip(entries, axes)
        for part in scan_axes.unstack(param, axis)
    ]

    def run(i: int, state: Any) -> tuple[jax.Array, Any]:
        path, param = params[i]
        own = rows.subset([i]), others and others.subset([i]), jax.tree.structure(0)
        one = Call(*own, param, call.extra_args, call.tasks, call.counts)
        try:
            (part,), state = method.step(one, state)
        except ValueError as error:
            raise ValueError(f"In per_leaf, at {describe(path)}: {error}") from error
        return part, state

    flat = [x for leaf, state in zip(layers, states) for x in leaf.unstack(state)]
    results = itertools.starmap(run, enumerate(flat))
    vector, new_states = [], []
    for leaf, state in zip(layers, states):
        parts, news = zip(*itertools.islice(results, leaf.count))
        vector.append(scan_axes.stack(parts, leaf.axis))
        new_states.append(leaf.stack(news, state))
    return vector, new_states


def _at_once(
    rule: Rule, call: Call, layers: list[Layers], states: list[Any]
) -> tuple[Vector, Any]:
    """Solves for all layers together, since a GPU waits for the host at each branch."""
    rows, axes = call.rows, [leaf.axis for leaf in layers]
    grams = by_layer.scaled_grams(rows, axes)
    tasks = jax.vmap(from_gram, (0, None))(grams, rows.live)

    def join(*arrays: jax.Array) -> jax.Array:
        pairs = zip(arrays, layers)
        parts = [jnp.expand_dims(x, 0) if leaf.axis is None else x for x, leaf in pairs]
        return jnp.concatenate(parts)

    def cut(x: jax.Array) -> list[jax.Array]:
        pairs = zip(lax.split(x, [leaf.count for leaf in layers]), layers)
        return [part.squeeze(0) if leaf.axis is None else part for part, leaf in pairs]

    def solve(tasks: Geometry, state: Any) -> tuple[Weights, Any]:
        return rule.solve(tasks, state, call.extra_args)

    stacked = jax.tree.map(join, *states)
    if rule.can_vmap:
        solved = jax.vmap(solve)(tasks, stacked)
    else:
        each = [solve(*x) for x in _split(jnp.unstack, (tasks, stacked))]
        solved = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
    weights, new_states = zip(*_split(cut, rows.replicate(solved, axes=3)))
    return by_layer.reduce(Weights.apply, list(weights), rows, axes), new_states


def _split(cut: Callable[[jax.Array], Any], tree: PyTree) -> list[PyTree]:
    """A tree for each of the parts into which `cut` takes every array."""
    return [refill(tree, list(x)) for x in zip(*map(cut, jax.tree.leaves(tree)))]
