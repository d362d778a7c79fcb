"""The CartPole tasks, the PPO example and its comparison."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.image import imread

from examples import cartpole, ppo
from experiments.comparisons import cartpole as comparison
from experiments.comparisons.__main__ import Comparison, run
from experiments.comparisons.protocol import Budget


def lagrangian_step(variant, motion, force):
    """Solves the coupled equations of a cart and a uniform rod, in float64."""
    cart_mass, pole_mass, half_length, _ = variant
    _, velocity, angle, turn = motion
    moment = pole_mass * half_length
    inertia = [
        [cart_mass + pole_mass, moment * np.cos(angle)],
        [moment * np.cos(angle), pole_mass * (2 * half_length) ** 2 / 3],
    ]
    forces = [force + moment * turn**2 * np.sin(angle), moment * 9.8 * np.sin(angle)]
    linear, angular = np.linalg.solve(inertia, forces)
    return motion + 0.02 * np.array([velocity, linear, turn, angular])


def random_rollout(shape):
    rng = np.random.default_rng(0)
    reward, value, next_value, log_prob = rng.normal(size=(4, *shape))
    failed, timed_out = rng.random((2, *shape)) < 0.15
    outcome = cartpole.Outcome(reward, failed, failed | timed_out)
    observation, action = rng.normal(size=(*shape, 8)), rng.integers(2, size=shape)
    return ppo.Rollout(observation, action, log_prob, value, next_value, outcome)


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(ppo.init_params, jax.random.key(0))
    return jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), shapes)


@pytest.mark.parametrize(("task", "variant"), [*enumerate(cartpole.VARIANTS.values())])
def test_the_dynamics_are_those_of_a_rod_on_a_cart(task, variant):
    for i, motion in enumerate(np.random.default_rng(0).uniform(-2, 2, (20, 4))):
        cart, outcome = jax.jit(cartpole.step)(cartpole.Cart(task, motion, 0), i % 2)
        expected = lagrangian_step(variant, motion, (-10, 10)[i % 2])
        np.testing.assert_allclose(cart.motion, expected, atol=1e-6)
        assert outcome.reward == np.float32(variant.reward)


@pytest.mark.parametrize(
    ("position", "degrees", "steps", "failed", "ended"),
    [
        (2.39, -11.9, 498, False, False),
        (0, 0, 499, False, True),
        (-2.41, 0, 0, True, True),
        (0, -12.1, 0, True, True),
        (0, 12.1, 499, True, True),
    ],
)
def test_running_out_of_time_is_not_failing(position, degrees, steps, failed, ended):
    cart = cartpole.Cart(0, np.array([position, 0, np.radians(degrees), 0]), steps)
    _, outcome = jax.jit(cartpole.step)(cart, 0)
    assert (outcome.failed, outcome.ended) == (failed, ended)


def test_an_episode_is_valued_where_it_ended_and_then_reset(params):
    last = cartpole.Cart(2, jnp.array([1.0, 1, 0, 0]), cartpole.MAX_STEPS - 1)
    play = jax.jit(ppo.roll_out, static_argnums=3)
    cart, rollout = jax.device_get(play(params, last, jax.random.key(0), 3))
    assert rollout.outcome.ended.tolist() == [True, False, False]
    assert (cart.task, cart.steps) == (2, 2)
    assert np.abs(rollout.observation[1, :4]).max() <= 0.05

    end = cartpole.observe(jax.jit(cartpole.step)(last, rollout.action[0])[0])
    expected = [jax.jit(ppo.Network().apply)(params, end)[1], rollout.value[2]]
    np.testing.assert_allclose(rollout.next_value[:2], expected, atol=1e-5)


def test_advantages_sum_each_episodes_own_errors():
    rollout = random_rollout((60,))
    reward, failed, ended = rollout.outcome
    assert failed.any() and (ended & ~failed).any()
    errors = reward + ppo.DISCOUNT * rollout.next_value * ~failed - rollout.value
    episodes = np.split(errors, np.flatnonzero(ended) + 1)
    expected = [
        x[start:] @ (ppo.DISCOUNT * ppo.GAE_LAMBDA) ** np.arange(len(x) - start)
        for x in episodes
        for start in range(len(x))
    ]
    np.testing.assert_allclose(jax.jit(ppo.advantages)(rollout), expected, atol=1e-5)


def test_rewards_are_divided_by_the_spread_of_all_returns_so_far():
    outcome = random_rollout((3, 40)).outcome
    returns = outcome.reward.copy()
    for t in range(1, 40):
        returns[:, t] += ppo.DISCOUNT * returns[:, t - 1] * ~outcome.ended[:, t - 1]

    stats = ppo.ReturnStats(*map(jnp.zeros, [3, 2, ()]))
    for end in (20, 40):
        part = cartpole.Outcome(*(x[:, end - 20 : end] for x in outcome))
        stats, normalized = jax.jit(ppo.normalize_rewards)(stats, part)
        expected = part.reward / returns[:, :end].std()
        np.testing.assert_allclose(normalized.reward, expected, rtol=1e-5)


def test_each_pass_deals_every_transition_once_to_its_own_task():
    shape = ppo.TASKS, ppo.CARTS, ppo.HORIZON
    ids = np.arange(np.prod(shape)).reshape(shape)
    rollout = random_rollout(shape)._replace(action=ids, log_prob=-ids)
    batch = jax.device_get(jax.jit(ppo.minibatches)(rollout, jax.random.key(0)))
    np.testing.assert_array_equal(batch.log_prob, -batch.action)
    passes = [np.hstack(x) for x in np.split(batch.action, ppo.PASSES)]
    for dealt in passes:
        np.testing.assert_array_equal(np.sort(dealt), ids.reshape(ppo.TASKS, -1))
    assert (passes[0] != passes[1]).any()
    np.testing.assert_allclose(batch.advantage.std((0, 2)), 1, rtol=1e-4)


def test_every_methods_rows_add_up_to_the_plain_gradient(params):
    batch = ppo.Batch(*random_rollout((ppo.TASKS, 16))[:5])
    plain = jax.jit(ppo.METHODS["plain"].grads)(params, batch, 0.3)
    for method, count in [("pcgrad", ppo.TASKS), ("equal_norms", 2 * ppo.TASKS)]:
        rows = jax.device_get(jax.jit(ppo.METHODS[method].grads)(params, batch, 0.3))
        chex.assert_tree_shape_prefix(rows, (count,))
        mean = jax.tree.map(lambda x: x.sum(0) / ppo.TASKS, rows)
        chex.assert_trees_all_close(mean, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method pcgard", "choose from"),
        ("--seeds 0", "at least 1"),
        ("--iterations -1", "at least 1"),
        ("--learning-rate 0", "positive and finite"),
        ("--learning-rate nan", "positive and finite"),
    ],
)
def test_the_script_explains_a_mistake(flags, message, capsys):
    with pytest.raises(SystemExit):
        ppo.main(flags.split())
    assert message in capsys.readouterr().err


def test_each_seed_gives_pcgrad_its_own_draws():
    rows = np.random.default_rng(0).normal(size=(ppo.TASKS, 3))
    rows -= rows.mean(0)  # so that they conflict, and the order of projection matters

    def update(key):
        tx = ppo.METHODS["pcgrad"].aggregator(key)
        return tx.update(jnp.array(rows), tx.init(jnp.zeros(3)))[0]

    updates = jax.jit(jax.vmap(update))(jax.random.split(jax.random.key(0), 4))
    assert np.ptp(np.array(updates), axis=0).max() > 1e-3


@pytest.mark.long
def test_seeds_under_vmap_differ_and_equal_separate_runs():
    keys = jax.random.split(jax.random.key(0), 2)
    options = "pcgrad", True, 2, 1e-3
    together = ppo.train(keys, *options)
    alone = [ppo.train(key[None], *options) for key in keys]
    joined = jax.tree.map(lambda *x: np.concatenate(x), *alone)
    chex.assert_trees_all_close(together, joined, atol=1e-5)
    for layer in jax.device_get(together)["params"].values():
        assert np.ptp(layer["kernel"], axis=0).max() > 1e-3


@pytest.mark.long
def test_the_script_learns_every_task(capsys):
    scores = ppo.main(["--method", "equal_norms", "--seeds", "2"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 2
    for row, lengths in zip(rows, scores.values()):
        assert lengths.shape == (2, ppo.TASKS)
        assert row.endswith(f" {lengths.mean():.0f}")
    # Pushing at random lasts under 50 steps.
    assert scores["equal_norms", "normalized"].min() > 200


@pytest.mark.long
def test_the_comparison_scores_a_whole_run(tmp_path):
    problem = comparison.problem(epochs=2)
    names = comparison.PLAIN, comparison.WEIGHTED, comparison.STRONG
    problem = problem._replace(contenders={x: problem.contenders[x] for x in names})
    tiny = Comparison(lambda: problem, Budget(3, 1, 2), comparison.report, 1)
    tables = run(tiny, tmp_path / "cartpole")
    results = json.loads((tmp_path / "cartpole.json").read_text())
    for name in names:
        curves = {k: np.array(x) for k, x in results[name]["curves"].items()}
        scores = curves["score"][:, -1]
        np.testing.assert_allclose(scores, curves["latest"].mean(1), rtol=1e-5)
        assert f"| {name} | {scores.mean():.0f} ± " in tables
    assert results[names[0]]["curves"] != results[names[1]]["curves"]
    assert imread(tmp_path / "cartpole.png").std() > 0
