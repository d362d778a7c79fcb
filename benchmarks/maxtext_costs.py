"""Compiles MaxText at 1.2B parameters on 8 devices, with surgery and without.

The figures are read from the compiled programs. Nothing is run, so none is a timing.
It needs the environment that `make integration-maxtext` makes.

    .venv-maxtext/bin/pip install nvidia-cuda-nvcc-cu12
    .venv-maxtext/bin/pip install --no-deps jax-cuda12-{pjrt,plugin}==0.12.1
    .venv-maxtext/bin/python -m benchmarks.maxtext_costs h100  # `cpu` needs no install
"""

import argparse
import functools
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import optax_surgery as surgery
from benchmarks import accelerators, products
from benchmarks.lazy import scratch
from benchmarks.timing import table
from optax_surgery._sampling.steering.probing import sketch_of

sys.path.append(str(Path(__file__).parents[1] / "examples" / "trainers"))
example = importlib.import_module("with_maxtext")
steering = importlib.import_module("maxtext_steering")

MODEL = """
    base_emb_dim=2048 base_mlp_dim=4096 base_num_decoder_layers=16 head_dim=128
    base_num_query_heads=16 base_num_kv_heads=16 vocab_size=128000
    ici_fsdp_parallelism=8 per_device_batch_size=4 attention=dot_product
"""
# The less a step's logits take, the more a measurement's own arrays show.
SETUPS = {
    "2048": "max_target_length=2048",
    "512, tiled": "max_target_length=512 num_vocab_tiling=8",
}
MEASURE_EVERY = 100


def stock_step(config: Any, mesh: Any) -> Any:
    new_model, shapes = example.model_creation_utils.create_nnx_abstract_model(
        config, mesh
    )
    _, tx = example.train_utils.create_training_optimizer(config, shapes, mesh)

    def new_state() -> Any:
        model = new_model()
        return example.TrainStateNNX(model, nnx.Optimizer(model, tx, wrt=nnx.Param))

    step, _, state = example.jit_step(config, mesh, new_state)
    return compiled(step, config, mesh, state, batch_of(config, mesh))


def with_surgery(config: Any, mesh: Any, domains: int) -> tuple[Any, ...]:
    """The example's step and measurement, and the shapes of their state."""
    example.maxtext_surgery.accept_weights()
    nash = surgery.gradient_balancer(surgery.nash_mtl(domains), sketch_size=2**16)
    new_state = example.state_maker(config, mesh, nash)
    step, graph, state = example.jit_step(config, mesh, new_state)
    return step, example.maxtext_surgery.jit_measure(nash, config, graph), state


def weighted_step(config: Any, mesh: Any) -> Any:
    step, _, state = with_surgery(config, mesh, 8)
    batch = batch_of(config, mesh)
    batch["domain"] = batch["targets"]
    batch["weights"] = batch["targets"].update(dtype="float32")
    return compiled(step, config, mesh, state, batch)


def measurement(config: Any, mesh: Any, domains: int, shrink: int) -> Any:
    def stacked(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = x.sharding.update(spec=jax.P(None, *x.sharding.spec))
        shape = domains, x.shape[0] // shrink, x.shape[1]
        return x.update(shape=shape, sharding=sharding)

    _, measure, state = with_surgery(config, mesh, domains)
    probes = jax.tree.map(stacked, batch_of(config, mesh))
    return compiled(measure, config, mesh, state, probes)


def steering_probe(config: Any, mesh: Any) -> Any:
    """The program that a steered feed runs on each source's quarter batch."""
    _, shapes = example.model_creation_utils.create_nnx_abstract_model(config, mesh)
    graph, params, rest = nnx.split(shapes, nnx.Param, ...)
    probe = jax.tree.map(
        lambda x: x.update(shape=(x.shape[0] // 4, x.shape[1])), batch_of(config, mesh)
    )
    loss = functools.partial(steering.probe_loss, config)
    return compiled(sketch_of, config, mesh, loss, 2**16, params, probe, graph, rest)


def batch_of(config: Any, mesh: Any) -> dict[str, jax.ShapeDtypeStruct]:
    sharding = example.sharding.get_input_data_sharding(config, mesh)
    return example.maxtext_utils.get_shaped_batch(config, sharding)


def compiled(function: Any, config: Any, mesh: Any, *args: Any) -> Any:
    with jax.set_mesh(mesh), nnx.logical_axis_rules(config.logical_axis_rules):
        return function.lower(*args).compile()


def figures(stock: Any, config: Any, mesh: Any) -> dict[str, str]:
    work, room = products.flops(stock), scratch(stock)
    step = weighted_step(config, mesh)
    cells = {
        "Stock step, TFLOP on each device": f"{work / 1e12:.1f}",
        "Stock step, GiB of scratch on each device": f"{room / 2**30:.2f}",
        "Weighted step, work": f"{products.flops(step) / work:.3f}",
        "Weighted step, scratch": f"{scratch(step) / room:.3f}",
    }
    for shrink, batches in ((1, "whole batches"), (4, "quarter batches")):
        few, many = (measurement(config, mesh, n, shrink) for n in (8, 20))
        both = f"{scratch(few) / room:.2f} / {scratch(many) / room:.2f}"
        average = products.flops(step) + products.flops(few) / MEASURE_EVERY
        cells[f"Measuring {batches}, scratch at 8 / 20 domains"] = both
        cells[f"Work, averaged, with {batches}"] = f"{average / work:.3f}"
    probe = steering_probe(config, mesh)
    cells["Steering's probe, scratch"] = f"{scratch(probe) / room:.2f}"
    cells["Steering's probe, work"] = f"{products.flops(probe) / work:.3f}"
    return cells


def report(devices: Sequence[Any], names: Sequence[str], more: Sequence[str]) -> str:
    setups = {}
    for name in names:
        config = example.configure([*MODEL.split(), *SETUPS[name].split(), *more])
        setups[name] = (
            config,
            example.maxtext_utils.get_mesh_from_config(config, devices),
        )
    # All of these first, while MaxText's loss is still as it was released.
    stock = {name: stock_step(*setup) for name, setup in setups.items()}
    columns = [figures(stock[name], *setup) for name, setup in setups.items()]
    lines = [[title, *(cells[title] for cells in columns)] for title in columns[0]]
    return table(["Tokens in a sequence", *names], lines)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.maxtext_costs", description=__doc__)
    add = parser.add_argument
    add("chip", choices=["cpu", "h100"])
    add("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="MaxText's settings")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if args.chip == "cpu" else accelerators.pod_slice("h100")
    print(f"JAX {jax.__version__}, compiled for 8 of {devices[0].device_kind}")
    print(f"In stock steps, with 8 domains measured every {MEASURE_EVERY} steps\n")
    print(report(devices[:8], args.only, args.set))


if __name__ == "__main__":
    main()
