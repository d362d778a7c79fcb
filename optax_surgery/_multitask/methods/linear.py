"""Weightings that don't look at the gradients, and so form no Gram matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments, prng
from optax_surgery._core.numerics import mean_weights
from optax_surgery._core.paths import PyTree
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._rows.rows import Rows


class LinearState(NamedTuple):
    task_weights: jax.Array


class RandomWeightsState(NamedTuple):
    task_weights: jax.Array
    key: jax.Array


def average(num_tasks: NumTasks) -> lift.Aggregator:
    """The mean of the rows: the baseline for every other method.

    Returns:
      An aggregator. If every row is g, its update is g.

    Examples:
      >>> tx, grads = surgery.average(2), jnp.array([[1.0, 0.0], [-1.0, 1.0]])
      >>> tx.update(grads, tx.init(grads[0]))[0].tolist()
      [0.0, 0.5]
    """
    return _fixed(TaskSet.of(num_tasks, limited=False), None)


def weighted_sum(
    num_tasks: NumTasks, *, weights: arguments.PerTask | None = None
) -> lift.Aggregator:
    """The sum of `weights[i]` times row i; by default the plain sum.

    The weights aren't renormalised when `row_mask` leaves tasks out.

    Returns:
      An aggregator. If every row is g, its update is `sum(weights) * g`.
    """
    task_set = TaskSet.of(num_tasks, limited=False, weights=weights)
    if weights is None:
        return _fixed(task_set, 1)
    return _fixed(task_set, arguments.per_task("weights", weights, task_set.count))


def random_weights(num_tasks: NumTasks, *, key: prng.Key = 0) -> lift.Aggregator:
    """Random gradient weighting: a weighted mean of the rows, drawn at each step.

    The weights are `softmax(z)`, with z standard normal. `random_loss_weights` does the
    same in one backward pass.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Lin et al., Reasonable Effectiveness of Random Weighting, 2022.
      https://arxiv.org/abs/2111.10603
    """
    task_set = TaskSet.of(num_tasks)
    count = task_set.count
    prng.check(key)

    def init(params: PyTree) -> RandomWeightsState:
        weights = jnp.zeros(count, lift.state_dtype(params))
        return RandomWeightsState(weights, prng.data(key))

    def weigh(rows: Rows, state: RandomWeightsState, _: lift.ExtraArgs) -> Any:
        kept, used = prng.advance(state.key)
        weights = prng.softmax_weights(used, rows.live)
        return lift.Weights(weights), RandomWeightsState(weights, kept)

    return lift.aggregator(init, lift.Stages.from_weights(task_set, weigh))


def _fixed(task_set: TaskSet, vector: Any) -> lift.Aggregator:
    """With no `vector`, the weights are those of the mean."""

    def init(params: PyTree) -> LinearState:
        return LinearState(jnp.zeros(task_set.count, lift.state_dtype(params)))

    def weigh(rows: Rows, state: LinearState, _: lift.ExtraArgs) -> Any:
        if vector is None:
            weights = mean_weights(rows.live, rows.dtype)
        else:
            weights = jnp.where(rows.live, jnp.asarray(vector, rows.dtype), 0)
        return lift.Weights(weights), LinearState(weights)

    return lift.aggregator(init, lift.Stages.from_weights(task_set, weigh))
