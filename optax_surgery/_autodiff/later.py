"""Makes a pass that runs later see what it would have seen at once.

By then the step may have changed a ref that the loss uses, so the pass gets a copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import inspection
from optax_surgery._jaxpr.replay import replay
from optax_surgery._rows.lazy.weight_range import WeightRange

Function = Callable[..., PyTree]
Saved = Sequence[tuple[Any, jax.Array]]


class Pullback(NamedTuple):
    """Only `ordinary` makes a backward rule's writes, so a step makes them once."""

    ordinary: Function
    measuring: Function
    weight_range: WeightRange
    saved: Saved


def keep(pullback: Function, losses: Any) -> Pullback:
    """A pullback reads a ref under `checkpoint`, or in a rule of the user's."""
    found = inspection.contents_if_traceable(pullback, losses)
    arrays = jax.tree.leaves((losses, pullback))
    dtypes = {x.dtype for x in arrays if hasattr(x, "dtype")}
    floats = {x for x in dtypes if jnp.issubdtype(x, jnp.inexact)}
    weight_range = WeightRange.of(
        {jnp.dtype("float32"), *floats, *(found.floats if found else ())}
    )
    if not found or not found.outer_refs:
        return Pullback(pullback, pullback, weight_range, ())
    return Pullback(
        replay(pullback, losses, shared=found.written_refs),
        replay(pullback, losses),
        weight_range,
        _save(found),
    )


def save_refs(fn: Function) -> Saved:
    """Each ref that `fn` uses, with its present value."""
    found = inspection.contents_if_traceable(fn)
    return _save(found) if found else ()


def fixed(fn: Function, saved: Saved, *args: PyTree) -> Function:
    """Traces the user's function now, under the settings that it was called with."""
    return replay(fn, *args, saved=saved) if saved or arguments.is_tracing() else fn


def _save(found: inspection.Contents) -> Saved:
    return [(ref, ref[...]) for ref in found.outer_refs]
