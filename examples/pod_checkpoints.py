"""Opens the checkpoints of `pod_training.py`, in a folder or a bucket, on any mesh."""

import argparse
import os
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh
from pod_devices import lay_out

# A checkpoint's step means the same place in the same data only while these stay fixed.
FIXED_FLAGS = ("order", "workers", "examples", "batch_size", "width", "depth")


def location(workdir: str) -> str:
    """What to give Orbax, which takes an absolute path or a bucket's URL."""
    if "://" not in workdir:
        return os.path.abspath(workdir)
    try:
        return str(epath.Path(workdir))
    except KeyError:
        raise SystemExit(
            f"Orbax doesn't know the kind of URL in --workdir {workdir}. Give a "
            "folder that every host can reach, or a bucket such as gs://bucket/run."
        ) from None


def open_checkpoints(flags: argparse.Namespace) -> ocp.CheckpointManager:
    fixed = {name: getattr(flags, name) for name in FIXED_FLAGS}
    if flags.sketch_size:
        fixed["sketch_size"] = flags.sketch_size
    manager = ocp.CheckpointManager(
        location(flags.workdir),
        options=ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True
        ),
        metadata=fixed,
        item_handlers=ocp.StandardCheckpointHandler(),
    )
    if (saved := manager.metadata().custom_metadata) != fixed:
        raise SystemExit(
            f"{flags.workdir} holds a run with {saved}, not {fixed}. Resume with those "
            "flags, or choose another --workdir."
        )
    return manager


def restore(manager: ocp.CheckpointManager, step: int, shapes: Any, mesh: Mesh) -> Any:
    saved = _leaf_names(manager.item_metadata(step).tree["params"])
    if unmatched := saved ^ _leaf_names(shapes.params):
        raise SystemExit(
            f"{manager.directory} holds a run of another model: only one of the two "
            f"has the parameter {min(unmatched)}. Resume with the code that saved it, "
            "or choose another --workdir."
        )
    # Asking for this mesh's shardings is what lets the mesh change between runs.
    return manager.restore(step, args=ocp.args.StandardRestore(lay_out(shapes, mesh)))


def _leaf_names(tree: Any) -> set[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return {jax.tree_util.keystr(x, simple=True, separator="/") for x in paths}
