"""Finds the parameters that every task uses.

Tracing shows which leaves each loss depends on, but not where in an array the
dependence lies. A NaN pulled back from one loss at a time does. It goes through made-up
parameters and data, so that the answer rests on shapes alone, under `jit` or not. Only
if those leave some loss flat does it go through the given ones.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._autodiff.binding import Call
from optax_surgery._autodiff.differentiation import Function, Functions, split_functions
from optax_surgery._autodiff.mapping import cotangent, count_tasks
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._jaxpr import inspection
from optax_surgery._jaxpr.replay import Detached, detach, run_now

# The most numbers, in the parameters and what the backward pass keeps, to run with.
_MOST_ENTRIES = 2**27


def shared_mask(
    fun: Functions, params: PyTree, *args: Any, has_aux: bool = False
) -> PyTree:
    """Finds the leaves that have some entry that every task uses.

    So heads that lie side by side in one leaf aren't shared. `fun` and `has_aux` are as
    for `value_and_task_grads`. A dependence through `stop_gradient` doesn't count.

    It compiles `fun` and runs it on made-up arrays shaped like `params` and `args`, so
    call it once. It refuses a `fun` that is very large or has side effects: the mask of
    a narrower model fits as well. It also refuses a loss that has no gradient either on
    the made-up arrays or on the given ones, such as an absent task's.

    Very large is over 134 million numbers in the parameters and activations. `params`
    may be abstract. For a mixed batch, let `fun` return the tasks' totals, such as
    `jax.ops.segment_sum(example_losses, ids, num_tasks)`.

    Returns:
      A tree of bools like `params`, for `shared_only`.

    Examples:
      >>> losses = lambda p: p["trunk"] * p["heads"]
      >>> surgery.shared_mask(losses, {"trunk": 1.0, "heads": jnp.ones(10)})
      {'heads': False, 'trunk': True}
    """
    call = Call(params, args, {}, has_aux)  # never settled, so modules stay as they are
    call.fill_abstract()
    bound = [call.bind(f, "fun") for f in split_functions("fun", fun)]
    leaves = jax.tree.leaves(params := call.params)

    def losses_of(leaves: list[jax.Array]) -> Any:
        losses = [f(refill(params, leaves))[0] for f in bound]
        return losses[0] if callable(fun) else losses

    data = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array | np.ndarray)]
    program = detach(losses_of, leaves, data)
    losses = jax.tree.map(lambda x: np.zeros(x.shape), program.outputs)
    is_one_array = isinstance(losses, np.ndarray)
    count = count_tasks(jnp.asarray(losses) if is_one_array else losses)
    used = inspection.inputs_used(lambda x: jax.tree.leaves(losses_of(x)), leaves)
    flags = np.all(used, axis=0)
    if not flags.any():
        return refill(params, flags.tolist())
    if obstacle := _obstacle(program):
        raise ValueError(
            f"shared_mask can't run fun, which {obstacle}, and tracing alone can't "
            "tell a trunk from heads that lie side by side. Call it outside shard_map, "
            "on a narrow model and a small batch, with no side effects: the mask "
            "depends on no size. Or write the mask by hand."
        )
    common, reached = _have_common_entries(program, count, leaves)
    if reached < count:
        raise ValueError(
            f"shared_mask found a gradient for only {reached} of the {count} losses, "
            "so it can't tell what the others use. Call it outside jit, with "
            "parameters and a batch that give every task a gradient, or write the mask "
            "by hand."
        )
    flags &= common
    return refill(params, flags.tolist())


def _obstacle(program: Detached) -> str | None:
    if not program.is_pure:
        return "has side effects or uses a mapped axis"

    def pullback(leaves: list[Any], others: list[Any]) -> Any:
        return jax.vjp(lambda x: program.run(x, others), leaves)[1]

    held = program.leaves, jax.eval_shape(pullback, program.leaves, program.others)
    entries = sum(math.prod(x.shape) for x in jax.tree.leaves(held))
    return f"needs {entries:.1e} numbers" if entries > _MOST_ENTRIES else None


def _have_common_entries(
    program: Detached, count: int, given_leaves: list[Any]
) -> tuple[np.ndarray, int]:
    """A flag for each leaf, and how many tasks had a say.

    A ReLU or a mask may stop a NaN by chance, so it takes a few sets of values.
    """

    def follow(leaves: list[jax.Array], others: list[jax.Array]) -> Any:
        return _follow_nans(lambda x: program.run(x, others), leaves)

    def trial(kind: jax.Array) -> Any:
        def make_up(like: jax.ShapeDtypeStruct, fan: int = 1) -> jax.Array:
            return _made_up(like, kind % 2 == 1, jnp.where(kind < 2, 1, count), fan)

        leaves = [make_up(x, math.prod(x.shape[-2:])) for x in program.leaves]
        return follow(leaves, list(map(make_up, program.others)))

    by_all, by_any, reached = run_now(lambda: lax.map(trial, jnp.arange(4)))
    given = given_leaves, program.given_others
    abstract = jax.core.Tracer | jax.ShapeDtypeStruct
    can_run = not any(isinstance(x, abstract) for x in jax.tree.leaves(given))
    if reached.max() < count and can_run:
        pairs = zip((by_all, by_any, reached), run_now(follow, *given))
        by_all, by_any, reached = (np.concatenate([a, b[None]]) for a, b in pairs)
    telling = reached == reached.max()
    return by_all[telling].any(axis=0) | ~by_any[telling].any(axis=0), reached.max()


def _follow_nans(losses_of: Function, leaves: list[jax.Array]) -> Any:
    """For each leaf, whether all tasks reach one entry, and whether any reaches any.

    A task that reaches nothing is left out. Also returns how many others there are.
    """
    losses, pullback = jax.vjp(losses_of, leaves)
    tasks = jnp.arange(count_tasks(losses))

    def reach(task: Any) -> list[jax.Array]:
        (grads,) = pullback(cotangent(losses, jnp.where(tasks == task, jnp.nan, 0)))
        return list(map(jnp.isnan, grads))

    def narrow(common: list[jax.Array], task: jax.Array) -> Any:
        reached = list(map(jnp.logical_and, reach(task), clean))
        touched = jnp.stack([x.any() for x in reached])
        return [a & (b | ~touched.any()) for a, b in zip(common, reached)], touched

    clean = [~x for x in reach(-1)]  # the made-up values may give NaNs of their own
    common, touched = lax.scan(narrow, clean, tasks)
    by_all = jnp.stack([x.any() for x in common])
    return by_all, touched.any(axis=0), touched.any(axis=1).sum()


def _made_up(
    like: jax.ShapeDtypeStruct, signed: jax.Array, period: jax.Array, fan: int
) -> jax.Array:
    """Integers are all 0 at a `period` of 1, so that tasks have tokens in common."""
    size = math.prod(like.shape)
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    if jnp.issubdtype(like.dtype, jnp.inexact):
        least = jnp.where(signed, -1.0, 0.1)
        values = jax.random.uniform(jax.random.key(size), (size,), minval=least)
        values /= max(fan, 1) ** 0.5
    else:
        values = jnp.arange(size) % period + int(like.dtype == bool)
    array = values.astype(like.dtype).reshape(like.shape)
    return jax.sharding.reshard(array, like.sharding) if like.sharding else array
