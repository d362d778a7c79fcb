"""Pictures of conflict, task weights, sampling and grafting. Drawing needs matplotlib.

Each function draws on `ax`, or else on a new pyplot figure, and returns the Axes.
A value that isn't finite, or a zero on a log scale, is a gap in a line and grey in a
heat map. Past sixty rows, only some are labelled.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._core import arguments, task_record
from optax_surgery._core.paths import PyTree
from optax_surgery._diagnostics import drawing, histories, metrics
from optax_surgery._diagnostics.findings import Survey, unsure
from optax_surgery._diagnostics.histories import History
from optax_surgery._rows.geometry import TaskStats
from optax_surgery._sampling.sampler import TaskSampler

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "cosine_matrix",
    "graft_ratios",
    "layer_conflict",
    "steered_shares",
    "task_mixture",
    "task_norms",
    "task_weights",
]

_MAX_STEPS = 1000
_HATCHES = ("", "//", "..", "xx", "||", "\\\\", "--", "oo", "++", "**")


def cosine_matrix(
    source: PyTree, *, task_names: Any = None, ax: Axes | None = None
) -> Axes:
    """The cosine between each pair of tasks' gradients. Red is conflict.

    Args:
      source: The result of `survey`, an optimizer's state, the result of `task_stats`,
        or a square array of cosines. A survey's cells are hatched where the sign is
        unsure, and show their standard errors.
      task_names: As for `metrics`.
      ax: The Axes to draw on.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    survey = record = None
    if isinstance(source, Survey):
        survey, source, task_names = source, source.cosines, source.names_as(task_names)
    if not isinstance(source, jax.Array | np.ndarray):
        state = metrics.as_state(source) if isinstance(source, TaskStats) else source
        by_leaf = _field(state, "task_cosines", "a Gram-based aggregator")
        if len(by_leaf) > 1:
            raise ValueError(
                "source has cosines for each leaf, from per_leaf. Use layer_conflict, "
                'or pass one leaf of optax.tree.get(opt_state, "task_cosines").'
            )
        (source,) = by_leaf.values()
        owner = next(x for x, y in metrics.read_fields(state) if y == "task_cosines")
        record = metrics.record_of(owner, task_record.find(state))
    labels, cosines = metrics.with_names(_square(source), record, task_names)

    side = drawing.height(len(labels)) + 1
    ax = drawing.axes(ax, side + 1.2, side)
    image = ax.imshow(cosines, cmap="RdBu", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.04, 1)), label="cosine")
    ax.set_facecolor(drawing.BLANK)
    drawing.label_ticks(ax.yaxis, labels)
    drawing.label_ticks(
        ax.xaxis, labels, rotation=90 if len("".join(labels)) > 24 else 0
    )
    if survey:
        _hatch(ax, unsure(survey))
    if len(labels) <= drawing.MAX_COLORS:
        size = "medium" if len(labels) <= 5 else "x-small"
        for (i, j), value in np.ndenumerate(cosines):
            color = "white" if abs(value) > 0.6 else "black"
            text = f"{value:.2f}"
            if survey and np.isnan(value):
                text = "?"
            elif survey and i != j:
                text += f"\n±{max(survey.errors[i, j], 0.01):.2f}"
            ax.text(j, i, text, color=color, size=size, ha="center", va="center")
    return ax


def _hatch(ax: Axes, cells: np.ndarray) -> None:
    from matplotlib.patches import Rectangle

    style: Any = {"fill": False, "hatch": "//", "edgecolor": "0.6", "linewidth": 0}
    for i, j in np.argwhere(cells):
        ax.add_artist(Rectangle((j - 0.5, i - 0.5), 1, 1, **style))
    if cells.any():
        ax.set_xlabel("hatched: the sign can't be told", size="small")


def layer_conflict(opt_state: PyTree, *, ax: Axes | None = None) -> Axes:
    """The cosines between tasks in each leaf, from the state of `per_leaf`.

    A row shows the range, quartiles and median over pairs of tasks, and how many pairs
    conflict. A task with no gradient in a leaf, such as another's head, is left out.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    by_leaf = _field(opt_state, "task_cosines", "per_leaf of a Gram-based aggregator")
    if () in by_leaf:
        raise ValueError(
            "opt_state has one matrix of cosines, not one for each leaf. Wrap the "
            "aggregator in per_leaf, or use cosine_matrix."
        )
    pairs = histories.in_order(
        {"/".join(leaf): _pairs(x) for leaf, x in by_leaf.items()}
    )

    ax = drawing.labelled_rows(ax, list(pairs))
    notes = []
    for row, values in enumerate(pairs.values()):
        if not len(values) or np.isnan(values).any():
            notes.append("not finite" if len(values) else "no pair")
            continue
        low, lower, median, upper, high = np.percentile(values, [0, 25, 50, 75, 100])
        color = "tab:red" if median < 0 else "tab:blue"
        ax.hlines([row, row], [low, lower], [high, upper], color, linewidth=[1, 4])
        ax.plot(median, row, "o", color=color, markeredgecolor="white")
        notes.append(f"{np.sum(values < 0)} of {len(values)}")
    ax.axvline(0, color="black", linewidth=0.8, zorder=1)
    ax.set(xlim=(-1.05, 1.05), xlabel="cosine between tasks")
    drawing.annotate_rows(ax, notes, "pairs in conflict")
    return ax


def task_weights(
    history: History, *, steps: Any = None, ax: Axes | None = None
) -> Axes:
    """Each task's weight over training: lines or, past ten tasks, a heat map.

    Args:
      history: What `metrics` returned: a list of its dicts, or one dict of arrays as
        `lax.scan` stacks them. Other keys, such as a loss, are ignored.
      steps: The step of each entry; by default 0, 1, ...
      ax: The Axes to draw on.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    return drawing.over_time(
        ax, *histories.series(history, "task_weights", steps), "weight", log=False
    )


def task_norms(history: History, *, steps: Any = None, ax: Axes | None = None) -> Axes:
    """Like `task_weights`, for the gradients' norms, on a log scale. Zeros are gaps.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    series = histories.series(history, "task_norms", steps)
    return drawing.over_time(ax, *series, "gradient norm", log=True)


def task_mixture(
    sampler: TaskSampler, num_steps: int, *, ax: Axes | None = None
) -> Axes:
    """Each task's probability over the first `num_steps`, under `sampler.names`.

    Up to ten tasks are stacked bands. More are a heat map on a log scale.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    if not isinstance(sampler, TaskSampler):
        raise TypeError(
            f"sampler must be a task sampler, got {sampler!r}. Call a factory first, "
            "as in proportional_sampler(sizes)."
        )
    count = arguments.integer("num_steps", num_steps)
    steps = np.linspace(0, count - 1, min(count, _MAX_STEPS)).round().astype(int)
    if count < 2**31:
        chances = np.asarray(jax.vmap(sampler)(jnp.asarray(steps))).T
    else:  # JAX's integers would wrap round
        chances = np.stack(list(map(sampler, steps)), axis=1)
    rows = histories.in_order({str(name): i for i, name in enumerate(sampler.names)})
    labels, chances = list(rows), chances[list(rows.values())]
    if len(labels) > drawing.MAX_COLORS:
        return drawing.over_time(ax, steps, labels, chances, "probability", log=True)

    ax = drawing.axes(ax, 7, 3.5)
    held = np.pad(chances, ((0, 0), (0, 1)), mode="edge")  # the last step has a width
    bands = ax.stackplot([*steps, count], held, step="post", linewidth=0)
    ax.set(xlim=(0, count), ylim=(0, 1), xlabel="step", ylabel="probability")
    drawing.legend(ax, bands[::-1], labels[::-1])
    return ax


def steered_shares(
    history: History, *, steps: Any = None, ax: Axes | None = None
) -> Axes:
    """A steered mixture over training, as bands: a colour for each source.

    Up to ten targets each have a hatching, which shows who asked for that part of a
    share. Past ten sources, the smaller ones are drawn as one. The arguments are as for
    `task_weights`, which draws any number of sources.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    steps, names, values = histories.series(history, "asked_weights", steps)
    asked, fields = dict(zip(names, values)), ("task_weights", "has_signal")
    sources, targets = (histories.series(history, x, steps)[1] for x in fields)
    parts = np.array([[asked[f"{x}/{y}"] for y in targets] for x in sources])
    if len(targets) > len(_HATCHES):
        targets, parts = [], parts.sum(axis=1, keepdims=True)
    if len(sources) > drawing.MAX_COLORS:
        ranked = np.argsort(-np.nansum(parts, axis=(1, 2)), kind="stable")
        shown, others = np.split(ranked, [drawing.MAX_COLORS - 1])
        sources = [*(sources[i] for i in shown), f"{len(others)} others"]
        parts = np.array([*parts[shown], parts[others].sum(axis=0)])

    ax = drawing.axes(ax, 8, 4)
    from matplotlib.patches import Patch

    edges = drawing.step_edges(steps)
    held = np.pad(parts.reshape(-1, len(steps)), ((0, 0), (0, 1)), mode="edge")
    bands = ax.stackplot(edges, held, step="post", linewidth=0, edgecolor="white")
    for band, (source, target) in zip(bands, np.ndindex(parts.shape[:2])):
        band.set(facecolor=f"C{source}", hatch=_HATCHES[target])
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1), xlabel="step", ylabel="share")
    keys = [Patch(color=f"C{i}") for i in reversed(range(len(sources)))]
    keys += [Patch(fc="0.5", ec="white", hatch=x) for x in _HATCHES[: len(targets)]]
    drawing.legend(ax, keys, [*sources[::-1], *(f"for {x}" for x in targets)])
    return ax


def graft_ratios(opt_state: PyTree, *, ax: Axes | None = None) -> Axes:
    """By how much `graft` last stretched the direction's step in each leaf or layer.

    Returns:
      `ax`, or else the Axes of a new figure.
    """
    fields = "magnitude_norms", "direction_norms"
    norms = (_field(opt_state, field, "graft") for field in fields)
    ratios = {
        "/".join((*leaf, *map(str, index))) or "all parameters": float(value)
        for leaf, array in metrics.graft_ratios(*norms).items()
        for index, value in np.ndenumerate(array)
    }
    ratios = histories.in_order(ratios)
    values = np.array(list(ratios.values()))

    ax = drawing.labelled_rows(ax, list(ratios))
    ax.set(xscale="log", xlabel="|magnitude's step| / |direction's step|")
    # The line also gives the log scale something to show when every ratio is zero.
    ax.axvline(1, color="black", linewidth=0.8, zorder=1)
    ax.plot(drawing.drawable(values, log=True), range(len(values)), "o", markersize=5)
    drawing.annotate_rows(ax, [f"{value:.3g}" for value in values], "ratio")
    return ax


def _field(opt_state: PyTree, field: str, holder: str) -> dict[metrics.Name, Any]:
    """The field's arrays by leaf, from the one place in the state that has it."""
    fields = metrics.read_fields(opt_state)
    places = [place for place, name in fields if name == field]
    if not places:
        raise ValueError(
            f"The state holds no {field}. Pass that of an optimizer that has {holder}."
        )
    if len(places) > 1:
        raise ValueError(
            f"The state holds {field} at each of {['/'.join(x) for x in places]}. Pass "
            "the part to draw, such as opt_state[0]."
        )
    return fields[places[0], field]


def _square(cosines: Any) -> np.ndarray:
    shape = np.shape(cosines)
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(
            f"Cosines must have shape [tasks, tasks], got {shape}. Pass one step's "
            "state or, for stacked gradients, task_stats(grads)."
        )
    return np.asarray(cosines, float)


def _pairs(cosines: Any) -> np.ndarray:
    """The cosine of each pair of tasks that both have a gradient."""
    matrix = _square(cosines)
    present = np.diag(matrix) != 0
    return matrix[np.triu(np.outer(present, present), k=1)]
