"""Tables and pictures from the saved results and step costs."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from scipy import stats

from experiments.comparisons import corpus
from experiments.comparisons.multitask import MEAN, TUNED
from experiments.papers.report import Report, band, spread, table


class Entry(NamedTuple):
    """One contender's outcome. Each curve is `[seeds, epochs]`, on the test split."""

    options: dict[str, float]
    curves: dict[str, Any]
    step_seconds: float
    steps_per_epoch: int
    earlier_seconds: tuple[float, ...] = ()  # a step of each run made before its own

    def curve(self, figure: str) -> np.ndarray:
        return np.array(self.curves[figure])

    def final(self, figure: str) -> np.ndarray:
        return self.curve(figure)[:, -1]


Entries = dict[str, Entry]


def verdict(values: np.ndarray, baseline: np.ndarray) -> str:
    """Whether `values` are lower, by a paired t-test at 5%. Seeds are the pairs."""
    gaps = values - baseline
    if not np.isfinite(gaps).all():
        return "diverged"
    margin = stats.t.ppf(0.975, len(gaps) - 1) * gaps.std(ddof=1) / np.sqrt(len(gaps))
    if abs(gaps.mean()) <= margin:
        return "tie"
    return "better" if gaps.mean() < 0 else "worse"


def summary(
    entries: Entries,
    columns: dict[str, tuple[str, float, int]],
    judged: dict[str, tuple[str, str]],
    plain: str,
) -> str:
    """A row for each contender.

    Args:
      entries: In the rows' order.
      columns: For each heading, a figure's name, a multiplier and the decimals.
      judged: For each heading, a figure's name and the baseline for its `verdict`.
      plain: The contender whose step is the unit of cost.
    """

    def row(name: str, entry: Entry) -> list[str]:
        cells = [name if name in (MEAN, TUNED) else f"`{name}`"]
        for figure, unit, digits in columns.values():
            values = unit * entry.final(figure)
            cells.append(
                f"{values.mean():.{digits}f} ± {values.std(ddof=1):.{digits}f}"
            )
        for figure, baseline in judged.values():
            outcome = verdict(entry.final(figure), entries[baseline].final(figure))
            cells.append("" if name == baseline else outcome)
        chosen = (
            f"{value:.3g}" if option == "learning_rate" else f"{option} {value:.3g}"
            for option, value in entry.options.items()
        )
        seconds = (*entry.earlier_seconds, entry.step_seconds)
        costs = (f"{x / entries[plain].step_seconds:.1f}" for x in seconds)
        return [*cells, ", ".join(chosen), " + ".join(costs)]

    header = ["Method", *columns, *judged, "Learning rate, option", "Step cost"]
    rows = table(header, (row(*item) for item in entries.items()))
    return f"{rows}\nA plain step takes {1e6 * entries[plain].step_seconds:.0f} µs.\n"


def digits(entries: Entries) -> Report:
    entries = _ranked(entries, "score")
    columns = {
        "Score": ("score", 100, 2),
        "Left error, %": ("left", 100, 1),
        "Right error, %": ("right", 100, 1),
        "Image error": ("image", 100, 2),
    }
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    scores, costs = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    _dots(scores, entries, "score", 100)
    scores.set(xlabel="test score, a dot for each seed (lower is better)", xscale="log")
    scores.xaxis.set_major_formatter("{x:g}")
    scores.xaxis.set_minor_formatter("{x:g}")
    ratios = [x.step_seconds / entries[MEAN].step_seconds for x in entries.values()]
    costs.barh(range(len(entries)), ratios, color=list(map(_color, entries)))
    costs.set_xlabel("step cost, in plain steps")
    return Report(summary(entries, columns, _against_fixed("score"), MEAN), figure)


def helmholtz(entries: Entries) -> Report:
    entries = _ranked(entries, "error")
    columns = {
        "Error, %": ("error", 100, 1),
        "Residual loss": ("residual", 1, 2),
        "Boundary loss x 1000": ("boundary", 1000, 2),
    }
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, finals = figure.subplots(1, 2)
    curves.set_prop_cycle(color=[*TABLEAU_COLORS, "black", "gold", "navy"])
    for name, entry in entries.items():
        errors = 100 * entry.curve("error")
        steps = entry.steps_per_epoch * np.arange(1, errors.shape[1] + 1)
        band(curves, steps, errors, name)
    curves.set(xlabel="step", ylabel="test error, %", yscale="log")
    figure.legend(fontsize="small", loc="outside upper center", ncols=5)
    _dots(finals, entries, "error", 100)
    finals.set(xlabel="final test error, %, a dot for each seed", xscale="log")

    cosines, ratios = (entries[MEAN].curve(x) for x in ("cosine", "norm_ratio"))
    conflict = (
        f"Under the mean loss, the gradients' cosine is negative at "
        f"{np.mean(cosines < 0):.0%} of the checkpoints (median "
        f"{np.median(cosines):.2f}), and the residual's gradient is a median of "
        f"{np.median(ratios):.0f} times as long as the boundary's.\n"
    )
    rows = summary(entries, columns, _against_fixed("error"), MEAN)
    return Report(rows + conflict, figure)


def ordering(entries: Entries) -> Report:
    columns = {
        "Training objective": ("objective", 1, 4),
        "Test loss": ("loss", 1, 4),
    }
    if "error" in entries["reshuffle"].curves:
        columns["Test error, %"] = ("error", 100, 1)
    judged = {
        "Objective against `reshuffle`": ("objective", "reshuffle"),
        "Test loss against `reshuffle`": ("loss", "reshuffle"),
    }
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    by_epoch, by_time, held_out = figure.subplots(1, 3)
    for name, entry in entries.items():
        objective = entry.curve("objective")
        # The first epoch's order is the same for all, and its loss off the scale.
        epochs = np.arange(2, objective.shape[1] + 1)
        seconds = epochs * entry.steps_per_epoch * entry.step_seconds
        band(by_epoch, epochs, objective[:, 1:], name)
        band(by_time, seconds, objective[:, 1:], name)
        band(held_out, epochs, entry.curve("loss")[:, 1:], name)
    by_epoch.set(xlabel="epoch", ylabel="training objective")
    by_time.set(xlabel="seconds (steps x step cost)", ylabel="training objective")
    held_out.set(xlabel="epoch", ylabel="test loss")
    by_epoch.legend()
    _whole_epochs(by_epoch, held_out)
    return Report(summary(entries, columns, judged, "reshuffle"), figure)


def mixtures(entries: Entries) -> Report:
    entries = _ranked(entries, "mean")
    columns = {x.capitalize(): (x, 1, 3) for x in ("mean", *corpus.SIZES)}
    judged = {f"Against `{x}`": ("mean", x) for x in ("proportional", "uniform")}
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True)
    for ax, (heading, (name, *_)) in zip(panels, columns.items()):
        _dots(ax, entries, name, 1)
        uniform = entries["uniform"].final(name).mean()
        ax.axvline(uniform, color="black", linewidth=0.8, linestyle="--")
        ax.set_title(heading)
    figure.supxlabel(
        "test loss in nats a byte, a dot for each seed (lower is better)",
        fontsize="medium",
    )

    def shares(entry: Entry) -> list[str]:
        return [spread(100 * entry.final(f"{x} share"), 0) for x in corpus.SIZES]

    drawn = table(
        ["Method", *(f"{x.capitalize()}, %" for x in corpus.SIZES)],
        ([f"`{name}`", *shares(entry)] for name, entry in entries.items()),
    )
    return Report(f"{summary(entries, columns, judged, 'uniform')}\n{drawn}", figure)


def grafting(entries: Entries) -> Report:
    judged = {f"Against `{x}`": ("loss", x) for x in ("adam", "muon, tuned")}
    figure = Figure(figsize=(6, 2.4), layout="constrained")
    ax = figure.subplots()
    _dots(ax, entries, "loss", 1)
    ax.set_xlabel("test loss in nats a byte, a dot for each seed (lower is better)")
    return Report(
        summary(entries, {"Test loss": ("loss", 1, 3)}, judged, "adam"), figure
    )


def _ranked(entries: Entries, figure: str) -> Entries:
    def mean(name: str) -> float:
        return np.nan_to_num(entries[name].final(figure).mean(), nan=np.inf)

    return {name: entries[name] for name in sorted(entries, key=mean)}


def _against_fixed(figure: str) -> dict[str, tuple[str, str]]:
    return {"Against mean": (figure, MEAN), "Against tuned": (figure, TUNED)}


def _color(name: str) -> str:
    return {MEAN: "black", TUNED: "C1"}.get(name, "C0")


def _dots(ax: Axes, entries: Entries, figure: str, unit: float) -> None:
    """A row of seeds for each contender, and a line at each baseline's mean."""
    for row, (name, entry) in enumerate(entries.items()):
        values, color = unit * entry.final(figure), _color(name)
        ax.plot(values, np.full(len(values), row), ".", color=color, alpha=0.6)
        if name in (MEAN, TUNED):
            ax.axvline(values.mean(), color=color, linewidth=0.8, linestyle="--")
    ax.set_yticks(range(len(entries)), list(entries))
    ax.set_ylim(len(entries) - 0.4, -0.6)
    ax.grid(axis="y", alpha=0.25)


def _whole_epochs(*axes: Axes) -> None:
    for ax in axes:
        ax.locator_params(axis="x", integer=True)
