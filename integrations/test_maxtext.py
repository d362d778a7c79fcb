"""The MaxText example, on MaxText's release and 8 simulated devices."""

import functools
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

import optax_surgery as surgery
from benchmarks import products
from integrations import earlier
from integrations.plain import assert_weighs_the_rest, distance, flat, nash_weights

EXAMPLES = Path(__file__).parents[1] / "examples" / "trainers"
sys.path.append(str(EXAMPLES))
# First, since it switches MaxText's cloud services off.
example = importlib.import_module("with_maxtext")
glue, train = example.maxtext_surgery, example.train
AttentionOp = importlib.import_module("maxtext.layers.attention_op").AttentionOp
RELEASED = {x: x.__code__ for x in (train.loss_fn, glue.vocab_tiling_nnx_loss)}

jax.config.update("jax_platforms", "cpu")

# Flax has deprecated much that MaxText calls.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:flax.*", "ignore::DeprecationWarning:maxtext.*"
)

DOMAINS, TASK_WEIGHTS = 4, np.array([1.6, -0.25, 0.15, 0.0])
SHARES = np.array([0.5, 0.05, 0.25, 0.2])
NASH = surgery.gradient_balancer(surgery.nash_mtl(DOMAINS), sketch_size=2**16)
EXPERTS = """
    decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=64
    load_balance_loss_weight=1.0
"""
TENSOR = "ici_fsdp_parallelism=4 ici_tensor_parallelism=2"
# MaxText leaves its Pallas kernels out if it is told that it is on a CPU.
KERNELS = "hardware=tpu per_device_batch_size=1 max_target_length=128"
SMALL_TILES = " ".join(
    f"{matrix}_tile_{product}_{axis}=128"
    for matrix in ("wi", "wo")
    for product in ("fwd", "dlhs", "drhs")
    for axis in ("batch_seq", "embed_dim", "mlp_dim")
)
LORA = """
    lora.enable_lora=true lora.lora_rank=4 lora.lora_alpha=8 decoder_block=llama2
    dtype=float32
"""
LINEAGE = """
    use_lineage=true decoder_block=deepseek attention_type=mla rope_type=yarn
    capacity_factor=3
"""
# Each with words that its program must hold, lest MaxText quietly take another path.
MODELS = {
    "tensor_parallel_bfloat16": (f"{TENSOR} dtype=bfloat16", ["sharding_constraint"]),
    "ragged_dot": (f"{EXPERTS} megablox=false", ["ragged_dot", "shard_map"]),
    "megablox": (
        f"{EXPERTS} {KERNELS} {SMALL_TILES} attention=dot_product",
        ["pallas_call", "gmm"],
    ),
    "splash": (f"{KERNELS} attention=flash head_dim=128", ["splash_mha", "shard_map"]),
    "tiled_and_accumulated": (
        "num_vocab_tiling=2 gradient_accumulation_steps=2 logits_via_embedding=true",
        ["chunked_cross_entropy"],
    ),
    "lora": (LORA, []),
    # Wide enough that its embeddings are sketched in blocks, as a real model's are.
    "explicit_axes": (
        f"shard_mode=explicit decoder_block=llama2 {TENSOR} vocab_size=4096 "
        "base_emb_dim=128",
        ["reshard", "@fsdp"],
    ),
}


def weigh(domains):
    return surgery.example_weights(TASK_WEIGHTS, domains, shares=SHARES)


class Trainer:
    """The example's parts, for some settings."""

    def __init__(self, settings):
        self.config = example.configure(["dtype=float32", *settings.split()])
        self.mesh = example.maxtext_utils.get_mesh_from_config(self.config)
        assert self.mesh.size == 8, "Set JAX_NUM_CPU_DEVICES=8."
        glue.accept_weights()
        self.step, self.graph, self.shapes = example.jit_step(
            self.config, self.mesh, example.state_maker(self.config, self.mesh, NASH)
        )
        self.measure = glue.jit_measure(NASH, self.config, self.graph)
        self.data = example.maxtext_data.Loader(self.config, self.mesh, DOMAINS)

    def state(self):
        """Drawn on the host, which saves a compilation and is the same on any mesh."""
        rng = np.random.default_rng(0)

        def draw(path, x):
            name = jax.tree_util.keystr(path)
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                value = jax.numpy.broadcast_to(jax.random.key(0), x.shape)
            elif "optimizer" in name or "weighting" in name or x.dtype.kind != "f":
                value = np.zeros(x.shape, x.dtype)
            else:
                value = ("scale" in name) + rng.normal(0, 0.1, x.shape).astype(x.dtype)
            return jax.device_put(value, x.sharding)

        state = jax.tree.map_with_path(draw, self.shapes)
        everywhere = jax.NamedSharding(self.mesh, jax.P())
        state.model.weighting.set_value(jax.device_put(NASH.init(), everywhere))
        return state

    def probes(self):
        """One domain has half the tokens, so a sum of losses can't pass for a mean."""
        probes = self.data.probes(0)
        placed = probes["targets_segmentation"]
        mask = np.array(placed)
        mask[1, ::2] = 0
        return probes | {"targets_segmentation": jax.device_put(mask, placed.sharding)}

    def place(self, batch):
        return jax.device_put(batch, self.data.sharding)

    def call(self, function, *args):
        with jax.set_mesh(self.mesh):  # noqa: SIM117
            with nnx.logical_axis_rules(self.config.logical_axis_rules):
                return function(*args)

    def plain_grads(self, batches):
        """One `jax.grad` of the mean loss for each batch, and the last one's `aux`."""
        model = nnx.merge(self.graph, self.state()).model
        trained = nnx.LoRAParam if self.config.lora.enable_lora else nnx.Param
        graph, params, rest = nnx.split(model, trained, ...)

        def loss(params, batch):
            model = nnx.merge(graph, params, rest, copy=True)
            aux = train.loss_fn(model, self.config, batch, None, None)[1]
            return aux["xent_sum"] / aux["total_weights"], aux

        grad, rows = jax.jit(jax.grad(loss, has_aux=True)), []
        for batch in batches:
            grads, aux = self.call(grad, params, self.place(batch))
            rows.append(flat(grads))
        return np.stack(rows), aux

    def update(self, batch):
        """What MaxText's own step subtracts from the parameters."""
        state, batch = self.state(), self.place(batch)
        if "weights" not in batch:
            batch["weights"] = self.call(weigh, batch["domain"])
        before = flat(nnx.filter_state(state.model, nnx.Param))
        state, _ = self.call(self.step, state, batch)
        return before - flat(nnx.filter_state(state.model, nnx.Param))


def interpret_splash(monkeypatch):
    """MaxText calls its splash attention only on a mesh of TPUs."""

    def attend(self, query, key, value, decoder_segment_ids, **_):
        out, _ = self.tpu_flash_attention(query, key, value, decoder_segment_ids)
        return out, None, None

    make = functools.partial(splash_attention_kernel.make_splash_mha, interpret=True)
    monkeypatch.setattr(splash_attention_kernel, "make_splash_mha", make)
    monkeypatch.setattr(AttentionOp, "apply_attention", attend)


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_those_of_a_plain_gradient_for_each_domain(name, monkeypatch):
    if name == "splash":
        interpret_splash(monkeypatch)
    settings, words = MODELS[name]
    trainer = Trainer(settings)
    probes = trainer.probes()
    batches = [{k: np.asarray(x)[i] for k, x in probes.items()} for i in range(DOMAINS)]
    rows, aux = trainer.plain_grads(batches)
    assert (aux["moe_lb_loss"] > 0) == (EXPERTS in settings)

    args = trainer.state(), probes
    traced = trainer.call(trainer.measure.trace, *args)
    program = traced.jaxpr.pretty_print(name_stack=True, source_info=True)
    assert [word for word in words if word not in program] == []
    state = trainer.call(trainer.measure, *args)

    gram = rows @ rows.T
    expected, norms = nash_weights(gram), np.diag(gram) ** 0.5
    np.testing.assert_allclose(state.task_weights, expected, rtol=0.02)
    np.testing.assert_allclose(state.task_norms, norms, rtol=0.02)
    # The lengths alone would not have done.
    assert not np.allclose(nash_weights(np.diag(norms**2)), expected, rtol=0.02)

    mask = probes["targets_segmentation"]
    lacking = np.array(mask) * (np.arange(DOMAINS) < 3)[:, None, None]
    probes["targets_segmentation"] = jax.device_put(lacking, mask.sharding)
    state = trainer.call(trainer.measure, *args)
    assert_weighs_the_rest(np.asarray(state.task_weights), rows[:-1])


def test_cudnn_attention_traces_with_packing(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    trainer = Trainer(
        "hardware=gpu attention=cudnn_flash_jax dtype=bfloat16 max_segments_per_seq=3 "
        "head_dim=64 max_target_length=128"
    )
    args = trainer.state(), trainer.probes()
    program = str(trainer.call(trainer.measure.trace, *args).jaxpr)
    assert "dot_product_attention_bwd" in program


SGD = """
    opt_type=sgd learning_rate=1 warmup_steps_fraction=0 gradient_clipping_threshold=0
    decoder_block=llama2
"""
HALVES = "per_device_batch_size=1 gradient_accumulation_steps=2"


@pytest.fixture(scope="module")
def mixed():
    """A batch that lacks a domain, its update, and each domain's part of the mean."""
    trainer = Trainer(SGD)
    batch = jax.device_get(trainer.data.mixed(0))
    batch["domain"] = np.where(batch["domain"] == 2, 0, batch["domain"])
    # By MaxText's own mask, so the weights have no part in it.
    masks = [(batch["domain"] == i).astype(np.int32) for i in range(DOMAINS)]
    counts = np.sum(masks, axis=(1, 2))
    assert (counts > 0).tolist() == [True, True, False, True]
    rows, _ = trainer.plain_grads(batch | {"targets_segmentation": x} for x in masks)
    rows = np.where(counts[:, None], rows * counts[:, None] / counts.sum(), 0)
    return batch, trainer.update(batch), rows


def test_the_stock_step_follows_the_weighted_domains(mixed):
    _, update, rows = mixed
    assert distance(update, TASK_WEIGHTS / SHARES @ rows) < 1e-4


@pytest.mark.parametrize(
    "more", ["", f"num_vocab_tiling=2 {TENSOR}", f"shard_mode=explicit {TENSOR}"]
)
def test_accumulation_equals_one_large_batch(mixed, more):
    batch, update, _ = mixed
    assert distance(Trainer(f"{SGD} {HALVES} {more}").update(batch), update) < 1e-4


def test_a_tiled_batch_without_weights_has_the_plain_mean(mixed):
    batch, _, rows = mixed
    (grad,), _ = Trainer(f"{SGD} num_vocab_tiling=2").plain_grads([batch])
    assert distance(grad, rows.sum(axis=0)) < 1e-4


def test_the_stock_step_grafts_each_layer_by_its_metadata(mixed, monkeypatch):
    def layers_axis(path, _):
        return 1 if "layers" in jax.tree_util.keystr(path) else None

    tx = surgery.graft(optax.sgd(1.0), optax.sign_sgd(1.0))
    optimizer = example.train_utils.create_training_optimizer
    monkeypatch.setattr(
        example.train_utils,
        "create_training_optimizer",
        lambda *args: (optimizer(*args)[0], tx),
    )
    (batch, gradient, _), trainer = mixed, Trainer(SGD)
    state, batch = trainer.state(), trainer.place(batch)
    batch["weights"] = trainer.call(weigh, batch["domain"])
    before = jax.device_get(nnx.filter_state(state.model, nnx.Param))
    state, _ = trainer.call(trainer.step, state, batch)

    after = jax.tree.leaves(nnx.filter_state(state.model, nnx.Param))
    parts = np.split(gradient, np.cumsum([x.size for x in after])[:-1])
    for (path, old), new, part in zip(jax.tree.leaves_with_path(before), after, parts):
        axes = tuple(i for i in range(old.ndim) if i != layers_axis(path, old))
        step, part = old - np.asarray(new), part.reshape(old.shape)
        lengths = (np.sqrt(np.sum(x**2, axes)) for x in (step, part))
        np.testing.assert_allclose(*lengths, rtol=1e-3)
        assert np.vdot(step, np.sign(part)) > 0.99 * np.abs(step).sum()


@pytest.mark.parametrize("shape", [(16, 32), (DOMAINS, 17, 32)])
def test_probes_that_maxtext_would_misread_are_refused(shape):
    with pytest.raises(ValueError, match="at most 16 sequences"):
        glue.domain_grads(None, example.configure([]), {"targets": np.zeros(shape)})


def test_lineage_is_refused():
    config = example.configure(LINEAGE.split())
    assert train.lineage_adapter.is_native(config)
    with pytest.raises(ValueError, match="Set use_lineage=false"):
        glue.jit_measure(NASH, config, None)


@pytest.mark.parametrize("settings", ["", "num_vocab_tiling=2"])
def test_a_loss_that_ignores_the_weights_is_refused(settings, monkeypatch):
    trainer = Trainer(settings)
    for function, code in RELEASED.items():
        monkeypatch.setattr(function, "__code__", code)
    with pytest.raises(ValueError, match=r"Call accept_weights\(\) first"):
        trainer.call(trainer.measure, trainer.state(), trainer.probes())


def test_a_loss_from_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(train, "loss_fn", distance)
    with pytest.raises(RuntimeError, match=r"as in MaxText 0\.2\.7"):
        glue.accept_weights.__wrapped__()


KILLED_AT_STEP_12 = """
import os, signal, sys
import with_maxtext

def log(*words, **options):
    print(*words, **options)
    if words[0].startswith("step 12:"):
        os.kill(os.getpid(), signal.SIGKILL)

with_maxtext.print = log
with_maxtext.main(sys.argv[1:])
"""


def test_a_killed_run_goes_on_with_the_same_weights(tmp_path):
    settings = f"steps=14 checkpoint_period=7 async_checkpointing=false {HALVES}"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [EXAMPLES, EXAMPLES.parents[1]])),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
    }

    def run(*script, code):
        command = [sys.executable, *script, *settings.split()]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr[-2000:]
        return [x for x in done.stdout.splitlines() if x.startswith("step ")]

    killed = run("-c", KILLED_AT_STEP_12, code=-signal.SIGKILL)
    resumed = run(str(EXAMPLES / "with_maxtext.py"), code=0)
    # Steps 8 and 9 use the saved weights, and step 10 measures into the saved average.
    assert resumed[:5] == killed[8:]
    assert resumed[-1].startswith("step 13:")
    weights = [line.partition("weights")[2].split() for line in killed]
    assert len(set(weights[9])) == DOMAINS and weights[9] != weights[10]
    losses = [float(line.split()[3].rstrip(",")) for line in killed]
    assert losses[-1] < losses[0] - 1


def test_the_benchmark_counts_a_product_once_for_each_trip():
    def layers(x, w):
        return jax.lax.scan(lambda x, w: (jax.numpy.tanh(x @ w), None), x, w)[0]

    def batches(xs, w):
        return jax.lax.map(lambda x: layers(x, w) @ w[0, :, :16], xs)

    args = np.ones((3, 8, 64), np.float32), np.ones((5, 64, 64), np.float32)
    program = jax.jit(batches).lower(*args).compile()
    assert products.flops(program) == 3 * 2 * 8 * 64 * (5 * 64 + 16)


def resumed(folder, saved, balancer, more=""):
    """The weighting of a run of `balancer`, from a checkpoint that holds `saved`."""
    settings = [f"base_output_directory={folder}", "async_checkpointing=false"]
    config = example.configure([*settings, *more.split()])
    mesh = example.maxtext_utils.get_mesh_from_config(config)
    glue.accept_weights()

    def start(balancer):
        new_state = example.state_maker(config, mesh, balancer)
        manager = example.train_utils.create_checkpoint_manager(config, mesh, new_state)
        setup = example.maxtext_utils.setup_training_state
        return setup(None, config, mesh, manager, new_state)[0], manager

    state, manager = start(balancer._replace(init=lambda: saved))
    example.checkpointing.maybe_save_checkpoint(manager, state, config, None, 0)
    state, manager = start(balancer)
    glue.restore_weighting(state, manager)
    return state.model.weighting.get_value()


def test_a_lora_checkpoint_holds_the_weighting(tmp_path):
    state = jax.device_get(earlier.measured(NASH))
    found = resumed(tmp_path, state, NASH, LORA)
    jax.tree.map(np.testing.assert_array_equal, found, state)


def test_an_earlier_releases_weighting_is_restored_whole(tmp_path):
    state = jax.device_get(earlier.measured(NASH))
    found = resumed(tmp_path, earlier.in_format_2(state), NASH)
    earlier.assert_upgraded(found, state)


def test_a_checkpoint_from_before_the_balancer_starts_it_afresh(tmp_path):
    jax.tree.map(
        np.testing.assert_array_equal,
        resumed(tmp_path, {"other": np.ones(1)}, NASH),
        NASH.init(),
    )


def test_the_weighting_of_other_domains_is_refused(tmp_path):
    old, new = (surgery.gradient_balancer(surgery.nash_mtl([*x])) for x in ("ab", "bc"))
    with pytest.raises(ValueError, match="carry_over"):
        resumed(tmp_path, jax.device_get(earlier.measured(old)), new)
