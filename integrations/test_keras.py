"""Keras's own `model.fit`, as examples/trainers/with_keras.py drives it."""

import os
from typing import NamedTuple

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import optax
import pytest

import optax_surgery as surgery
from examples.trainers import with_keras as example
from integrations import earlier
from tests import oracles

RATE, EVERY, BATCH_SIZE = 0.01, 2, 256
STEPS = example.SIZE // BATCH_SIZE  # in an epoch


@pytest.fixture(scope="module", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def distribute(layout):
    assert jax.device_count() == 8
    if layout == "data":
        distribution = keras.distribution.DataParallel()
    else:
        mesh = keras.distribution.DeviceMesh((4, 2), ["batch", "model"])
        layouts = keras.distribution.LayoutMap(mesh)
        layouts["first/kernel"] = (None, "model")
        layouts["second/kernel"] = ("model", None)
        distribution = keras.distribution.ModelParallel(
            layout_map=layouts, batch_dim_name="batch"
        )
    keras.distribution.set_distribution(distribution)


class Problem(NamedTuple):
    model: keras.Model
    data: example.Batches
    domains: np.ndarray | None
    callback: example.Surgery


def make_problem(tasks, optimizer=keras.optimizers.SGD, *, layout="data", parts=1):
    """Each step accumulates `parts` microbatches."""
    distribute(layout)
    optimizer = optimizer(
        RATE, gradient_accumulation_steps=parts if parts > 1 else None
    )
    batch_size, every = BATCH_SIZE // parts, EVERY * parts
    named = len(example.DOMAINS) if tasks == "domains" else example.OUTPUTS
    balancer = surgery.gradient_balancer(surgery.nash_mtl(named), sketch_size=2**16)
    if tasks == "domains":
        model, data, domains = example.domain_problem(optimizer, batch_size)
        callback = example.between_domains(model, data, domains, balancer, every)
        return Problem(model, data, domains, callback)
    model, data = example.output_problem(optimizer, batch_size)
    callback = example.between_outputs(model, data, balancer, every)
    return Problem(model, data, None, callback)


class Killed(Exception):
    pass


class Run(keras.callbacks.Callback):
    """`trainable[n]` are from before step n, which used `task_weights[n]`."""

    def __init__(self, problem, kill_at=None):
        super().__init__()
        self.problem, self.kill_at = problem, kill_at
        self.trainable, self.task_weights = {}, {}

    def fit(self, epochs, *callbacks):
        model, data, _, callback = self.problem
        # This comes last, so that the example can't rely on it to fill the variables.
        callbacks = [*callbacks, callback, self]
        model.fit(data, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)
        self.record()
        return self

    def record(self):
        step = int(self.model.optimizer.iterations)
        self.trainable[step] = [np.array(v) for v in self.model.trainable_variables]
        self.task_weights[step] = np.array(self.problem.callback.saved.task_weights)
        return step

    def on_train_batch_begin(self, batch, logs=None):
        if self.record() == self.kill_at:
            raise Killed


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plain_rows(model, params, x, losses):
    """One `jax.grad` for each task, without Keras's losses."""
    frozen = [np.array(v) for v in model.non_trainable_variables]

    def predict(params):
        return model.stateless_call(params, frozen, x, training=True)[0]

    def row(loss):
        return flat(jax.grad(lambda params: loss(predict(params)))(params))

    return np.stack(list(map(row, losses)))


def domain_losses(y, ids, counts):
    return [
        lambda out, i=i: ((out - y)[ids == i] ** 2).sum() / counts[i] for i in range(3)
    ]


def output_losses(y):
    entropy = optax.softmax_cross_entropy_with_integer_labels
    return [
        lambda out: entropy(out["kind"], y["kind"]).mean(),
        lambda out: ((out["size"] - y["size"]) ** 2).mean(),
    ]


@pytest.fixture(
    scope="module",
    params=[("domains", "data"), ("domains", "model"), ("outputs", "data")],
    ids="-".join,
)
def run(request):
    tasks, layout = request.param
    problem = make_problem(tasks, layout=layout)
    run = Run(problem).fit(2)
    kernel = problem.model.get_layer("second").kernel.value
    assert len(kernel.devices()) == 8
    assert kernel.sharding.is_fully_replicated == (layout == "data")
    return run


def test_weights_are_those_from_a_plain_gradient_of_each_task(run):
    model, _, domains, callback = run.problem
    average = None  # rows whose Gram matrix is the running average
    for step in range(0, 2 * STEPS, EVERY):
        x, y, *ids = callback.read_probe(step)
        if domains is None:
            losses = output_losses(y)
        else:
            losses = domain_losses(y, *ids, np.bincount(*ids))
        rows = plain_rows(model, run.trainable[step], x, losses)
        average = np.hstack([average, rows]) * 0.5**0.5 if step else rows
        expected = np.linalg.lstsq(average.T, oracles.fairgrad(average))[0]
        assert expected.max() > 1.5 * expected.min()
        np.testing.assert_allclose(
            run.task_weights[step], expected / expected.sum(), rtol=0.02
        )


@pytest.mark.parametrize("step", [0, 2, 5])
def test_the_update_is_that_of_the_weighted_tasks(run, step):
    model, data, domains, _ = run.problem
    x, y, _ = data[step % STEPS]
    if domains is None:
        losses, unweighted = output_losses(y), np.ones(2) / 2
    else:
        # A domain's sum is divided by the number of it that a batch has on average.
        ids, counts = np.split(domains, STEPS)[step % STEPS], np.bincount(domains)
        losses, unweighted = (
            domain_losses(y, ids, counts / STEPS),
            counts / len(domains),
        )
    rows = plain_rows(model, run.trainable[step], x, losses)
    update = flat(run.trainable[step + 1]) - flat(run.trainable[step])
    assert relative_error(update, -RATE * run.task_weights[step] @ rows) < 1e-3
    assert relative_error(update, -RATE * unweighted @ rows) > 0.1


def test_accumulation_equals_one_large_batch():
    def change(parts):
        problem = make_problem("domains", parts=parts)
        # Statistics of the batch would depend on its size, whatever the weights.
        for layer in problem.model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
        run = Run(problem).fit(1)
        return flat(run.trainable[STEPS]) - flat(run.trainable[0])

    assert relative_error(change(16), change(1)) < 1e-4


@pytest.mark.parametrize("tasks", ["domains", "outputs"])
def test_a_killed_run_goes_on_alike(tasks, tmp_path):
    def start(**options):
        return Run(make_problem(tasks, keras.optimizers.Adam), **options)

    whole = start().fit(3)
    with pytest.raises(Killed):
        start(kill_at=STEPS + 3).fit(3, keras.callbacks.BackupAndRestore(tmp_path))
    resumed = start().fit(3, keras.callbacks.BackupAndRestore(tmp_path))

    assert sorted(resumed.trainable) == list(range(STEPS, 3 * STEPS + 1))
    for step, weights in resumed.task_weights.items():
        np.testing.assert_array_equal(weights, whole.task_weights[step])
        np.testing.assert_array_equal(
            flat(resumed.trainable[step]), flat(whole.trainable[step])
        )


def test_a_saved_model_opens_as_a_plain_one(tmp_path):
    problem = make_problem("domains")
    Run(problem).fit(1)
    problem.model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    x = problem.data[0][0]
    np.testing.assert_array_equal(loaded(x), problem.model(x))


@pytest.mark.parametrize("tasks", ["domains", "outputs"])
def test_the_script_learns_every_task(tasks, capsys):
    # The loss that `fit` reports is weighted, so it can't be compared across epochs.
    untrained, data, domains, _ = make_problem(tasks)
    if domains is None:
        losses = output_losses(data.y)
    else:
        losses = domain_losses(data.y, domains, np.bincount(domains))
    trained = example.main([f"--tasks={tasks}"])
    for loss in losses:
        assert loss(trained(data.x)) < loss(untrained(data.x)) / 2
    assert "task_weights/" in capsys.readouterr().out


def test_the_script_refuses_a_period_of_zero(capsys):
    with pytest.raises(SystemExit):
        example.main(["--every=0"])
    assert "at least 1" in capsys.readouterr().err


def test_an_earlier_releases_weights_are_upgraded_whole(tmp_path):
    old, new = (str(tmp_path / f"{x}.weights.h5") for x in ("old", "new"))
    balancer = surgery.gradient_balancer(surgery.nash_mtl(len(example.DOMAINS)))
    state, first = earlier.measured(balancer), make_problem("domains")
    Run(first).fit(1)
    example.keep(first.model, earlier.in_format_2(state))
    first.model.save_weights(old)

    last = make_problem("domains")
    with pytest.raises(ValueError, match="could not be loaded"):
        last.model.load_weights(old)
    example.upgrade(make_problem("domains").model, balancer, old, new)
    last.model.load_weights(new)
    found = jax.tree.map(np.array, last.callback.saved)
    jax.tree.map(np.testing.assert_array_equal, found, state)
    for part in (lambda x: x.trainable_variables), (lambda x: x.optimizer.variables):
        np.testing.assert_array_equal(
            *(flat([np.array(v) for v in part(x.model)]) for x in (first, last))
        )
