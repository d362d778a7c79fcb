"""Tunix's own PeftTrainer, as examples/trainers/with_tunix.py drives it."""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

# `import tunix` loads these, for loggers, downloads, tokenizers and databases.
sys.modules.update(
    (name, mock.MagicMock())
    for name in [
        "huggingface_hub",
        "metrax",
        "sentencepiece",
        "sqlalchemy",
        "sqlalchemy.dialects",
        "transformers",
    ]
)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
import pytest  # noqa: E402
from flax import nnx  # noqa: E402
from jax.sharding import Mesh  # noqa: E402
from orbax.checkpoint import v1 as ocp  # noqa: E402
from tunix import PeftTrainer, TrainingConfig  # noqa: E402
from tunix.models.llama3 import model as llama  # noqa: E402
from tunix.sft.checkpoint_options import TunixCheckpointingOptions  # noqa: E402

from examples.trainers import with_tunix as example  # noqa: E402
from integrations import earlier  # noqa: E402
from tests import oracles  # noqa: E402

# Tunix and Qwix raise thousands of these.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

STEPS, EVERY, MICROBATCHES, RATE = 5, 2, 4, 0.5
MESH = Mesh(np.reshape(jax.devices(), (4, 2)), ("fsdp", "tp"))


class JaxOnAccelerator:
    """Tunix's Llama asks for the platform, and on a CPU skips its constraints."""

    def devices(self):
        return [SimpleNamespace(platform="gpu")]

    def __getattr__(self, name):
        return getattr(jax, name)


@pytest.fixture(scope="module", autouse=True)
def _constraints_on(tmp_path_factory):
    # Each trainer compiles its step anew, though most are the same program.
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with mock.patch.object(llama, "jax", JaxOnAccelerator()):
        yield


@pytest.fixture(scope="module")
def model():
    return example.make_model(MESH)


class Killed(Exception):
    pass


class Run(NamedTuple):
    """`lora[n]` is from before step n, and `weights[n]` are the ones that it used."""

    trainer: PeftTrainer
    lora: dict[int, Any]
    weights: dict[int, np.ndarray]


def lora_of(model):
    return jax.device_get(nnx.state(model, nnx.LoRAParam))


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def train(model, *, steps=STEPS, microbatches=MICROBATCHES, kill_at=None, **options):
    config = TrainingConfig(
        eval_every_n_steps=steps,
        max_steps=steps,
        gradient_accumulation_steps=microbatches,
        **options,
    )
    trainer = example.make_trainer(nnx.clone(model), optax.sgd(RATE), config)
    run = Run(trainer, {}, {})

    def watched():
        for batch in example.weighted_batches(trainer, EVERY):
            if trainer.iter_steps == kill_at:
                trainer.checkpoint_manager.close()  # only waits for the save under way
                raise Killed
            weighting = nnx.as_pure(trainer.optimizer.opt_state[0])
            run.weights[trainer.train_steps] = np.array(weighting.task_weights)
            run.lora[trainer.train_steps] = lora_of(trainer.model)
            yield batch

    with MESH:
        trainer.train(watched())
    run.lora[steps] = lora_of(trainer.model)
    return run


@pytest.fixture(scope="module")
def run(model):
    return train(model)


@pytest.fixture(scope="module")
def plain_grad(model):
    """Of the mean loss under a mask, on one device and without Tunix's loss."""
    graph, _, frozen = nnx.split(model, nnx.LoRAParam, ...)
    frozen = jax.device_put(frozen, jax.devices()[0])

    @jax.jit
    @jax.grad
    def grad(lora, tokens, mask):
        count, length = tokens.shape
        positions = jnp.tile(jnp.arange(length), (count, 1))
        causal = jnp.tile(jnp.tri(length, dtype=bool), (count, 1, 1))
        merged = nnx.merge(graph, lora, frozen, copy=True)
        logits, _ = merged(tokens, positions, None, causal)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits[:, :-1], tokens[:, 1:]
        )
        return losses.mean(where=mask[:, 1:])

    return lambda *args: flat(grad(*args))


def test_the_model_is_sharded_and_its_constraints_are_on(model):
    graph, state = nnx.split(model)
    inputs = example.model_inputs(example.read_batch(0)[0])
    del inputs["input_mask"]
    with MESH:
        program = jax.make_jaxpr(
            lambda state: nnx.merge(graph, state)(cache=None, **inputs)
        )(state)
    assert "sharding_constraint" in str(program)
    lora = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    assert any(not x.sharding.is_fully_replicated for x in lora)


def test_weights_are_those_from_a_plain_gradient_of_each_domain(run, plain_grad):
    average = None  # rows whose Gram matrix is the running average
    for step in range(0, STEPS, EVERY):
        probes = example.read_probes(step)
        pairs = zip(probes["tokens"], probes["mask"])
        rows = np.stack([plain_grad(run.lora[step], *pair) for pair in pairs])
        average = np.hstack([average, rows]) * 0.5**0.5 if step else rows
        expected = np.linalg.lstsq(average.T, oracles.fairgrad(average))[0]
        assert expected.max() > 1.5 * expected.min()
        np.testing.assert_allclose(run.weights[step], expected / expected.sum(), 0.02)


@pytest.mark.parametrize("step", range(STEPS))
def test_the_update_is_that_of_the_weighted_domains(run, plain_grad, step):
    batch, domains = example.read_batch(step)
    masks = [batch["mask"] & (domains == i)[:, None] for i in range(3)]
    rows = np.stack([plain_grad(run.lora[step], batch["tokens"], m) for m in masks])
    update = flat(run.lora[step + 1]) - flat(run.lora[step])
    assert relative_error(update, -RATE * run.weights[step] @ rows) < 1e-4
    unweighted = plain_grad(run.lora[step], batch["tokens"], batch["mask"])
    assert relative_error(update, -RATE * unweighted) > 0.1


def test_accumulation_equals_one_large_batch(model, run):
    # It is hardest where a microbatch lacks a domain.
    parts = [np.split(example.read_batch(i)[1], MICROBATCHES) for i in range(STEPS)]
    assert min(len(set(part)) for part in np.concatenate(parts)) < 3
    whole = train(model, microbatches=1)
    start = flat(run.lora[0])
    change, expected = (flat(each.lora[STEPS]) - start for each in (run, whole))
    assert relative_error(change, expected) < 1e-4


def test_only_the_adapters_change(model, run):
    before, after = (
        flat(nnx.state(each, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        for each in (model, run.trainer.model)
    )
    np.testing.assert_array_equal(after, before)


def assert_goes_on(resumed, run, start):
    assert sorted(resumed.weights) == list(range(start, STEPS))
    for step, weights in resumed.weights.items():
        np.testing.assert_array_equal(weights, run.weights[step])
    np.testing.assert_array_equal(flat(resumed.lora[STEPS]), flat(run.lora[STEPS]))


def test_a_run_killed_between_measurements_goes_on_alike(model, run, tmp_path):
    each_step = ocp.training.save_decision_policies.FixedIntervalPolicy(1)
    options = dict(
        checkpoint_root_directory=str(tmp_path),
        checkpointing_options=TunixCheckpointingOptions(save_decision_policy=each_step),
    )
    with pytest.raises(Killed):
        train(model, kill_at=3 * MICROBATCHES + 1, **options)
    assert_goes_on(train(model, **options), run, start=3)


def test_a_run_that_ended_just_before_a_measurement_takes_it_once(model, run, tmp_path):
    train(model, steps=EVERY, checkpoint_root_directory=str(tmp_path))
    resumed = train(model, checkpoint_root_directory=str(tmp_path))
    assert_goes_on(resumed, run, start=EVERY)


def test_the_script_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example.main(["--steps=2", "--checkpoints=saved"])
    lines = capsys.readouterr().out.splitlines()
    weights = [float(x.split()[1]) for x in lines if x.startswith("task_weights/")]
    assert len(set(weights)) == len(example.DOMAINS)
    assert (tmp_path / "saved" / "2").is_dir()


def test_the_script_refuses_a_period_of_zero(capsys):
    with pytest.raises(SystemExit):
        example.main(["--every=0"])
    assert "at least 1" in capsys.readouterr().err


def test_an_earlier_releases_checkpoint_is_upgraded_whole(model, run, tmp_path):
    def trainer(folder):
        config = TrainingConfig(
            eval_every_n_steps=1, max_steps=STEPS, checkpoint_root_directory=str(folder)
        )
        return example.make_trainer(nnx.clone(model), optax.adam(RATE), config)

    state, (old, new) = earlier.measured(example.BALANCER), (tmp_path / x for x in "ab")
    as_it_was = example.BALANCER._replace(init=lambda: earlier.in_format_2(state))
    with mock.patch.object(example, "BALANCER", as_it_was):
        first = trainer(old)
    nnx.update(first.model, nnx.state(run.trainer.model, nnx.LoRAParam))
    adam = first.optimizer.opt_state[1]
    nnx.update(adam, jax.tree.map(lambda x: x + 1, nnx.state(adam)))
    first.checkpoint_manager.save(3, first.model, first.optimizer, True, force=True)
    first.checkpoint_manager.close()

    example.upgrade(trainer(new), str(old))
    last = trainer(new)
    weighting, moments = nnx.as_pure(last.optimizer.opt_state)
    assert last.train_steps == 3
    jax.tree.map(np.testing.assert_array_equal, weighting, state)
    jax.tree.map(np.testing.assert_array_equal, moments, nnx.as_pure(adam))
    np.testing.assert_array_equal(flat(lora_of(last.model)), flat(run.lora[STEPS]))
