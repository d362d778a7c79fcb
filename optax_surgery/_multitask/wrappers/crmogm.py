"""Smoothing of any method's weights over time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import saturate
from optax_surgery._core.paths import PyTree
from optax_surgery._core.transformation import transformation
from optax_surgery._multitask import lift
from optax_surgery._rows.geometry import Geometry
from optax_surgery._rows.rows import Rows


class CRMOGMState(NamedTuple):
    inner_state: Any
    smoothed_weights: jax.Array
    started: jax.Array


def crmogm(
    aggregator: lift.Aggregator, *, alpha: arguments.Scalar = 0.9
) -> lift.Aggregator:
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
    inner = arguments.transformation("aggregator", aggregator)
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
        return CRMOGMState(
            state, jnp.zeros_like(weights), jnp.zeros(len(weights), bool)
        )

    def smoothed(weigh: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(tasks: Geometry | Rows, state: CRMOGMState, extra: Any) -> Any:
            own, inner_state = weigh(tasks, state.inner_state, extra)
            weights, state = _smooth(state, inner_state, tasks.live, alpha)
            # A user's own transformation doesn't say whether it leaves rows out.
            if isinstance(own, lift.Weights) and own.kept is None:
                return lift.Weights(weights), state
            return _without_outvoted(weights, inner_state, tasks.live), state

        return wrapped

    own = lift.stages_of(inner)
    if own and own.rule:
        stages = lift.Stages.from_rule(own.task_set, smoothed(own.rule), own.can_vmap)
        return lift.aggregator(init, stages)
    if own and own.weigh:
        stages = lift.Stages.from_weights(own.task_set, smoothed(own.weigh))
        return lift.aggregator(init, stages)

    def around_any(
        updates: PyTree, state: CRMOGMState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, CRMOGMState]:
        """A user's own transformation gives its weights only through its state."""
        weigh = smoothed(
            lambda _, x, __: inner.update(updates, x, params, **extra_args)
        )
        tx = lift.aggregator(init, lift.Stages.from_weights(None, weigh))
        return tx.update(updates, state, params, **extra_args)

    return transformation(init, around_any)


def _smooth(
    state: CRMOGMState, inner_state: Any, live: jax.Array, alpha: arguments.Scalar
) -> tuple[jax.Array, CRMOGMState]:
    fresh, past = inner_state.task_weights, state.smoothed_weights
    blend = saturate(alpha * past + (1 - alpha) * fresh)
    weights = jnp.where(live, jnp.where(state.started, blend, fresh), 0)
    learns = live & jnp.isfinite(fresh).all()
    return weights, CRMOGMState(
        inner_state._replace(task_weights=weights),
        jnp.where(learns, weights, past),
        state.started | learns,
    )


def _without_outvoted(
    weights: jax.Array, inner_state: Any, live: jax.Array
) -> lift.Weights:
    """A row that isn't finite, and that the method left out, gets no past weight."""
    if not hasattr(inner_state, "task_norms"):
        return lift.Weights(weights)
    outvoted = jnp.isnan(inner_state.task_norms) & (inner_state.task_weights == 0)
    weights = jnp.where(outvoted, 0, weights)
    return lift.Weights(weights, kept=live & (weights != 0))
