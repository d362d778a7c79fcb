"""Finds out, by trying it, what a foreign transformation such as a chain does.

One that can't be tried, because it needs something that only its real call has, is let
through: these checks must never stop a program that works.
"""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core.paths import PyTree
from optax_surgery._core.tasks import TaskKeysError, TaskSet
from optax_surgery._jaxpr.replay import has_effects, run_now
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._rows.reading import RowCountError

# A schedule or an accumulator may give zeros at first.
_MOST_STEPS = 100


def check_task_keys(task_set: TaskSet, update: Callable[..., Any]) -> None:
    """Holds `update(row_mask=...)` to the tasks' keys, though it gets only arrays."""
    for named in [x for x in task_set.dicts if len(x.keys) == task_set.count][:1]:
        mask = collections.OrderedDict.fromkeys(named.keys, True)
        try:
            jax.eval_shape(lambda mask=mask: update(row_mask=mask))
        except TaskKeysError as error:
            raise TaskKeysError(str(error).replace("row_mask", named.owner)) from None
        except Exception:
            return


def warn_of_optimizer(tx: Aggregator, like: PyTree, wrapper: str, others: str) -> None:
    """Not an error, since a program may treat the two parts differently afterwards."""
    if Method.of(tx).task_set or not jax.tree.leaves(like):
        return
    slope, trial = 0.0, functools.partial(_first_slope, tx, like)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        try:
            slope = _run(functools.partial(trial, 2))
        except RowCountError as error:
            slope = _run(functools.partial(trial, error.num_tasks))
    if slope < 0:
        warnings.warn(
            f"The aggregator given to {wrapper} seems to hold an optimizer, which "
            f"{others} would bypass: their part of the result is a plain gradient, and "
            f"adding it raises the loss. Put the optimizer after {wrapper}.",
            stacklevel=3,
        )


def _run(trial: Callable[[], jax.Array]) -> float:
    return 0.0 if has_effects(trial) else float(run_now(trial))


def _first_slope(tx: Aggregator, like: PyTree, count: int) -> jax.Array:
    """On gradients of ones. An aggregator goes with them, an optimizer against."""
    params = jax.tree.map(lambda x: jnp.ones([min(n, 2) for n in jnp.shape(x)]), like)
    grads = jax.tree.map(lambda x: jnp.ones((count, *x.shape)), params)
    tx = optax.with_extra_args_support(tx)

    def step(carry: Any) -> Any:
        update, state = tx.update(
            grads, carry[1], params, task_losses=jnp.ones(count), other_grads=grads
        )
        return optax.tree.vdot(update, params), state, carry[2] + 1

    start = jnp.zeros(()), tx.init(params), 0
    return lax.while_loop(lambda x: (x[0] == 0) & (x[2] < _MOST_STEPS), step, start)[0]
