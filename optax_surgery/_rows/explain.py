"""Tells users how much of each lazy leaf is in memory at once, and why."""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from optax_surgery._core.paths import PyTree, bare_leaves, names
from optax_surgery._jaxpr import inspection, scans
from optax_surgery._rows.lazy.leaf import Backward, is_lazy
from optax_surgery._rows.lazy.rows import LazyRows
from optax_surgery._rows.named import is_leaf
from optax_surgery._rows.reading import read_rows
from optax_surgery._rows.stored import Reduced

_LEAST_TO_MENTION = 2**20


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
    if not is_lazy(grads):
        raise TypeError(
            "grads must be lazy stacked gradients: take them with lazy=True."
        )
    rows = cast(LazyRows, read_rows(grads, local=True))
    paths = [path for path, _ in bare_leaves(grads, is_leaf=is_leaf)]
    backward, lines, held = rows.backward, {}, {}

    def look() -> None:
        counted = rows.sweep(lambda piece: Reduced(jnp.zeros(())), warn=False)
        terms = scans.explain(backward.terms)
        for path, i, (parts, _) in zip(paths, rows.indices, counted):
            name, (term, whole) = "/".join(names(path)), terms[i]
            param = backward.params[i]
            itemsize = jnp.result_type(param).itemsize
            held[name] = size = term.size * itemsize
            if whole is None:
                held[name] = size / len(parts)
                line = f"early, in {len(parts)} parts of {_in_units(held[name])}"
            else:
                chunks = "chunk_size makes a few rows at a time"
                reason = chunks if backward.in_chunks else whole.reason
                line = f"whole, {_in_units(size)}: {reason}"
            if backward.row:
                held[name] = jnp.size(param) * itemsize
                line += "; but sketches, norms and inner hold one row, of at most "
                line += _in_units(held[name])
            lines[name] = line
        largest = max(held, key=held.__getitem__)
        types = [term for term, _ in terms]
        lines[largest] += _about_activations(backward, types, held[largest])

    jax.eval_shape(look)
    return lines


def _about_activations(backward: Backward, terms: list[Any], rows: float) -> str:
    """Nothing, unless one is over twice `rows`, the most bytes of rows held at once."""
    gradients = terms + list(map(jax.typeof, backward.params))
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


def _in_units(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{size / 1024**power:.{int(power > 1)}f} {unit}"
