"""How the examples join a cluster. JAX's `initialize` is a stand-in throughout."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import jax
import orbax.checkpoint as ocp
import pytest

from tests.helpers import ROOT

BY_HAND = "--num-processes 4 --process-id 1 --coordinator"


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    """The real one would ask a cloud's metadata server, or dial the coordinator."""
    stand_in = mock.create_autospec(jax.distributed.initialize)
    monkeypatch.setattr(jax.distributed, "initialize", stand_in)
    return stand_in


@pytest.fixture(params=["pod_training", "mixture_training"])
def start(request, monkeypatch, tmp_path):
    """Runs a script up to its training."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = importlib.import_module(request.param)
    monkeypatch.setattr(script, "train", mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())  # too late to add devices
    monkeypatch.chdir(tmp_path)
    mesh = "--mesh -1 1" if request.param == "pod_training" else ""

    def run(flags):
        monkeypatch.setattr(sys, "argv", f"script {mesh} {flags}".split())
        script.main()

    return run


def test_one_host_joins_nothing(start, initialize):
    start("")
    initialize.assert_not_called()


def test_detection_leaves_everything_to_jax(start, initialize):
    start("--detect-cluster")
    initialize.assert_called_once_with()


def test_a_failed_detection_names_the_other_way(start, initialize):
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(SystemExit, match=r"no cluster.*Give --coordinator"):
        start("--detect-cluster")


@pytest.mark.parametrize(
    ("address", "is_bound"),
    [
        ("127.0.0.1:1234", True),
        ("127.0.1.1:1234", True),
        ("localhost:1234", True),
        ("[::1]:1234", True),
        ("192.0.2.1:1234", False),
        ("[2001:db8::1]:1234", False),
        ("localhost.invalid:1234", False),
    ],
)
def test_only_a_loopback_address_is_bound(start, initialize, address, is_bound):
    start(f"{BY_HAND} {address}")
    initialize.assert_called_once_with(
        coordinator_address=address,
        coordinator_bind_address=address if is_bound else None,
        num_processes=4,
        process_id=1,
        cluster_detection_method="deactivate",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator localhost:1234", "Give all of"),
        ("--process-id 0", "Give all of"),
        ("--detect-cluster --process-id 0", "Give it or them"),
        (f"{BY_HAND} localhost", "must be HOST:PORT"),
        (f"{BY_HAND} localhost:1234 --process-id 4", "must be from 0"),
    ],
)
def test_bad_flags_are_refused_before_joining(start, initialize, flags, message):
    with pytest.raises(SystemExit, match=message):
        start(flags)
    initialize.assert_not_called()


def test_the_help_says_how_to_use_every_gpu_under_slurm(start, capsys):
    with pytest.raises(SystemExit):
        start("--help")
    printed = capsys.readouterr().out
    assert "one GPU" in " ".join(printed.split()) and "JAX_LOCAL_DEVICE_IDS" in printed


class OpenedError(Exception):
    """Stops a script where it would reach its checkpoints."""


@pytest.fixture(params=["pod_training", "mixture_training"])
def open_workdir(request, monkeypatch, tmp_path):
    """Runs a script until it gives Orbax, which is a stand-in, a directory."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = importlib.import_module(request.param)
    manager = mock.Mock(side_effect=OpenedError)
    monkeypatch.setattr(ocp, "CheckpointManager", manager)
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.chdir(tmp_path)
    mesh = "--mesh -1 1" if request.param == "pod_training" else ""

    def run(workdir):
        monkeypatch.setattr(sys, "argv", f"script {mesh} --workdir {workdir}".split())
        with pytest.raises(OpenedError):
            script.main()
        return manager.call_args.args[0]

    return run


def test_a_bucket_stays_a_bucket_and_a_folder_is_made_absolute(open_workdir):
    for url in "gs://b/x", "s3://b/x/y":
        assert open_workdir(url) == url
    assert open_workdir("runs/a") == str(Path.cwd() / "runs" / "a")


def test_a_url_that_orbax_does_not_know_is_refused(open_workdir):
    with pytest.raises(SystemExit, match="kind of URL in --workdir gcs://b/x"):
        open_workdir("gcs://b/x")
