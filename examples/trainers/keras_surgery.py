"""Fits a gradient balancer to Keras's `model.fit`, through its sample weights.

Copy this file beside your training script.

The callback measures the loss that `fit` differentiates, with its masks, loss weights,
loss scaling and any `compute_loss` of your own, and counts each domain's share of the
unmasked tokens. Regularisers take no sample weights, so they are neither measured nor
weighted. It refuses a loss that would drop or undo the weights: a `train_step` of your
own, a `compute_loss` that ignores `sample_weight`, or "mean_with_sample_weight".

The probe is one mixed batch in training mode, so batch normalisation sees all domains,
as in the step. It has `probe_size` rows of each, by default as many as a batch, and
takes one forward pass and a backward pass for each task.

`every` counts batches, not updates, and each epoch starts with a measurement. One that
falls inside `steps_per_execution` waits for the next execution. On an accelerator Keras
reads ahead, so new weights arrive one execution later.

`Batches` shuffles the rows for each epoch, and leaves out those that don't fill a
batch. On several hosts, give each the same arrays, and Keras deals out the batches.

The balancer's state is `callback.saved`. `BackupAndRestore` and `save_weights` keep it,
and `load_weights` restores it once the callback has been made. `load_model` gives the
plain model. Keras 3.16 needs SciPy on JAX 0.12.2, and neither installs it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.flatten_util import ravel_pytree
from keras.src.backend.common.masking import get_keras_mask

import optax_surgery as surgery


class Batches(keras.utils.PyDataset):
    """Weighs each batch as it is read, where `fit(sample_weight=)` would only once.

    `domains` has an id for each row, or for each token. Without it, the tasks are the
    model's outputs.
    """

    weigh: Callable[[Any], Any]  # from `Surgery`

    def __init__(self, x: Any, y: Any, batch_size: int, domains: Any = None) -> None:
        super().__init__()
        self.arrays = x, y, None if domains is None else np.asarray(domains)
        sizes = [len(array) for array in jax.tree.leaves(self.arrays)]
        self.size, self.batch_size = sizes[0], batch_size
        if set(sizes) != {self.size} or not 0 < batch_size <= self.size:
            raise ValueError(
                "The arrays must have one length, of a batch or more, but have "
                f"{sizes} for batch_size={batch_size}."
            )
        self.shuffle(0)

    def shuffle(self, epoch: int) -> None:
        self.order = np.random.default_rng(epoch).permutation(self.size)

    def take(self, rows: Any) -> Any:
        return jax.tree.map(lambda array: array[rows], self.arrays)

    def __len__(self) -> int:
        return self.size // self.batch_size

    def __getitem__(self, index: int) -> Any:
        x, y, ids = self.take(self.order[index * self.batch_size :][: self.batch_size])
        return x, y, self.weigh(ids)


class Surgery(keras.callbacks.Callback):
    """Measures the tasks on every `every`-th batch of an epoch, and weighs `data`.

    A probe has `probe_size` rows of each domain, by default as many as a batch.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Batches,
        balancer: Any,
        *,
        every: int,
        probe_size: int | None = None,
    ) -> None:
        super().__init__()
        if balancer.init().budget is not None:
            raise ValueError(
                "A budget needs each step's losses, which fit doesn't give the "
                "balancer. Give that task a weight with fixed= instead."
            )
        self.data, self.every = data, every
        self.probe_size = probe_size or data.batch_size
        self.loss = loss = TaskLoss(model, data, len(balancer.init().task_weights))
        self.saved = keep(model, balancer.init())
        self.balancer, self.measure = balancer, jax.jit(self._measure)
        # The slopes of this loss are the weights, paired with the outputs by name.
        self.weights = jax.jit(lambda x: jax.grad(balancer.loss, 1)(x, loss.ones))
        self.reweigh(balancer.init())

    def on_train_begin(self, logs: Any = None) -> None:
        self.loss.check(*variables_of(self.model), distribute(self.read_probe(0)))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.data.shuffle(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Keras calls this once for each execution. Reading `self.model` waits for the
        # last one and fills the variables, which are empty during `fit`.
        if batch % self.every >= self.loss.model.steps_per_execution:
            return
        model = self.model
        probe = distribute(self.read_probe(int(model.optimizer.iterations)))
        state, scale = values_of(self.saved), model.optimizer.scale_loss(1.0)
        weighting = self.measure(state, scale, *variables_of(model), probe)
        jax.tree.map(keras.Variable.assign, self.saved, weighting)
        self.reweigh(weighting)

    def _measure(self, weighting: Any, scale: Any, params: Any, *args: Any) -> Any:
        def losses(params: Any) -> Any:
            # As in the step, `scale` keeps a float16 backward pass from underflowing.
            params = scale_gradient(params, 1 / scale)
            # The loss is linear in the weights, so its slopes are the tasks' losses.
            slopes = jax.grad(self.loss)(self.loss.ones, params, *args)
            return scale_gradient(slopes, scale)

        grads = surgery.value_and_task_grads(losses, lazy=True, chunk_size=1)
        return self.balancer.measure(weighting, grads(params)[1])

    def read_probe(self, step: int) -> Any:
        """As many of each domain, or noise would make a rare one's gradient long."""
        rng = np.random.default_rng(step)
        rows = [rng.choice(each, self.probe_size) for each in self.loss.members]
        return self.data.take(np.concatenate(rows))

    def reweigh(self, weighting: Any) -> None:
        weights, loss = jax.device_get(self.weights(weighting)), self.loss
        rows = self.data.batch_size
        self.data.weigh = lambda ids: loss.weigh(weights, ids, loss.shares, rows)


class TaskLoss:
    """The loss that `fit` differentiates, as a function of the tasks' weights."""

    def __init__(self, model: keras.Model, data: Batches, count: int) -> None:
        if type(model).train_step is not keras.Model.train_step or not model.loss:
            raise ValueError(
                "The model has a train_step of its own, or no compiled loss, so what "
                "it does with sample weights can't be measured. Give compile a loss, "
                "and add any other terms in compute_loss."
            )
        self.model, self.count, size = model, count, data.batch_size
        x, y, domains = data.take(slice(size))
        if not model.built:
            model(x)
        params, (frozen, *_) = variables_of(model)
        self.terms = jax.eval_shape(self.counted, params, frozen, x, y)
        if domains is None:
            self.ones = jax.tree.map(lambda _: np.float32(1), self.terms)
            self.members, self.shares = [np.arange(data.size)], None
            return
        ids, totals = data.arrays[2].reshape(data.size, -1), jax.jit(self.totals)
        self.ones = np.ones(count, np.float32)
        self.members = [np.flatnonzero((ids == i).any(1)) for i in range(count)]
        if not all(map(len, self.members)) or not -1 <= ids.min() <= ids.max() < count:
            raise ValueError(
                f"The balancer has {count} tasks, but domains has {np.unique(ids)}. "
                f"Number them from 0 to {count - 1}, and give padding -1."
            )
        # XLA keeps only the masks' part of this pass over the data.
        batches = (data.take(slice(i, i + size)) for i in range(0, data.size, size))
        parts = [jax.device_get(totals(params, frozen, batch)) for batch in batches]
        self.shares = jax.tree.map(lambda *x: np.sum(x, axis=0), *parts)

    def counted(self, params: Any, frozen: Any, x: Any, y: Any) -> Any:
        """For each output, which of its loss's terms Keras's masks leave in."""

        def of_output(loss: Any, y: Any, predicted: Any) -> jax.Array:
            loss = keras.losses.get(loss)
            terms = getattr(loss, "call", loss)(y, predicted)
            result = jnp.ones(terms.shape, bool)
            for mask in map(get_keras_mask, (predicted, terms)):
                if mask is not None:
                    result &= mask.reshape(mask.shape + (1,) * (terms.ndim - mask.ndim))
            return result

        outputs = self.model.stateless_call(params, frozen, x)[0]
        losses, form = self.model.loss, jax.tree.structure(outputs)
        if not keras.tree.is_nested(losses):
            losses = form.unflatten([losses] * form.num_leaves)
        if not form == jax.tree.structure(y) == jax.tree.structure(losses):
            raise ValueError(
                f"The model's outputs are {form}. Give y and the compiled losses the "
                "same form, such as three dicts with the same keys."
            )
        return jax.tree.map(of_output, losses, y, outputs)

    def totals(self, params: Any, frozen: Any, batch: Any) -> Any:
        """For each output, how many terms each domain has."""
        x, y, ids = batch

        def of_output(mask: jax.Array) -> jax.Array:
            return surgery.task_means(mask * 1.0, ids, self.count, weights=mask)[1]

        return jax.tree.map(of_output, self.counted(params, frozen, x, y))

    def weigh(self, weights: Any, ids: Any, shares: Any, rows: int) -> Any:
        """Sample weights with the losses' rank, or Keras would lay them along time."""

        def for_domains(shares: Any) -> Any:
            counts = shares[ids] > 0  # an output may be masked in all of a domain
            even = surgery.example_weights(
                self.ones, ids, shares=shares, weights=counts
            )
            return weights[ids] * even  # apart, since that stops the weights' gradient

        def ranked(x: Any, terms: Any) -> Any:
            return x.reshape(x.shape + (1,) * (terms.ndim - x.ndim))

        if ids is None:
            by_row = jax.tree.map(lambda x: x * np.ones(rows, np.float32), weights)
        else:
            by_row = jax.tree.map(for_domains, shares)
        return jax.tree.map(ranked, by_row, self.terms)

    def __call__(self, weights: Any, params: Any, others: Any, probe: Any) -> jax.Array:
        (x, y, ids), (frozen, metrics, optimizer) = probe, others
        shares = None if ids is None else self.totals(params, frozen, probe)
        by_row = self.weigh(weights, ids, shares, len(jax.tree.leaves(x)[0]))
        _, (unscaled, *_) = self.model.compute_loss_and_updates(
            params, frozen, metrics, x, y, by_row, True, optimizer
        )
        return unscaled

    def check(self, *args: Any) -> None:
        ones, as_tree = ravel_pytree(self.ones)
        loss = jax.jit(lambda weights, *args: self(as_tree(weights), *args))
        for task in np.eye(len(ones), dtype=bool):
            weights = (np.where(task, x, 0).astype("f4") for x in (0, 1, 2, np.nan))
            none, once, twice, nan = (float(loss(x, *args)) for x in weights)
            bend = abs(none + twice - 2 * once) - 1e-5 * abs(none)  # less rounding
            if not np.isnan(nan) or bend > abs(once - none) / 10:
                raise ValueError(
                    "The model's loss doesn't grow in step with its sample weights. "
                    "Pass sample_weight on in compute_loss, and give no loss the "
                    "reduction 'mean_with_sample_weight', which divides by their total."
                )


def scale_gradient(tree: Any, factor: Any) -> Any:
    """Optax's takes no traced factor."""
    fixed = jax.lax.stop_gradient(tree)
    return jax.tree.map(
        lambda x, y: y + ((x - y) * factor).astype(x.dtype), tree, fixed
    )


def values_of(variables: Any) -> Any:
    return jax.tree.map(lambda variable: variable.value, variables)


def variables_of(model: keras.Model) -> Any:
    others = model.non_trainable_variables, model.metrics_variables
    return values_of((model.trainable_variables, (*others, model.optimizer.variables)))


def distribute(probe: Any) -> Any:
    """As global arrays. JAX refuses a probe that differs between hosts."""
    if (distribution := keras.distribution.distribution()) is None:
        return probe
    layouts = jax.tree.map(
        lambda x: distribution.get_data_layout(x.shape).backend_layout, probe
    )
    return jax.device_put(probe, layouts)


def keep(model: keras.Model, state: Any) -> Any:
    """`state` as variables that the model saves."""
    variables = jax.tree.map(lambda x: keras.Variable(x, trainable=False), state)
    holder = keras.layers.Layer()
    holder.state = jax.tree.leaves(variables)
    # Keras saves any attribute that is a layer. If it tracked this one, a Sequential
    # model would call it, and a subclassed one refuse it.
    vars(model)["weighting"] = holder
    return variables


def upgrade(model: keras.Model, balancer: Any, old: str, new: str) -> None:
    """Saves at `new` the weights that a run with an earlier library saved at `old`."""

    def read(layout: Any) -> Any:
        variables = keep(model, layout)
        model.load_weights(old)
        return jax.tree.map(np.array, variables)

    keep(model, surgery.restore(read, balancer.init()))
    model.save_weights(new)
