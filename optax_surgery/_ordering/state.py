"""What all orderings share: this epoch's order and a mark at each position."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import arguments, prng

# A mark is where the example goes in the next order. FRONT and BACK are its sign.
UNSEEN, FRONT, BACK, MIDDLE = 0, 1, -1, 2


class OrderingState(NamedTuple):
    """The state of `grab`, `pair_grab`, `cd_grab` and `reshuffle`.

    Attributes:
      order: The example ids, `[n]` or `[workers, n / workers]`.
      marks: An int8 for each position in `order`.
      position: How many examples this epoch has been fed.
      overrun: Whether any epoch was fed more examples than it has.
      memory: The method's own state, which has a `next_epoch()`. In all but
        `reshuffle` it has a `signed_sum`, like the parameters or their sketch.
    """

    order: jax.Array
    marks: jax.Array
    position: jax.Array
    overrun: jax.Array
    memory: Any


def check_order(name: str, order: Any, shape: tuple[int, ...]) -> Any:
    """Checks that each worker's part of `order` permutes its own examples."""
    size = int(np.prod(shape))
    array = order if arguments.is_traced(order) else np.array(order)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}.")
    if array.shape not in (shape, (size,)):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    array = array.reshape(shape)
    is_known = isinstance(array, np.ndarray)
    if is_known and (np.sort(array).ravel() != np.arange(size)).any():
        owners = f", {shape[-1]} in turn to each worker" if len(shape) > 1 else ""
        raise ValueError(f"{name} must hold each of 0 to {size - 1} once{owners}.")
    return array


def shuffled(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    ids = jnp.arange(np.prod(shape), dtype=jnp.int32).reshape(shape)
    return jax.random.permutation(key, ids, axis=-1, independent=True)


def start(
    shape: tuple[int, ...], key: prng.Key, initial_order: Any, memory: Any
) -> OrderingState:
    if initial_order is None:
        order = shuffled(prng.advance(prng.data(key))[1], shape)
    else:
        order = jnp.array(initial_order, jnp.int32)
    marks = jnp.full(shape, UNSEEN, jnp.int8)
    position, overrun = jnp.zeros((), "int32"), jnp.zeros((), bool)
    return OrderingState(order, marks, position, overrun, memory)


def as_marks(signs: jax.Array) -> jax.Array:
    return jnp.where(signs == 0, MIDDLE, signs).astype(jnp.int8)


def record(
    state: OrderingState, marks: jax.Array, counts: jax.Array, memory: Any
) -> OrderingState:
    """Appends the first `counts[w]` of `marks[w]` to the epoch of each worker w."""
    table = jnp.atleast_2d(state.marks)
    workers, length = table.shape
    starts = state.position[None] if workers == 1 else jax.vmap(_count_seen)(table)
    offsets = jnp.arange(marks.shape[1])[None, :]
    places = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, length)
    table = table.at[jnp.arange(workers)[:, None], places].set(marks, mode="drop")
    position = state.position + counts.sum(dtype=jnp.int32)
    overrun = state.overrun | jnp.any(starts + counts > length)
    marks = table.reshape(state.marks.shape)
    return OrderingState(state.order, marks, position, overrun, memory)


@jax.jit
def sorted_by_marks(order: jax.Array, marks: jax.Array) -> jax.Array:
    """The front in order, then the examples with no sign, then the back reversed."""
    if order.ndim == 2:
        return jax.vmap(sorted_by_marks)(order, marks)
    front, back = marks == FRONT, marks == BACK
    middle = ~front & ~back
    ranks = (jnp.cumsum(x, dtype=jnp.int32) - 1 for x in (front, middle, back))
    in_front, in_middle, in_back = ranks
    # With no back, examples that were never reached would stay last for ever.
    stuck = ~back.any() & (marks[-1] == UNSEEN)
    cut = jnp.where(stuck, front.sum() // 2, front.sum())
    in_front += jnp.where(in_front >= cut, middle.sum(), 0).astype(jnp.int32)
    from_end = len(order) - 1 - in_back
    places = jnp.select([front, back], [in_front, from_end], cut + in_middle)
    return jnp.zeros_like(order).at[places].set(order, unique_indices=True)


def _count_seen(marks: jax.Array) -> jax.Array:
    """Bisects for the first unseen position, so that a step doesn't read them all."""

    def narrow(bit: jax.Array, count: jax.Array) -> jax.Array:
        more = count + jnp.asarray(1 << (bits - 1 - bit), jnp.int32)
        are_seen = (more <= len(marks)) & (marks[more - 1] != UNSEEN)
        return jnp.where(are_seen, more, count)

    bits = len(marks).bit_length()
    return lax.fori_loop(0, bits, narrow, jnp.zeros((), jnp.int32))
