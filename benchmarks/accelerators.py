"""Compiles updates and whole steps for an H100 or a TPU, on a machine with neither.

The figures are read from the compiled programs. Nothing is run, so none is a timing.
"""

import argparse
import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from benchmarks import compiled, lazy
from benchmarks.scaling import in_units
from benchmarks.timing import table
from experiments.transformer import LARGE, MEDIUM, SEVEN_BILLION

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


# Whole steps on lazy rows, and how many devices each is divided between.
STEPS = {
    "336M": (MEDIUM, 1),
    "1.3B": (LARGE, 1),
    "1.3B, FSDP on 8": (LARGE, 8),
    "7B, FSDP on 64": (SEVEN_BILLION, 64),
}


def pod_slice(chip: str) -> Sequence[Any]:
    """64 devices that exist only for compiling. Call it before JAX starts a backend."""
    if chip == "tpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a metadata server
        return topologies.get_topology_desc("v5p:4x4x4", "tpu").devices
    nvcc = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_cuda_data_dir={nvcc}"
    card = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        platform="cuda", topology="1x8x8", target_config=card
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


def cycles(program: Any) -> int:
    """The TPU compiler's estimate, with each operation counted once."""
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', program.as_text())))


def figures(program: Any, gradient_bytes: int) -> Iterator[str]:
    text = program.as_text()
    yield f"{lazy.scratch(program) / gradient_bytes:.2f}"
    yield str(text.count(" while("))
    yield str(text.count(" conditional("))
    yield in_units(compiled.bytes_moved(program))
    if cycles(program):
        yield f"{cycles(program):.2g}"


def save(program: Any, folder: Path | None, name: str) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.hlo").write_text(program.as_text())


def updates(args: argparse.Namespace, mesh_of: Callable[[int], Mesh]) -> str:
    lines = []
    for name in filter(FAMILIES.__contains__, args.only):
        results = {n: compile_update(name, mesh_of(n), args.dtype) for n in (1, 8)}
        pairs = zip(*(figures(*result) for result in results.values()))
        lines.append([f"`{name}`", *map(" / ".join, pairs)])
        for count, (program, _) in results.items():
            save(program, args.save, f"{args.chip}-{name}-{count}")
    header = ["One device / FSDP on 8", "Scratch", "Loops", "Conditionals", "Moved"]
    header += ["Cycles, each operation once"] * (args.chip == "tpu")
    return table(header, lines)


def steps(args: argparse.Namespace, mesh_of: Callable[[int], Mesh]) -> str:
    columns = {}
    for title in filter(STEPS.__contains__, args.only):
        model, count = STEPS[title]
        programs = {
            name: lazy.compile_step(model, method, mesh_of(count))
            for name, method in lazy.methods(model).items()
            if "dense" not in name
        }
        columns[title] = {}
        for i, (name, program) in enumerate(programs.items()):
            cell = lazy.describe_scratch(program, programs[lazy.PLAIN])
            if cycles(program):
                cell += f"; cycles {cycles(program) / cycles(programs[lazy.PLAIN]):.2f}"
            columns[title][name] = cell
            save(program, args.save, f"{args.chip}-{title}-{i}")
    return lazy.scratch_table(columns)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.accelerators", description=__doc__)
    add, names = parser.add_argument, [*FAMILIES, *STEPS]
    add("chip", choices=["h100", "tpu"])
    add("--only", nargs="+", choices=names, default=names)
    add(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="of updates",
    )
    add("--axis", choices=["Auto", "Explicit"], default="Auto")
    add("--save", type=Path, help="a folder to write the programs to")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    devices = pod_slice(args.chip)

    def mesh_of(count: int) -> Mesh:
        return Mesh(devices[:count], ("fsdp",), (AxisType[args.axis],))

    print(f"JAX {jax.__version__}, compiled for {devices[0].device_kind}\n")
    if FAMILIES.keys() & args.only:
        print(f"Updates in {args.dtype}\n\n{updates(args, mesh_of)}\n", flush=True)
    if STEPS.keys() & args.only:
        print(f"Whole steps in float32\n\n{steps(args, mesh_of)}\n")


if __name__ == "__main__":
    main()
