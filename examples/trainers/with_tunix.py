"""Nash-MTL between three domains in Tunix's PeftTrainer, with LoRA and accumulation.

The trainer, its loss and its checkpoints are Tunix's own. The loss multiplies each
token by `input_mask`, so the weights go there. `make_trainer` and `weighted_batches`
hold all that surgery adds; the rest is a tiny Llama, and made-up text for it.
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from orbax.checkpoint import v1 as ocp
from tunix import PeftTrainer, TrainingConfig
from tunix.models.llama3 import model as llama
from tunix.sft import utils
from tunix.sft.checkpoint_manager import CheckpointManager

import optax_surgery as surgery

DOMAINS = ["counting", "repeats", "noise"]
VOCABULARY, LENGTH, PAD = 64, 16, 0
BATCH_SIZE, PROBE_SIZE = 32, 8
BALANCER = surgery.gradient_balancer(surgery.nash_mtl(len(DOMAINS)), sketch_size=2**16)

Batch = dict[str, Any]


def make_trainer(
    model: nnx.Module, tx: optax.GradientTransformation, config: TrainingConfig
) -> PeftTrainer:
    # This changes no update. It puts the balancer's state in Tunix's checkpoints.
    keep = optax.identity()._replace(init=lambda _: BALANCER.init())
    trainer = PeftTrainer(model, optax.chain(keep, tx), config)
    return trainer.with_gen_model_input_fn(model_inputs)


def upgrade(trainer: PeftTrainer, old_folder: str) -> None:
    """Saves, as `trainer`'s own, the last checkpoint of an earlier library's run.

    Give the trainer a new folder. One that is made after this resumes from there.
    """
    old, optimizer = CheckpointManager(old_folder), trainer.optimizer
    step, metadata = old.maybe_restore(trainer.model, restore_only_lora_params=True)

    def read(layout: Any) -> Any:
        path = os.path.join(old_folder, str(step))
        return ocp.load_checkpointables(path, {"optimizer_state": layout})[
            "optimizer_state"
        ]

    nnx.update(
        optimizer, surgery.restore(read, nnx.state(optimizer, nnx.optimizer.OptState))
    )
    trainer.checkpoint_manager.save(
        step, trainer.model, optimizer, True, force=True, custom_metadata=metadata
    )
    trainer.checkpoint_manager.close()


def weighted_batches(trainer: PeftTrainer, every: int) -> Iterator[Batch]:
    """The microbatches to train on, with the domains' weights in their masks."""

    @nnx.jit
    def measure(weighting: Any, model: nnx.Module, probes: Batch) -> Any:
        graph, lora, frozen = nnx.split(model, nnx.LoRAParam, ...)

        def loss(lora: nnx.State, batch: Batch) -> jax.Array:
            model = nnx.merge(graph, lora, frozen, copy=True)
            return trainer.loss_fn(model, **model_inputs(batch)).primary_loss.compute()

        domain_grads = surgery.value_and_example_grads(loss, lazy=True, chunk_size=1)
        return BALANCER.measure(weighting, domain_grads(lora, probes)[1])

    saved = trainer.optimizer.opt_state[0]
    # On the host, so that weighting a batch doesn't wait for the step before it.
    weighting = jax.device_get(nnx.as_pure(saved))
    for step in range(trainer.config.max_steps):
        # A resumed trainer reads its old batches again, to skip them.
        if step % every == 0 and step == trainer.train_steps:
            measured = measure(nnx.as_pure(saved), trainer.model, read_probes(step))
            nnx.update(saved, nnx.state(measured))
            weighting = jax.device_get(measured)
        batch, domains = read_batch(step)
        # Before the batch is cut up, so that a domain's mean covers all of it.
        batch["mask"] = surgery.example_weights(
            weighting.task_weights, domains, weights=batch["mask"]
        )
        yield from cut(batch, trainer.config.gradient_accumulation_steps or 1)


def model_inputs(batch: Batch) -> Batch:
    """Attention and positions follow the padding, since the mask now holds weights."""
    is_text = batch["tokens"] != PAD
    return {
        "input_tokens": batch["tokens"],
        "input_mask": batch["mask"],
        "positions": utils.build_positions_from_mask(is_text),
        "attention_mask": utils.make_causal_attn_mask(is_text),
    }


def cut(batch: Batch, count: int) -> Iterator[Batch]:
    for rows in np.split(np.arange(len(batch["tokens"])), count):
        yield {name: array[rows] for name, array in batch.items()}


def write_text(rng: np.random.Generator, domains: np.ndarray) -> Batch:
    """A padded sequence for each entry of `domains`."""
    noise = rng.integers(VOCABULARY, size=(*domains.shape, LENGTH))
    counting, repeats = noise[..., :1] + np.arange(LENGTH), noise[..., :1] % 4
    tokens = np.choose(domains[..., None], [counting, repeats, noise])
    is_text = np.arange(LENGTH) < rng.integers(6, LENGTH + 1, (*domains.shape, 1))
    return {
        "tokens": np.where(is_text, 1 + tokens % (VOCABULARY - 1), PAD),
        # Nothing predicts the first token, so it must take none of its domain's weight.
        "mask": is_text & (np.arange(LENGTH) > 0),
    }


def read_batch(step: int) -> tuple[Batch, np.ndarray]:
    rng = np.random.default_rng([0, step])
    domains = rng.choice(len(DOMAINS), BATCH_SIZE, p=[0.6, 0.25, 0.15])
    return write_text(rng, domains), domains


def read_probes(step: int) -> Batch:
    """A batch of each domain, stacked: `[domains, PROBE_SIZE, LENGTH]`."""
    domains = np.indices((len(DOMAINS), PROBE_SIZE))[0]
    return write_text(np.random.default_rng([1, step]), domains)


def make_model(mesh: Mesh) -> nnx.Module:
    config = llama.ModelConfig(
        num_layers=1,
        vocab_size=VOCABULARY,
        embed_dim=32,
        hidden_dim=64,
        num_heads=4,
        head_dim=8,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-5,
    )
    lora = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8.0)

    @nnx.jit
    def build() -> nnx.Module:
        base = llama.Llama3(config, rngs=nnx.Rngs(0))
        inputs = base.get_model_input()
        return qwix.apply_lora_to_model(base, lora, rngs=nnx.Rngs(1), **inputs)

    model = build()
    state = nnx.state(model)
    layout = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec), nnx.get_partition_spec(state)
    )
    nnx.update(model, jax.device_put(state, layout))
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps per measurement")
    parser.add_argument("--checkpoints", help="a folder to save in and resume from")
    args = parser.parse_args(argv)
    if min(args.steps, args.every) < 1:
        parser.error("--steps and --every must be at least 1")

    folder = args.checkpoints
    if folder and "://" not in folder:
        folder = os.path.abspath(folder)  # Orbax refuses a relative path
    config = TrainingConfig(
        eval_every_n_steps=args.steps,
        max_steps=args.steps,
        gradient_accumulation_steps=4,
        checkpoint_root_directory=folder,
    )
    mesh = Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
    trainer = make_trainer(make_model(mesh), optax.adamw(1e-2), config)
    with mesh:  # Tunix doesn't see a mesh from `jax.set_mesh`
        trainer.train(weighted_batches(trainer, args.every))

    weighting = nnx.as_pure(trainer.optimizer.opt_state[0])
    for name, value in surgery.metrics(weighting, task_names=DOMAINS).items():
        print(f"{name:<32} {value:7.3f}")


if __name__ == "__main__":
    main()
