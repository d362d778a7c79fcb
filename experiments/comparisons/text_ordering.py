"""Sketched GraB and PairGraB against random reshuffling, on a transformer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_surgery as surgery
from experiments.comparisons import language
from experiments.comparisons.language import BATCH_SIZE, LENGTH
from experiments.comparisons.protocol import Budget, Contender, Learner, Problem, Splits

BUDGET = Budget(trials=6, tuning_seeds=1, seeds=5)
SKETCH_SIZE = 4096


def learner(
    ordering: Callable[..., Any],
    steps: int,
    epochs: int,
    key: jax.Array,
    learning_rate: float,
) -> Learner:
    plain = ordering is surgery.reshuffle
    options = {} if plain else {"sketch_size": SKETCH_SIZE}
    order = ordering(steps * BATCH_SIZE, key=key, **options)
    adam = language.adam(learning_rate, epochs * steps)
    example_grads = surgery.value_and_example_grads(language.loss, lazy=True)

    def mean_gradient(params: Any, order_state: Any, text: jax.Array) -> Any:
        if plain:  # It reads no gradients, so the baseline pays for a plain step alone.
            return jax.grad(language.loss)(params, text), order_state
        return order.update(example_grads(params, text)[1], order_state, params)

    def epoch(params: Any, state: Any, passages: jax.Array, _: jax.Array) -> Any:
        def step(carry: Any, ids: jax.Array) -> Any:
            params, (order_state, adam_state) = carry
            text = passages.reshape(-1, LENGTH)[ids]
            grads, order_state = mean_gradient(params, order_state, text)
            updates, adam_state = adam.update(grads, adam_state, params)
            params = optax.apply_updates(params, updates)
            return (params, (order_state, adam_state)), None

        batches = surgery.example_order(state).reshape(steps, BATCH_SIZE)
        (params, state), _ = jax.lax.scan(step, (params, state), batches)
        return params, surgery.next_epoch(state)

    return Learner(lambda params: (order.init(params), adam.init(params)), epoch)


def problem(domains: Splits, epochs: int = 8) -> Problem:
    """Trains on as much of each domain as the smallest has."""

    def pooled(split: tuple[np.ndarray, ...]) -> jax.Array:
        size = min(map(len, split))
        return jnp.concatenate([x[:size] for x in split])

    def evaluate(params: Any, split: jax.Array) -> dict[str, jax.Array]:
        return {
            "objective": language.passages_loss(params, data.train),
            "loss": language.passages_loss(params, split),
        }

    data = Splits(*map(pooled, domains))
    steps = data.train.size // (BATCH_SIZE * LENGTH)
    contenders = {
        ordering.__name__: Contender(
            functools.partial(learner, ordering, steps, epochs),
            learning_rate=language.LEARNING_RATES,
        )
        for ordering in (surgery.reshuffle, surgery.grab, surgery.pair_grab)
    }
    return Problem(data, language.init, evaluate, "loss", contenders, epochs, steps)
