"""Trains on a staged mixture of three sources, read through Grain on one host or many.

Each batch mixes the sources, and `nash_mtl` resolves their conflicts. Run it again with
the same `--workdir` and it goes on from its last checkpoint, with the next example.
"""

import argparse
import json
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pod_checkpoints
import pod_devices
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery

SIZES = {"books": 300, "code": 1000, "web": 5000}
STAGES = {0: {"books": 1, "code": 0, "web": 3}, 10: {"books": 1, "code": 2, "web": 1}}
BATCH_SIZE, WIDTH, LONGEST_RUN = 16, 8, 10_000


def source(task: int, size: int) -> grain.MapDataset:
    """Stands in for your data: each source is a regression with a slope of its own."""

    def example(index: int) -> dict[str, Any]:
        x = np.random.default_rng([task, index]).standard_normal(WIDTH, np.float32)
        return {"task": task, "index": index, "x": x, "y": x.sum() + task * x[task] / 4}

    # Shuffle and repeat each source, never the mixture: its order is the schedule.
    return grain.MapDataset.range(size).map(example).shuffle(seed=task).repeat()


def batches(sampler: surgery.TaskSampler, first_step: int) -> grain.IterDataset:
    """This host's part of each batch."""
    sources = [source(task, SIZES[name]) for task, name in enumerate(sampler.names)]
    selection = sampler.selection(LONGEST_RUN, BATCH_SIZE)
    mixture = grain.MapDataset.select_from_datasets(sources, selection)
    host, hosts = jax.process_index(), jax.process_count()
    own = mixture[first_step * BATCH_SIZE :].batch(BATCH_SIZE // hosts)[host::hosts]
    return own.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))


def loss(params: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return (x @ params - y) ** 2


tx = optax.chain(
    surgery.amortized(surgery.nash_mtl(SIZES), every_k=5), optax.adam(0.05)
)


@jax.jit
def train_step(
    state: dict[str, Any], batch: dict[str, jax.Array]
) -> tuple[dict[str, Any], jax.Array, jax.Array]:
    by_source = surgery.value_and_mixed_grads(loss, SIZES, lazy=True)
    params, opt_state = state["params"], state["opt_state"]
    losses, grads, counts = by_source(params, batch["task"], batch["x"], batch["y"])
    updates, opt_state = tx.update(grads, opt_state, params)
    state = {"params": optax.apply_updates(params, updates), "opt_state": opt_state}
    return state, losses, counts


def train(workdir: str, num_steps: int) -> None:
    if BATCH_SIZE % jax.device_count():
        raise SystemExit(
            f"The number of devices must divide the batch of {BATCH_SIZE}."
        )
    mesh = pod_devices.make_mesh((-1, 1), jax.devices())
    whole, by_example = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))

    def initial_state() -> dict[str, Any]:
        return {"params": jnp.zeros(WIDTH), "opt_state": tx.init(jnp.zeros(WIDTH))}

    state = jax.jit(initial_state, out_shardings=whole)()
    with ocp.CheckpointManager(pod_checkpoints.location(workdir)) as checkpoints:
        # While the batch size stays the same, the loader needs only the step.
        if start := checkpoints.latest_step() or 0:
            state = checkpoints.restore(start, args=ocp.args.StandardRestore(state))
        loader = batches(surgery.staged_sampler(STAGES), start)
        for step, local in zip(range(start, num_steps), loader):
            batch = jax.make_array_from_process_local_data(by_example, local)
            state, losses, counts = train_step(state, batch)
            losses, counts = jax.device_get((losses, counts))
            read = list(zip(local["task"].tolist(), local["index"].tolist()))
            record = {
                "step": step,
                "losses": losses.tolist(),
                "counts": counts.tolist(),
            }
            print(json.dumps(record | {"read": read}), flush=True)
            if (step + 1) % 100 == 0 or step + 1 == num_steps:
                checkpoints.save(step + 1, args=ocp.args.StandardSave(state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", default="results/mixture", help="or gs://...")
    parser.add_argument("--steps", type=int, default=40)
    pod_devices.add_cluster_flags(parser)
    flags = parser.parse_args()
    if not 0 < flags.steps <= LONGEST_RUN:
        parser.error(f"--steps must be from 1 to {LONGEST_RUN}")
    pod_devices.join_cluster(flags)
    train(flags.workdir, flags.steps)


if __name__ == "__main__":
    main()
