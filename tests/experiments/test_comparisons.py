"""The comparisons' rules, and a short version of each."""

import inspect
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import optax_surgery as surgery
from experiments.comparisons import (
    digits,
    helmholtz,
    mnist,
    ordering,
    protocol,
    report,
)
from experiments.comparisons.__main__ import Comparison, main, run
from experiments.comparisons.multitask import MEAN, TUNED

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def small_digits():
    """Stands in for MNIST, which the tests don't install."""
    source = load_digits()
    return mnist.make_splits(source.data / 16, source.target)


@pytest.fixture(scope="module")
def overlaid():
    return digits.problem(epochs=3)


def final_figures(problem, name, **options):
    *_, params = protocol.train(problem, name, options, seed=0)
    return jax.tree.map(float, problem.evaluate(params, problem.data.test))


def test_extra_options_get_no_extra_trials():
    alone = protocol.candidates({"rate": (0.01, 100)}, 5)
    both = protocol.candidates({"rate": (0.01, 100), "weight": (2, 50)}, 5)
    for trials in (alone, both):
        assert [x["rate"] for x in trials] == pytest.approx([0.01, 0.1, 1, 10, 100])
    weights = {x["weight"] for x in both}
    assert len(weights) == 5
    assert 2 <= min(weights) < 10 < max(weights) <= 50


def test_tuning_reads_validation_and_the_report_reads_test():
    keys = []

    def init(key):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        return 0.0

    def build(key, value):
        # The first trial diverges, which must not upset the choice.
        result = jnp.where(value < 2, jnp.nan, value)
        return protocol.Learner(lambda _: (), lambda *_: (result, ()))

    problem = protocol.Problem(
        protocol.Splits(None, validation=10.0, test=1000.0),
        init,
        lambda params, target: {"gap": abs(params - target)},
        "gap",
        {"only": protocol.Contender(build, value=(1, 1000))},
        epochs=1,
        steps_per_epoch=1,
    )
    result = protocol.compete(problem, "only", protocol.Budget(4, 2, seeds=3))
    assert result["options"] == pytest.approx({"value": 10})
    np.testing.assert_allclose(result["curves"]["gap"], np.full((3, 1), 990))
    tuning, reported = keys[:-3], set(keys[-3:])
    assert (len(tuning), len(reported)) == (4 * 2, 3)
    assert reported.isdisjoint(tuning)


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        ([-1, -2, -1, -2, -1], "better"),
        ([1, 2, 1, 2, 1], "worse"),
        ([-3, -2, 1, -2, 0], "tie"),
        ([0, 0, 0, 0, 0], "tie"),
        ([-1, -1, np.nan, -1, -1], "diverged"),
    ],
)
def test_verdicts_pair_the_seeds(gaps, expected):
    baseline = np.array([10.0, 200, 30, 400, 50])
    assert report.verdict(baseline + gaps, baseline) == expected


def test_no_source_image_is_in_two_splits():
    ids = np.arange(100)
    pairs = digits.make_splits(np.zeros((100, 8, 8), np.float32), ids)
    singles = mnist.make_splits(np.zeros((100, 1)), ids)
    for used in (
        [np.union1d(split["left"], split["right"]) for split in pairs],
        [labels for _, labels in singles],
    ):
        np.testing.assert_array_equal(np.sort(np.concatenate(used)), ids)


def test_every_method_competes_on_the_digits(overlaid):
    members = inspect.getmembers(surgery, inspect.isfunction)
    methods = {
        name
        for name, function in members
        if list(inspect.signature(function).parameters)[:1] == ["num_tasks"]
    }
    assert methods - set(overlaid.contenders) == {
        "weighted_sum",  # the tuned baseline
        "weight_by_gram",  # has no rule of its own
        "loss_budget",  # needs a loss that is a limit, so competes on forgetting
    }


def test_balancing_the_losses_helps_the_smallest(overlaid):
    plain, balanced = (
        final_figures(overlaid, name, learning_rate=0.01)
        for name in (MEAN, "geometric_mean")
    )
    assert balanced["image"] < 0.8 * plain["image"]
    assert max(x[side] for x in (plain, balanced) for side in ("left", "right")) < 0.25


def test_the_known_solution_solves_the_equation():
    points = helmholtz.draw(jax.random.key(0), 100)
    residual = jax.jit(helmholtz.residual, static_argnums=0)
    np.testing.assert_allclose(residual(helmholtz.solution, points), 0, atol=1e-4)
    edge = helmholtz.solution(helmholtz.to_edge(points))
    np.testing.assert_allclose(edge, 0, atol=1e-6)


def test_weighting_the_boundary_rescues_the_physics_informed_network():
    problem = helmholtz.problem(epochs=15)
    equal, weighted = (
        final_figures(problem, TUNED, learning_rate=0.02, weight=weight)
        for weight in (1.0, 100.0)
    )
    assert weighted["error"] < equal["error"] / 2
    assert equal["norm_ratio"] > 1


def test_grab_starts_as_the_plain_baseline_and_ends_lower(small_digits):
    problem = ordering.problem(small_digits, hidden=(), epochs=30)

    def objectives(name, seed):
        epochs = protocol.train(problem, name, {"learning_rate": 0.04}, seed)
        return [problem.evaluate(x, small_digits.test)["objective"] for x in epochs]

    plain, grab = (
        np.array([objectives(name, seed) for seed in range(5)])
        for name in ("reshuffle", "grab")
    )
    np.testing.assert_allclose(grab[:, 0], plain[:, 0], rtol=1e-4)
    assert report.verdict(grab[:, -1], plain[:, -1]) == "better"


def test_a_whole_comparison_and_then_its_costs_alone(small_digits, tmp_path):
    problem = ordering.problem(small_digits, (), epochs=5)
    comparison = Comparison(lambda: problem, protocol.Budget(3, 1, 2), report.ordering)
    stem = tmp_path / "ordering"
    first = run(comparison, stem)
    results = json.loads(stem.with_suffix(".json").read_text())
    assert list(results) == ["reshuffle", "grab", "pair_grab"]
    for result in results.values():
        assert len(result["trials"]) == 3
        assert np.array(result["curves"]["error"])[:, -1].max() < 0.15
    for a, b in itertools.combinations(results.values(), 2):
        assert a["curves"] != b["curves"]

    def without_costs(tables):
        return [row.split("|")[:-2] for row in tables.splitlines()]

    # No budget: this fails if it tunes again.
    again = run(comparison._replace(budget=None), stem, costs_only=True)
    assert without_costs(again) == without_costs(first)
    assert stem.with_suffix(".png").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [(["digit"], "choose from"), (["--costs-only"], "without --costs-only")],
)
def test_the_command_explains_a_mistake(args, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*args, "--output", str(tmp_path)])
    assert message in capsys.readouterr().err
