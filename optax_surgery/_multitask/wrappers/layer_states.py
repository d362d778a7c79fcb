"""One state for all of a leaf's layers, from an aggregator that sees one at a time.

What is shaped like the parameter has its layers where the parameter does, and so keeps
its box and its sharding. Everything else has them along a new axis 0.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import buffers, scan_axes
from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.paths import refill
from optax_surgery._multitask.method import Init
from optax_surgery._multitask.wrappers import leaf_keys


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of a parameter of this `shape`: just one if `axis` is None.

    `init` makes the state of one layer.
    """

    init: Init
    shape: tuple[int, ...]
    axis: int | None

    @property
    def count(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    def start(self, param: Any, first: int) -> list[Any]:
        """The state's arrays and boxes. The layers' keys are numbered from `first`."""
        if self.axis is None:
            state = leaf_keys.fold_in(self.init(param), first)
            return jax.tree.leaves(state, is_leaf=is_box)
        layers = scan_axes.unstack(unboxed(param), self.axis)
        states = jax.tree.map(lambda *x: jnp.stack(x), *map(self.init, layers))
        numbers = first + jnp.arange(self.count, dtype=jnp.int32)
        arrays = jax.tree.leaves(jax.vmap(leaf_keys.fold_in)(states, numbers))
        whole = jax.tree.leaves(self.init(param), is_leaf=is_box)
        return [x if i is None else y for x, y, i in zip(arrays, whole, self._places)]

    def check(self, state: Any) -> None:
        if self.axis is not None:
            for x, axis in zip(jax.tree.leaves(state), self._state_axes):
                scan_axes.check_state((self.count,), jnp.shape(x)[axis : axis + 1])

    def unstack(self, state: Any) -> list[Any]:
        if self.axis is None:
            return [state]
        arrays = jax.tree.leaves(state)
        columns = list(map(scan_axes.unstack, arrays, self._state_axes))
        return [refill(state, [x[i] for x in columns]) for i in range(self.count)]

    def stack(self, states: Sequence[Any], like: Any) -> Any:
        if self.axis is None:
            return states[0]
        columns = zip(*map(jax.tree.leaves, states))
        arrays = list(map(jnp.stack, columns, self._state_axes))
        return buffers.place_like(refill(like, arrays), like)

    @property
    def _state_axes(self) -> list[int]:
        return [axis or 0 for axis in self._places]

    @functools.cached_property
    def _places(self) -> list[int | None]:
        """The axis of layers in each array that is shaped like the parameter."""
        assert self.axis is not None
        layer = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        one, whole = (
            jax.tree.leaves(
                jax.eval_shape(self.init, jax.ShapeDtypeStruct(x, "float32"))
            )
            for x in (layer, self.shape)
        )
        places: list[int | None] = []
        for x, y in zip(one, whole, strict=True):
            front = y.shape[: y.ndim - len(self.shape)]
            follows = (x.shape, y.shape) == (front + layer, front + self.shape)
            places.append(len(front) + self.axis if follows else None)
        return places
