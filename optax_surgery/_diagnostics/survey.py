"""Runs a gradient function over some batches, and keeps a sketch of each row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._autodiff.modules import has_objects
from optax_surgery._core import arguments, meshes, prng, progress
from optax_surgery._core.boxes import loaded_nnx
from optax_surgery._core.numerics import promoting
from optax_surgery._core.paths import PyTree, children
from optax_surgery._core.tasks import MAX_TASKS, TaskSet
from optax_surgery._diagnostics.findings import Survey
from optax_surgery._diagnostics.metrics import name_tasks
from optax_surgery._diagnostics.repeats import Repeats
from optax_surgery._diagnostics.tally import Tally
from optax_surgery._rows.reading import read, read_mask
from optax_surgery._rows.summaries import sketch_rows


def survey(
    value_and_grads: Callable[..., Any],
    params: PyTree,
    batches: Iterable[Any],
    *,
    sketch_size: int = 2**16,
    task_names: Any = None,
) -> Survey:
    """Each task's true gradient length and noise, and each pair's cosine, with errors.

    A task's true gradient is that of its loss, as `value_and_grads` scales it, averaged
    over all the batches that could be drawn. Its length is the Euclidean norm over all
    the parameters, before any weighting, clipping or optimizer.

    One batch's gradients are mostly noise, which makes every length too long and every
    cosine too small, however many such readings are averaged. This multiplies only
    gradients from different batches, whose noise is independent. So the batches must
    be drawn independently, and share no examples. Within a batch, the tasks may. A
    whole batch that comes again is left out.

    The printed sentences say that two lengths differ if one is twice the other, and
    that tasks are unrelated if their cosine is surely within 0.1 of 0. They report a
    conflict at about two standard errors, or more if there are many pairs, and say when
    noise makes one task's gradient twice as long as another's. A length that can't be
    told from 0 is shown as a bound, and has no cosines. The batches that have a task
    count equally for it, whatever their sizes.

    It compiles `value_and_grads` itself, and can't be called under `jit`. A long run
    reports its progress on stderr.

    Args:
      value_and_grads: What `value_and_task_grads`, `value_and_example_grads` or
        `value_and_mixed_grads` made, or a function with the same kind of result. A task
        is absent from a batch where its `row_counts` is 0. Those may also be the
        auxiliary value, as `task_means` returns them, or a part of it. A dict of them
        is matched by name. The limit is 1,024 tasks.
      params: Where to measure. An NNX module is left as it was.
      batches: Some dozens. A plain tuple gives `value_and_grads(params, *batch)`. Any
        other batch, such as a dict or a named tuple, is one argument.
      sketch_size: Each row is cut down to this many numbers, which adds an error of
        about `1 / sqrt(sketch_size)`. The host holds up to 256 bytes for each number
        and task, whatever the model's size.
      task_names: A name for each row, if the losses have none.

    Returns:
      An object that prints as a table and a few sentences. It has `names`, and NumPy
      arrays: the true gradients' `norms` and `cosines`, the cosines' standard `errors`,
      and `noise`, the root mean square length of what one batch adds to each gradient.
      What can't be told is NaN.

    Examples:
      >>> losses = lambda w, x: {"down": w @ (x[0] + 1), "up": w @ (x[1] - 1)}
      >>> batches = 5 * jax.random.normal(jax.random.key(0), (100, 2, 1000))
      >>> f = surgery.value_and_task_grads(losses)
      >>> found = surgery.survey(f, jnp.zeros(1000), batches)
      >>> found.names, found.cosines.round(1).tolist()
      (['down', 'up'], [[1.0, -1.0], [-1.0, 1.0]])
    """
    size = arguments.integer("sketch_size", sketch_size)
    _check_arguments(value_and_grads, batches)
    names: list[str] = []

    def measure(params: PyTree, *batch: Any) -> list[jax.Array]:
        own, *arrays = _read(value_and_grads(params, *batch), size, task_names)
        if names and own != names:
            raise ValueError(
                f"One batch has the tasks {names}, and another {own}. Give every batch "
                "the same tasks, and mark an absent one by row_counts."
            )
        names[:] = own
        return [meshes.replicate_leading(meshes.replicate(x), x.ndim) for x in arrays]

    compiled: Callable[..., Any] = jax.jit(measure)
    if has_objects(params):  # so that each batch draws its own dropout masks
        compiled, params = loaded_nnx().jit(measure), loaded_nnx().clone(params)

    tally, faults, repeats = Tally(), dict[int, int](), Repeats()
    for i, batch in enumerate(_with_progress(batches)):
        args = batch if type(batch) is tuple else (batch,)
        try:
            sketches, present = jax.device_get(compiled(params, *args))
        except TypeError as error:
            error.add_note(
                f"survey passed params and {len(args)} more. It spreads a batch "
                "over the arguments if it is a plain tuple, and not otherwise."
            )
            raise
        broken = present & ~np.isfinite(sketches).all(axis=1)
        faults = dict.fromkeys(np.flatnonzero(broken).tolist(), i) | faults
        sketches = np.where(broken[:, None], np.nan, sketches)
        if not repeats.meet(sketches, present):
            tally.add(sketches, present)
    if tally.count == 1:  # gradients that never change have no noise to take for signal
        for _ in range(repeats.count):
            tally.add(sketches, present)
    if tally.count < 2:
        raise ValueError(
            f"survey compares different batches, but batches gave {tally.count}. Pass "
            "some dozens, from an iterator that isn't used up. Without noise, use "
            "task_stats on one."
        )
    return Survey(names, tally.estimate(), i + 1, faults, repeats.count)


def _check_arguments(value_and_grads: Any, batches: Any) -> None:
    if not callable(value_and_grads):
        raise TypeError(
            f"value_and_grads must be a function, got {type(value_and_grads)}. Pass "
            "value_and_task_grads(task_losses), without calling it."
        )
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or an iterator of batches, got a "
            f"{type(batches).__name__}. For a dict of stacked arrays, pass a list with "
            "a dict for each batch."
        )
    if arguments.is_tracing():
        raise TypeError("survey runs its own loop on the host. Call it outside jit.")


@promoting
def _read(result: Any, size: int, task_names: Any) -> tuple[Any, ...]:
    """The tasks' names, the rows' sketches, and which tasks are present."""
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise TypeError(
            "value_and_grads must return (losses, grads) or (losses, grads, "
            f"row_counts), got a {type(result).__name__}. Make it with "
            "value_and_task_grads, value_and_example_grads or value_and_mixed_grads."
        )
    losses, grads, *counts = result
    rows, tasks, *_ = read(grads)
    aux: Any = None
    if type(losses) is tuple and len(losses) == 2 and _size(losses[0]) == rows.count:
        losses, aux = losses
    if _size(losses) != rows.count:
        raise ValueError(
            f"value_and_grads gave {_size(losses)} losses and {rows.count} rows of "
            "gradients. Make it with value_and_task_grads, in place of "
            "jax.value_and_grad. After a vmap, collapse the two leading axes into one."
        )
    if rows.count > MAX_TASKS:
        raise ValueError(
            f"survey takes at most {MAX_TASKS:,} tasks, but got {rows.count:,} rows of "
            "gradients. Average each task's loss over its examples, or group the tasks."
        )
    names = _names(tasks.names, losses, task_names, rows.count)
    is_named = task_names is not None or TaskSet.of_tree("the losses", losses).names
    named = tuple(names) if tasks.names or is_named else None
    tasks = TaskSet(rows.count, named, source="the losses")
    if counts:  # with no names, they are in the order of the rows that they came with
        given = {"row_counts": tasks.arranged("row_counts", counts[0])}
        rows = rows.masked(read_mask(given, rows.count))
    sketches = meshes.replicate(sketch_rows(rows, size, prng.data(0)))
    if rows.mask is not None or not (found := _by_task(aux, tasks)):
        return names, sketches, rows.live
    # These may be metrics. They are counts where the loss and the row are 0 as well.
    present = (sketches != 0).any(axis=1)
    for values in (losses, *found):
        present |= meshes.replicate(arguments.losses("losses", values, rows.count)) != 0
    return names, sketches, present


def _by_task(aux: PyTree, tasks: TaskSet) -> list[Any]:
    """The parts of an auxiliary value that may be counts, in the order of `tasks`."""
    own = TaskSet.of_tree("the auxiliary value", aux)
    if own.names and tasks.names:
        fits = set(own.names) == set(tasks.names)
    else:
        fits = own.count == tasks.count and all(
            np.ndim(x) < 2 for x in jax.tree.leaves(aux)
        )
    if fits:
        return [tasks.arranged("the auxiliary value", aux)]
    if jax.tree_util.all_leaves([aux]):
        return []
    parts = [(str(path).lower(), _by_task(x, tasks)) for path, x in children(aux)]
    counts = [x for name, found in parts if "count" in name for x in found]
    return counts or [x for _, found in parts for x in found]


def _size(losses: PyTree) -> int:
    return sum(map(jnp.size, jax.tree.leaves(losses)))


def _names(own: Any, losses: PyTree, task_names: Any, count: int) -> list[str]:
    if not (own := own or TaskSet.of_tree("the losses", losses).names):
        # A lone scalar has no path to be named by.
        places = None if arguments.is_scalar(losses) else losses
        return name_tasks(places if task_names is None else task_names, count)
    if task_names is not None and {*name_tasks(task_names, count)} != {*own}:
        raise ValueError(
            f"task_names is {task_names}, but the losses have the names {list(own)}. "
            "Leave task_names out."
        )
    return list(own)


def _with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    total = f" of {len(batches):,}" if isinstance(batches, Sized) else ""
    report = progress.reporter("survey")
    for done, batch in enumerate(batches, 1):
        yield batch
        report(f"{done:,}{total} batches")
