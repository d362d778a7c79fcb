"""Smoothing of any method's weights over time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments, buffers
from optax_surgery._core.numerics import saturate
from optax_surgery._core.paths import PyTree
from optax_surgery._core.task_record import Record
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method
from optax_surgery._rows.geometry import Geometry


class CRMOGMState(NamedTuple):
    inner_state: Any
    smoothed_weights: jax.Array
    started: jax.Array
    tasks: Record = None


def crmogm(aggregator: Aggregator, *, alpha: arguments.Scalar = 0.9) -> Aggregator:
    """CR-MOGM: combines the rows with a running average of a method's weights.

    `w_t = alpha w_(t-1) + (1 - alpha) v_t`, starting at the first v, which damps the
    noise that small batches put in v. Identical rows give what `aggregator` gives.

    Args:
      aggregator: One that weights whole rows, such as `mgda(3)`. `shared_only` and
        `per_leaf` go around `crmogm`, not inside it.
      alpha: The weight of the past. The paper raises it over training; for that, use
        `optax.inject_hyperparams`.

    Returns:
      An aggregator, whose state holds the smoothed `task_weights`.

    References:
      Zhou et al., On the Convergence of Stochastic Multi-Objective Gradient
      Manipulation and Beyond, 2022.
      https://proceedings.neurips.cc/paper_files/paper/2022/file/f91bd64a3620aad8e70a27ad9cb3ca57-Paper-Conference.pdf
    """
    inner = Method.of(aggregator)
    alpha = arguments.decay_rate("alpha", alpha, maximum=1)

    def init(params: PyTree) -> CRMOGMState:
        state = inner.init(params)
        weights = getattr(state, "task_weights", None)
        if not isinstance(weights, jax.Array):
            raise TypeError(
                "aggregator must be one that weights whole rows, such as mgda(3), but "
                f"its state is a {type(state).__name__}. Put chains and other wrappers "
                "around crmogm instead."
            )
        started = jnp.zeros(len(weights), bool)
        return CRMOGMState(state, jnp.zeros_like(weights), started)

    def smoothed(weigh: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(tasks: Geometry | Call, state: CRMOGMState, *extra: Any) -> Any:
            own, inner_state = weigh(tasks, state.inner_state, *extra)
            weights, new_state = _smooth(state, inner_state, tasks.live, alpha)
            new_state = buffers.cast_like(new_state, state)
            if own.kept is None:
                return Weights(weights), new_state
            return _without_outvoted(weights, inner_state, tasks.live), new_state

        return wrapped

    def weigh_by_step(call: Call, state: Any) -> tuple[Weights, Any]:
        """A foreign transformation shows its weights only in its state."""
        state = inner.step(call, state)[1]
        return Weights(state.task_weights, kept=state.task_weights != 0), state

    if inner.rule:
        rule = inner.rule._replace(solve=smoothed(inner.rule.solve))
        return Method.from_rule(init, rule, inner.task_set).as_aggregator()
    weigh = smoothed(inner.weigh or weigh_by_step)
    method = Method.from_weights(init, weigh, inner.task_set, inner.is_paired)
    return method.as_aggregator()


def _smooth(
    state: CRMOGMState, inner_state: Any, live: jax.Array, alpha: arguments.Scalar
) -> tuple[jax.Array, CRMOGMState]:
    fresh, past = inner_state.task_weights, state.smoothed_weights
    blend = saturate(alpha * past + (1 - alpha) * fresh)
    weights = jnp.where(live, jnp.where(state.started, blend, fresh), 0)
    learns = live & jnp.isfinite(fresh).all()
    kept, started = jnp.where(learns, weights, past), state.started | learns
    logged = inner_state._replace(task_weights=weights)
    return weights, CRMOGMState(logged, kept, started)


def _without_outvoted(weights: jax.Array, inner_state: Any, live: jax.Array) -> Weights:
    """A row that isn't finite, and that the method left out, gets no past weight."""
    if not hasattr(inner_state, "task_norms"):
        return Weights(weights)
    outvoted = jnp.isnan(inner_state.task_norms) & (inner_state.task_weights == 0)
    weights = jnp.where(outvoted, 0, weights)
    return Weights(weights, kept=live & (weights != 0))
