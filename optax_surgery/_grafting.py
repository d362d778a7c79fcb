"""One optimizer's step size on another's direction."""

from collections.abc import Callable
from itertools import compress
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_surgery._core import (
    arguments,
    buffers,
    labelled_norms,
    numerics,
    scan_axes,
    signs,
)
from optax_surgery._core.boxes import is_box, unboxed, without_hijax
from optax_surgery._core.norms import Axes, vector_norms
from optax_surgery._core.numerics import along, divide, widen
from optax_surgery._core.paths import PyTree, describe, option_per_leaf, refill
from optax_surgery._core.transformation import transformation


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
    scan_axis: scan_axes.ScanAxis = None,
    where: PyTree | Callable[[PyTree], PyTree] = None,
) -> optax.GradientTransformationExtraArgs:
    """Grafting: steps in one optimizer's direction, as far as another would have gone.

    Both see the same gradient and parameters, and give updates m and d. The result is
    `learning_rate * (|m| / |d|) * d`, or zero where `|d|` is zero. It takes ordinary
    gradients, so it goes after any aggregator.

    Both must descend, as `optax.adam` does, or neither, as `optax.scale_by_adam`.
    `init` tries each on a small copy of the tree, and refuses two that differ.

    Args:
      magnitude: The optimizer that sets the length of the step.
      direction: The optimizer that sets its direction.
      learning_rate: A number or a schedule. It flips no sign.
      norm: `"leaf"` for the norms of each leaf, or `"global"` for those of the tree.
      start_step: This many first updates are `learning_rate * m`, while `direction`
        warms up.
      scan_axis: The axis, or tuple of axes, along which a leaf stacks its layers, each
        of which is grafted alone. Or a tree or prefix of those, with None for leaves
        that aren't stacked, or a function from `params` to either. Where `params` has
        a tuple or list, a tuple is a prefix, with an entry for each member. By default
        they are the axes that Flax's metadata names as layers; `()` ignores that.
      where: The leaves to graft, as a tree or prefix of bools, or a function from
        `params` to one. By default, all. The others take `learning_rate * m`, and
        `direction` neither sees them nor keeps a state for them. A lone bool is
        refused, and so is a marked kernel that Optax's Muon would leave to its Adam.

    Returns:
      An optimizer. Its state has the last `magnitude_norms` and `direction_norms`.

    Examples:
      >>> tx = surgery.graft(optax.sign_sgd(0.5), optax.sgd(1.0))
      >>> grad = jnp.array([1.0, 1.0, 3.0, 5.0])
      >>> update, state = tx.update(grad, tx.init(grad))
      >>> float(state.magnitude_norms), float(state.direction_norms)
      (1.0, 6.0)

    References:
      Agarwal et al., Disentangling Adaptive Gradient Methods from Learning Rates, 2020.
      https://arxiv.org/abs/2002.11803
    """
    sizer = arguments.transformation("magnitude", magnitude)
    pointer = arguments.transformation("direction", direction)
    arguments.choice("norm", norm, ("leaf", "global"))
    if not callable(learning_rate):
        arguments.number("learning_rate", learning_rate, minimum=0)
    if not isinstance(start_step, jax.Array):
        arguments.integer("start_step", start_step, minimum=0)
    scan_axes.check(scan_axis)
    if scan_axis is not None and norm == "global":
        raise ValueError('scan_axis needs norm="leaf", got norm="global".')

    def is_grafted(params: PyTree) -> list[bool]:
        # Optax takes a function for a schedule, and passes on its result for the step.
        if isinstance(where, bool) and not jax.tree_util.all_leaves([params]):
            raise ValueError(
                f"where is {where} for the whole tree. Under optax.inject_hyperparams, "
                "put 'where' in static_args. Otherwise give a bool for each part of "
                "params, or leave where out to graft them all."
            )
        return option_per_leaf("where", True if where is None else where, params, bool)

    def init(given: PyTree) -> GraftState:
        params = without_hijax(given)
        if not jax.tree.leaves(params):
            states = sizer.init(params), pointer.init(params)
            zeros = jnp.zeros((), "float32"), jnp.zeros((), "float32")
            return GraftState(jnp.zeros((), "int32"), *states, *zeros)
        flags = is_grafted(params)
        chosen = _only(params, flags)
        _check_signs(sizer, pointer, params, flags)
        leaves = jax.tree.leaves(chosen)
        if scan_axis is None:
            axes = list(compress(scan_axes.from_metadata(given), flags))
        else:
            axes = scan_axes.read(scan_axis, params, where=flags)

        def zero_norms() -> PyTree:
            if norm == "global":
                return jnp.zeros((), numerics.real_dtype(jax.tree.leaves(params)))
            zeros = list(map(_zero_norm, leaves, axes))
            if scan_axis is None:
                zeros = list(map(labelled_norms.labelled, zeros, axes))
            return refill(unboxed(chosen), zeros)

        states = sizer.init(params), pointer.init(chosen)
        if where is not None:
            _check_muon_takes_kernels(states[1])
        return GraftState(jnp.zeros((), "int32"), *states, zero_norms(), zero_norms())

    def update(
        updates: PyTree, state: GraftState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, GraftState]:
        _check_unstacked(updates, params)
        like = updates if params is None else params
        flags = is_grafted(like)
        if scan_axis is None and norm == "leaf":
            axes = labelled_norms.axes_of(state.magnitude_norms)
        else:
            axes = scan_axes.read(scan_axis, like, where=flags)
        if len(axes) != sum(flags):
            raise ValueError(
                f"{sum(flags)} leaves are grafted, but the state is for {len(axes)}. "
                "Make the state with the same where, and a tree of the same leaves."
            )
        m_state, d_state = state.magnitude_state, state.direction_state
        whole, m_state = sizer.update(updates, m_state, params, **extra_args)
        d, d_state = pointer.update(
            _only(updates, flags), d_state, _only(params, flags), **extra_args
        )
        whole = jax.tree.leaves(whole)
        m, d = list(compress(whole, flags)), jax.tree.leaves(d)
        if norm == "global" and m:
            pairs = [vector_norms([m, d], 0)] * len(m)
        else:
            pairs = [vector_norms([[x], [y]], kept) for x, y, kept in zip(m, d, axes)]
        rate = learning_rate(state.step) if callable(learning_rate) else learning_rate
        grafted = (
            _rescale(x, d_norm, m_norm, rate, kept)
            for x, (m_norm, d_norm), kept in zip(d, pairs, axes)
        )

        def step(own: jax.Array, flag: bool, gradient: jax.Array) -> jax.Array:
            result = next(grafted) if flag else rate * widen(own)
            if flag and (isinstance(start_step, jax.Array) or start_step):
                result = jnp.where(state.step < start_step, rate * widen(own), result)
            return result.astype(jnp.result_type(gradient))

        steps = list(map(step, whole, flags, jax.tree.leaves(updates)))
        m_norms = _recorded(state.magnitude_norms, [x for x, _ in pairs])
        d_norms = _recorded(state.direction_norms, [x for _, x in pairs])
        count = optax.safe_increment(state.step)
        new_state = GraftState(count, m_state, d_state, m_norms, d_norms)
        return refill(updates, steps), new_state

    return transformation(init, update)._replace(init=init)  # init reads the metadata


def _only(tree: PyTree, flags: list[bool]) -> PyTree:
    """Without the other leaves or their boxes, as `optax.masked` shows a tree."""
    left = iter(flags)

    def keep(node: Any) -> Any:
        return optax.MaskedNode() if jax.tree.leaves(node) and not next(left) else node

    return jax.tree.map(keep, tree, is_leaf=is_box)


def _recorded(old: PyTree, norms: list[jax.Array]) -> PyTree:
    held = jax.tree.leaves(old)
    for x, y in zip(norms, held):
        scan_axes.check_state(x.shape, jnp.shape(y))
    new = list(map(scan_axes.replicated, norms[: len(held)])) or held
    return refill(old, buffers.cast_like(new, held))


@jax.jit(static_argnums=4)
def _rescale(
    d: jax.Array, d_norm: jax.Array, m_norm: jax.Array, rate: jax.Array, axes: Axes
) -> jax.Array:
    # The ratio of the norms may overflow, where the unit vector can't.
    return widen(d) * along(divide(1, d_norm), d, axes) * along(rate * m_norm, d, axes)


def _check_signs(
    magnitude: Any, direction: Any, params: PyTree, flags: list[bool]
) -> None:
    chosen = _only(params, flags)
    found = (
        signs.of_updates(magnitude, params)[flags],
        signs.of_updates(direction, chosen),
    )
    for (path, _), m, d in zip(jax.tree.leaves_with_path(chosen), *found):
        if m * d < 0:
            down, up = ("magnitude", "direction")[:: int(d)]
            raise ValueError(
                f"At {describe(path)}, {down} steps against the gradient and {up} "
                f"along it, as a scale_by_* does. Give optax.chain({up}, "
                f"optax.scale(-1)) as {up}. The graft then descends, so flip no sign "
                "after it."
            )


def _check_muon_takes_kernels(direction_state: optax.OptState) -> None:
    """Optax's Muon gives a stacked kernel to an Adam, which grafting would hide."""

    def is_muon(node: Any) -> bool:
        is_partition = isinstance(node, optax.PartitionState)
        return is_partition and set(node.inner_states) == {"adam", "muon"}

    for state in filter(is_muon, jax.tree.leaves(direction_state, is_muon)):
        moments = optax.tree.get(state.inner_states["adam"], "mu")
        for path, leaf in jax.tree.leaves_with_path(moments):
            if leaf.ndim > 2:
                raise ValueError(
                    f"where marks {describe(path)}, of shape {leaf.shape}, but Optax's "
                    "Muon would run Adam on it, since it has over two axes. Give Muon "
                    "its axes in muon_weight_dimension_numbers, or don't mark it."
                )


def _check_unstacked(updates: PyTree, params: PyTree) -> None:
    pairs = zip(jax.tree.leaves_with_path(updates), jax.tree.leaves(params))
    for (path, gradient), param in pairs:
        if jnp.shape(gradient) != jnp.shape(param):
            raise ValueError(
                f"The gradient at {describe(path)} has shape {jnp.shape(gradient)}, "
                f"and params has shape {jnp.shape(param)} there. graft takes ordinary "
                "gradients: put an aggregator before it in the chain."
            )


def _zero_norm(leaf: jax.Array, axes: Axes) -> jax.Array:
    return jnp.zeros([jnp.shape(leaf)[i] for i in axes], numerics.real_dtype([leaf]))
