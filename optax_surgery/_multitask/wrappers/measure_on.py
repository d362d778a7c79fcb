"""Weights from some of the leaves, applied to all of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optax_surgery._core import arguments
from optax_surgery._core.paths import PyTree, option_per_leaf
from optax_surgery._core.transformation import parts_of, transformation
from optax_surgery._multitask import lift
from optax_surgery._rows.trees import row_like

Selection = PyTree | Callable[[PyTree], PyTree]


class Parts(NamedTuple):
    """So that a wrapper around `measure_on` can put itself inside instead."""

    aggregator: lift.Aggregator
    selections: tuple[Selection, ...]


def measure_on(aggregator: lift.Aggregator, leaves: Selection) -> lift.Aggregator:
    """Takes the weights from the Gram matrix of some leaves, and applies them to all.

    That is GradNorm's "last shared layer". On lazy rows, measuring goes back no further
    than those leaves. The aggregator's diagnostics and guarantee cover those leaves
    alone.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `amortized` of one.
        `shared_only` goes around `measure_on`.
      leaves: A tree of bools shaped like `params`, a prefix of one, or a function from
        `params` to either.

    Returns:
      An aggregator, with the same state as `aggregator`.

    Examples:
      >>> grads = {"last": jnp.eye(2), "first": jnp.array([8.0, 0.0])}
      >>> tx = surgery.measure_on(surgery.mgda(2), {"last": True, "first": False})
      >>> params = {"last": jnp.zeros(2), "first": 0.0}
      >>> print(tx.update(grads, tx.init(params), params)[0]["first"].round(4))
      4.0
    """
    inner = arguments.transformation("aggregator", aggregator)
    inner, selections = taken_apart(inner)
    return on_common_leaves(inner, (*selections, leaves))


def taken_apart(tx: lift.Aggregator) -> Parts:
    """What `measure_on` was given; any other aggregator comes with no selections."""
    return parts_of(tx, Parts) or Parts(tx, ())


def on_common_leaves(
    inner: lift.Aggregator, selections: tuple[Selection, ...]
) -> lift.Aggregator:
    if not selections:
        return inner
    own = lift.stages_of(inner)
    if own is None or own.step_on is None:
        raise TypeError(
            "aggregator must get its weights from the Gram matrix, as pcgrad(3) does. "
            "Put chains and shared_only around measure_on, not inside it."
        )
    step_on, task_set = own.step_on, own.task_set

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        def step(*args: Any) -> Any:
            like = row_like(updates) if params is None else params
            return step_on(find(selections, like), *args)

        tx = lift.aggregator(inner.init, lift.Stages(task_set, step))
        return tx.update(updates, state, params, **extra_args)

    return transformation(inner.init, update, Parts(inner, selections))


def find(selections: tuple[Selection, ...], params: PyTree) -> list[int]:
    """The indices of the leaves that every selection marks."""
    flags = zip(*(option_per_leaf("leaves", x, params, bool) for x in selections))
    chosen = [i for i, each in enumerate(flags) if all(each)]
    if not chosen:
        raise ValueError(
            "leaves is False for every leaf, which leaves nothing to measure. Mark "
            "some parameters that all tasks use as True."
        )
    return chosen
