"""Fits a gradient balancer to Tunix's PeftTrainer.

Copy this file beside your training script.

The loss is Tunix's own, weighted, over the unweighted count of tokens. Training logs
the weighted loss, and evaluation the plain one. A loss of your own, through
`with_loss_fn`, must take `weights`, which broadcasts against `input_mask`.

The balancer's state is `trainer.weighting`, and one more item in Tunix's checkpoints.
So a run can take up surgery, or drop it, and keep its optimizer's state.

Tunix 0.1.8 finds its mesh through `with mesh:`, and not `jax.set_mesh`. It skips its
sharding constraints on a CPU, so the tests switch them on. They ran with JAX 0.11.0,
Flax 0.12.8 and Qwix 0.1.10.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from flax import nnx
from jax.interpreters import pxla
from orbax.checkpoint import v1 as ocp
from tunix import PeftTrainer, TrainingConfig
from tunix.sft import metrics_logger, peft_trainer, utils
from tunix.sft.checkpoint_manager import CheckpointManager

import optax_surgery as surgery

Batch = dict[str, Any]


def weighted_loss(
    model: nnx.Module,
    input_tokens: jax.Array,
    input_mask: jax.Array,
    positions: jax.Array,
    attention_mask: jax.Array,
    weights: Any,
    images: jax.Array | None = None,
) -> utils.LossOutput:
    """Tunix's own, but over the count of tokens: the weights' total would undo them."""
    output = peft_trainer._default_loss_fn(
        model, input_tokens, input_mask * weights, positions, attention_mask, images
    )
    mean = output.primary_loss.replace(denominator=input_mask[:, 1:].sum())
    return output.replace(primary_loss=mean)


class BalancedTrainer(PeftTrainer):
    """Weighs each training batch by its `"domain"`, an id for each sequence or token.

    Args:
      model, optimizer, config, options: As for `PeftTrainer`.
      balancer: From `surgery.gradient_balancer`. Its state is `self.weighting`.
      shares: Each domain's part of the tokens that the run trains on.
      read_probes: `read_probes(step)` gives a NumPy batch of each domain, stacked. On
        several hosts it gives this host's sequences, as the training data does.
      every: The number of steps between measurements.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        config: TrainingConfig,
        *,
        balancer: Any,
        shares: Sequence[float],
        read_probes: Callable[[int], Batch],
        every: int,
        **options: Any,
    ) -> None:
        if balancer.init().budget is not None:
            raise ValueError(
                "A budget needs each step's losses, which Tunix doesn't give the "
                "balancer. Give that task a weight with fixed= instead."
            )
        manager = Checkpoints(
            config.checkpoint_root_directory, config.checkpointing_options
        )
        manager.restore_weighting(jax.device_get(balancer.init()))
        super().__init__(model, optimizer, config, **options)
        self.checkpoint_manager.close()
        self.checkpoint_manager = manager
        self.balancer, self.shares, self.every = balancer, shares, every
        self.read_probes, self._measured_at = read_probes, None
        self.with_loss_fn(weighted_loss).with_gen_model_input_fn(dict)

    @property
    def weighting(self) -> Any:
        """On the host, so that weighing a batch doesn't wait for the step before it."""
        return self.checkpoint_manager.weighting

    def with_loss_fn(self, loss_fn: Any, has_aux: bool = False) -> PeftTrainer:
        if "weights" not in inspect.signature(loss_fn).parameters:
            raise TypeError(
                "loss_fn has no argument named weights. Multiply each token's loss by "
                "it, and divide by the unweighted count, as weighted_loss does."
            )
        return super().with_loss_fn(loss_fn, has_aux)

    def with_gen_model_input_fn(self, gen_model_input_fn: Any) -> PeftTrainer:
        def with_weights(batch: Batch) -> Batch:
            own = {k: x for k, x in batch.items() if k not in ("domain", "by_domain")}
            return {**gen_model_input_fn(own), "weights": batch.get("by_domain", 1)}

        return super().with_gen_model_input_fn(with_weights)

    def clear_jit_cache(self) -> None:
        super().clear_jit_cache()
        self._jitted_measure = nnx.jit(lambda *args: self._measure(*args))

    def _prepare_inputs(self, batch: Batch) -> Batch:
        """Tunix doesn't call this for the batches that a resumed run skips."""
        if self._mode != metrics_logger.Mode.TRAIN:
            return batch
        if (step := self.train_steps) % self.every == 0 and step != self._measured_at:
            probes = self._as_global(self.read_probes(step))
            measured = self._jitted_measure(self.weighting, self.model, probes)
            self.checkpoint_manager.weighting = jax.device_get(measured)
            self._measured_at = step
        weights = surgery.example_weights(
            self.weighting.task_weights, batch["domain"], shares=self.shares
        )
        return {**batch, "by_domain": weights.reshape(len(weights), -1)}

    def _as_global(self, probes: Batch) -> Batch:
        if (mesh := pxla.thread_resources.env.physical_mesh).empty:
            return probes
        sharding = jax.NamedSharding(mesh, jax.P(None, *self.config.data_sharding_axis))
        return jax.make_array_from_process_local_data(sharding, probes)

    def _measure(self, weighting: Any, model: nnx.Module, probes: Batch) -> Any:
        graph, trained, frozen = nnx.split(model, self.optimizer.wrt, ...)

        def loss(trained: nnx.State, batch: Batch) -> jax.Array:
            model = nnx.merge(graph, trained, frozen, copy=True)
            output = self.loss_fn(model, **self.gen_model_input_fn(batch))
            if isinstance(output, utils.LossOutput):
                return output.primary_loss.compute()
            return output[0] if self._has_aux else output

        domain_grads = surgery.value_and_example_grads(loss, lazy=True, chunk_size=1)
        return self.balancer.measure(weighting, domain_grads(trained, probes)[1])


class Checkpoints(CheckpointManager):
    """Tunix's own, with `weighting` as one more item.

    In the optimizer's state it would move the rest, which Tunix then starts afresh.
    """

    weighting: Any

    def restore_weighting(self, fresh: Any) -> None:
        self.weighting = fresh
        if (step := self.latest_step()) is None:
            return
        items = self._checkpointer.checkpointables_metadata(step).metadata
        chain = items.get("optimizer_state", {}).get("opt_state", {})
        if "task_weights" in chain.get("0", {}):
            raise ValueError(
                f"Checkpoint {step} has a balancer's state inside the optimizer's, so "
                "Tunix would restore neither. Make a trainer on a new folder, and call "
                "upgrade(trainer, old_folder) once."
            )
        if "weighting" in items:
            context = ocp.Context(self._context)
            context.pytree.loading.partial_load = True  # to name another run's domains
            with context:
                self.weighting = self.read("weighting", fresh)

    def read(self, name: str, target: Any) -> Any:
        load, step = self._checkpointer.load_checkpointables, self.latest_step()
        return surgery.restore(lambda layout: load(step, {name: layout})[name], target)

    def _save_checkpointables(self, step: int, items: Any, *options: Any) -> bool:
        items = items | {"weighting": self.weighting}
        return super()._save_checkpointables(step, items, *options)


def upgrade(trainer: BalancedTrainer, old_folder: str) -> None:
    """Saves, as `trainer`'s own, a checkpoint with the balancer in the optimizer.

    Give the trainer a new folder. One that is made after this resumes from there.
    """
    model, optimizer, new = trainer.model, trainer.optimizer, trainer.checkpoint_manager
    old = Checkpoints(old_folder, trainer.config.checkpointing_options)
    is_lora = utils.is_lora_enabled(model)
    step, metadata = old.maybe_restore(model, restore_only_lora_params=is_lora)
    keep = optax.identity()._replace(init=lambda _: trainer.balancer.init())
    both = nnx.Optimizer(model, optax.chain(keep, optimizer.tx), wrt=optimizer.wrt)
    nnx.update(both, old.read("optimizer_state", nnx.state(both)))
    weighting, optimizer.opt_state = both.opt_state
    optimizer.step, new.weighting = both.step, jax.device_get(nnx.as_pure(weighting))
    new.save(step, model, optimizer, is_lora, force=True, custom_metadata=metadata)
    new.close()
