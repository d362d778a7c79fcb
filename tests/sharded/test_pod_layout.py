"""The pod script's mesh, shardings and memory. CPU devices stand in for a TPU slice."""

import dataclasses
import importlib
import os
import re
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax.experimental import mesh_utils, topologies
from jax.sharding import PartitionSpec as P

import optax_surgery as surgery
from tests.helpers import ROOT


@pytest.fixture
def pod(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("pod_training")


@pytest.fixture(autouse=True)
def describe_slice(monkeypatch):
    def cpu_devices(name, platform):
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
        return topologies.TopologyDescription(jax.devices())

    stand_in = mock.Mock(side_effect=cpu_devices)
    monkeypatch.setattr(topologies, "get_topology_desc", stand_in)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "")
    return stand_in


def abstract_state(pod, flags):
    return jax.eval_shape(pod.make_initializer(pod.parse_flags(flags.split())))


def test_the_mesh_takes_the_order_that_jax_finds_for_the_wiring(pod, monkeypatch):
    wired = np.reshape(jax.devices()[::-1], (4, 2))
    monkeypatch.setattr(mesh_utils, "create_device_mesh", lambda *_, **__: wired)
    mesh = pod.pod_devices.make_mesh((-1, 2), jax.devices())
    assert mesh.devices.tolist() == wired.tolist()


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    platform = device_kind = "gpu"


@pytest.mark.parametrize(("shape", "crossed"), [((4, 2), 1), ((2, 4), 2), ((1, 8), 4)])
def test_fsdp_crosses_as_few_slices_as_it_can(pod, monkeypatch, shape, crossed):
    monkeypatch.setattr(pod.pod_devices, "Mesh", lambda grid, *_: grid)
    grid = pod.pod_devices.make_mesh(shape, [Gpu(i, i % 4) for i in range(8)])
    assert grid.shape == shape
    assert {len({x.slice_index for x in replica}) for replica in grid} == {crossed}


@dataclasses.dataclass(frozen=True)
class Tpu:
    device_kind: str
    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int
    platform = "tpu"


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize(
    ("kind", "sides", "cores"),
    [
        ("TPU v4", (4, 4, 8), 1),
        ("TPU v5 lite", (4, 4, 1), 1),
        ("TPU v5", (4, 4, 4), 1),
        ("TPU v5p", (2, 2, 2), 1),
        ("TPU v5p", (4, 4, 4), 1),
        ("TPU v5p", (4, 4, 12), 1),
        ("TPU v6 lite", (4, 4, 1), 1),
        ("TPU v6 lite", (8, 16, 1), 1),
        ("TPU7x", (4, 4, 4), 2),
    ],
)
def test_a_mesh_fits_any_tpu_slice(pod, monkeypatch, kind, sides, cores, slices):
    monkeypatch.setattr(pod.pod_devices, "Mesh", lambda grid, *_: grid)
    places = np.ndindex(slices, *sides, cores)
    chips = [Tpu(kind, number, tuple(xyz), core) for number, *xyz, core in places]
    for fsdp, option in (2, ""), (8, "--mesh -1 8"):
        flags = pod.parse_flags(f"--batch-size {len(chips)} {option}".split())
        grid = pod.make_mesh(flags, chips)
        assert grid.shape == (len(chips) // fsdp, fsdp)
        assert set(grid.flat) == set(chips)
        assert all(len({x.slice_index for x in replica}) == 1 for replica in grid)
        if fsdp == 2:  # the two are neighbours, or one chip's cores
            assert (
                max(np.abs(np.subtract(a.coords, b.coords)).sum() for a, b in grid) < 2
            )


def test_only_parameters_and_their_copies_are_divided_and_never_by_layer(pod):
    mesh = pod.pod_devices.make_mesh((2, 4), jax.devices())
    state = pod.pod_devices.lay_out(abstract_state(pod, "--depth 256"), mesh)
    specs = jax.tree.map(lambda x: x.sharding.spec, state)
    assert specs.params["trunk"]["layers"]["Dense_0"]["kernel"] == P(None, None, "fsdp")
    for name in ("mu", "nu", "trace", "signed_sum"):
        assert (
            optax.tree.get((specs.opt_state, specs.order_state), name) == specs.params
        )

    norms = optax.tree.get(state.opt_state, "magnitude_norms")["trunk"]["layers"]
    for leaf in jax.tree.leaves(norms):
        assert leaf.shape == (256,)
        assert leaf.sharding.is_fully_replicated
    assert state.order_state.order.sharding.is_fully_replicated


@pytest.mark.long
def test_both_kinds_of_row_are_reduced_a_layer_at_a_time(pod):
    state, explained = abstract_state(pod, "--sketch-size 64"), []

    def watched(tx):
        def update(grads, *args, **kwargs):
            explained.append(surgery.explain_lazy(grads))
            return tx.update(grads, *args, **kwargs)

        return optax.GradientTransformationExtraArgs(tx.init, update)

    state = state.replace(tx=watched(state.tx), ordering=watched(state.ordering))
    jax.eval_shape(pod.train_step, state, pod.read_examples(range(8)), np.ones(8, bool))
    lines = [x for rows in explained for leaf, x in rows.items() if "layers" in leaf]
    assert [line.split(",")[0] for line in lines] == ["early"] * 2 * 8


def test_a_run_can_not_take_up_sketches_halfway(pod, tmp_path):
    flags = ["--workdir", str(tmp_path)]
    pod.open_checkpoints(pod.parse_flags(flags)).close()
    with pytest.raises(SystemExit, match="'sketch_size': 64"):
        pod.open_checkpoints(pod.parse_flags([*flags, "--sketch-size", "64"]))


def reported_gib(capsys, verdict):
    line = rf"The step {verdict} v5e:2x4 .* needs (\S+) GiB of each chip's 16 GiB"
    return float(re.match(line, capsys.readouterr().out)[1])


@pytest.mark.long
def test_800m_parameters_fit_a_slice_with_sketches(
    pod, describe_slice, capsys, tmp_path
):
    flags = f"--workdir {tmp_path / 'run'} --compile-for v5e:2x4 --mesh 1 8"
    flags += " --width 1024 --depth 64 --batch-size 64 --sketch-size 4096"
    pod.main(flags.split())
    describe_slice.assert_called_once_with("v5e:2x4", "tpu")
    assert not any(tmp_path.iterdir())

    # The state is four copies of the parameters, and a step makes at least one more.
    one_copy = 4 * 64 * 12 * 1024**2 / 8 / 2**30
    assert 5 * one_copy < reported_gib(capsys, "fits") < 16


def test_a_state_too_large_is_counted_once_and_refused(pod, monkeypatch, capsys):
    monkeypatch.setattr(pod, "train_step", lambda state, *_: (state, {}))
    flags = "--compile-for v5e:2x4 --mesh 1 8 --width 8192 --depth 16 --order reshuffle"
    with pytest.raises(SystemExit, match="a larger slice"):
        pod.main(flags.split())
    one_copy = 4 * 16 * 12 * 8192**2 / 8 / 2**30
    assert reported_gib(capsys, "doesn't fit") == 4 * one_copy


def test_only_a_lack_of_memory_is_taken_for_the_compilers_verdict(pod):
    step, refusal = mock.Mock(), "RESOURCE_EXHAUSTED: Used 20G of 16G hbm."
    step.compile.side_effect = jax.errors.JaxRuntimeError(f"{refusal}\nThe largest:")
    assert pod.pod_tpu.check_fit(step, 16) == (False, refusal)
    step.compile.side_effect = jax.errors.JaxRuntimeError("INTERNAL: a bug")
    with pytest.raises(jax.errors.JaxRuntimeError, match="a bug"):
        pod.pod_tpu.check_fit(step, 16)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("JAX TPU support not installed", r"needs libtpu.*pip install 'jax\[tpu\]'"),
        ("INVALID_ARGUMENT", "can't describe v5e:3x3: INVALID_ARGUMENT"),
    ],
)
def test_a_slice_that_can_not_be_had_is_explained(pod, describe_slice, error, message):
    describe_slice.side_effect = RuntimeError(error)
    with pytest.raises(SystemExit, match=message):
        pod.main(["--compile-for", "v5e:3x3"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--compile-for v5e", "takes CHIP:SHAPE"),
        ("--compile-for h100:2x4", "The chips are v4, v5e"),
        ("--mesh 2 2", "--mesh 2 2 doesn't fit 8 devices"),
        ("--mesh -1 3", "--mesh -1 3 doesn't fit 8 devices"),
        ("--batch-size 12", "multiple of the 8 devices"),
        ("--sketch-size 0", "must be positive"),
        ("--sketch-size 64 --order reshuffle", "drop --sketch-size"),
    ],
)
def test_bad_flags_are_refused(pod, capsys, flags, message):
    with pytest.raises(SystemExit) as refusal:
        pod.main(f"--compile-for v5e:2x4 {flags}".split())
    assert message in f"{refusal.value} {capsys.readouterr().err}"
