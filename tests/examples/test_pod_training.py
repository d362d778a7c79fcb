"""The pod script, in real processes: killed, resumed, moved and spread over hosts."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.long

SCRIPT = ROOT / "examples" / "pod_training.py"
EXAMPLES, STEPS_PER_EPOCH = 72, 5  # in batches of 16, so the last one is padded
FLAGS = (
    f"--examples {EXAMPLES} --batch-size 16 --workers 2 --width 16 --depth 1 "
    "--mesh 1 2 --cpu-devices 2 --save-every 1000 --log-every 1 --audit"
)
TIMEOUT = 900
# The state, its layout and the log are the script's. Only the step is left out.
WITH_16_TASKS = f"""
import sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
import pod_training

tasks = pod_training.TASKS = tuple("abcdefghijklmnop")
pod_training.train_step = lambda state, *_: (state, dict.fromkeys(tasks, 0.0))
pod_training.main()
"""
WITH_ANOTHER_MODEL = f"""
import sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
import pod_model, pod_training

pod_model.nn.scan = lambda *_, **__: lambda dtype, name: pod_model.Block(dtype)
pod_training.main()
"""


class Run:
    """One process of the script. Its `flags` override `FLAGS`."""

    def __init__(self, workdir, flags, *, name="host", quick_compile=True, code=None):
        self.quick_compile = quick_compile
        self.workdir = workdir
        self.stdout = workdir.with_suffix(f".{name}.out")
        self.stderr = workdir.with_suffix(f".{name}.err")
        self.command = [sys.executable, *(["-c", code] if code else [SCRIPT])]
        self.command += ["--workdir", workdir]
        self.command += f"{FLAGS} {flags}".split()

    @contextlib.contextmanager
    def running(self):
        # Compiling is most of a run: make it quick, and do it once for each mesh.
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": str(self.quick_compile),
            "JAX_COMPILATION_CACHE_DIR": str(self.workdir.parent / "cache"),
        }
        if not self.quick_compile:
            environment.pop("XLA_FLAGS", None)
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.process = subprocess.Popen(
                self.command, stdout=out, stderr=err, env=environment
            )
        try:
            yield self
        finally:
            self.process.kill()
            self.process.wait()

    def wait(self):
        assert self.process.wait(TIMEOUT) == 0, self.stderr.read_text()

    def finish(self):
        with self.running():
            self.wait()
        return self

    @property
    def records(self):
        lines = self.stdout.read_text().split("\n")[:-1]  # a kill may cut the last
        return [json.loads(line) for line in lines if line.startswith("{")]

    @property
    def header(self):
        return self.records[0]

    @property
    def steps(self):
        return self.records[1:]

    @property
    def last_saved(self):
        names = (
            x.name for x in self.workdir.glob("*")
        )  # unfinished ones have a suffix
        return max(map(int, filter(str.isdigit, names)), default=0)

    def state(self):
        """The last checkpoint, as NumPy arrays."""
        path = self.workdir / str(self.last_saved) / "default"
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.metadata(path).item_metadata.tree
            as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
            restore_args = jax.tree.map(lambda _: as_numpy, tree)
            return checkpointer.restore(path, restore_args=restore_args)


def column(steps, name):
    return [step[name] for step in steps]


def losses(steps):
    return [[x for name, x in step.items() if "loss/" in name] for step in steps]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pod")


@pytest.fixture(scope="module")
def killed(root):
    """A run with no end in sight, killed once it has a checkpoint and has gone on."""
    run = Run(root / "killed", "--epochs 100000 --save-every 7")
    deadline = time.monotonic() + TIMEOUT
    with run.running():
        while not 0 < run.last_saved < len(run.steps):
            assert run.process.poll() is None, run.stderr.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        run.process.send_signal(signal.SIGKILL)
    assert run.process.returncode == -signal.SIGKILL
    assert run.last_saved % STEPS_PER_EPOCH, "the checkpoint should be mid-epoch"
    return run


@pytest.fixture(scope="module")
def epochs(killed):
    """Enough to use the order that the interrupted epoch worked out."""
    return killed.last_saved // STEPS_PER_EPOCH + 2


@pytest.fixture(scope="module")
def unbroken(root, epochs):
    return Run(root / "unbroken", f"--epochs {epochs}").finish()


def resume(killed, name, flags, **options):
    workdir = shutil.copytree(killed.workdir, killed.workdir.with_name(name))
    return Run(workdir, flags, **options)


def test_the_losses_fall_and_surgery_takes_place_under_default_flags(root):
    run = Run(root / "default", "--epochs 3", quick_compile=False).finish()
    values = np.array(losses(run.steps))
    first, last = values[:STEPS_PER_EPOCH], values[-STEPS_PER_EPOCH:]
    assert np.all(last.mean(0) < first.mean(0))
    assert np.ptp(column(run.steps, "task_weights/stride")) > 0.01


def test_a_killed_run_resumes_bit_for_bit(killed, unbroken, epochs):
    resumed = resume(killed, "resumed", f"--epochs {epochs}").finish()
    assert resumed.header["start"] == killed.last_saved

    steps = killed.steps[: killed.last_saved] + resumed.steps
    assert steps == unbroken.steps
    chex.assert_trees_all_equal(resumed.state(), unbroken.state(), strict=True)

    orders = np.concatenate(column(steps, "ids")).reshape(epochs, EXAMPLES)
    assert np.all(np.sort(orders) == np.arange(EXAMPLES))
    assert len(np.unique(orders, axis=0)) == epochs


def test_a_checkpoint_restores_onto_another_mesh(killed, unbroken, epochs):
    moved = resume(killed, "moved", f"--epochs {epochs} --mesh 2 4 --cpu-devices 8")
    moved.finish()
    start = killed.last_saved
    assert moved.header == {
        "start": start,
        "mesh": {"data": 2, "fsdp": 4},
        "process": 0,
    }

    expected = unbroken.steps[start:]
    assert column(moved.steps, "key") == column(expected, "key")
    # Another mesh rounds differently, which may flip a sign and so change the next
    # epoch's order. The rest of this epoch's comes from the checkpoint.
    rest = slice(-start % STEPS_PER_EPOCH)
    assert column(moved.steps[rest], "ids") == column(expected[rest], "ids")
    np.testing.assert_allclose(
        losses(moved.steps[rest]), losses(expected[rest]), rtol=2**-7
    )  # bfloat16's epsilon


def on_two_hosts(workdir, flags, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags += f" --cpu-devices 1 --coordinator 127.0.0.1:{port} --num-processes 2"
    hosts = [
        Run(workdir, f"{flags} --process-id {i}", name=i, **options) for i in range(2)
    ]
    with hosts[0].running(), hosts[1].running():
        for host in hosts:
            host.wait()
    return hosts


def test_two_processes_train_to_the_one_process_result(root, unbroken, epochs):
    hosts = on_two_hosts(root / "cluster", f"--epochs {epochs}")

    # A sum over two devices rounds in only one way, so nothing needs a tolerance.
    for first, second, whole in zip(
        *(x.steps for x in (*hosts, unbroken)), strict=True
    ):
        half = len(whole["ids"]) // 2
        assert first == whole | {"ids": whole["ids"][:half]}
        assert second == whole | {"ids": whole["ids"][half:]}
        assert max(first["ids"]) < EXAMPLES // 2 <= min(second["ids"])
    chex.assert_trees_all_equal(hosts[0].state(), unbroken.state(), strict=True)


def test_each_host_can_log_16_tasks(root):
    """Their cosines are as many numbers as a parameter that FSDP would divide."""
    flags = "--epochs 1 --examples 16 --order reshuffle"
    for host in on_two_hosts(root / "many", flags, code=WITH_16_TASKS):
        (step,) = host.steps
        assert sum(name.startswith("task_weights/") for name in step) == 16


def test_a_checkpoint_of_another_model_is_refused(killed):
    run = resume(killed, "another", "--epochs 100", code=WITH_ANOTHER_MODEL)
    with run.running():
        assert run.process.wait(TIMEOUT) == 1
    assert "another model" in (message := run.stderr.read_text())
    assert "trunk/Block_0/" in message and "another --workdir" in message
    assert not run.records and run.last_saved == killed.last_saved
