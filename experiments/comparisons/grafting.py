"""Moving a transformer from a tuned Adam to Muon, with and without a new sweep."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import optax_surgery as surgery
from experiments.comparisons import corpus, language
from experiments.comparisons.language import BATCH_SIZE, LENGTH
from experiments.comparisons.protocol import Budget, Contender, Learner, Problem

BUDGET = Budget(trials=6, tuning_seeds=2, seeds=8)


def matrices(params: Any) -> Any:
    """The blocks' kernels, which stack their layers along axis 0."""
    return jax.tree.map(lambda x: x.ndim == 3, params)


def muon(rate: optax.ScalarOrSchedule, **options: Any) -> optax.GradientTransformation:
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    return optax.contrib.muon(rate, muon_weight_dimension_numbers=axes, **options)


def adam(schedule: Callable[..., Any], learning_rate: float) -> Any:
    return optax.adam(schedule(learning_rate))


def graft(schedule: Callable[..., Any], learning_rate: float) -> Any:
    magnitude = adam(schedule, learning_rate)
    return surgery.graft(magnitude, muon(1.0), where=matrices, scan_axis=0)


def beside_adam(
    schedule: Callable[..., Any],
    learning_rate: float,
    factor: float = 1,
    **options: Any,
) -> Any:
    """Muon on the matrices, at `factor` times Adam's rate on the rest."""
    parts = {
        True: muon(schedule(factor * learning_rate), **options),
        False: adam(schedule, learning_rate),
    }
    return optax.partition(parts, matrices)


def learner(optimizer: Any, steps: int, _: jax.Array, **options: float) -> Learner:
    tx = optimizer(functools.partial(language.schedule, total_steps=steps), **options)

    def epoch(params: Any, state: Any, passages: jax.Array, key: jax.Array) -> Any:
        def step(carry: Any, text: jax.Array) -> Any:
            params, state = carry
            grads = jax.grad(language.loss)(params, text)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        shuffled = jax.random.permutation(key, passages.reshape(-1, LENGTH))
        batches = shuffled.reshape(steps, BATCH_SIZE, LENGTH)
        return jax.lax.scan(step, (params, state), batches)[0]

    return Learner(tx.init, epoch)


def problem(text: bytes, steps: int = 600) -> Problem:
    """One pass. Every other contender is given Adam's tuned rate."""
    data = corpus.split(text, steps, held_out=128)

    def contender(optimizer: Any, **space: tuple[float, float]) -> Contender:
        return Contender(functools.partial(learner, optimizer, steps), **space)

    contenders = {
        "adam": contender(adam, learning_rate=language.LEARNING_RATES),
        "muon, untuned": contender(beside_adam),
        "muon, tuned": contender(beside_adam, factor=(0.5, 16)),
        "consistent_rms": contender(functools.partial(beside_adam, consistent_rms=0.2)),
        "graft": contender(graft),
    }
    return Problem(
        data,
        language.init,
        lambda params, split: {"loss": language.passages_loss(params, split)},
        "loss",
        contenders,
        epochs=1,
        steps_per_epoch=steps,
        tuned_first="adam",
    )
