"""Krum: choosing the rows that lie closest to the others."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core import arguments
from optax_surgery._core.numerics import mean_weights
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._multitask.method import Aggregator
from optax_surgery._rows.geometry import Geometry


def krum(
    num_tasks: NumTasks, *, num_byzantine: int, num_selected: int = 1
) -> Aggregator:
    """Krum: the mean of the rows that are closest to their nearest neighbours.

    A row's score is the sum of its squared distances to the
    `num_tasks - num_byzantine - 2` nearest other rows, as in the paper; TorchJD sums
    plain distances. Up to `num_byzantine` rows that hold NaN are outvoted. Both counts
    shrink to fit when `row_mask` leaves few rows.

    Distances come from inner products. So in float32, rounding may choose among rows
    that differ by under 1% of their length, or are 1e30 times shorter than an outlier.

    Args:
      num_tasks: The number of rows, at least `num_byzantine + 3`. The paper's guarantee
        needs more than `2 * num_byzantine + 2`.
      num_byzantine: How many rows may be arbitrarily wrong.
      num_selected: How many of the best rows to average.

    Returns:
      An aggregator. If every row is g, its update is g.

    References:
      Blanchard et al., Machine Learning with Adversaries, 2017.
      https://proceedings.neurips.cc/paper/2017/file/f4b9ec30ad9f68f89b29639786cb62ef-Paper.pdf
    """
    task_set = TaskSet.of(num_tasks)
    count = task_set.count
    byzantine = arguments.integer("num_byzantine", num_byzantine, minimum=0)
    selected = arguments.integer("num_selected", num_selected)
    if count < byzantine + 3 or count < selected:
        raise ValueError(
            f"num_tasks must be at least num_byzantine + 3 = {byzantine + 3} and "
            f"num_selected = {selected}, got {count}. Lower them, or add rows."
        )
    return lift.stateful(
        task_set, _solve, outvotes_nan=True, byzantine=byzantine, selected=selected
    )


@jax.jit(static_argnames=("byzantine", "selected"))
def _solve(tasks: Geometry, _: None, byzantine: int, selected: int) -> lift.Solution:
    # As large as a score can hold, so that a huge outlier can't round the rest to 0.
    norms = tasks.relative_norms * 2.0 ** (jnp.finfo(tasks.dtype).maxexp // 2 - 8)
    distances = (norms[:, None] - norms[None, :]) ** 2
    distances += 2 * jnp.outer(norms, norms) * (1 - tasks.cosines)
    distances = jnp.where(tasks.broken[None], jnp.inf, distances)

    # All but a few rows are neighbours, so the last is found without a slow sort.
    others = tasks.live[None, :] & ~jnp.eye(len(norms), dtype=bool)
    neighbours = jnp.maximum(tasks.live.sum() - byzantine - 2, 1)
    farthest = lax.top_k(jnp.where(others, distances, 0), byzantine + 2)[0]
    # To pick one column of `farthest` would turn `top_k` back into a sort.
    reach = jnp.arange(byzantine + 2) < tasks.live.sum() - neighbours
    last = jnp.min(farthest, axis=1, where=reach[None], initial=jnp.inf)
    # XLA may work a distance out twice, and round it differently. So none is compared
    # with `last`: the farther rows all count as `last`, and are then taken off.
    farther = (tasks.live.sum() - 1 - neighbours).astype(last.dtype)
    capped = jnp.sum(jnp.minimum(distances, last[:, None]), axis=1, where=others)
    scores = capped - farther * jnp.where(jnp.isinf(last), 0, last)

    worst = jnp.finfo(scores.dtype).max
    scores = jnp.where(tasks.broken, worst, jnp.minimum(scores, worst / 2))
    best = lax.top_k(-jnp.where(tasks.live, scores, jnp.inf), selected)[1]
    chosen = tasks.live & jnp.any(best[:, None] == jnp.arange(len(norms))[None], axis=0)
    chosen |= tasks.broken & (tasks.broken.sum() > byzantine)
    return lift.Solution(mean_weights(chosen, norms.dtype))
