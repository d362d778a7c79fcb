"""Nash-MTL in Keras's `model.fit`: between domains, and between a model's outputs.

A callback measures now and then, and the data hands `fit` the result as sample weights.
The model, its loss, its step and its checkpoints are Keras's own.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

import optax_surgery as surgery

DOMAINS = ["common", "rare", "large"]
OUTPUTS = ["kind", "size"]  # sorted, as JAX orders a dict of losses
SIZE, FEATURES, PROBE_SIZE = 1024, 8, 32


class Batches(keras.utils.PyDataset):
    """Reads `weights` for each batch, where `fit(sample_weight=)` would only once."""

    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        super().__init__()
        self.x, self.y, self.weights = x, y, np.ones(len(x), np.float32)
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.x) // self.batch_size

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return jax.tree.map(lambda array: array[rows], (self.x, self.y, self.weights))


class Surgery(keras.callbacks.Callback):
    """Measures the tasks on every `every`-th batch of an epoch, from its first.

    Args:
      model: A built model.
      balancer: From `surgery.gradient_balancer`.
      losses: `losses(predictions, *labels)` gives a loss for each task.
      read_probe: `read_probe(step)` gives `(x, *labels)`, the batch to measure on.
      reweigh: Takes the tasks' new weights to the data.
      every: The number of batches between measurements.
    """

    def __init__(
        self,
        model: keras.Model,
        balancer: Any,
        losses: Callable[..., Any],
        read_probe: Callable[[int], tuple[Any, ...]],
        reweigh: Callable[[np.ndarray], None],
        every: int,
    ) -> None:
        super().__init__()
        self.read_probe, self.reweigh, self.every = read_probe, reweigh, every
        self.saved = keep(model, balancer.init())

        @jax.jit
        def measure(weighting: Any, params: Any, frozen: Any, probe: Any) -> Any:
            def of_params(params: Any) -> Any:
                x, *labels = probe
                predictions, _ = model.stateless_call(params, frozen, x, training=True)
                return losses(predictions, *labels)

            grads = surgery.value_and_task_grads(of_params, lazy=True, chunk_size=1)
            return balancer.measure(weighting, grads(params)[1])

        self.measure = measure

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % self.every:
            return
        # During `fit` the variables are empty, until reading `self.model` fills them.
        model = self.model
        variables = self.saved, model.trainable_variables, model.non_trainable_variables
        probe = self.read_probe(int(model.optimizer.iterations))
        weighting = self.measure(
            *jax.tree.map(lambda variable: variable.value, variables),
            jax.tree.map(distribute, probe),
        )
        jax.tree.map(keras.Variable.assign, self.saved, weighting)
        self.reweigh(np.asarray(weighting.task_weights))


def keep(model: keras.Model, state: Any) -> Any:
    """`state` as variables that the model saves."""
    variables = jax.tree.map(lambda x: keras.Variable(x, trainable=False), state)
    # Keras checkpoints a layer that nothing calls, and `load_model` passes over it.
    model.weighting = keras.layers.Layer()
    model.weighting.state = jax.tree.leaves(variables)
    return variables


def upgrade(model: keras.Model, balancer: Any, old: str, new: str) -> None:
    """Saves at `new` the weights that a run with an earlier library saved at `old`."""

    def read(layout: Any) -> Any:
        variables = keep(model, layout)
        model.load_weights(old)
        return jax.tree.map(np.array, variables)

    keep(model, surgery.restore(read, balancer.init()))
    model.save_weights(new)


def distribute(array: np.ndarray) -> Any:
    """Divides a probe over the devices, as `fit` does a batch."""
    if (distribution := keras.distribution.distribution()) is None:
        return array
    return jax.device_put(
        array, distribution.get_data_layout(array.shape).backend_layout
    )


def between_domains(
    model: keras.Model, data: Batches, domains: np.ndarray, balancer: Any, every: int
) -> Surgery:
    """For a model with one loss, whose batches mix domains."""

    def losses(predictions: jax.Array, y: jax.Array, ids: jax.Array) -> jax.Array:
        return surgery.task_means(model.loss.call(y, predictions), ids, len(DOMAINS))[0]

    def read_probe(step: int) -> tuple[Any, ...]:
        # As many of each domain, or noise would make a rare one's gradient look long.
        rng = np.random.default_rng(step)
        members = (np.flatnonzero(domains == i) for i in range(len(DOMAINS)))
        rows = np.concatenate([rng.choice(each, PROBE_SIZE) for each in members])
        return data.x[rows], data.y[rows], domains[rows]

    def reweigh(task_weights: np.ndarray) -> None:
        # Over the whole data set, so it doesn't matter how `fit` cuts that up.
        data.weights = surgery.example_weights(task_weights, domains)

    return Surgery(model, balancer, losses, read_probe, reweigh, every)


def between_outputs(
    model: keras.Model, data: Batches, balancer: Any, every: int
) -> Surgery:
    """For a model with a dict of outputs, and a loss for each."""

    def losses(predictions: dict[str, Any], y: dict[str, Any]) -> dict[str, Any]:
        return {name: model.loss[name](y[name], predictions[name]) for name in OUTPUTS}

    def read_probe(step: int) -> tuple[Any, ...]:
        return data[step % len(data)][:2]

    def reweigh(task_weights: np.ndarray) -> None:
        pairs = zip(OUTPUTS, task_weights)
        data.weights = {name: np.full(len(data.x), weight) for name, weight in pairs}

    reweigh(np.asarray(balancer.init().task_weights))
    return Surgery(model, balancer, losses, read_probe, reweigh, every)


def make_trunk() -> tuple[Any, Any]:
    keras.utils.set_random_seed(0)
    inputs = keras.Input((FEATURES,))
    hidden = keras.layers.Dense(32, name="first")(inputs)
    hidden = keras.layers.Activation("tanh")(keras.layers.BatchNormalization()(hidden))
    return inputs, keras.layers.Dense(32, "tanh", name="second")(hidden)


def domain_problem(
    optimizer: keras.Optimizer, batch_size: int = 64
) -> tuple[keras.Model, Batches, np.ndarray]:
    """Regression in three domains. One has targets ten times as large."""
    rng = np.random.default_rng(0)
    domains = rng.choice(len(DOMAINS), SIZE, p=[0.7, 0.1, 0.2])
    x = rng.normal(size=(SIZE, FEATURES))
    x[:, : len(DOMAINS)] = np.eye(len(DOMAINS))[domains]  # so that x determines y
    slopes = rng.normal(size=(len(DOMAINS), FEATURES)) * [[0.3], [0.3], [3]]
    y = np.sum(x * slopes[domains], axis=1, keepdims=True)

    inputs, hidden = make_trunk()
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(optimizer, keras.losses.MeanSquaredError())
    return model, Batches(x.astype("f4"), y.astype("f4"), batch_size), domains


def output_problem(
    optimizer: keras.Optimizer, batch_size: int = 64
) -> tuple[keras.Model, Batches]:
    """A class and a quantity from one trunk. The quantity's loss is far the larger."""
    x = np.random.default_rng(0).normal(size=(SIZE, FEATURES)).astype("f4")
    kind = x[:, :4].argmax(axis=1).astype("i4")
    y = {"kind": kind, "size": 5 * x[:, 4:].sum(1, keepdims=True)}

    inputs, hidden = make_trunk()
    heads = {"kind": keras.layers.Dense(4), "size": keras.layers.Dense(1)}
    model = keras.Model(inputs, {name: head(hidden) for name, head in heads.items()})
    losses = {
        "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "size": keras.losses.MeanSquaredError(),
    }
    model.compile(optimizer, losses)
    return model, Batches(x, y, batch_size)


def main(argv: list[str] | None = None) -> keras.Model:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", choices=["domains", "outputs"], default="domains")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--every", type=int, default=8, help="batches per measurement")
    args = parser.parse_args(argv)
    if min(args.epochs, args.every) < 1:
        parser.error("--epochs and --every must be at least 1")

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    names = DOMAINS if args.tasks == "domains" else OUTPUTS
    balancer = surgery.gradient_balancer(
        surgery.nash_mtl(len(names)), sketch_size=2**16
    )
    if args.tasks == "domains":
        model, data, domains = domain_problem(keras.optimizers.Adam(1e-2))
        callback = between_domains(model, data, domains, balancer, args.every)
    else:
        model, data = output_problem(keras.optimizers.Adam(1e-2))
        callback = between_outputs(model, data, balancer, args.every)
    model.fit(data, epochs=args.epochs, callbacks=[callback], verbose=2)

    weighting = jax.tree.map(np.asarray, callback.saved)
    for name, value in surgery.metrics(weighting, task_names=names).items():
        print(f"{name:<32} {value:7.3f}")
    return model


if __name__ == "__main__":
    main()
