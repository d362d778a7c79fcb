"""Opens checkpoints whose layout differs from today's state."""

from collections.abc import Callable
from typing import Any

import jax

from optax_surgery._core.boxes import is_box, is_variable, unboxed
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._multitask.methods.excess_mtl import ExcessMTLState
from optax_surgery._multitask.wrappers.multi_steps import MultiStepsState

# What Orbax and Flax raise for a tree of another layout.
_MISMATCH = (KeyError, TypeError, ValueError)


def restore_format_1(restore: Callable[[PyTree], PyTree], target: PyTree) -> PyTree:
    """Opens an Orbax checkpoint in today's format or the earlier one.

    In format 1, `multi_steps` and `excess_mtl` kept no partitioning boxes in their
    state. All other state is laid out as it was. `restore` is called with today's
    layout and, if that doesn't fit, with the older ones. If none fits, the error says
    what was wrong with each.

    Args:
      restore: Reads the checkpoint into a tree like the one that it is given, as
        `lambda target: checkpointer.restore(path, target)` does for Orbax.
      target: Any tree that holds today's state, concrete or abstract.

    Returns:
      The restored tree, in today's layout, like `target`.
    """
    errors: dict[str, Exception] = {}
    partial: list[tuple[int, PyTree]] = []
    for name, layout in _layouts(target).items():
        try:
            restored = restore(layout)
        except _MISMATCH as error:
            errors[name] = error
            continue
        # A lenient reader hands back the target's leaf for one that it doesn't find.
        leaves = jax.tree.leaves(restored)
        blank = _stacked_leaves(layout)
        missed = len({id(x) for x in blank} & {id(x) for x in leaves})
        if not missed:
            return refill(target, leaves)
        partial.append((missed, refill(target, leaves)))
    if partial:
        missed, best = min(partial, key=lambda pair: pair[0])
        if not errors or missed < len({id(x) for x in blank}):
            return best
    first = next(iter(errors.values()))
    if len(set(map(repr, errors.values()))) == 1:
        raise first
    reasons = (f"As {name}: {type(x).__name__}: {x}" for name, x in errors.items())
    raise ValueError(
        "The checkpoint opens in neither format. Give a target like the state that was "
        "saved.\n" + "\n".join(reasons)
    ) from first


def _layouts(target: PyTree) -> dict[str, PyTree]:
    """The different ways in which `target` may have been saved, the newest first."""

    def with_partitioned_only(tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: x if _is_always_kept(x) else unboxed(x), tree, is_leaf=is_box
        )

    layouts = {"format 2": target}
    for name, convert in [
        ("format 1", unboxed),
        ("format 2, with only linen's Partitioned boxes", with_partitioned_only),
    ]:
        layout = _map_stacked(convert, target)
        if _paths(layout) not in map(_paths, layouts.values()):
            layouts[name] = layout
    return layouts


def _is_always_kept(box: Any) -> bool:
    """Whether every checkpoint of format 2 has this box."""
    kinds = [kind.__name__ for kind in type(box).__mro__]
    return is_variable(box) or "Partitioned" in kinds


def _paths(tree: PyTree) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


def _stacked_leaves(tree: PyTree) -> list[Any]:
    parts: list[PyTree] = []
    _map_stacked(parts.append, tree)
    return jax.tree.leaves(parts)


def _map_stacked(fn: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    def convert(node: Any) -> Any:
        if isinstance(node, ExcessMTLState):
            return node._replace(root_sum_squares=fn(node.root_sum_squares))
        if isinstance(node, MultiStepsState):
            inner_state = _map_stacked(fn, node.inner_state)
            return node._replace(
                accumulated=fn(node.accumulated), inner_state=inner_state
            )
        return node

    return jax.tree.map(
        convert, tree, is_leaf=lambda x: isinstance(x, ExcessMTLState | MultiStepsState)
    )
