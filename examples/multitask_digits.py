"""Three tasks on one trunk: the mean loss, PCGrad, and amortized norm balancing.

Each image is two handwritten digits, overlaid. The model names the top-left one, names
the bottom-right one, and redraws the image. Each method tries the same learning rates
on a validation split, and its best stable one is run again on fresh seeds. For each
seed, the methods get the same initial weights and the same batches.
"""

import argparse
import functools
import itertools
import time
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import tqdm

import optax_surgery as surgery

SHIFT = 2
SIDE = 8 + SHIFT
BATCH_SIZE = 128
ROUND = 50  # steps between evaluations, and between amortized measurements
RATES = (0.004, 0.008, 0.016, 0.032)
WORKS = 1.25  # a rate works if its score is at most this many times the best
ERRORS = {
    "left": "left digit, % wrong",
    "right": "right digit, % wrong",
    "image": "image, MSE x 100",
    "score": "geometric mean",
}


class Model(nn.Module):
    @nn.compact
    def __call__(self, images):
        layers = [nn.Dense(256, parent=None), nn.relu, nn.Dense(128, parent=None)]
        features = nn.relu(nn.Sequential(layers, name="trunk")(images))
        widths = {"left": 10, "right": 10, "image": SIDE * SIDE}
        return {task: nn.Dense(n, name=task)(features) for task, n in widths.items()}


def task_losses(params, batch):
    outputs = Model().apply({"params": params}, batch["image"])
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    return {
        "left": cross_entropy(outputs["left"], batch["left"]).mean(),
        "right": cross_entropy(outputs["right"], batch["right"]).mean(),
        "image": optax.squared_error(outputs["image"], batch["image"]).mean(),
    }


def mean_loss(params, batch):
    return sum(task_losses(params, batch).values()) / 3


def on_trunk(aggregator):
    """Each head keeps its own task's gradient."""
    shared = {"trunk": True, "left": False, "right": False, "image": False}
    return surgery.shared_only(aggregator, shared)


# All that differs: how to differentiate, and what comes before Adam in the chain.
BASELINE, AMORTIZED = "mean loss", "amortized(equal_norms)"
METHODS = {
    BASELINE: (jax.value_and_grad(mean_loss), optax.identity()),
    "pcgrad": (surgery.value_and_task_grads(task_losses), on_trunk(surgery.pcgrad(3))),
    AMORTIZED: (
        surgery.value_and_task_grads(task_losses, lazy=True),
        on_trunk(surgery.amortized(surgery.equal_norms(3), every_k=ROUND)),
    ),
}


def make_optimizer(method, rate, steps):
    adam = optax.adam(optax.cosine_decay_schedule(rate, steps))
    return optax.chain(METHODS[method][1], adam)


@jax.jit(static_argnums=(0, 1))
def train_round(method, steps, rate, params, opt_state, batches):
    tx, value_and_grad = make_optimizer(method, rate, steps), METHODS[method][0]

    def step(state, batch):
        params, opt_state = state
        _, grads = value_and_grad(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, opt_state), batches)[0]


@jax.jit
def evaluate(params, data):
    outputs = Model().apply({"params": params}, data["image"])
    errors = {
        "left": 100 * jnp.mean(outputs["left"].argmax(-1) != data["left"]),
        "right": 100 * jnp.mean(outputs["right"].argmax(-1) != data["right"]),
        "image": 100 * optax.squared_error(outputs["image"], data["image"]).mean(),
    }
    # A geometric mean values a 1% gain the same in each task, whatever its unit.
    score = jnp.cbrt(errors["left"] * errors["right"] * errors["image"])
    return errors | {"score": score}


class Run(NamedTuple):
    rate: float
    params: dict
    curves: dict[str, np.ndarray]
    round_seconds: list[float]


def overlay(images, labels, count, rng):
    left, right = rng.integers(len(images), size=(2, count))
    canvas = np.maximum(
        np.pad(images[left], ((0, 0), (0, SHIFT), (0, SHIFT))),
        np.pad(images[right], ((0, 0), (SHIFT, 0), (SHIFT, 0))),
    )
    pixels = canvas.reshape(count, -1)
    return {"image": pixels, "left": labels[left], "right": labels[right]}


def split_and_overlay(images, labels):
    """Training, validation and test pairs, of which no two share a source image."""
    rng = np.random.default_rng(0)
    cuts = [len(images) * 3 // 5, len(images) * 4 // 5]
    parts = np.split(rng.permutation(len(images)), cuts)
    return [
        jax.device_put(overlay(images[ids], labels[ids], count, rng))
        for ids, count in zip(parts, (20_000, 4_000, 4_000))
    ]


@jax.jit
def draw_round(data, key):
    ids = jax.random.randint(key, (ROUND, BATCH_SIZE), 0, len(data["image"]))
    return jax.tree.map(lambda column: column[ids], data)


@jax.jit(static_argnums=(0, 1))
def initial_state(method, steps, rate, key):
    params = Model().init(key, jnp.zeros((1, SIDE * SIDE)))["params"]
    return params, make_optimizer(method, rate, steps).init(params)


def train(method, rate, seed, *, data, held_out, steps, progress):
    init_key, *keys = jax.random.split(jax.random.key(seed), 1 + steps // ROUND)
    state = initial_state(method, steps, rate, init_key)
    errors, seconds = [], []
    for key in keys:
        batches = jax.block_until_ready(draw_round(data, key))
        start = time.perf_counter()
        state = jax.block_until_ready(train_round(method, steps, rate, *state, batches))
        seconds.append(time.perf_counter() - start)
        errors.append(jax.device_get(evaluate(state[0], held_out)))
        progress.update(ROUND)
    curves = {name: np.array([x[name] for x in errors]) for name in ERRORS}
    return Run(rate, state[0], curves, seconds)


def choose_rate(scores):
    """The best on average, from each rate's validation scores over several seeds.

    The last rate that works, under one that doesn't, is at the edge of instability. Its
    runs scatter, and win by luck or rounding, so it is taken only if no other works.
    """
    means = {k: np.nan_to_num(np.mean(x), nan=np.inf) for k, x in scores.items()}
    working = sorted(k for k in means if means[k] <= WORKS * min(means.values()))
    if len(working) > 1 and working[-1] < max(means):
        working.pop()
    return min(working, key=means.get)


def print_table(runs):
    # The median leaves out the round that compiles.
    seconds = {k: np.median([x.round_seconds for x in runs[k]]) for k in runs}
    titles = (f"{title:>21}" for title in ERRORS.values())
    print(f"{'':<22}", *titles, f"{'rate':>6}", f"{'step cost':>10}")
    for method, seeds in runs.items():
        finals = ([run.curves[name][-1] for run in seeds] for name in ERRORS)
        cells = (f"{np.mean(x):.2f} ± {np.std(x):.2f}".rjust(21) for x in finals)
        cost = seconds[method] / seconds[BASELINE]
        print(f"{method:<22}", *cells, f"{seeds[0].rate:>6}", f"{cost:>9.2f}x")


def trunk_grads(params, batch):
    losses, grads = surgery.value_and_task_grads(task_losses)(params, batch)
    return losses, grads["trunk"]


def survey_tasks(params, data):
    """The true gradients' lengths and cosines, from batches that share no pair."""
    starts = range(0, len(data["image"]) - BATCH_SIZE, BATCH_SIZE)
    batches = [{k: x[i : i + BATCH_SIZE] for k, x in data.items()} for i in starts]
    return surgery.survey(trunk_grads, params, batches)


def plot(runs, held_out, path):
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    tasks = ["left", "right", "image"]
    panels = figure.subplot_mosaic([tasks, ["samples"] * 3], height_ratios=[3, 2])
    for task in tasks:
        for method, seeds in runs.items():
            curves = np.array([run.curves[task] for run in seeds])
            steps = ROUND * np.arange(1, curves.shape[1] + 1)
            panels[task].plot(steps, curves.mean(0), label=method)
            panels[task].fill_between(steps, curves.min(0), curves.max(0), alpha=0.2)
        panels[task].set(title=f"Held-out {ERRORS[task]}", xlabel="step")
    panels["left"].legend(title="mean and range of seeds", fontsize=8, frameon=False)
    panels["image"].set_yscale("log")
    panels["image"].set_yticks([1, 2, 4, 8], [1, 2, 4, 8])

    images = held_out["image"][:16]
    rows = {"input": images} | {
        method: Model().apply({"params": runs[method][0].params}, images)["image"]
        for method in (BASELINE, AMORTIZED)
    }
    tiles = np.reshape(list(rows.values()), (len(rows), -1, SIDE, SIDE))
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1)))
    panels["samples"].imshow(np.hstack(np.hstack(tiles)), "gray_r", vmin=0, vmax=1)
    centres = (np.arange(len(rows)) + 0.5) * tiles.shape[-1] - 0.5
    panels["samples"].set_yticks(centres, [x.replace("(", "\n(") for x in rows])
    panels["samples"].set(
        xticks=[], title="Held-out images, as each model redraws them"
    )

    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=1000, help=f"for each run, rounded up to {ROUND}s")
    add("--seeds", type=int, default=5, help="runs for each method")
    add("--trials", type=int, default=5, help="runs for each method and rate tried")
    add("--rates", type=float, nargs="+", default=RATES, help="learning rates to try")
    add("--plot", type=Path, default="results/multitask_digits.png")
    args = parser.parse_args(argv)
    if str(args.plot).split("/")[0].endswith(":"):  # or gs://b would make a folder
        parser.error("--plot can't be a URL: give a local path, and copy it after")
    if min(args.steps, args.seeds, args.trials) < 1:
        parser.error("--steps, --seeds and --trials must be at least 1")
    steps = -(-args.steps // ROUND) * ROUND

    digits = load_digits()
    images = np.float32(digits.images / 16)
    data, validation, test = split_and_overlay(images, digits.target)
    start, _ = initial_state(BASELINE, steps, args.rates[0], jax.random.key(0))
    print(
        f"The tasks' gradients on the trunk, at the start:\n{survey_tasks(start, data)}"
    )
    print("PCGrad acts on conflict, and equal_norms on lengths, which can drift.\n")

    total = len(METHODS) * (len(args.rates) * args.trials + args.seeds) * steps
    with tqdm(total=total, unit="step", desc="choosing learning rates") as bar:
        run = functools.partial(train, data=data, steps=steps, progress=bar)
        rates = {}
        for method in METHODS:
            scores = {rate: [] for rate in args.rates}
            # On seeds that are never reported, so that a trial's luck isn't either.
            for rate, seed in itertools.product(scores, range(-args.trials, 0)):
                trial = run(method, rate, seed, held_out=validation)
                scores[rate].append(trial.curves["score"][-1])
            rates[method] = choose_rate(scores)
        bar.set_description("training on fresh seeds")
        runs = {method: [] for method in METHODS}
        for seed in range(args.seeds):
            for method, rate in rates.items():
                runs[method].append(run(method, rate, seed, held_out=test))

    print(f"\nTest errors after {steps} steps: mean ± deviation of {args.seeds} seeds")
    print_table(runs)
    ending = survey_tasks(runs[BASELINE][0].params, data)
    print(f"\nThe gradients after training on the mean loss:\n{ending}\n")
    plot(runs, test, args.plot)
    print(f"Saved {args.plot}")
    return runs


if __name__ == "__main__":
    main()
