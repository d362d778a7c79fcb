"""Compiles each family's update for an H100 or a TPU, on a machine that has neither.

The figures are read from the compiled programs. Nothing is run, so none is a timing.
"""

import argparse
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from benchmarks import compiled
from benchmarks.scaling import in_units
from benchmarks.timing import table

ROWS, EXAMPLES = 16, 10_000
SHAPES = [(4096, 4096), (4096, 8192), (8192, 4096), (4096,)]
# Built later, since that starts a backend.
FAMILIES = {
    "task_stats": lambda: None,
    "average": lambda: surgery.average(ROWS),
    "pcgrad": lambda: surgery.pcgrad(ROWS),
    "nash_mtl": lambda: surgery.nash_mtl(ROWS),
    "per_leaf(pcgrad)": lambda: surgery.per_leaf(surgery.pcgrad(ROWS)),
    "graddrop": lambda: surgery.graddrop(ROWS),
    "trimmed_mean": lambda: surgery.trimmed_mean(ROWS, trim=1),
    "excess_mtl": lambda: surgery.excess_mtl(ROWS),
    "grab": lambda: surgery.grab(EXAMPLES),
    "pair_grab": lambda: surgery.pair_grab(EXAMPLES),
    "cd_grab": lambda: surgery.cd_grab(EXAMPLES, 8),
    "graft": lambda: surgery.graft(optax.adam(1e-3), optax.sgd(1.0, momentum=0.9)),
}


def eight_devices(chip: str) -> Sequence[Any]:
    """Devices that exist only for compiling. Call it before JAX starts a backend."""
    if chip == "tpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a metadata server
        return topologies.get_topology_desc("v5e:2x4", "tpu").devices
    nvcc = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_cuda_data_dir={nvcc}"
    card = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x8", target_config=card
    ).devices


def compile_update(name: str, mesh: Mesh, dtype: str) -> tuple[Any, int]:
    """The program, and the bytes of the gradients that it takes on each device."""

    def sharded(x: Any) -> jax.ShapeDtypeStruct:
        """FSDP divides the first dimension of all that is shaped like a parameter."""
        rank = max((len(s) for s in SHAPES if x.shape[-len(s) :] == s), default=0)
        spec = P(*[None] * (x.ndim - rank), "fsdp") if rank else P()
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, spec)
        )

    tx, rows = FAMILIES[name](), () if name == "graft" else (ROWS,)
    params = [sharded(jax.ShapeDtypeStruct(x, dtype)) for x in SHAPES]
    grads = [sharded(jax.ShapeDtypeStruct((*rows, *x), dtype)) for x in SHAPES]
    if tx is None:
        lowered = jax.jit(surgery.task_stats).lower(grads)
    else:
        state = jax.tree.map(sharded, jax.eval_shape(tx.init, params))
        mask = sharded(jax.ShapeDtypeStruct((ROWS,), bool))
        update = jax.jit(tx.update, donate_argnums=1)
        lowered = update.lower(grads, state, params, row_mask=mask)
    size = sum(x.size for x in grads) * jnp.dtype(dtype).itemsize
    return lowered.compile(), size // mesh.size


def figures(program: Any, gradient_bytes: int) -> Iterator[str]:
    text = program.as_text()
    yield f"{program.memory_analysis().temp_size_in_bytes / gradient_bytes:.2f}"
    yield str(text.count(" while("))
    yield str(text.count(" conditional("))
    yield in_units(compiled.bytes_moved(program))
    if cycles := re.findall(r'"estimated_cycles":"(\d+)"', text):
        yield f"{sum(map(int, cycles)):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.accelerators", description=__doc__)
    add = parser.add_argument
    add("chip", choices=["h100", "tpu"])
    add("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--axis", choices=["Auto", "Explicit"], default="Auto")
    add("--save", type=Path, help="a folder to write the programs to")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    devices = eight_devices(args.chip)
    meshes = [
        Mesh(x, ("fsdp",), (AxisType[args.axis],)) for x in (devices[:1], devices)
    ]
    lines = []
    for name in args.only:
        results = [compile_update(name, mesh, args.dtype) for mesh in meshes]
        pairs = zip(*(figures(*result) for result in results))
        lines.append([f"`{name}`", *map(" / ".join, pairs)])
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
            for mesh, (program, _) in zip(meshes, results):
                path = args.save / f"{args.chip}-{name}-{mesh.size}.hlo"
                path.write_text(program.as_text())
    header = ["One device / FSDP on 8", "Scratch", "Loops", "Conditionals", "Moved"]
    header += ["Cycles, each operation once"] * (args.chip == "tpu")
    print(f"JAX {jax.__version__}, {args.dtype}, compiled for {devices[0].device_kind}")
    print(f"\n{table(header, lines)}\n")


if __name__ == "__main__":
    main()
