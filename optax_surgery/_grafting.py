"""One optimizer's step size on another's direction."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery import _arguments, _numerics, _state
from optax_surgery._boxes import unboxed
from optax_surgery._norms import norms
from optax_surgery._numerics import divide, per_row, widen
from optax_surgery._paths import PyTree, describe, option_per_leaf, refill
from optax_surgery._transformation import transformation


class GraftState(NamedTuple):
    """Both optimizers' states, and the norms of their last updates."""

    step: jax.Array
    magnitude_state: optax.OptState
    direction_state: optax.OptState
    magnitude_norms: PyTree
    direction_norms: PyTree


def graft(
    magnitude: optax.GradientTransformation,
    direction: optax.GradientTransformation,
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    norm: Literal["leaf", "global"] = "leaf",
    start_step: int | jax.Array = 0,
    layer_axes: PyTree | Callable[[PyTree], PyTree] = 0,
) -> optax.GradientTransformationExtraArgs:
    """Grafting: steps in one optimizer's direction, as far as another would have gone.

    Both see the same gradient and parameters, and give updates m and d. The result is
    `learning_rate * (|m| / |d|) * d`, or zero where `|d|` is zero. It takes ordinary
    gradients, so it goes after any aggregator.

    Args:
      magnitude: The optimizer that sets the length of the step.
      direction: The optimizer that sets its direction, sign included.
      learning_rate: A number or a schedule. It flips no sign.
      norm: `"leaf"` for the norms of each leaf, or `"global"` for those of the tree.
      start_step: This many first updates are `learning_rate * m`, while `direction`
        warms up.
      layer_axes: How many leading axes index stacked layers, each grafted alone: an
        int, a tree or prefix of ints, or a function from `params` to either.

    Examples:
      >>> tx = surgery.graft(optax.sign_sgd(0.5), optax.sgd(1.0))
      >>> grad = jnp.array([1.0, 1.0, 3.0, 5.0])
      >>> update, state = tx.update(grad, tx.init(grad))
      >>> float(state.magnitude_norms), float(state.direction_norms)
      (1.0, 6.0)

    References:
      Agarwal et al., Disentangling Adaptive Gradient Methods from Learning Rates, 2020.
    """
    sizer = _arguments.transformation("magnitude", magnitude)
    pointer = _arguments.transformation("direction", direction)
    _arguments.choice("norm", norm, ("leaf", "global"))
    if not callable(learning_rate):
        _arguments.number("learning_rate", learning_rate, minimum=0)
    if not isinstance(start_step, jax.Array):
        _arguments.integer("start_step", start_step, minimum=0)
    if isinstance(layer_axes, jax.Array):
        _arguments.integer("layer_axes", layer_axes)

    def count_layer_axes(params: PyTree) -> list[int]:
        counts = option_per_leaf("layer_axes", layer_axes, params, int)
        for count, (path, leaf) in zip(counts, jax.tree.leaves_with_path(params)):
            if not 0 <= count <= jnp.ndim(leaf):
                raise ValueError(
                    f"layer_axes is {count} for {describe(path)}, whose shape is "
                    f"{jnp.shape(leaf)}. Give a tree with 0 for unstacked leaves."
                )
        if norm == "global" and any(counts):
            raise ValueError('layer_axes needs norm="leaf", got norm="global".')
        return counts

    def init(params: PyTree) -> GraftState:
        leaves = jax.tree.leaves(params)
        counts = count_layer_axes(params) if leaves else []

        def zero_norms() -> PyTree:
            if norm == "global" or not leaves:
                return jnp.zeros((), _numerics.real_dtype(leaves))
            return refill(unboxed(params), list(map(_zero_norm, leaves, counts)))

        states = sizer.init(params), pointer.init(params)
        return GraftState(jnp.zeros((), "int32"), *states, zero_norms(), zero_norms())

    def update(
        updates: PyTree, state: GraftState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, GraftState]:
        _check_unstacked(updates, params)
        counts = count_layer_axes(updates if params is None else params)
        m, m_state = sizer.update(updates, state.magnitude_state, params, **extra_args)
        d, d_state = pointer.update(
            updates, state.direction_state, params, **extra_args
        )
        m, d = jax.tree.leaves(m), jax.tree.leaves(d)
        if norm == "global":
            pairs = [norms([m, d], 0)]
        else:
            pairs = [norms([[x], [y]], count) for x, y, count in zip(m, d, counts)]
        m_norms, d_norms = ([pair[i] for pair in pairs] for i in range(2))
        rate = learning_rate(state.step) if callable(learning_rate) else learning_rate

        def graft_leaf(i: int, gradient: jax.Array) -> jax.Array:
            m_norm, d_norm = pairs[0 if norm == "global" else i]
            step = _rescale(d[i], d_norm, m_norm, rate)
            if isinstance(start_step, jax.Array) or start_step:
                step = jnp.where(state.step < start_step, rate * widen(m[i]), step)
            return step.astype(jnp.result_type(gradient))

        def record(old: PyTree, new: list[jax.Array]) -> PyTree:
            return refill(old, _state.cast_like(new, jax.tree.leaves(old)))

        grafted = [graft_leaf(i, x) for i, x in enumerate(jax.tree.leaves(updates))]
        return refill(updates, grafted), GraftState(
            optax.safe_increment(state.step),
            m_state,
            d_state,
            record(state.magnitude_norms, m_norms),
            record(state.direction_norms, d_norms),
        )

    return transformation(init, update)


@jax.jit
def _rescale(
    d: jax.Array, d_norm: jax.Array, m_norm: jax.Array, rate: jax.Array
) -> jax.Array:
    # The ratio of the norms may overflow, where the unit vector can't.
    return widen(d) * per_row(divide(1, d_norm), d) * per_row(rate * m_norm, d)


def _check_unstacked(updates: PyTree, params: PyTree) -> None:
    pairs = zip(jax.tree.leaves_with_path(updates), jax.tree.leaves(params))
    for (path, gradient), param in pairs:
        if jnp.shape(gradient) != jnp.shape(param):
            raise ValueError(
                f"The gradient at {describe(path)} has shape {jnp.shape(gradient)}, "
                f"and params has shape {jnp.shape(param)} there. graft takes ordinary "
                "gradients: put an aggregator before it in the chain."
            )


def _zero_norm(leaf: jax.Array, layer_axes: int) -> jax.Array:
    return jnp.zeros(jnp.shape(leaf)[:layer_axes], _numerics.real_dtype([leaf]))
