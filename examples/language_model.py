"""Fine-tunes GPT-2 on domains of text, and can limit what it forgets of others.

    python examples/language_model.py --domain mail=~/mail --domain notes=~/notes
    python examples/language_model.py --domain mail=~/mail --keep news=~/news

A domain is a folder of UTF-8 files. With none given, it takes three from Python's own
library. Batches mix the domains: in proportion to their sizes for the first half of the
run, and evenly for the second. The training step is a plain one on a weighted loss, and
the weights come from gradients that are measured now and then, apart from it.

A kept text is replayed in every step, under a weight that rises only while its loss is
more than --budget above the starting model's.

Forgetting is read on up to 256 other sequences, which are never trained on. Replay
also teaches more of the kept text, so the loss there may even fall.

Folders are read with their subfolders, and skipped files are named. A domain needs ten
sequences' worth of text, of which a tenth, up to 32, are held out. The model has no
dropout, and runs on one device. Its logits are within 0.0006 of the published model's.
"""

import argparse
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gpt2
import grain
import jax
import kept_texts
import language_model_flags
import numpy as np
import optax
import text_folders
import tqdm
from flax import struct
from flax.training.train_state import TrainState
from gpt2 import Variables
from matplotlib.figure import Figure
from text_folders import Split

import optax_surgery as surgery
from optax_surgery import plots

PROBE_SIZE = 2  # each text's sequences in a batch of the survey

Domains = dict[str, Split]  # sorted by name, as the library sorts a dict's tasks
Batch = tuple[np.ndarray, np.ndarray]  # each sequence's domain, and its tokens


class State(TrainState):
    balancer: Any = struct.field(pytree_node=False)
    weighting: Any
    keeper: Any = struct.field(pytree_node=False, default=None)
    keeping: Any = None


class Evaluation(NamedTuple):
    sequence_losses: dict[str, np.ndarray]  # held out
    survey: Any

    @property
    def losses(self) -> dict[str, float]:
        return {name: float(x.mean()) for name, x in self.sequence_losses.items()}

    @property
    def cosines(self) -> np.ndarray:
        return self.survey.cosines


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    return language_model_flags.parse(argv, __doc__)


def load_domains(flags: argparse.Namespace) -> tuple[gpt2.Config, Domains]:
    """The kept texts too. The weights wait, so that a mistake needs no download."""
    texts = text_folders.read_domains(dict(sorted(flags.domain + flags.keep)))
    config = gpt2.load_config(flags.model)
    if flags.length > config.n_positions:
        raise SystemExit(
            f"--length is {flags.length}, but {flags.model} has {config.n_positions} "
            "positions. Lower it to that or less."
        )
    tokenizer = gpt2.load_tokenizer(flags.model, config)
    domains = {}
    for name, files in texts.items():
        ids = [[*x.ids, config.eos_token_id] for x in tokenizer.encode_batch(files)]
        tokens = np.concatenate(ids, dtype=np.int32)
        domains[name] = text_folders.split(name, tokens, flags.length)
    return config, domains


def make_sampler(domains: Domains, steps: int) -> surgery.TaskSampler:
    sizes = {name: len(split.train) for name, split in domains.items()}
    return surgery.staged_sampler({0: sizes, (steps + 1) // 2: dict.fromkeys(sizes, 1)})


def batches(
    domains: Domains, sampler: surgery.TaskSampler, flags: argparse.Namespace
) -> Iterable[Batch]:
    # Shuffle and repeat each source, never the mixture: its order is the schedule.
    sources = [
        grain.MapDataset.source([(task, tokens) for tokens in domains[name].train])
        .shuffle(seed=flags.seed)
        .repeat()
        for task, name in enumerate(sampler.names)
    ]
    selection = sampler.selection(flags.steps, flags.batch_size)
    mixture = grain.MapDataset.select_from_datasets(sources, selection)
    return mixture.batch(flags.batch_size)


def create_state(
    config: gpt2.Config, domains: Domains, flags: argparse.Namespace
) -> tuple[State, Variables]:
    """Returns the variables that aren't trained beside it: with LoRA, the weights."""
    model = gpt2.GPT2(config, flags.lora_rank)
    frozen = gpt2.load_variables(flags.model, model, jax.random.key(flags.seed))
    collection = "lora" if flags.lora_rank else "params"
    params = {collection: frozen.pop(collection)}

    # The mean keeps a balancer's first weights, which are equal, and never measures.
    method = getattr(surgery, "equal_norms" if flags.method == "mean" else flags.method)
    # The embeddings aren't scanned, so to measure them takes a copy of them.
    in_layers = jax.tree.map_with_path(lambda p, _: p[1].key == "layers", params)
    balancer = surgery.gradient_balancer(
        surgery.measure_on(method(len(domains)), in_layers), sketch_size=2**16
    )
    rate = flags.learning_rate or (1e-3 if flags.lora_rank else 1e-4)
    schedule = optax.warmup_cosine_decay_schedule(
        0, rate, warmup_steps=flags.steps // 10, decay_steps=flags.steps
    )
    state = State.create(
        apply_fn=model.apply,
        params=params,
        tx=optax.adam(schedule),
        balancer=balancer,
        weighting=balancer.init(),
    )
    if flags.keep:
        budgets = [math.inf] + [flags.budget] * len(flags.keep)
        keeper = surgery.loss_budget(len(budgets), budgets=budgets)
        state = state.replace(keeper=keeper, keeping=keeper.init())
    return state, frozen


@functools.partial(jax.jit, static_argnums=0)
def sequence_loss(apply_fn: Any, variables: Variables, tokens: jax.Array) -> jax.Array:
    logits = apply_fn(variables, tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def batch_losses(
    state: State, frozen: Variables, params: Variables, tokens: jax.Array
) -> jax.Array:
    loss = functools.partial(sequence_loss, state.apply_fn, frozen | params)
    return jax.vmap(loss)(tokens)


def losses_in_turn(state: State, frozen: Variables, tokens: np.ndarray) -> np.ndarray:
    loss = functools.partial(sequence_loss, state.apply_fn, frozen | state.params)
    return np.array([loss(x) for x in tqdm.tqdm(tokens, "evaluating", leave=False)])


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def train_step(
    state: State,
    frozen: Variables,
    batch: Batch,
    num_domains: int,
    kept: kept_texts.Batch | None = None,
) -> tuple[State, jax.Array]:
    ids, tokens = batch
    by_text = jax.vmap(functools.partial(batch_losses, state, frozen), (None, 0))

    def loss(params: Variables) -> tuple[jax.Array, jax.Array]:
        losses = batch_losses(state, frozen, params, tokens)
        means, counts = surgery.task_means(losses, ids, num_domains)
        total = state.balancer.loss(state.weighting, means, row_mask=counts > 0)
        if kept:
            replayed = by_text(params, kept.replayed).mean(axis=1)
            total = state.keeper.loss(state.keeping, [total, replayed])
        return total, losses.mean()

    grads, mean_loss = jax.grad(loss, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads)
    if kept:
        lost = (by_text(state.params, kept.watched) - kept.first_losses).mean(axis=1)
        keeping = state.keeper.update(state.keeping, [mean_loss, lost])
        state = state.replace(keeping=keeping)
    return state, mean_loss


@jax.jit
def measure(state: State, frozen: Variables, probes: np.ndarray) -> Any:
    """The next weighting, from `[domains, sequences, tokens]`, a domain at a time."""

    def loss(params: Variables, tokens: jax.Array) -> jax.Array:
        return batch_losses(state, frozen, params, tokens).mean()

    by_domain = surgery.value_and_example_grads(loss, lazy=True, chunk_size=1)
    return state.balancer.measure(state.weighting, by_domain(state.params, probes)[1])


def draw_probes(domains: Domains, flags: argparse.Namespace, step: int) -> np.ndarray:
    """As many from each domain, since a smaller batch has a longer gradient."""
    rng, size = np.random.default_rng([flags.seed, step]), -(-flags.batch_size // 2)
    return np.stack([rng.choice(split.train, size) for split in domains.values()])


def survey_probes(texts: Domains, count: int) -> np.ndarray:
    """`[batches, texts, sequences, tokens]`. No sequence may be in two batches."""
    fewest = min(len(split.train) for split in texts.values())
    size = min(max(fewest // count, 1), PROBE_SIZE)
    shape, rng = (min(count, fewest), size), np.random.default_rng(0)
    drawn = [rng.choice(x.train, shape, replace=False) for x in texts.values()]
    return np.stack(drawn, axis=1)


def survey_layers(state: State, frozen: Variables, texts: Domains, count: int) -> Any:
    def loss(params: Variables, frozen: Variables, tokens: jax.Array) -> jax.Array:
        return batch_losses(state, frozen, params, tokens).mean()

    by_text = surgery.value_and_example_grads(
        loss, in_axes=(None, 0), lazy=True, chunk_size=1
    )

    def layer_grads(*args: Any) -> tuple[jax.Array, Any]:
        losses, grads = by_text(*args)
        return losses, [x["layers"] for x in grads.values()]

    batches = [(frozen, probes) for probes in survey_probes(texts, count)]
    return surgery.survey(layer_grads, state.params, batches, task_names=list(texts))


def evaluate(
    state: State, frozen: Variables, texts: Domains, survey_batches: int = 10
) -> Evaluation:
    losses = {k: losses_in_turn(state, frozen, x.held_out) for k, x in texts.items()}
    return Evaluation(losses, survey_layers(state, frozen, texts, survey_batches))


def report(before: Evaluation, after: Evaluation) -> None:
    title = "held-out loss, nats a token"
    width = max(map(len, [title, *before.losses]))
    print(f"{title:{width}}  before   after")
    for name, loss in before.losses.items():
        print(f"{name:{width}}{loss:8.3f}{after.losses[name]:8.3f}")


def draw(
    before: Evaluation,
    after: Evaluation,
    sampler: surgery.TaskSampler,
    flags: argparse.Namespace,
) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    *axes, last = figure.subplots(1, 3)
    for ax, when, result in zip(axes, ("before", "after"), (before, after)):
        plots.cosine_matrix(result.survey, ax=ax)
        ax.set_title(f"The layers' gradients {when} (red is conflict)")
    plots.task_mixture(sampler, flags.steps, ax=last).set_title("The mixture")
    figure.savefig(flags.plot, dpi=100)
    print(f"Drew the domains' conflict in {flags.plot}")


def main(argv: Sequence[str] | None = None) -> tuple[Evaluation, Evaluation]:
    flags = parse_flags(argv)
    config, texts = load_domains(flags)
    domains = {name: texts[name] for name, _ in sorted(flags.domain)}
    kept = {name: texts[name] for name, _ in sorted(flags.keep)}
    sampler = make_sampler(domains, flags.steps)
    state, frozen = create_state(config, domains, flags)

    before = evaluate(state, frozen, texts, flags.survey_batches)
    print(f"\nThe layers' gradients, before training:\n{before.survey}\n")
    losses_now = functools.partial(losses_in_turn, state, frozen)
    replay = kept_texts.batches(kept, losses_now, flags)

    print(f"Training {optax.tree.size(state.params):,} parameters with {flags.method}")
    measures = flags.method != "mean" and len(domains) > 1
    progress = tqdm.tqdm(batches(domains, sampler, flags), "training", unit="step")
    for step, batch in enumerate(progress):
        if measures and step % flags.measure_every == 0:
            weighting = measure(state, frozen, draw_probes(domains, flags, step))
            state = state.replace(weighting=weighting)
        state, loss = train_step(state, frozen, batch, len(domains), replay[step])
        if not math.isfinite(loss):
            raise SystemExit(f"The loss became {loss}. Lower --learning-rate.")
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    after = evaluate(state, frozen, texts, flags.survey_batches)

    report(before, after)
    weights = zip(domains, state.weighting.task_weights.tolist())
    print("The last weights:", ", ".join(f"{name} {x:.2f}" for name, x in weights))
    if kept:
        changes = {
            k: after.sequence_losses[k] - before.sequence_losses[k] for k in texts
        }
        kept_texts.report(changes, list(kept), state.keeping, flags.budget)
    draw(before, after, sampler, flags)
    if flags.save:
        gpt2.save(frozen | state.params, flags.model, flags.save)
        print(f"Saved the model in {flags.save}, which --model can load")
    return before, after


if __name__ == "__main__":
    main()
