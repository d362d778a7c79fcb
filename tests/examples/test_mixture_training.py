"""The recipe from a sampler to mixed batches, in real processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.long

SCRIPT = ROOT / "examples" / "mixture_training.py"


def run(workdir, steps, hosts):
    """Each host's records."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, SCRIPT, "--workdir", workdir, "--steps", str(steps)]
    command += f"--coordinator {address} --num-processes {hosts} --process-id".split()
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for host in range(hosts):
            options = {"stdout": subprocess.PIPE, "text": True, "env": environment}
            processes.append(
                stack.enter_context(subprocess.Popen([*command, str(host)], **options))
            )
            stack.callback(processes[-1].kill)
        outputs = [x.communicate(timeout=300)[0].splitlines() for x in processes]
        assert [x.returncode for x in processes] == [0] * hosts
    return [[json.loads(x) for x in lines if x.startswith("{")] for lines in outputs]


def test_two_hosts_resume_with_no_example_skipped_or_repeated(tmp_path):
    (unbroken,) = run(tmp_path / "one", 30, hosts=1)
    before, after = (run(tmp_path / "two", steps, hosts=2) for steps in (13, 30))
    first, second = (a + b for a, b in zip(before, after))
    for a, b, whole in zip(first, second, unbroken, strict=True):
        assert (a["read"], b["read"]) == (whole["read"][:8], whole["read"][8:])
        assert {x for x, _ in a["read"]} == {x for x, _ in b["read"]}
        assert a["counts"] == b["counts"] == whole["counts"]
        np.testing.assert_allclose(a["losses"], whole["losses"], rtol=1e-3)

    read = [tuple(pair) for record in unbroken for pair in record["read"]]
    assert len(set(read)) == 30 * 16
    assert (unbroken[9]["counts"], unbroken[10]["counts"]) == ([4, 0, 12], [4, 8, 4])
    assert unbroken[-1]["losses"][2] < 0.1 * unbroken[0]["losses"][2]
