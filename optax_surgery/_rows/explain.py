"""Tells users how much of each lazy leaf is in memory at once, and why."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core.paths import PyTree, bare_leaves, names
from optax_surgery._jaxpr import graphs, inspection, scans
from optax_surgery._jaxpr.graphs import Value
from optax_surgery._rows.lazy.leaf import Backward, Lazy
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.stored import Reduced


def explain_lazy(grads: PyTree) -> dict[str, str]:
    """For each leaf of lazy gradients, whether its rows are reduced early, or why not.

    A line starts with "early" if the leaf is reduced a layer at a time inside its
    `scan`, and with "whole" if all of its rows are made at once. If an activation is
    far larger than any of those, the largest leaf's line says so. Nothing is run, so
    for a large model print it inside `jax.eval_shape`.

    Returns:
      A dict from each leaf's path to a line of text.

    Examples:
      >>> layer = lambda x, w: (jnp.tanh(x @ w), None)
      >>> loss = lambda p, x: jax.lax.scan(layer, x, p["layers"])[0] @ p["head"]
      >>> params = {"layers": jnp.ones((6, 128, 128)), "head": jnp.ones(128)}
      >>> f = surgery.value_and_example_grads(loss, lazy=True)
      >>> surgery.explain_lazy(f(params, jnp.ones((32, 128)))[1])
      {'head': 'whole, 16 KiB: it is not stacked for a scan',
       'layers': 'early, in 6 parts of 2.0 MiB'}
    """
    entries = bare_leaves(grads)
    if not entries or not all(isinstance(leaf, Lazy) for _, leaf in entries):
        raise TypeError(
            "grads must be lazy stacked gradients: take them with lazy=True."
        )
    backward, lines, held = entries[0][1].backward, {}, {}

    def look() -> None:
        reduced = read_rows(grads, local=True).sweep(
            lambda piece: Reduced(jnp.zeros(()))
        )
        steps, terms = graphs.trace(backward.terms)
        origins = scans.find_origins(steps)
        for (path, leaf), (parts, _) in zip(entries, reduced):
            name, value = "/".join(names(path)), terms[leaf.index]
            held[name] = size = value.aval.size * leaf.dtype.itemsize
            if _is_early(value, origins):
                held[name] = size / len(parts)
                line = f"early, in {len(parts)} parts of {_in_units(held[name])}"
            elif backward.in_chunks:
                line = (
                    f"whole, {_in_units(size)}: chunk_size makes a few rows at a time"
                )
            else:
                line = f"whole, {_in_units(size)}: {_why_whole(value, origins)}"
            if backward.row:
                held[name] = math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
                line += (
                    "; but sketches, norms and inner hold one row, of at most "
                    f"{_in_units(held[name])}"
                )
            lines[name] = line
        largest = max(held, key=held.__getitem__)
        lines[largest] += _about_activations(backward, terms, held[largest])

    jax.eval_shape(look)
    return lines


def _about_activations(backward: Backward, terms: list[Value], rows: float) -> str:
    """Nothing, unless one is over twice `rows`, the most bytes of rows held at once."""
    gradients = [x.aval for x in terms] + list(map(jax.typeof, backward.params))
    shapes = {tuple(sorted(x.shape)) for x in gradients}

    def largest(fn: Callable[[], Any]) -> int:
        made = inspection.array_types(fn)
        others = (x for x in made if tuple(sorted(x.shape)) not in shapes)
        return max((x.size * x.dtype.itemsize for x in others), default=0)

    size = largest(backward.terms)
    if size < max(2 * rows, _LEAST_TO_MENTION):
        return ""
    note = f". Activations, not rows, are the cost: one takes {_in_units(size)}"
    plain = largest(lambda: backward.weighted(jnp.ones(backward.count), None))
    if size < 2 * plain or not plain:
        return f"{note}, as in a plain step"
    return (
        f"{note}, {size / plain:.0f} times a plain step's. Use chunk_size=1 and "
        "sketch_size, which take one row at a time"
    )


def _is_early(leaf: Value, origins: dict[Value, scans.Origin]) -> bool:
    """Its scan is rebuilt, and no other term of it is as large as all of its rows."""
    if not scans.is_layered(leaf, origins):
        return False
    others = scans.cut_into_layers(origins[leaf].scan, [leaf], origins).sources()
    return not any(sorted(x.aval.shape) == sorted(leaf.aval.shape) for x in others)


def _why_whole(leaf: Value, origins: dict[Value, scans.Origin]) -> str:
    """Goes back through the values that are as large as the leaf's rows, or parts."""
    pending, seen = [leaf], set()
    while pending:
        value = pending.pop()
        step = value.step
        if step is None or step in seen:
            continue
        seen.add(step)
        if step.name == "scan":
            starts = dict(zip(step.outputs, graphs.read_scan(step).carry))
            if value in starts and graphs.is_zeros(starts[value]):
                return "it is summed over the steps of a loop, which all use it"
            continue
        if step.name in ("cond", "while", "shard_map"):
            return f"it is made inside a {step.name}, which isn't opened"
        if step.name not in _FROM_ACTIVATIONS:
            scans = {origins[x].scan for x in step.inputs if x in origins}
            if len(scans) > 1:
                return "it is used by more than one scan; run the layers once"
            if scans and step.name == "add_any":
                return "it is also used outside its scan, and not layer by layer"
            if scans and value not in origins:
                return f"`{step.name}` stands between its scan and its gradient"
            pending += [x for x in step.inputs if x.aval.ndim >= leaf.aval.ndim]
    return "it is not stacked for a scan"


def _in_units(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{size / 1024**power:.{int(power > 1)}f} {unit}"


_LEAST_TO_MENTION = 2**20
# These make a gradient out of a layer's inputs and cotangents.
_FROM_ACTIVATIONS = ("conv_general_dilated", "dot_general", "reduce_sum", "scatter-add")
