"""Fits a gradient balancer to MaxText's loss: weights go in, and gradients come out.

Copy this file beside your training script.

Only the next-token loss is measured and weighted, and it is logged as weighted. The
experts' balance loss and the multi-token loss keep their own weights. A loss that
wouldn't read the weights is refused: `use_lineage`'s, an indexer's warm-up, or any
before `accept_weights`.

MaxText's mask is boolean, and with LoRA it saves only the adapters. So `accept_weights`
changes four lines in memory, and raises an error if it doesn't find them. A batch
without weights has the loss that it had before. In a fork, edit them and drop the call:

- In `loss_fn`, multiply `xent` by `data.get("weights", 1)` where it is summed.
- In `vocab_tiling_nnx_loss`, set `segmentation` to `data["weights"]`, or to the boolean
  mask if there are none. Use each tile of it as `mask`, without comparing it to 0.
- In `_filter_lora_trainable_state`, keep a path that has "weighting" in it.

On packed batches, the tests hold the weights within 2% of those from a plain `jax.grad`
for each domain. They cover FSDP, tensor parallelism, Explicit axes, vocabulary tiling,
LoRA, and experts with a balance loss, by `ragged_dot` or megablox. Megablox and splash
attention are interpreted, and cuDNN attention is only traced.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from maxtext.common import checkpointing
from maxtext.trainers.pre_train import train
from maxtext.utils.vocabulary_tiling import vocab_tiling_nnx_loss
from orbax.checkpoint import v1 as ocp

import optax_surgery as surgery

Batch = dict[str, jax.Array]


@functools.cache
def accept_weights() -> None:
    """Makes the loss read `batch["weights"]`, and LoRA's checkpoints keep the balancer.

    This changes four lines, in memory. In a fork of MaxText, edit them instead.
    """
    _edit(train.loss_fn, {"jnp.sum(xent)": 'jnp.sum(xent * data.get("weights", 1))'})
    ids = 'data["targets_segmentation"]'
    tiled = {ids: f'data.get("weights", {ids} != 0)', "_chunk != 0": "_chunk"}
    _edit(vocab_tiling_nnx_loss, tiled)
    kept = {'if "lora" in': 'if "weighting" in path or "lora" in'}
    _edit(checkpointing._filter_lora_trainable_state, kept)


def _edit(function: Callable[..., Any], changes: dict[str, str]) -> None:
    lines, first = inspect.getsourcelines(function)
    source = "\n" * (first - 1) + "".join(lines)  # keeps tracebacks' line numbers
    for old, new in changes.items():
        if source.count(old) != 1:
            raise RuntimeError(
                f"Expected {old!r} once in {function.__name__}, as in MaxText 0.2.7, "
                f"but found it {source.count(old)} times. Install that release, or "
                "make the manual's change there yourself."
            )
        source = source.replace(old, new)
    defined: dict[str, Any] = {}
    code = compile(source, function.__code__.co_filename, "exec")
    exec(code, function.__globals__, defined)
    # In place, since MaxText's modules have already imported it by name.
    function.__code__ = defined[function.__name__].__code__


def restore_weighting(state: nnx.State, manager: Any) -> None:
    """Reads `state.model.weighting` again, from the checkpoint that MaxText restored.

    MaxText starts a variable afresh, without a word, if it was saved in another layout:
    by an earlier release of the library, or for other domains.
    """
    if manager is None or manager.latest is None:
        return

    context = ocp.Context()
    context.pytree.loading.partial_load = True

    def read(layout: Any) -> Any:
        part = {"nnx_aux": {"model": {"weighting": layout}}}
        with context:
            items = ocp.load(manager.latest.path, part, checkpointable_name="items")
        return items["nnx_aux"]["model"]["weighting"]

    weighting = state.model.weighting
    weighting.set_value(surgery.restore(read, weighting.get_value()))


def jit_measure(balancer: Any, config: Any, graph: nnx.GraphDef) -> Any:
    """`measure(state, probes)`, which gives the next `state.model.weighting`."""
    if config.use_lineage:
        raise ValueError(
            "With use_lineage, MaxText takes a loss of its own, which would ignore the "
            "weights. Set use_lineage=false."
        )

    @jax.jit
    def measure(state: nnx.State, probes: Batch) -> Any:
        model = nnx.merge(graph, state).model
        grads = domain_grads(model, config, probes)
        return balancer.measure(model.weighting.get_value(), grads)

    return measure


def domain_grads(model: nnx.Module, config: Any, probes: Batch) -> Any:
    """A lazy row for each domain, from arrays of `[domains, sequences, length]`."""
    shape, most = probes["targets"].shape, config.micro_batch_size_to_train_on
    if len(shape) != 3 or shape[1] > most:
        raise ValueError(
            f"probes must be [domains, sequences, length], but have shape {shape}. "
            f"Stack a batch of each domain, of at most {most} sequences: MaxText's "
            "loss drops those beyond one microbatch."
        )
    trained = nnx.LoRAParam if config.lora.enable_lora else nnx.Param
    graph, params, rest = nnx.split(model, trained, ...)

    def mean_loss(params: nnx.State, batch: Batch) -> jax.Array:
        model = nnx.merge(graph, params, rest, copy=True)
        aux = train.loss_fn(model, config, dict(batch), None, None)[1]
        # Only what the weights multiply: not the experts' balance loss, for example.
        return aux["xent_sum"] / aux["total_weights"].clip(1)

    first = jax.tree.map(lambda x: x[0], probes)
    _check_reads(lambda x: mean_loss(params, first | {"weights": x}), first["targets"])
    by_domain = surgery.value_and_example_grads(mean_loss, lazy=True, chunk_size=1)
    return by_domain(params, probes)[1]


def _check_reads(loss: Callable[[jax.Array], jax.Array], targets: jax.Array) -> None:
    _, (is_read,) = dce_jaxpr(jax.make_jaxpr(loss)(targets * 1.0).jaxpr, [True])
    if not is_read:
        raise ValueError(
            'MaxText\'s loss ignores batch["weights"]. Call accept_weights() first, '
            "and train on the next token's loss, which an indexer's warm-up doesn't."
        )
