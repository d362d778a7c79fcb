"""The interface of a loss balancer, and the rules that all of them keep."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_surgery import _arguments
from optax_surgery._numerics import widen


class LossBalancer(NamedTuple):
    """Three pure functions. `losses` is a `[tasks]` array, or a sequence or dict.

    Attributes:
      init: `init() -> state`.
      loss: `loss(state, losses)` is the scalar to differentiate.
      update: `update(state, losses, new_losses=None) -> state`, once for each step.
        A step with a loss that isn't finite leaves the state as it was.
    """

    init: Callable[[], Any]
    loss: Callable[[Any, Any], jax.Array]
    update: Callable[..., Any]


class BalancerState(NamedTuple):
    """`task_weights` is the derivative of the last step's scalar by each loss."""

    task_weights: jax.Array
    memory: Any


def balancer(
    num_tasks: int,
    scalarize: Callable[[Any, jax.Array], jax.Array],
    init_memory: Callable[[], Any] = lambda: None,
    learn: Callable[..., Any] = lambda memory, losses: memory,
    *,
    per_task_options: Mapping[str, Any] | None = None,
    floors: Any = None,
    needs_new_losses: bool = False,
) -> LossBalancer:
    """Built from `scalarize(memory, losses)` and `learn(memory, losses[, new])`."""
    count = _arguments.task_count(num_tasks)

    def read(name: str, losses: Any) -> jax.Array:
        _arguments.same_tasks({name: losses, **(per_task_options or {})})
        vector = widen(_arguments.vector(name, losses, count))
        if floors is not None and not any(map(_arguments.is_traced, (vector, floors))):
            _check_floors(name, np.asarray(vector), np.asarray(floors, vector.dtype))
        return vector

    def init(*params: Any) -> BalancerState:
        if params:
            raise TypeError(
                "A loss balancer's init takes no parameters. It stands outside "
                "optax.chain: differentiate balancer.loss(balancer.init(), losses)."
            )
        return BalancerState(jnp.zeros(count), init_memory())

    def loss(state: BalancerState, losses: Any) -> jax.Array:
        _check_state(state)
        return scalarize(lax.stop_gradient(state.memory), read("losses", losses))

    def update(state: BalancerState, losses: Any, new_losses: Any = None) -> Any:
        _check_state(state)
        _arguments.same_tasks({"losses": losses, "new_losses": new_losses})
        vectors = [read("losses", losses)]
        if needs_new_losses:
            if new_losses is None:
                raise TypeError(
                    "This balancer needs new_losses: the losses on the same batch "
                    "after the parameters' step."
                )
            vectors.append(read("new_losses", new_losses))
        vectors = lax.stop_gradient(vectors)
        weights = jax.grad(scalarize, argnums=1)(state.memory, vectors[0])
        stepped = BalancerState(weights, learn(state.memory, *vectors))
        numbers = jax.tree.leaves((vectors, stepped))
        finite = jnp.stack([jnp.isfinite(x).all() for x in numbers]).all()
        stepped = jax.tree.map(lambda new, old: new.astype(old.dtype), stepped, state)
        return optax.tree.where(finite, stepped, state)

    return LossBalancer(init, loss, update)


def with_gradient(value: jax.Array, weights: jax.Array, losses: jax.Array) -> jax.Array:
    """`value`, with `weights` as its derivative by the losses."""
    change = losses - lax.stop_gradient(losses)
    return lax.stop_gradient(value) + jnp.sum(lax.stop_gradient(weights) * change)


def _check_state(state: Any) -> None:
    if not isinstance(state, BalancerState):
        raise TypeError(
            "A loss balancer takes its state from init() first, and then the losses, "
            f"but got a {type(state).__name__} first."
        )


def _check_floors(name: str, losses: np.ndarray, floors: np.ndarray) -> None:
    for task in np.flatnonzero(losses < floors):
        raise ValueError(
            f"{name}[{task}] is {losses[task]}, under its floor of {floors[task]}. "
            "Add a constant to that loss, or lower famo's min_losses."
        )
