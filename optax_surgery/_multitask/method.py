"""`Method`: the one interface through which methods and wrappers compose.

A user sees an Optax transformation. Its `update` carries a `Method`, which offers
the same work in parts. A wrapper gets one from `Method.of`, and returns another. A
foreign transformation, such as a chain, is adapted to the same interface there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import optax

from optax_surgery._core import arguments, buffers
from optax_surgery._core.paths import PyTree, Vector, option_per_leaf
from optax_surgery._core.tasks import TaskSet
from optax_surgery._core.transformation import transformation
from optax_surgery._multitask.call import Call, ExtraArgs, Weights
from optax_surgery._rows.geometry import Geometry, measure
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.trees import as_update, is_factored_leaf, row_like

Aggregator: TypeAlias = optax.GradientTransformationExtraArgs
Init = Callable[[PyTree], Any]
Weigh = Callable[[Call, Any], tuple[Weights, Any]]
# A tree of bools shaped like `params`, a prefix of one, or a function to either.
LeafMask = PyTree | Callable[[PyTree], PyTree]


class Rule(NamedTuple):
    """Weights that need only the rows' geometry, wherever that comes from.

    Attributes:
      solve: `solve(geometry, state, extra_args) -> (weights, state)`.
      masks: The geometry is that of the leaves that all of these mark.
      can_vmap: False if `solve` runs a user's code, which may not allow it.
    """

    solve: Callable[[Geometry, Any, ExtraArgs], tuple[Weights, Any]]
    masks: tuple[LeafMask, ...] = ()
    can_vmap: bool = True

    def on(self, leaves: LeafMask) -> Self:
        return self._replace(masks=(*self.masks, leaves))

    def leaves(self, call: Call) -> list[int]:
        """The indices of those to measure."""
        like = call.like_params() if self.masks else None
        flags = [option_per_leaf("leaves", x, like, bool) for x in self.masks]
        chosen = [i for i in range(call.rows.num_leaves) if all(x[i] for x in flags)]
        if not chosen:
            raise ValueError(
                "leaves is False for every leaf, which leaves nothing to measure. Mark "
                "some parameters that all tasks use as True."
            )
        return chosen


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """An aggregator. A part is None where it has no such thing.

    Attributes:
      init: `init(params) -> state`.
      step: `step(call, state) -> (update, state)`, with a flat update.
      task_set: The tasks; None if it is or holds a foreign transformation.
      is_paired: Whether `other_grads`, if given, are read into its `Call`.
      weigh: `step` up to the weights, if it weights whole rows.
      rule: `weigh` from the geometry on, if it needs no more of the rows.
      on_leaves: Makes the same method with the geometry of only some leaves.
      takes_boxes: Whether `per_leaf` gives `init` boxed leaves. Checkpoints fix this.
    """

    init: Init
    step: Callable[[Call, Any], tuple[Vector, Any]]
    task_set: TaskSet | None
    is_paired: bool = False
    weigh: Weigh | None = None
    rule: Rule | None = None
    on_leaves: Callable[[LeafMask], "Method"] | None = None
    takes_boxes: bool = True

    @classmethod
    def from_weights(
        cls, init: Init, weigh: Weigh, task_set: TaskSet | None, is_paired: bool = False
    ) -> Self:
        def step(call: Call, state: Any) -> tuple[Vector, Any]:
            weights, state = weigh(call, state)
            vector = call.combine(weights) if is_paired else weights.apply(call.rows)
            return vector, state

        return cls(init, step, task_set, is_paired, weigh)

    @classmethod
    def from_rule(cls, init: Init, rule: Rule, task_set: TaskSet | None) -> Self:
        def weigh(call: Call, state: Any) -> tuple[Weights, Any]:
            geometry = measure(call.rows.subset(rule.leaves(call)))
            return rule.solve(geometry, state, call.extra_args)

        return dataclasses.replace(
            cls.from_weights(init, weigh, task_set),
            rule=rule,
            on_leaves=lambda leaves: cls.from_rule(init, rule.on(leaves), task_set),
        )

    @classmethod
    def of(cls, aggregator: Aggregator) -> "Method":
        """Any transformation of stacked gradients, ours or foreign."""
        tx = arguments.transformation("aggregator", aggregator)
        code, own = getattr(tx.update, "surgery_method", (None, None))
        # `functools.wraps` copies it to a user's function, which must not be skipped.
        if own and code == getattr(tx.update, "__code__", None):
            return dataclasses.replace(own, init=tx.init)

        def step(call: Call, state: Any) -> tuple[Vector, Any]:
            extra_args = dict(call.extra_args)
            if call.other_rows is not None:
                extra_args["other_grads"] = call.as_tree(call.other_rows)
            grads = call.as_tree(call.rows)
            update, state = tx.update(grads, state, call.params, **extra_args)
            return jax.tree.leaves(update), state

        return cls(tx.init, step, None)

    def as_aggregator(self) -> Aggregator:
        tx = transformation(self.init, self._update)
        # An attribute, since `jax.named_call` and others need a plain function.
        vars(tx.update)["surgery_method"] = tx.update.__code__, self
        return tx

    def read(self, grads: PyTree, params: PyTree, extra_args: ExtraArgs) -> Call:
        rows = read_rows(grads, params, extra_args, task_set=self.task_set)
        others = extra_args.get("other_grads") if self.is_paired else None
        if others is not None:
            like = row_like(grads) if params is None else params
            try:
                others = read_rows(others, like, extra_args, task_set=self.task_set)
            except ValueError as error:
                raise ValueError(f"In other_grads: {error}") from error
        structure = jax.tree.structure(grads, is_leaf=is_factored_leaf)
        return Call(rows, others, structure, params, extra_args)

    def _update(
        self, grads: PyTree, state: Any, params: PyTree, /, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        call = self.read(grads, params, extra_args)
        vector, new_state = self.step(call, state)
        if self.task_set:  # a foreign state may hold anything, so is left as it comes
            new_state = call.rows.replicate(buffers.cast_like(new_state, state))
        return as_update(vector, grads, params), new_state
