"""One pass over some text in `token_order`, against a shuffle."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import optax_surgery as surgery
from experiments.comparisons import language, last_block, protocol
from experiments.comparisons.last_block import gpt2
from experiments.comparisons.protocol import Budget, Splits
from experiments.comparisons.report import verdict
from experiments.papers.report import Report, table

# The length of a second ordered run, which shows what a step is worth.
SHORTER = 0.8
RUNS = {"shuffle": (0, 1), "ordered": (10, 1), "shorter": (10, SHORTER)}  # passes, part


class Setting(NamedTuple):
    """Each split of `data` has an entry for each sequence. `tokens` are training's."""

    tokens: np.ndarray
    data: Splits
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any], jax.Array]
    batch_size: int
    learning_rates: tuple[float, float]
    budget: Budget


def from_scratch(ids: np.ndarray, sizes: Splits, budget: Budget) -> Setting:
    """The softmax covers only the tokens that the dealt text holds."""
    tokens = last_block.deal(ids, sizes)
    vocabulary = np.unique(np.concatenate(tokens))
    model = language.MODEL.clone(vocabulary=len(vocabulary))
    data = Splits(*(np.searchsorted(vocabulary, x) for x in tokens))
    init = functools.partial(jax.jit(model.init), tokens=data.train[0, 1:])
    rates = language.LEARNING_RATES
    return Setting(tokens.train, data, init, model.loss, 16, rates, budget)


def with_bytes(text: bytes) -> Setting:
    ids = np.frombuffer(text, np.uint8)
    return from_scratch(ids, Splits(16_000, 1024, 2048), Budget(5, 2, 10))


def with_subwords(text: bytes) -> Setting:
    return from_scratch(_subwords(text), Splits(8000, 256, 512), Budget(4, 1, 5))


def pretrained(text: bytes) -> Setting:
    tokens = last_block.deal(_subwords(text), Splits(1280, 128, 256))
    config = gpt2.load_config(last_block.MODEL)
    whole = gpt2.load_variables(last_block.MODEL, gpt2.GPT2(config), jax.random.key(0))
    model = last_block.freeze(config, whole["params"], {"text": tokens})
    return Setting(
        tokens.train,
        Splits(*(split["text"] for split in model.data)),
        lambda _: model.params,
        lambda params, batch: model.losses(params, batch).mean(),
        batch_size=8,
        learning_rates=(9e-4, 2.43e-2),
        budget=Budget(4, 1, 5),
    )


def _subwords(text: bytes) -> np.ndarray:
    """By GPT-2's tokenizer, which has 50,257."""
    config = gpt2.load_config(last_block.MODEL)
    tokenizer = gpt2.load_tokenizer(last_block.MODEL, config)
    return np.array(tokenizer.encode_batch([text.decode()])[0].ids)


def compete(setting: Setting) -> dict[str, Any]:
    """Tunes the rate for the shuffle, and gives each run's test loss for each seed."""
    size, budget = setting.batch_size, setting.budget

    def loss_at(params: Any, data: Any, ids: jax.Array) -> jax.Array:
        return setting.loss(params, jax.tree.map(lambda x: x[ids], data))

    @jax.jit
    def train(params: Any, data: Any, batches: jax.Array, rate: float) -> Any:
        tx = language.adam(rate, len(batches))

        def step(carry: Any, ids: jax.Array) -> Any:
            params, state = carry
            updates, state = tx.update(jax.grad(loss_at)(params, data, ids), state)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

    @jax.jit
    def evaluate(params: Any, split: Any) -> jax.Array:
        batches = np.arange(len(jax.tree.leaves(split)[0])).reshape(-1, size)
        return jax.lax.map(functools.partial(loss_at, params, split), batches).mean()

    def final_loss(name: str, rate: float, seed: int, split: Any) -> float:
        passes, part = RUNS[name]
        count = round(part * len(setting.tokens) / size) * size
        ids = np.random.default_rng(seed).permutation(len(setting.tokens))[:count]
        order = ids[surgery.token_order(setting.tokens[ids], key=seed, passes=passes)]
        params = setting.init(jax.random.key(seed))
        params = train(params, setting.data.train, order.reshape(-1, size), rate)
        return float(evaluate(params, split))

    def score(rate: float) -> float:
        seeds = range(budget.seeds, budget.seeds + budget.tuning_seeds)
        losses = [
            final_loss("shuffle", rate, x, setting.data.validation) for x in seeds
        ]
        return float(np.nan_to_num(np.mean(losses), nan=np.inf))

    rates = protocol.candidates({"rate": setting.learning_rates}, budget.trials)
    trials = sorted((score(**x), x["rate"]) for x in rates)
    rate, losses = trials[0][1], {}
    for name in RUNS:
        print(f"Training {name}", flush=True)
        seeds = range(budget.seeds)
        losses[name] = [final_loss(name, rate, x, setting.data.test) for x in seeds]
    steps = len(setting.tokens) // size
    return {"trials": trials, "rate": rate, "steps": steps, "losses": losses}


def steps_saved(losses: dict[str, Any]) -> np.ndarray:
    """For each seed, where the line through the ordered runs meets the shuffle's loss.

    The slope is the seeds' mean. Loss is convex in the steps, so the line understates a
    saving that lies between the two runs.
    """
    shuffle, ordered, shorter = (np.array(losses[name]) for name in RUNS)
    return (1 - SHORTER) * (shuffle - ordered) / np.mean(shorter - ordered)


def report(results: dict[str, Any]) -> Report:
    losses = {name: np.array(x) for name, x in results["losses"].items()}
    saved = 100 * steps_saved(losses)
    columns = {
        "Steps": results["steps"],
        **{
            name.capitalize(): f"{x.mean():.3f} ± {x.std(ddof=1):.3f}"
            for name, x in losses.items()
        },
        "Against the shuffle": verdict(losses["ordered"], losses["shuffle"]),
        "Steps saved, %": f"{saved.mean():.1f} ± {saved.std(ddof=1):.1f}",
        "Learning rate": f"{results['rate']:.3g}",
    }
    figure = Figure(figsize=(5, 3), layout="constrained")
    ax = figure.subplots()
    ax.plot(list(losses), list(losses.values()), ".-", color="C0", alpha=0.6)
    ax.set_ylabel("test loss, a line for each seed")
    return Report(table(list(columns), [list(columns.values())]), figure)
