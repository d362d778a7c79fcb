"""Keeps a postponed backward pass from seeing what changed after the forward pass.

Lazy rows run their backward pass only when an aggregator reads them. By then the step
may have written to a ref (JAX's mutable array) that the loss used. So each ref's value
is saved during the forward pass, and the backward pass runs on a copy that holds it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.chunks import Function
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import inspection
from optax_surgery._jaxpr.replay import replay
from optax_surgery._rows.lazy.weight_range import WeightRange

Saved = Sequence[tuple[Any, jax.Array]]


class Pullback(NamedTuple):
    """The function from the losses' weights to a gradient, in two versions.

    They differ only if a custom backward rule writes to a ref.

    Attributes:
      ordinary: For the update itself. Its writes reach the user's refs, as under
        `jax.grad`, so a step runs it once.
      measuring: For norms and inner products. Its writes go to copies, so it may run
        any number of times.
      weight_range: How small and how large a weight the pass's dtypes can hold.
      saved: The refs that it uses, with their values after the forward pass.
    """

    ordinary: Function
    measuring: Function
    weight_range: WeightRange
    saved: Saved


def keep(pullback: Function, losses: Any) -> Pullback:
    """Saves any refs that `pullback` reads, as it may under `jax.checkpoint`."""
    found = inspection.contents_if_traceable(pullback, losses)
    arrays = jax.tree.leaves((losses, pullback))
    dtypes = {x.dtype for x in arrays if hasattr(x, "dtype")}
    floats = {x for x in dtypes if jnp.issubdtype(x, jnp.inexact)}
    floats |= found.floats if found else set()
    weight_range = WeightRange.of({jnp.dtype("float32"), *floats})
    if not found or not found.outer_refs:
        return Pullback(pullback, pullback, weight_range, ())
    ordinary = replay(pullback, losses, shared=found.written_refs)
    return Pullback(ordinary, replay(pullback, losses), weight_range, _save(found))


def save_refs(fn: Function) -> Saved:
    """Each ref that `fn` uses, with its present value."""
    found = inspection.contents_if_traceable(fn)
    return _save(found) if found else ()


def fixed(fn: Function, saved: Saved, *args: PyTree) -> Function:
    """Traces `fn` now, since refs, the mesh or JAX's options may change later."""
    return replay(fn, *args, saved=saved) if saved or arguments.is_tracing() else fn


def _save(found: inspection.Contents) -> Saved:
    return [(ref, ref[...]) for ref in found.outer_refs]
