"""Short versions of the published experiments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import optax_surgery as surgery
from experiments.papers import __main__ as command
from experiments.papers import herding, logistic, parallel_herding, toy

pytestmark = pytest.mark.long


def ends(paper, method, **changes):
    return toy.descend(toy.SETTINGS[paper]._replace(**changes), method)[0, :, -1]


def test_the_gradients_oppose_each_other_on_the_pareto_set():
    points = toy.pareto_set()[100:-100:100]
    first, second = jax.jit(jax.vmap(jax.jacrev(toy.losses), out_axes=1))(points)
    cosines = np.sum(first * second, axis=1)
    cosines /= np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    assert_allclose(cosines, -1, atol=1e-5)


def test_toy_mean_sticks_from_both_upper_starts():
    left, lower, right = ends("CAGrad", "mean")
    assert left[1] > 0 and right[1] > 0
    assert_allclose(lower, [0, -8.355], atol=0.01)


@pytest.mark.parametrize("method", ["MGDA", "PCGrad"])
def test_toy_stops_on_the_pareto_set_short_of_the_optimum(method):
    points = ends("CAGrad", method)
    assert toy.distance_to_pareto_set(points).max() < 0.05
    assert np.abs(points[:, 0]).min() > 1


def test_toy_cagrad_ends_at_the_optimum():
    assert_allclose(ends("CAGrad", "CAGrad"), [[0, -8.355]] * 3, atol=0.01)


@pytest.mark.parametrize(
    ("paper", "method", "reaches"),
    [("FAMO", "sum", False), ("FAMO", "FAMO", True), ("Nash-MTL", "Nash-MTL", True)],
)
def test_toy_with_unequal_scales_from_the_hardest_start(paper, method, reaches):
    (distance,) = toy.distance_to_pareto_set(ends(paper, method, starts=[(9.0, 9.0)]))
    assert (distance <= toy.REACH) == reaches


def test_grab_shrinks_the_herding_bound_sevenfold_in_ten_epochs():
    bounds = herding.bounds("grab", seed=0, epochs=10)
    assert bounds[-1] <= bounds[0] / 7


def test_parallel_bound_sums_over_workers_then_steps():
    vectors = np.array([[1, 0], [-5, 1], [2, 0], [-2, -1]])
    assert parallel_herding.parallel_bound(vectors, np.array([[0, 1], [2, 3]])) == 4
    assert parallel_herding.parallel_bound(vectors, np.array([[1, 0], [3, 2]])) == 7


@pytest.mark.parametrize("workers", [5, 100])
def test_cd_grab_keeps_every_prefix_sum_under_four(workers):
    bounds = parallel_herding.bounds("cd_grab", 100_000, workers, seed=0, epochs=15)
    assert bounds[0] > 50
    assert bounds[-1] <= 4


def test_workers_that_balance_alone_beat_reshuffling_but_not_cd_grab():
    vectors, key = parallel_herding.unit_vectors(100_000, seed=0), jax.random.key(0)
    method = parallel_herding.METHODS["pair_grab on each worker"]
    first, *_, last = np.asarray(method(jnp.asarray(vectors), 100, key, 8))
    assert np.all(np.sort(last) == np.arange(100_000).reshape(100, -1))
    bound = functools.partial(parallel_herding.parallel_bound, vectors)
    assert 4 < bound(last) < bound(first) / 2


def test_logistic_regression_is_momentum_sgd_in_grabs_order():
    images, labels = logistic.digits()
    inputs, targets = np.c_[images, np.ones(len(images))], np.eye(10)[labels]
    weights, velocity = np.zeros((2, inputs.shape[1], 10))
    key, expected = jax.random.key(0), []
    order = np.asarray(
        surgery.example_order(surgery.grab(len(labels), key=key).init(0.0))
    )
    last_mean = 0
    for _ in range(2):
        signed_sum, total, front, back = 0, 0, [], []
        for ids in np.split(order, range(64, len(order), 64)):
            errors = softmax(inputs[ids] @ weights, axis=1) - targets[ids]
            grads = inputs[ids, :, None] * errors[:, None]
            for i, centred in zip(ids, grads - last_mean):
                sign = 1 if np.sum(signed_sum * centred) <= 0 else -1
                signed_sum += sign * centred
                (front if sign > 0 else back).append(i)
            total += grads.sum(axis=0)
            velocity = 0.9 * velocity + grads.mean(axis=0) + 1e-4 * weights
            weights = weights - 0.01 * velocity
        order, last_mean = np.array(front + back[::-1]), total / len(order)
        chances = softmax(inputs @ weights, axis=1)[targets == 1]
        expected.append(-np.log(chances).mean() + 1e-4 / 2 * np.sum(weights**2))
    assert_allclose(
        logistic.train("grab", (images, labels), key, 2), expected, rtol=1e-5
    )


def test_the_command_writes_what_it_is_asked_for(tmp_path, monkeypatch, capsys):
    setting = toy.SETTINGS["CAGrad"]
    setting = setting._replace(steps=20_000, methods={"mean": setting.methods["mean"]})
    short = functools.partial(toy.run, {"CAGrad": setting}, nudges=2)
    monkeypatch.setitem(command.EXPERIMENTS, "toy", short)
    command.main(["toy", "--output", str(tmp_path)])

    assert {path.name for path in tmp_path.iterdir()} == {
        "papers_toy.md",
        "papers_toy.png",
    }
    written = (tmp_path / "papers_toy.md").read_text()
    assert written in capsys.readouterr().out
    *_, left, lower, right, nudged = written.splitlines()[-1].strip("| ").split(" | ")
    assert ["**" in cell for cell in (left, lower, right)] == [True, False, True]
    assert nudged == "0, 2, 0"


def test_the_command_lists_the_choices_for_an_unknown_name(capsys):
    with pytest.raises(SystemExit):
        command.main(["herd"])
    assert "choose from ['toy'" in capsys.readouterr().err
