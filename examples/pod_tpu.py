"""Finds whether a step fits a TPU slice, on a machine that has only its compiler."""

import os

import jax
from jax.experimental import topologies

CHIP_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}


def chip_gib(name: str) -> float:
    chip, _, shape = name.partition(":")
    if chip not in CHIP_GIB or not all(map(str.isdigit, shape.split("x"))):
        raise SystemExit(
            f"--compile-for takes CHIP:SHAPE, such as v5e:4x4 or v5p:4x4x4, got "
            f"{name!r}. The chips are {', '.join(CHIP_GIB)}; add others to CHIP_GIB."
        )
    return CHIP_GIB[chip]


def slice_devices(name: str) -> list[jax.Device]:
    """Devices that exist only for compiling. Call it before JAX starts a backend."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a metadata server
    try:
        return topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        if "not installed" in str(error):
            raise SystemExit(
                "--compile-for needs libtpu, the TPU's compiler, which isn't "
                "installed. Run `pip install 'jax[tpu]'`; it needs no TPU."
            ) from None
        raise SystemExit(
            f"libtpu can't describe {name}: {error}\n"
            "Give a slice that exists, such as v5e:4x4 or v5p:4x4x4."
        ) from None


def check_fit(step: jax.stages.Lowered, limit_gib: float) -> tuple[bool, str]:
    """Whether the step fits in each chip's memory, and the evidence."""
    try:
        memory = step.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False, str(error).splitlines()[0]
    gib = (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes  # the new state overwrites the old
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes
    ) / 2**30
    return gib <= limit_gib, f"It needs {gib:.3g} GiB of each chip's {limit_gib} GiB."
