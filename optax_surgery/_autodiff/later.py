"""Makes a lazy pass give the result that it would have given straight away.

A loss may use a ref, JAX's mutable array, which the step may change before it reads the
rows. So the ref's value is saved now, and the pass runs on a copy.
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
    """Two forms of one pullback, which differ only if a backward rule writes a ref.

    Attributes:
      ordinary: For the weighted sum. It writes the user's refs, so once in a step.
      measuring: For the rows. It writes copies, so it may run any number of times.
      weight_range: The weights that the dtypes in the pass can hold.
      saved: The refs that it uses, with their values after the forward pass.
    """

    ordinary: Function
    measuring: Function
    weight_range: WeightRange
    saved: Saved


def keep(pullback: Function, losses: Any) -> Pullback:
    """Saves the refs that `pullback` reads, as under `checkpoint` or `custom_vjp`."""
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
    """Traces `fn` now: the refs, the mesh or JAX's options may differ by its call."""
    return replay(fn, *args, saved=saved) if saved or arguments.is_tracing() else fn


def _save(found: inspection.Contents) -> Saved:
    return [(ref, ref[...]) for ref in found.outer_refs]
