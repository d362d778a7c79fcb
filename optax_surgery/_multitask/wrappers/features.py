"""Surgery on the gradients of the shared features, for one pass through the trunk."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._autodiff import binding, differentiation, mapping, with_modules
from optax_surgery._core import arguments, buffers
from optax_surgery._core.paths import PyTree
from optax_surgery._core.tasks import TaskSet
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.wrappers import probes
from optax_surgery._rows.reading import read_mask


class FeatureSurgery(NamedTuple):
    """The two functions that `feature_surgery` returns."""

    init: Callable[..., Any]
    value_and_grad: Callable[..., Any]


@with_modules.for_features
def feature_surgery(
    trunk: differentiation.Function,
    heads: differentiation.Functions,
    aggregator: Aggregator,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> FeatureSurgery:
    """Runs `aggregator` at the shared features, then goes back through the trunk once.

    It costs about a plain step, however many tasks there are. Conflict is judged in the
    space of the whole batch's features, so the result differs from surgery on the
    parameters, and guarantees hold for the features only.

    Args:
      trunk: `trunk(params, *args)` returns the features, an array or a tree. Leaves
        that aren't floating-point, such as masks, just pass to the heads.
      heads: `heads(params, features, *args)` returns the losses, in any form that
        `value_and_task_grads` takes; or a sequence or dict of scalar functions, which
        keeps a masked task's NaN from spreading. What they read of `params` gets the
        plain sum over tasks.
      aggregator: Any multi-task aggregator.
      has_aux: `trunk` and `heads` each return `(value, aux)`, and `losses` becomes
        `(losses, (trunk_aux, heads_aux))`.
      chunk_size: How many tasks to take back through `heads` at once, if it is one
        function. 1 uses no `vmap`.

    Returns:
      `init(params, *args) -> state`, and `value_and_grad(params, state, *args,
      **extra_args) -> (losses, grads, state)`. `grads` is an ordinary gradient. The
      aggregator gets `extra_args`, with `task_losses` filled in.

    Examples:
      >>> trunk = lambda w, x: w * x
      >>> heads = lambda w, h, x: (h[0], h[1] - h[0])
      >>> method = surgery.feature_surgery(trunk, heads, surgery.pcgrad(2))
      >>> w, x = jnp.ones(2), jnp.full(2, 4.0)
      >>> losses, grads, state = method.value_and_grad(w, method.init(w, x), x)
      >>> print(grads.round(4))
      [1. 3.]
    """
    inner = arguments.transformation("aggregator", aggregator)
    differentiation.check_chunk_size(chunk_size)
    functions = (
        [heads] if callable(heads) else differentiation.split_functions("heads", heads)
    )

    def run_trunk(params: PyTree, args: tuple[Any, ...]) -> Any:
        features, aux = binding.with_aux(trunk, has_aux, "trunk")(params, *args)
        floats = jax.tree.map(lambda x: x if _is_float(x) else None, features)
        return floats, (features, aux)

    def run_head(
        head: Any, args: Any, features: PyTree, params: PyTree, floats: Any
    ) -> Any:
        merged = jax.tree.map(
            lambda x, new: x if new is None else new, features, floats
        )
        return binding.with_aux(head, has_aux, "heads")(params, merged, *args)

    def init(params: PyTree, *args: Any) -> Any:
        # Zeros, since the state may be shaped and sharded like the features.
        floats = jax.eval_shape(lambda: run_trunk(params, args)[0])
        state = inner.init(buffers.zeros_like(floats))
        probes.warn_of_optimizer(inner, floats, "feature_surgery", "the heads")
        return state

    def value_and_grad(
        params: PyTree, state: Any, *args: Any, **extra_args: Any
    ) -> Any:
        def first_losses(params: PyTree) -> Any:
            floats, (features, _) = run_trunk(params, args)
            return run_head(functions[0], args, features, params, floats)

        params = differentiation.vary_with_losses(params, first_losses)
        floats, trunk_back, (features, trunk_aux) = jax.vjp(
            lambda p: run_trunk(p, args), params, has_aux=True
        )
        passes = [
            jax.vjp(
                functools.partial(run_head, head, args, features),
                params,
                floats,
                has_aux=True,
            )
            for head in functions
        ]
        losses, pullbacks, heads_aux = zip(*passes)
        if callable(heads):
            (losses,), (heads_aux,) = losses, heads_aux
            direct, stacked = _pull_together(
                pullbacks[0], losses, extra_args, chunk_size
            )
        else:
            direct, stacked = _pull_apart(pullbacks, losses, extra_args)
            losses = differentiation.refill_functions(heads, losses)
            heads_aux = differentiation.refill_functions(heads, heads_aux)

        count = mapping.count_tasks(losses)
        values = arguments.losses("The result of heads", losses, count)
        # A nested dict has no key for each row.
        named = losses if count == len(losses) else None
        task_set = TaskSet(count).check(**{"The result of heads": named})
        extra_args.setdefault("task_losses", values)
        update = functools.partial(inner.update, stacked, state, floats, **extra_args)
        probes.check_task_keys(task_set.check_call(extra_args), update)
        resolved, state = update()
        grads = jax.tree.map(operator.add, trunk_back(resolved)[0], direct)
        return ((losses, (trunk_aux, heads_aux)) if has_aux else losses), grads, state

    return FeatureSurgery(init, value_and_grad)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _live(losses: Any, extra_args: dict[str, Any]) -> jax.Array:
    count = mapping.count_tasks(losses)
    mask = read_mask(extra_args, count)
    return jnp.ones(count, bool) if mask is None else mask


def _pull_together(
    pullback: Any, losses: Any, extra_args: dict[str, Any], chunk_size: int | None
) -> Any:
    """The summed gradient for `params`, and the stacked one for the features."""
    direct = pullback(mapping.cotangent(losses, _live(losses, extra_args)))[0]
    return direct, mapping.pull_back_each(lambda c: pullback(c)[1], losses, chunk_size)


def _pull_apart(pullbacks: Any, losses: Any, extra_args: dict[str, Any]) -> Any:
    live = _live(losses, extra_args)
    own, rows = zip(*(back(jnp.ones_like(x)) for back, x in zip(pullbacks, losses)))
    direct = jax.tree.map(
        lambda *parts: sum(jnp.where(live[i], x, 0) for i, x in enumerate(parts)), *own
    )
    return direct, jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)
