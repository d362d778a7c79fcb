"""Multi-task training on a mesh: FSDP, PCGrad, grafting, example order and resuming.

As it stands, this runs on simulated CPU devices. For a cluster, start it on every host
(under Slurm, once for each GPU) with a --workdir that all can reach, and either
--detect-cluster or else --coordinator, --num-processes and --process-id. Run it again
with the same --workdir to resume, on the same mesh or on another. --compile-for says
whether a step would fit a TPU slice.

Surgery needs a row of gradients for each task, and an ordering a row for each example,
so they can't share a chain. Here the task rows drive the optimizer, and the ordering
only watches, through a backward pass of its own. Both kinds of row are lazy: they are
made a layer at a time. But an exact ordering then holds a whole gradient for each
example of the batch, so give a large model --sketch-size, or --order reshuffle.

The number of devices must divide --batch-size. The mesh follows the chips' wiring, and
FSDP crosses as few slices as it can. An axis may take part of a slice's side, as the
default does on a v5p 4x4x4; whole sides, as in --mesh -1 4, have more bandwidth.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pod_devices
import pod_tpu
from flax import struct
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pod_checkpoints import open_checkpoints, restore
from pod_model import TASKS, Transformer, example_losses, read_examples, scan_axis

import optax_surgery as surgery

ORDERS = ("reshuffle", "grab", "pair_grab", "cd_grab")
Arrays = dict[str, jax.Array]


class TrainState(train_state.TrainState):
    ordering: optax.GradientTransformationExtraArgs = struct.field(pytree_node=False)
    order_state: optax.OptState


def parse_flags(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument_group("training").add_argument
    add("--order", choices=ORDERS, default="cd_grab")
    add(
        "--workers",
        type=int,
        default=4,
        help="cd_grab's; best a multiple of the processes",
    )
    add("--sketch-size", type=int, help="order by sketches of this size, such as 4096")
    add("--examples", type=int, default=1024)
    add("--batch-size", type=int, default=32, help="over all hosts")
    add("--epochs", type=int, default=4)
    add("--learning-rate", type=float, default=3e-3)
    add("--width", type=int, default=32)
    add("--depth", type=int, default=2)
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("devices").add_argument
    add("--mesh", type=int, nargs=2, default=(-1, 2), help="DATA FSDP; one may be -1")
    add("--cpu-devices", type=int, default=4, help="to simulate on each host")
    add("--compile-for", metavar="SLICE", help="such as v5e:4x4; trains nothing")
    pod_devices.add_cluster_flags(parser)

    add = parser.add_argument_group("output").add_argument
    add("--workdir", default="results/pod_training", help="a folder, or gs://...")
    add("--save-every", type=int, default=50, metavar="STEPS")
    add("--log-every", type=int, default=16, metavar="STEPS")
    add("--audit", action="store_true", help="also log this host's ids and PCGrad key")

    flags = parser.parse_args(argv)
    if flags.sketch_size is not None:
        if flags.sketch_size < 1:
            parser.error(f"--sketch-size must be positive, got {flags.sketch_size}")
        if flags.order == "reshuffle":
            parser.error("--order reshuffle reads no gradients: drop --sketch-size")
    return flags


def make_mesh(flags: argparse.Namespace, devices: Sequence[jax.Device]) -> Mesh:
    if flags.batch_size % (count := len(devices)):
        raise SystemExit(f"--batch-size must be a multiple of the {count} devices.")
    return pod_devices.make_mesh(flags.mesh, devices)


def make_optimizer(flags: argparse.Namespace) -> optax.GradientTransformation:
    def trunk(params: optax.Params) -> dict[str, bool]:
        return {name: name == "trunk" for name in params}

    return optax.chain(
        surgery.shared_only(surgery.pcgrad(len(TASKS), key=flags.seed), trunk),
        optax.clip_by_global_norm(1.0),
        surgery.graft(
            magnitude=optax.adam(1.0),
            direction=optax.sgd(1.0, momentum=0.9),
            learning_rate=optax.warmup_constant_schedule(0.0, flags.learning_rate, 10),
            scan_axis=scan_axis,  # or all the layers would share one step size
        ),
    )


def make_ordering(flags: argparse.Namespace) -> optax.GradientTransformationExtraArgs:
    if flags.order == "reshuffle":
        return surgery.reshuffle(flags.examples, key=flags.seed)
    options = dict(key=flags.seed, sketch_size=flags.sketch_size)
    if flags.order == "cd_grab":
        return surgery.cd_grab(flags.examples, flags.workers, **options)
    return getattr(surgery, flags.order)(flags.examples, **options)


def make_initializer(flags: argparse.Namespace) -> Callable[[], TrainState]:
    model = Transformer(flags.width, flags.depth, jnp.dtype(flags.dtype))
    tx, ordering = make_optimizer(flags), make_ordering(flags)

    def initialize() -> TrainState:
        tokens = read_examples([0])["tokens"]
        params = model.init(jax.random.key(flags.seed), tokens)["params"]
        return TrainState.create(
            apply_fn=model.apply,
            params=params,
            tx=tx,
            ordering=ordering,
            order_state=ordering.init(params),
        )

    return initialize


def train_step(
    state: TrainState, batch: Arrays, row_mask: jax.Array
) -> tuple[TrainState, Arrays]:
    losses_of = functools.partial(example_losses, state.apply_fn)

    def task_losses(params: optax.Params) -> Arrays:
        losses = losses_of(params, batch)
        return {task: loss.mean(where=row_mask) for task, loss in losses.items()}

    def total_loss(params: optax.Params, example: Arrays) -> jax.Array:
        return sum(losses_of(params, example).values())

    by_task = surgery.value_and_task_grads(task_losses, lazy=True)
    by_example = surgery.value_and_example_grads(total_loss, lazy=True)
    losses, task_grads = by_task(state.params)
    _, example_grads = by_example(state.params, batch)
    _, order_state = state.ordering.update(
        example_grads, state.order_state, state.params, row_mask=row_mask
    )
    return state.apply_gradients(grads=task_grads, order_state=order_state), losses


def jit_step(shardings: TrainState, mesh: Mesh) -> jax.stages.Wrapped:
    whole = NamedSharding(mesh, P())
    return jax.jit(train_step, out_shardings=(shardings, whole), donate_argnums=0)


def end_epoch(state: TrainState) -> TrainState:
    return state.replace(order_state=surgery.next_epoch(state.order_state))


def log(**record: Any) -> None:
    print(json.dumps(record), flush=True)


def log_step(
    step: int, losses: Arrays, state: TrainState, ids: np.ndarray, audit: bool
) -> None:
    record = {f"loss/{task}": float(loss) for task, loss in losses.items()}
    metrics = surgery.metrics(state.opt_state, task_names=losses)
    record |= {name: x for name, x in metrics.items() if "task_weights" in name}
    if audit:
        surgery_state, *_ = state.opt_state  # attention has a "key" too, in the moments
        key = optax.tree.get(surgery_state, "key")
        record |= {"ids": ids.tolist(), "key": np.asarray(key).tolist()}
    log(step=step, **record)


def train(
    flags: argparse.Namespace, mesh: Mesh, checkpoints: ocp.CheckpointManager
) -> None:
    initialize = make_initializer(flags)
    shapes = jax.eval_shape(initialize)
    shardings = pod_devices.shardings_of(pod_devices.lay_out(shapes, mesh))

    if step := checkpoints.latest_step() or 0:
        state = restore(checkpoints, step, shapes, mesh)
    else:
        state = jax.jit(initialize, out_shardings=shardings)()
    log(start=step, mesh=dict(mesh.shape), process=jax.process_index())

    run_step = jit_step(shardings, mesh)
    run_end_epoch = jax.jit(end_epoch, out_shardings=shardings, donate_argnums=0)
    by_rows = pod_devices.by_rows(mesh)
    rows = pod_devices.host_rows(mesh, flags.batch_size)
    steps_per_epoch = math.ceil(flags.examples / flags.batch_size)
    last_step = flags.epochs * steps_per_epoch

    while step < last_step:
        # An epoch's order comes of the one before: a loader can't prefetch past here.
        plan = surgery.epoch_batches(state.order_state, flags.batch_size)
        remaining = (np.asarray(x)[step % steps_per_epoch :, rows] for x in plan)
        for ids, row_mask in zip(*remaining):
            local = read_examples(ids), row_mask
            state, losses = run_step(
                state, *jax.make_array_from_process_local_data(by_rows, local)
            )
            step += 1
            # Before saving, so that a checkpoint holds the order of its next step.
            if step % steps_per_epoch == 0:
                state = run_end_epoch(state)
            if step % flags.log_every == 0:
                log_step(step, losses, state, ids[row_mask], flags.audit)
            if step % flags.save_every == 0 or step == last_step:
                checkpoints.save(step, args=ocp.args.StandardSave(state))


def compile_for_slice(flags: argparse.Namespace) -> None:
    """Compiles the step from shapes alone, so the model needn't fit this machine."""
    limit_gib = pod_tpu.chip_gib(flags.compile_for)
    mesh = make_mesh(flags, pod_tpu.slice_devices(flags.compile_for))

    def batch_of(x: np.ndarray) -> jax.ShapeDtypeStruct:
        shape = (flags.batch_size, *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=pod_devices.by_rows(mesh))

    state = pod_devices.lay_out(jax.eval_shape(make_initializer(flags)), mesh)
    batch = jax.tree.map(batch_of, (read_examples([0]), np.ones(1, bool)))
    step = jit_step(pod_devices.shardings_of(state), mesh).lower(state, *batch)
    fits, evidence = pod_tpu.check_fit(step, limit_gib)
    verdict = "fits" if fits else "doesn't fit"
    print(f"The step {verdict} {flags.compile_for} as {dict(mesh.shape)}. {evidence}")
    if not fits:
        raise SystemExit(
            "Try --sketch-size, a longer FSDP axis in --mesh, a smaller --batch-size "
            "or a larger slice."
        )


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse_flags(argv)
    if flags.compile_for is not None:
        compile_for_slice(flags)
        return
    jax.config.update("jax_num_cpu_devices", flags.cpu_devices)
    pod_devices.join_cluster(flags)
    mesh = make_mesh(flags, jax.devices())
    with open_checkpoints(flags) as checkpoints:
        train(flags, mesh, checkpoints)


if __name__ == "__main__":
    main()
