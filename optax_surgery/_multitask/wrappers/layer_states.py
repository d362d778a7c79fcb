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
from jax.tree_util import KeyPath

from optax_surgery._core import buffers, scan_axes
from optax_surgery._core.boxes import is_box, unboxed
from optax_surgery._core.paths import describe, names, refill
from optax_surgery._multitask.method import Init

# The lengths of the raw keys of JAX's generators.
_GENERATORS: dict[tuple[int, ...], str] = {(2,): "threefry2x32", (4,): "rbg"}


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
            state = _fold_in(self.init(param), first)
            return jax.tree.leaves(state, is_leaf=is_box)
        layers = scan_axes.unstack(unboxed(param), self.axis)
        states = jax.tree.map(lambda *x: jnp.stack(x), *map(self.init, layers))
        numbers = first + jnp.arange(self.count, dtype=jnp.int32)
        arrays = jax.tree.leaves(jax.vmap(_fold_in)(states, numbers))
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
        params = (jax.ShapeDtypeStruct(x, "float32") for x in (layer, self.shape))
        one, whole = (jax.tree.leaves(jax.eval_shape(self.init, x)) for x in params)
        places: list[int | None] = []
        for x, y in zip(one, whole, strict=True):
            front = y.shape[: y.ndim - len(self.shape)]
            follows = (x.shape, y.shape) == (front + layer, front + self.shape)
            places.append(len(front) + self.axis if follows else None)
        return places


def _fold_in(state: Any, index: int | jax.Array) -> Any:
    """All states begin with one key. This one's keys are particular to `index`."""

    def fold(keys: jax.Array) -> jax.Array:
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), index)
        return folded.reshape(keys.shape)

    def own(path: KeyPath, x: Any) -> Any:
        if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
            return fold(x)
        if jnp.result_type(x) != "uint32" or jnp.shape(x)[-1:] not in _GENERATORS:
            return x
        if not "".join(names(path)).endswith(("key", "rng")):
            raise TypeError(
                f"per_leaf gives each leaf its own random key, and can't tell whether "
                f"{describe(path)} of the state is one. If it is, keep it under a name "
                'that ends in "key" or "rng". If not, give it another dtype.'
            )
        typed = jax.random.wrap_key_data(x, impl=_GENERATORS[x.shape[-1:]])
        return jax.random.key_data(fold(typed))

    return jax.tree.map_with_path(own, state)
