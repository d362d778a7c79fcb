"""Runs the comparisons, and writes a table and a picture for each."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from experiments.comparisons import (
    cartpole,
    corpus,
    digits,
    forgetting,
    grafting,
    helmholtz,
    last_block,
    mixtures,
    mnist,
    objectives,
    objectives_report,
    ordering,
    protocol,
    report,
    text_ordering,
    token_ordering,
    word_features,
)
from experiments.comparisons.steering import adapter, contest, models, texts
from experiments.comparisons.steering import report as steering_report
from experiments.comparisons.steering.training import Setting


class Comparison(NamedTuple):
    problem: Callable[[], protocol.Problem]
    budget: protocol.Budget
    report: Callable[[report.Entries], report.Report]
    timing_rounds: int = 20


COMPARISONS = {
    "digits": Comparison(digits.problem, digits.BUDGET, report.digits),
    "helmholtz": Comparison(helmholtz.problem, helmholtz.BUDGET, report.helmholtz),
    "cartpole": Comparison(cartpole.problem, cartpole.BUDGET, cartpole.report),
    "objectives": Comparison(
        lambda: objectives.problem(word_features.load()),
        objectives.BUDGET,
        objectives_report.report,
        timing_rounds=3,
    ),
    "forgetting": Comparison(
        lambda: forgetting.problem(last_block.load()),
        forgetting.BUDGET,
        forgetting.report,
        timing_rounds=2,
    ),
    "ordering_logistic": Comparison(
        lambda: ordering.problem(mnist.load(), ()), ordering.BUDGET, report.ordering
    ),
    "ordering_decay": Comparison(
        lambda: ordering.problem(mnist.load(), (), decay=True),
        ordering.BUDGET,
        report.ordering,
    ),
    "ordering_mlp": Comparison(
        lambda: ordering.problem(mnist.load(), (32,)), ordering.BUDGET, report.ordering
    ),
    "grafting": Comparison(
        lambda: grafting.problem(texts.wikipedia()),
        grafting.BUDGET,
        report.grafting,
        timing_rounds=2,
    ),
    "transformer_mixtures": Comparison(
        lambda: mixtures.problem(corpus.load()),
        mixtures.BUDGET,
        report.mixtures,
        timing_rounds=10,
    ),
    "transformer_ordering": Comparison(
        lambda: text_ordering.problem(corpus.load()),
        text_ordering.BUDGET,
        report.ordering,
        timing_rounds=10,
    ),
}


class Contest(NamedTuple):
    """A comparison with a protocol of its own, whose costs aren't timed."""

    compete: Callable[[], dict[str, Any]]
    report: Callable[[dict[str, Any]], report.Report]


def _steered(setting: Callable[..., Setting]) -> Contest:
    return Contest(
        lambda: contest.compete(setting(texts.load(), texts.TARGETS)),
        steering_report.report,
    )


def _ordered(setting: Callable[[bytes], token_ordering.Setting]) -> Contest:
    return Contest(
        lambda: token_ordering.compete(
            setting(corpus.without_repeats(texts.wikipedia()))
        ),
        token_ordering.report,
    )


CONTESTS = {
    "steering_mlp": _steered(models.mlp),
    "steering_transformer": _steered(models.transformer),
    "steering_pretrained": _steered(adapter.setting),
    "token_order_bytes": _ordered(token_ordering.with_bytes),
    "token_order_subwords": _ordered(token_ordering.with_subwords),
    "token_order_pretrained": _ordered(token_ordering.pretrained),
}
NAMES = [*COMPARISONS, *CONTESTS]


def run(comparison: Comparison, stem: Path, costs_only: bool = False) -> str:
    """Writes `stem` as .json (trials and curves), .md and .png. Returns the table."""
    problem, saved = comparison.problem(), stem.with_suffix(".json")
    if not costs_only:
        results = {}
        for name in problem.contenders:
            print(f"Tuning and training {name}", flush=True)
            given = results.get(problem.tuned_first, {}).get("options", {})
            results[name] = protocol.compete(problem, name, comparison.budget, **given)
        saved.write_text(json.dumps(results))

    results = json.loads(saved.read_text())
    options = {name: result["options"] for name, result in results.items()}
    seconds = protocol.step_seconds(problem, options, comparison.timing_rounds)
    entries = {
        name: report.Entry(
            options[name],
            result["curves"],
            seconds[name],
            problem.steps_per_epoch,
            tuple(seconds[x] for x in problem.earlier_runs.get(name, ())),
        )
        for name, result in results.items()
    }
    written = comparison.report(entries)
    written.save(stem)
    return written.tables


def hold(held: Contest, stem: Path, costs_only: bool = False) -> str:
    """The same for a `Contest`."""
    saved = stem.with_suffix(".json")
    if not costs_only:
        saved.write_text(json.dumps(held.compete()))
    written = held.report(json.loads(saved.read_text()))
    written.save(stem)
    return written.tables


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("experiments.comparisons", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(NAMES)}; by default, all"
    )
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument(
        "--costs-only",
        action="store_true",
        help="keep the last run's results, and only time the steps again",
    )
    args = parser.parse_args(argv)
    stems = {x: args.output / f"comparisons_{x}" for x in args.names or NAMES}
    for name, stem in stems.items():
        if name not in NAMES:
            parser.error(f"no comparison {name!r}; choose from {NAMES}")
        if args.costs_only and not stem.with_suffix(".json").exists():
            parser.error(f"{stem}.json is missing; run once without --costs-only")

    args.output.mkdir(parents=True, exist_ok=True)
    # Without a cache, compiling would be nearly all of the time of --costs-only.
    jax.config.update("jax_compilation_cache_dir", str(args.output / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for name, stem in stems.items():
        print(f"## {name}\n", flush=True)
        if name in CONTESTS:
            tables = hold(CONTESTS[name], stem, args.costs_only)
        else:
            tables = run(COMPARISONS[name], stem, args.costs_only)
        print(f"\n{tables}\nWrote {stem}.md and {stem}.png\n", flush=True)


if __name__ == "__main__":
    main()
