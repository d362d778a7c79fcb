"""Runs MaxText's own loop on a mixture that steers itself.

Copy this file beside your training script. MaxText has no hooks, so two of its
functions are wrapped while it runs.

The batches reach the devices through Grain and MaxText's loader for several hosts. The
feed's state is a variable of the model, so MaxText's checkpoints hold it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import grain
import jax
from flax import nnx
from maxtext.input_pipeline.multihost_dataloading import MultiHostDataLoadIterator
from maxtext.trainers.pre_train import train
from maxtext.utils import max_utils, maxtext_utils, model_creation_utils, sharding

import optax_surgery as surgery

# Each would read other batches than the feed's, or leave its state out of a checkpoint.
_REFUSED = ("enable_rampup_batch_size", "enable_diloco", "reuse_example_batch")


@contextlib.contextmanager
def steered(
    config: Any,
    steering: surgery.SteeredMixture,
    sources: Any,
    targets: Any,
    report: Callable[[int, Any], None] = lambda step, state: None,
    **options: Any,
) -> Iterator[surgery.SteeredFeed]:
    """Within this, `train.run` reads `sources`, whose examples are packed sequences.

    `options` are those of `steered_feed`. Its state is the model's variable `feed`, and
    `report(step, state)` gets it at the start of each block.
    """
    mesh = maxtext_utils.get_mesh_from_config(config)
    _check(config, mesh)
    feed = surgery.steered_feed(
        steering,
        functools.partial(probe_loss, config),
        sources,
        targets,
        batch_size=config.global_batch_size_to_load,
        load=functools.partial(_load, config, mesh),
        **options,
    )
    create = model_creation_utils.create_nnx_abstract_model
    iteration, block = train.training_loop_iteration, iter(())

    def create_with_feed(*args: Any, **kwargs: Any) -> Any:
        new_model, shapes = create(*args, **kwargs)

        def with_feed() -> nnx.Module:
            model = new_model()
            model.feed = nnx.Variable(feed.init())
            return model

        return with_feed, shapes

    def iteration_on_feed(arrays: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal block
        if (batch := next(block, None)) is None:
            step, kept = loop["step"], arrays["state"].model.feed
            graph = nnx.graphdef(arrays["model"])
            params, rest = nnx.split_state(arrays["state"].model, nnx.Param, ...)
            with jax.set_mesh(mesh), nnx.logical_axis_rules(config.logical_axis_rules):
                state = feed.update(kept.get_value(), step, params, graph, rest)
            kept.set_value(state)
            report(step, jax.device_get(state))  # the step will donate its arrays
            batch = next(block := feed.batches(state, step))
        loop["data_loader"].data_iterator = iter([batch])
        return iteration(arrays, loop, *args, **kwargs)

    with (
        mock.patch.object(model_creation_utils, create.__name__, create_with_feed),
        mock.patch.object(train, iteration.__name__, iteration_on_feed),
    ):
        yield feed


def probe_loss(
    config: Any, params: Any, batch: Any, graph: Any, rest: Any
) -> jax.Array:
    """The next token's loss alone, without the experts' balance loss, for example."""
    model = nnx.merge(graph, params, rest, copy=True)
    aux = train.loss_fn(model, config, dict(batch), None, None)[1]
    return aux["xent_sum"] / aux["total_weights"].clip(1)


def _load(config: Any, mesh: Any, examples: Sequence[Any], size: int) -> Iterator[Any]:
    """Each host reads its own part of a batch."""
    host, hosts = jax.process_index(), jax.process_count()
    local = grain.MapDataset.source(examples).batch(size // hosts)[host::hosts]
    layout = sharding.get_input_data_sharding(config, mesh)
    for batch in MultiHostDataLoadIterator(local, mesh):
        yield jax.device_put(batch, layout)


def _check(config: Any, mesh: Any) -> None:
    refused = [name for name in _REFUSED if getattr(config, name)]
    refused += ["lora.enable_lora"] * config.lora.enable_lora
    refused += ["elastic_enabled"] * config.elastic_enabled
    if refused:
        raise ValueError(f"Steering can't be used with {refused}. Set them to false.")
    if config.dataset_type != "synthetic":
        raise ValueError(
            f"With dataset_type={config.dataset_type}, MaxText would set up a dataset "
            "that steering never reads. Set dataset_type=synthetic."
        )
    if config.global_batch_size_to_load != config.global_batch_size_to_train_on:
        raise ValueError(
            "MaxText would drop a part of each batch. Set per_device_batch_size to 1 "
            "or more, and leave expansion_factor_real_data out."
        )
    if max_utils.reordered_cp_size(config, mesh) > 1:
        raise ValueError(
            "Steering doesn't reorder its batches. Set "
            "context_parallel_load_balance=false."
        )
