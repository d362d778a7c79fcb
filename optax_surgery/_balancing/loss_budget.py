"""Minimises some losses while it holds others under limits.

Each held loss has a Lagrange multiplier, which a controller moves. It works on the
multiplier's logarithm, from the loss's excess as a share of its budget, so neither
depends on the loss's units.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._balancing.balancer import LossBalancer, balancer
from optax_surgery._core import arguments
from optax_surgery._core.tasks import NumTasks, TaskSet

# Multipliers, in units of the minimised losses over the budget. They start low, since a
# weight that is too high at first keeps the other losses from learning.
_FLOOR, _START, _CEILING = 1e-5, 1e-3, 1e3
# The excess also acts at once. With only its sum over time, the loss would swing.
_PROPORTIONAL_GAIN = 1.5
_LARGEST_EXCESS = 20  # so that one spike doesn't rule for long


class BudgetMemory(NamedTuple):
    """An entry for each task. An excess is `loss / budget - 1`."""

    seen: jax.Array
    last_losses: jax.Array
    peak_losses: jax.Array
    log_multipliers: jax.Array
    mean_excess: jax.Array
    excess_variance: jax.Array
    steps_at_ceiling: jax.Array


def loss_budget(
    num_tasks: NumTasks,
    *,
    budgets: arguments.PerTask,
    learning_rate: arguments.Scalar = 0.025,
) -> LossBalancer:
    """Minimises the sum of some losses, and holds each of the others under a budget.

    The scalar is `sum(free losses) + sum(multiplier * held loss)`, divided so that a
    large multiplier doesn't lengthen the step. A multiplier rises while its loss is
    over budget, and falls to nearly 0 while it is under. So a loss may pass its budget
    for a while: the budget holds on average, once the multiplier has settled, which
    takes some hundreds of steps. Rare spikes are discounted, so a loss that owes much
    of its mean to them stays over its budget.

    If a budget can't be met, its multiplier reaches a ceiling, and the free losses all
    but stop. `metrics` counts such steps, as `steps_at_ceiling`, which then keeps
    growing.

    Args:
      num_tasks: A count, a list of the tasks' names, or the tree of losses.
      budgets: A positive limit for each loss to hold, and `inf` for each to minimise.
        Subtract any large constant from a held loss, such as its value at the start.
      learning_rate: About how far a multiplier's logarithm moves in a step, while its
        loss is twice its budget. Lower it if that loss swings slowly.

    Returns:
      A `LossBalancer`, with the functions `init`, `loss` and `update`.

    Examples:
      >>> balancer = surgery.loss_budget(2, budgets={"fit": jnp.inf, "size": 1.0})
      >>> losses = lambda w: {"fit": (w - 3) ** 2, "size": w**2}
      >>> def step(_, carry):
      ...     w, state = carry
      ...     slope = jax.grad(lambda w: balancer.loss(state, losses(w)))(w)
      ...     return w - 0.05 * slope, balancer.update(state, losses(w))
      >>> w, state = jax.lax.fori_loop(0, 1000, step, (0.0, balancer.init()))
      >>> print(f"{w:.2f}")
      1.00

    References:
      Stooke, Achiam and Abbeel, Responsive Safety in Reinforcement Learning by PID
      Lagrangian Methods, 2020. https://arxiv.org/abs/2007.03964
    """
    task_set = TaskSet.of(num_tasks, budgets=budgets)
    given = _read_budgets(task_set.arranged("budgets", budgets), task_set.count)
    arguments.number("learning_rate", learning_rate, minimum=0)

    def held_and_limits(dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
        limits = jnp.asarray(given, dtype)
        return limits != jnp.inf, jnp.where(limits == jnp.inf, 1, limits)

    def init() -> BudgetMemory:
        dtypes = bool, *[None] * 5, jnp.int32
        return BudgetMemory(*(jnp.zeros(task_set.count, x) for x in dtypes))

    def scalarize(memory: BudgetMemory, losses: jax.Array, live: jax.Array) -> Any:
        held, _ = held_and_limits(losses.dtype)
        # An absent task keeps its share, or one that came seldom could never outweigh.
        pulls = held & memory.seen
        logs = memory.log_multipliers + _PROPORTIONAL_GAIN * _push(memory)
        # Multipliers count as shares of the step, but for a loss in other units.
        sizes = jnp.where(pulls, memory.peak_losses, 1) / _free_peak(memory, held)
        shares = logs + jnp.log(jnp.clip(1, sizes, 10 * sizes))
        total = jax.nn.logsumexp(jnp.append(jnp.where(pulls, shares, -jnp.inf), 0))
        weights = jnp.exp(jnp.where(pulls, logs, 0) - total)
        return jnp.sum(weights * losses, where=live & (pulls | ~held))

    def learn(memory: BudgetMemory, losses: jax.Array, live: jax.Array) -> BudgetMemory:
        held, limits = held_and_limits(losses.dtype)
        # A multiplier's first value is set by the size of the free losses.
        live &= ~held | jnp.any(~held & (live | memory.seen))
        new = _watch(memory, losses, held, limits)
        new = jax.tree.map(lambda x, old: jnp.where(live, x, old), new, memory)

        def log_multiplier(share: float, size: jax.Array) -> jax.Array:
            return jnp.log(share * size) - jnp.log(limits)

        # A free loss may be 0 whatever its gradient, as a policy's is on fresh data.
        before, now = (jnp.sum(abs(x.last_losses), where=~held) for x in (memory, new))
        start = log_multiplier(_START, jnp.maximum(now, 1e-3))
        floor = log_multiplier(_FLOOR, jnp.maximum(jnp.minimum(before, now), 1e-6))
        ceiling = log_multiplier(_CEILING, _free_peak(new, held))
        logs = jnp.where(memory.seen, memory.log_multipliers, start)
        logs = jnp.clip(logs + learning_rate * _push(new), floor, ceiling)
        at_ceiling = memory.steps_at_ceiling + (held & live & (logs >= ceiling))
        logs = jnp.where(held & live, logs, memory.log_multipliers)
        return new._replace(log_multipliers=logs, steps_at_ceiling=at_ceiling)

    check = functools.partial(_check_pairing, budgets, task_set)
    return balancer(task_set, scalarize, init, learn, check=check)


def _check_pairing(
    budgets: Any, tasks: TaskSet, name: str, losses: Any, *_: Any
) -> None:
    """A mix-up of rows would hold the loss to be minimised, and minimise the other."""
    if not isinstance(budgets, Mapping) or tasks.is_list:
        return
    is_named = TaskSet.of_tree(name, losses).names
    if not is_named and list(budgets) != (rows := arguments.task_keys(budgets)):
        raise ValueError(
            f"budgets is written in the order {list(budgets)}, but JAX puts it in the "
            f"order {rows}, so it isn't clear which loss has which budget. Give the "
            "losses as a dict too, or num_tasks as a list of their names."
        )


def _watch(
    memory: BudgetMemory, losses: jax.Array, held: jax.Array, limits: jax.Array
) -> BudgetMemory:
    """Follows each excess: at once if it is steady, and on average if it is noisy."""
    excess, last = (
        jnp.where(held, jnp.clip(x / limits - 1, -_LARGEST_EXCESS, _LARGEST_EXCESS), 0)
        for x in (losses, jnp.where(memory.seen, memory.last_losses, losses))
    )
    variance = 0.95 * memory.excess_variance + 0.05 * (excess - last) ** 2 / 2
    rate = jnp.maximum(_trust(variance), 0.1)
    sizes = jnp.where(held, limits * jnp.maximum(1 + excess, 1), abs(losses))
    return memory._replace(
        seen=jnp.ones_like(memory.seen),
        last_losses=losses,
        peak_losses=jnp.maximum(memory.peak_losses, sizes),
        mean_excess=(1 - rate) * memory.mean_excess + rate * excess,
        excess_variance=variance,
    )


def _trust(variance: jax.Array) -> jax.Array:
    return 1 / (1 + 3 * variance)


def _push(memory: BudgetMemory) -> jax.Array:
    """The excess, discounted for its noise. It grows slowly once it is large."""
    return jnp.arcsinh(memory.mean_excess * jnp.sqrt(_trust(memory.excess_variance)))


def _free_peak(memory: BudgetMemory, held: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.sum(memory.peak_losses, where=~held), 1)


def _read_budgets(budgets: Any, count: int) -> Any:
    rule = "a positive limit for each loss to hold, and inf for each to minimise"
    values = arguments.flattened(budgets)
    try:
        array = arguments.vector("budgets", values, count)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} Give {rule}.") from None
    if (known := arguments.on_host(values)) is None:
        return array
    if known.dtype.kind in "bc" or not np.all(known > 0):
        raise ValueError(
            f"budgets must have {rule}, got {budgets}. For a limit of 0 or less, add a "
            "constant to both the loss and its limit, about as large as the loss's "
            "range."
        )
    if np.isfinite(known).all():
        raise ValueError(
            f"budgets limits every loss, which leaves none to minimise. Give {rule}."
        )
    return known.astype(float)
