"""Turns a rule for the tasks' weights into an aggregator.

The rules that every aggregator keeps live here: checking the input, `row_mask`, NaN,
scale, dtypes and diagnostics. A method supplies only its maths.

Nothing here is put under `jit` by a factory, since `optax.inject_hyperparams` calls the
factory at every step. A method jits a module-level function, and binds its options.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers, numerics
from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._core.transformation import parts_of, transformation
from optax_surgery._rows.geometry import Geometry, measure
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.trees import as_update

Aggregator: TypeAlias = optax.GradientTransformationExtraArgs
Init = Callable[[PyTree], Any]
ExtraArgs = dict[str, Any]


class Weights(NamedTuple):
    """The update is `scale` times the weighted sum of the rows.

    Attributes:
      value: A weight for each row.
      scale: For methods whose weights would overflow where their update doesn't.
      kept: The rows to sum, for methods that leave out some that count.
    """

    value: jax.Array
    scale: jax.Array | None = None
    kept: jax.Array | None = None

    def apply(self, rows: Rows) -> Vector:
        rows = rows if self.kept is None else rows.masked(self.kept)
        if self.scale is None:
            return rows.combine(self.value)
        values, scale = rows.fold_scale(self.value, self.scale)
        return [_amplify(part, scale) for part in rows.combine(values)]


@jax.jit
def _amplify(x: jax.Array, scale: jax.Array) -> jax.Array:
    """What is finite stays so."""
    if jnp.iscomplexobj(x):
        return lax.complex(_amplify(x.real, scale), _amplify(x.imag, scale))
    product = x * numerics.as_multiplier(scale, x.dtype)
    return jnp.where(jnp.isfinite(x), numerics.saturate(product), product)


Step = Callable[[Rows, Any, ExtraArgs], tuple[Vector, Any]]
Weigh = Callable[[Rows, Any, ExtraArgs], tuple[Weights, Any]]
Rule = Callable[[Geometry, Any, ExtraArgs], tuple[Weights, Any]]
StepOn = Callable[[Sequence[int], Rows, Any, ExtraArgs], tuple[Vector, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    """The parts of an aggregator's `update` that a wrapper may run in its place.

    Attributes:
      task_set: The tasks, if they are fixed.
      step: Takes rows that are already read.
      weigh: Stops at the weights, for a method that weights whole rows.
      rule: Needs no rows, for a method that gets its weights from the Gram matrix.
      step_on: `step`, with the Gram matrix of the leaves that have the given indices.
      can_vmap: False if `rule` runs a user's code, which may not allow it.
    """

    task_set: TaskSet | None
    step: Step
    weigh: Weigh | None = None
    rule: Rule | None = None
    step_on: StepOn | None = None
    can_vmap: bool = True

    def run(self, rows: Rows, state: Any, extra_args: ExtraArgs) -> tuple[Vector, Any]:
        vector, new_state = self.step(rows, state, extra_args)
        return vector, rows.replicate(buffers.cast_like(new_state, state))

    @classmethod
    def from_weights(cls, task_set: TaskSet | None, weigh: Weigh) -> "Stages":
        def step(rows: Rows, state: Any, extra_args: ExtraArgs) -> Any:
            weights, state = weigh(rows, state, extra_args)
            return weights.apply(rows), state

        return cls(task_set, step, weigh)

    @classmethod
    def from_rule(
        cls, task_set: TaskSet | None, rule: Rule, can_vmap: bool
    ) -> "Stages":
        def step_on(leaves: Sequence[int], rows: Rows, *args: Any) -> Any:
            weights, state = rule(measure(rows.subset(leaves)), *args)
            return weights.apply(rows), state

        stages = cls.from_weights(task_set, lambda rows, *x: rule(measure(rows), *x))
        return dataclasses.replace(
            stages, rule=rule, step_on=step_on, can_vmap=can_vmap
        )


def aggregator(init: Init, stages: Stages) -> Aggregator:
    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        rows = read_rows(updates, params, extra_args, task_set=stages.task_set)
        vector, state = stages.run(rows, state, extra_args)
        return as_update(vector, updates, params), state

    return transformation(init, update, stages)


def stages_of(tx: Aggregator) -> Stages | None:
    """None unless the `update` of `tx` is one that `aggregator` made."""
    return parts_of(tx, Stages)


def warn_of_optimizer(state: Any, wrapper: str, others: str) -> None:
    """Not an error, since a program may treat the two parts differently afterwards."""

    def is_optimizer(node: Any) -> bool:
        name = type(node).__name__
        # Plain SGD has no state but the two links of its own chain.
        is_sgd = type(node) is tuple and node is not state
        is_sgd = is_sgd and list(map(type, node)) == [optax.EmptyState] * 2
        return (
            is_sgd
            or name.startswith("ScaleBy")
            or name in ("TraceState", "FactoredState")
        )

    if any(map(is_optimizer, jax.tree.leaves(state, is_leaf=is_optimizer))):
        warnings.warn(
            f"The aggregator given to {wrapper} seems to hold an optimizer, which "
            f"{others} would bypass: their part of the result is a plain gradient, and "
            f"adding it raises the loss. Put the optimizer after {wrapper}.",
            stacklevel=3,
        )


class GramState(NamedTuple):
    """The last step's diagnostics, and whatever the method remembers."""

    task_weights: jax.Array
    task_norms: jax.Array
    task_cosines: jax.Array
    memory: Any


class Solution(NamedTuple):
    """What a Gram-based method works out. `scale` is as in `Weights`."""

    weights: jax.Array
    memory: Any = None
    scale: jax.Array | None = None


def stateless(
    num_tasks: NumTasks | TaskSet,
    weigh: Callable[[Geometry], jax.Array],
    *,
    can_vmap: bool = True,
) -> Aggregator:
    """An aggregator from `weigh(tasks) -> weights`."""
    return stateful(
        num_tasks, lambda tasks, _: Solution(weigh(tasks)), can_vmap=can_vmap
    )


def stateful(
    num_tasks: NumTasks | TaskSet,
    solve: Callable[..., Solution],
    init_memory: Callable[[jnp.dtype], Any] = lambda dtype: None,
    *,
    reads: Callable[[Geometry, ExtraArgs], Any] | None = None,
    outvotes_nan: bool = False,
    can_vmap: bool = True,
) -> Aggregator:
    """An aggregator from `solve(tasks, memory[, reads(...)]) -> Solution`."""
    task_set = TaskSet.of(num_tasks)
    count = task_set.count

    def init(params: PyTree) -> GramState:
        dtype = state_dtype(params)
        zeros = [jnp.zeros(shape, dtype) for shape in (count, count, (count, count))]
        return GramState(zeros[0], zeros[1], zeros[2], init_memory(dtype))

    def rule(tasks: Geometry, state: GramState, extra_args: ExtraArgs) -> Any:
        inputs = [reads(tasks, extra_args)] if reads else []
        with jax.default_matmul_precision("highest"):
            solution = solve(tasks, state.memory, *inputs)
        return _guard(tasks, solution, state, outvotes_nan)

    return aggregator(init, Stages.from_rule(task_set, rule, can_vmap))


@jax.jit(static_argnums=3)
def _guard(
    tasks: Geometry, solution: Solution, state: GramState, outvotes_nan: bool
) -> tuple[Weights, GramState]:
    """Lets a broken row reach the update, and keeps it out of the memory."""
    weights = numerics.saturate(jnp.where(tasks.live, solution.weights, 0))
    kept = weights != 0 if outvotes_nan else None
    weights = numerics.nan_where(jnp.any(tasks.broken, where=kept), weights)
    scale = solution.scale
    logged = weights if scale is None else numerics.saturate(weights * scale)
    memory = optax.tree.where(tasks.broken.any(), state.memory, solution.memory)
    new_state = GramState(logged, *tasks.stats, memory)  # type: ignore[call-arg]
    return Weights(weights, scale, kept), buffers.cast_like(new_state, state)


def state_dtype(params: PyTree) -> jnp.dtype:
    return numerics.real_dtype(jax.tree.leaves(params))


def with_preference(
    num_tasks: NumTasks, weigh: Callable[..., jax.Array], preference: Any
) -> Aggregator:
    """An aggregator from `weigh(tasks, preference) -> weights`."""
    task_set = TaskSet.of(num_tasks, preference=preference)
    if preference is not None:
        preference = arguments.per_task(
            "preference", preference, task_set.count, minimum=0
        )
    return stateless(task_set, lambda tasks: weigh(tasks, preference))


def preferred(tasks: Geometry, preference: jax.Array | None) -> jax.Array:
    """The live tasks' preferences. The default is their mean."""
    if preference is None:
        return tasks.mean_weights
    return jnp.where(tasks.live, preference.astype(tasks.dtype), 0)
