"""An aggregator from a user's own rule."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_surgery._core import arguments, buffers
from optax_surgery._core.paths import PyTree, describe
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import ExtraArgs
from optax_surgery._multitask.method import Aggregator
from optax_surgery._rows.geometry import Geometry


def weight_by_gram(
    num_tasks: NumTasks,
    fn: Callable[..., Any],
    *,
    init: Callable[[], PyTree] | None = None,
) -> Aggregator:
    """Combines the rows with the weights `fn(stats)`, given `task_stats` of the rows.

    A masked task appears to `fn` as a zero row, and its weight is ignored.

    With `init`, the method has a memory, a tree of arrays that starts as `init()`. Then
    `fn(stats, memory, *, row_mask, **extra_args)` returns `(weights, memory)`.
    `row_mask` is always an array, and `fn` should leave a masked task's memory as it
    was. A new memory is discarded if it brings in a NaN or infinity, or a row held one.

    `row_mask` may be all False, and `extra_args` has whatever else `update` was given.
    A norm may be 0, or as far from 1 as 1e-37 or 1e37, so don't square one or add an
    epsilon. Keep a random key as a `jax.random.PRNGKey`, which a checkpoint can hold,
    under a name that ends in "key" or "rng", by which `per_leaf` finds it. `carry_over`
    takes each axis of the memory that is `num_tasks` long to run over the tasks.

    Returns:
      An aggregator, which takes masks and every kind of rows as the others do.

    Examples:
      >>> unit_rows = lambda stats: 1 / jnp.where(stats.norms > 0, stats.norms, 1)
      >>> tx = surgery.weight_by_gram(2, unit_rows)
      >>> grads = jnp.array([[4.0, 0.0], [0.0, 0.5]])
      >>> tx.update(grads, tx.init(grads[0]))[0].tolist()
      [1.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function from task_stats to weights, got {fn!r}."
        )
    task_set = TaskSet.of(num_tasks)

    def read(weights: Any, tasks: Geometry) -> jax.Array:
        name = "The result of fn"
        if TaskSet.of_tree(name, weights).names and not task_set.names:
            raise ValueError("fn gives weights by name, so give num_tasks the names.")
        weights = task_set.arranged(name, weights)
        return arguments.vector(name, weights, task_set.count).astype(tasks.dtype)

    if init is None:
        _check_takes("Without init, fn", fn, "fn(stats)", None)
        return lift.stateful(
            task_set, lambda x, _: lift.Solution(read(fn(x.stats), x)), can_vmap=False
        )
    if not callable(init):
        raise TypeError(f"init must be a function that makes the memory, got {init!r}.")
    _check_takes("init", init, "init()")

    def solve(tasks: Geometry, memory: PyTree, extra_args: ExtraArgs) -> lift.Solution:
        named = extra_args | {"row_mask": tasks.live}
        form = "fn(stats, memory, *, row_mask, **extra_args)"
        _check_takes("With init, fn", fn, form, tasks.stats, memory, **named)
        result = fn(tasks.stats, memory, **named)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                "With init, fn must return a pair (weights, memory), got "
                f"{jax.tree.structure(result)}."
            )
        return lift.Solution(read(result[0], tasks), _if_finite(result[1], memory))

    return lift.stateful(
        task_set,
        solve,
        lambda _: jax.tree.map_with_path(_fresh, init()),
        reads=lambda tasks, extra_args: extra_args,
        can_vmap=False,
    )


def _check_takes(name: str, fn: Any, form: str, /, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name} must have the form {form}: {error}.") from None
    except ValueError:  # a built-in may have no signature
        return


def _fresh(path: Any, x: Any) -> jax.Array:
    """A copy, since the state may be donated, with a dtype that a step won't change."""
    dtype = jnp.result_type(x)
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"init gives a typed key at {describe(path)}, which a checkpoint can't "
            "hold. Use jax.random.PRNGKey."
        )
    return jnp.array(x, dtype)


def _if_finite(new: PyTree, old: PyTree) -> PyTree:
    flat = (jax.tree.flatten(x) for x in (new, old))
    got, expected = ((form, list(map(jnp.shape, leaves))) for leaves, form in flat)
    if got != expected:
        raise ValueError(
            "fn must return a memory with the structure and shapes of init's, "
            f"{expected}, got {got}."
        )
    new = jax.tree.map(jnp.asarray, new)
    for (path, x), like in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old)):
        is_float, was_float = (jnp.issubdtype(y.dtype, jnp.inexact) for y in (x, like))
        if is_float and not was_float:
            raise TypeError(
                f"fn returns {x.dtype} at {describe(path)} of the memory, where init "
                f"gives {like.dtype}. Start it as a float, such as 0.0."
            )
    new = buffers.cast_like(new, old)
    sound = jax.tree.leaves(jax.tree.map(_is_sound, new, old))
    return optax.tree.where(jnp.array(sound, bool).all(), new, old)


def _is_sound(new: jax.Array, old: jax.Array) -> jax.Array:
    """An entry may stay as `init` made it, as a running minimum's infinity does."""
    return jnp.all(jnp.isfinite(new) | (new == old) | (jnp.isnan(new) & jnp.isnan(old)))
