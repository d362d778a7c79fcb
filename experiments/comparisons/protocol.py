"""The rules that every comparison follows: tune, retrain on fresh seeds, time."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.stats import qmc

Options = dict[str, float]
Space = dict[str, tuple[float, float]]


class Learner(NamedTuple):
    """`init(params) -> state`; `epoch(params, state, data, key) -> params, state`."""

    init: Callable[..., Any]
    epoch: Callable[..., Any]


class Contender:
    """`build(key, **options) -> Learner`, and the range to search for each option."""

    def __init__(self, build: Callable[..., Learner], **space: tuple[float, float]):
        self.build, self.space = build, space
        # The options and the key are traced, so one program serves every run.
        self.epoch = jax.jit(
            lambda options, key, *args: build(key, **options).epoch(*args)
        )


class Splits(NamedTuple):
    train: Any
    validation: Any
    test: Any


class Problem(NamedTuple):
    """`evaluate(params, split)` gives named figures. Tuning minimises `criterion`.

    `proxies` don't compete. They are runs that contenders make before their own, and
    `earlier_runs` names those of each contender, so that it is charged for them.
    Without `has_curves`, only a run's last epoch is evaluated. The options found for
    `tuned_first`, which must be the first contender, are given to all the others.
    """

    data: Splits
    init: Callable[[jax.Array], Any]
    evaluate: Callable[[Any, Any], dict[str, jax.Array]]
    criterion: str
    contenders: dict[str, Contender]
    epochs: int
    steps_per_epoch: int
    proxies: Mapping[str, Contender] = {}
    earlier_runs: Mapping[str, tuple[str, ...]] = {}
    has_curves: bool = True
    tuned_first: str | None = None


class Budget(NamedTuple):
    trials: int
    tuning_seeds: int
    seeds: int


def candidates(space: Space, count: int) -> list[Options]:
    """`count` settings that cover the space evenly, on logarithmic axes.

    This is a Hammersley set. Its first axis is a grid, so contenders try the same
    learning rates however many other options they have.
    """
    others = qmc.Halton(len(space) - 1, scramble=False).random(count + 1)[1:]
    unit = np.column_stack([np.linspace(0, 1, count), others])
    low, high = np.array(list(space.values()), float).T
    return [dict(zip(space, row.tolist())) for row in low * (high / low) ** unit]


def run(problem: Problem, name: str, options: Options, key: jax.Array) -> Iterator[Any]:
    """The parameters and the state after each epoch of a contender or a proxy."""
    contender = {**problem.contenders, **problem.proxies}[name]
    init_key, method_key, data_key = jax.random.split(key, 3)
    params = problem.init(init_key)
    state = contender.build(method_key, **options).init(params)
    for epoch_key in jax.random.split(data_key, problem.epochs):
        params, state = contender.epoch(
            options, method_key, params, state, problem.data.train, epoch_key
        )
        yield params, state


def train(problem: Problem, name: str, options: Options, seed: int) -> Iterator[Any]:
    """The parameters after each epoch. A seed fixes the start and the batches."""
    return (params for params, _ in run(problem, name, options, jax.random.key(seed)))


def tune(
    problem: Problem, name: str, budget: Budget, **given: float
) -> list[dict[str, Any]]:
    """Every trial's options and mean validation score, the best first."""

    def score(options: Options, seed: int) -> float:
        *_, params = train(problem, name, options, seed)
        figures = problem.evaluate(params, problem.data.validation)
        value = float(figures[problem.criterion])
        return value if math.isfinite(value) else math.inf

    # Seeds after the reported ones, so that a lucky trial's luck isn't reported.
    seeds = range(budget.seeds, budget.seeds + budget.tuning_seeds)
    trials = [
        {"options": options, "score": np.mean([score(options, s) for s in seeds])}
        for own in candidates(problem.contenders[name].space, budget.trials)
        for options in [given | own]
    ]
    return sorted(trials, key=lambda trial: trial["score"])


def compete(
    problem: Problem, name: str, budget: Budget, **given: float
) -> dict[str, Any]:
    """The trials, and the best one's test figures, each `[seeds, epochs]`."""
    trials = (
        tune(problem, name, budget, **given) if problem.contenders[name].space else []
    )
    options = trials[0]["options"] if trials else given
    first = 0 if problem.has_curves else problem.epochs - 1
    runs = [
        [
            problem.evaluate(params, problem.data.test)
            for params in itertools.islice(
                train(problem, name, options, seed), first, None
            )
        ]
        for seed in range(budget.seeds)
    ]
    curves = {
        figure: [[float(epoch[figure]) for epoch in run] for run in runs]
        for figure in runs[0][0]
    }
    return {"options": options, "trials": trials, "curves": curves}


def step_seconds(
    problem: Problem, options: dict[str, Options], rounds: int
) -> dict[str, float]:
    """Each contender's time for a step, from its fastest epoch.

    They take turns an epoch at a time, so that a busy spell slows them all alike. A
    proxy is timed too, under the options of the contender that runs it.
    """
    options = {
        earlier: options[name]
        for name, names in problem.earlier_runs.items()
        for earlier in names
    } | options
    endless = problem._replace(epochs=rounds + 1)
    runs = {name: train(endless, name, options[name], 0) for name in options}
    jax.block_until_ready([next(run) for run in runs.values()])  # compiles
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(next(run))
            best[name] = min(best[name], time.perf_counter() - start)
    return {name: seconds / problem.steps_per_epoch for name, seconds in best.items()}
