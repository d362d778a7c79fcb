"""Weightings that don't look at the gradients, and so form no Gram matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments, prng
from optax_surgery._core.numerics import mean_weights
from optax_surgery._core.paths import PyTree
from optax_surgery._core.task_record import Record
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.call import Call, Weights
from optax_surgery._multitask.method import Aggregator, Method


class LinearState(NamedTuple):
    task_weights: jax.Array
    tasks: Record = None


class RandomWeightsState(NamedTuple):
    task_weights: jax.Array
    key: jax.Array
    tasks: Record = None


def average(num_tasks: NumTasks) -> Aggregator:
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
) -> Aggregator:
    """The sum of `weights[i]` times row i; by default the plain sum.

    The weights aren't renormalised when `row_mask` leaves tasks out.

    Returns:
      An aggregator. If every row is g, its update is `sum(weights) * g`.
    """
    task_set = TaskSet.of(num_tasks, limited=False, weights=weights)
    vector = 1 if weights is None else task_set.option("weights", weights)
    return _fixed(task_set, vector)


def random_weights(num_tasks: NumTasks, *, key: prng.Key = 0) -> Aggregator:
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

    def weigh(call: Call, state: RandomWeightsState) -> Any:
        kept, used = prng.advance(state.key)
        weights = prng.softmax_weights(used, call.live)
        return Weights(weights), RandomWeightsState(weights, kept)

    return Method.from_weights(init, weigh, task_set).as_aggregator()


def _fixed(task_set: TaskSet, vector: Any) -> Aggregator:
    """With no `vector`, the weights are those of the mean."""

    def init(params: PyTree) -> LinearState:
        return LinearState(jnp.zeros(task_set.count, lift.state_dtype(params)))

    def weigh(call: Call, state: LinearState) -> Any:
        if vector is None:
            weights = mean_weights(call.live, call.rows.dtype)
        else:
            weights = jnp.where(call.live, jnp.asarray(vector, call.rows.dtype), 0)
        return Weights(weights), LinearState(weights)

    return Method.from_weights(init, weigh, task_set).as_aggregator()
