"""Ordering vectors that don't change, before training.

A pass balances the differences within pairs, as `pair_grab` does, and so cuts a stretch
of the order into two halves that are alike. The next pass cuts each half with a running
sum of its own, which serves short stretches better than one sum for the whole order.

All arithmetic is on integers. One rounding that differed between two hosts would flip a
sign, and from there on their orders would have nothing in common.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import arguments, prng, progress
from optax_surgery._ordering.balance import signs_in_turn

WINDOW_SIZE = 2**26  # tokens or numbers that are in memory at a time
_FEWEST_PAIRS = 8  # a shorter stretch has too few choices to be worth cutting


class Vectors(Protocol):
    """A window's vectors, and a running sum of them in whatever form suits."""

    def zero_sum(self) -> jax.Array: ...

    def overlap(self, total: jax.Array, pair: jax.Array) -> jax.Array:
        """The sum's inner product with the first of `pair` minus the second."""

    def added(self, total: jax.Array, sign: jax.Array, pair: jax.Array) -> jax.Array:
        """The sum, plus `sign` times that difference."""


def as_table(name: str, rows: Any, if_ragged: str) -> np.ndarray:
    """Without a copy, so that a memory map stays on its disk."""
    if arguments.is_tracing():
        raise TypeError(
            f"{name} can't be ordered under jit. Find the order once, before training."
        )
    if np.ma.is_masked(rows):
        raise TypeError(
            f"{name} is a masked array, whose hidden entries would be read. Give a "
            "plain one, such as its filled(0), and mark any padded tokens with mask=."
        )
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. {if_ragged}") from error


def order_in_windows(
    name: str,
    shape: tuple[int, int],
    read: Callable[[np.ndarray], Vectors],
    key: prng.Key,
    passes: int,
) -> np.ndarray:
    """Shuffles the rows, and orders each window of them. `read` takes rising ids."""
    passes = arguments.integer("passes", passes, minimum=0)
    count, width = shape
    report = progress.reporter(name)
    # Each sign waits for the last, which suits no accelerator.
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.set_mesh(None), jax.default_device(cpu), jax.enable_x64(True):
        # Unlike a Generator, RandomState draws the same in every version of NumPy.
        order = np.random.RandomState(np.asarray(prng.data(key))).permutation(count)
        if not order.size or not width:
            return order
        windows = np.array_split(order, -(-count // max(WINDOW_SIZE // width, 2)))
        for i, window in enumerate(windows):
            ids, places = np.unique(window, return_inverse=True)
            vectors = read(ids)
            for done in range(passes if len(window) > 1 else 0):
                _halve(vectors, places, done)
                report(f"{(i * passes + done + 1) / (len(windows) * passes):.0%}")
            window[:] = ids[places]
            del vectors  # or two windows would be held while the next is read
    return order


def _halve(vectors: Vectors, order: np.ndarray, halvings: int) -> None:
    """A pass, in place. Each pair is split between its stretch's front and back."""
    pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
    most = max(len(pairs) // _FEWEST_PAIRS, 1).bit_length() - 1
    stretches = 2 ** min(halvings, most)
    edges = np.arange(stretches + 1) * len(pairs) // stretches
    starts, ends = (np.repeat(x, np.diff(edges)) for x in (edges[:-1], edges[1:]))
    ranks = np.arange(len(pairs)) - starts

    signs = np.asarray(_signs(vectors, pairs, starts + ranks == ends - 1))
    front, back = np.where(signs[:, None] > 0, pairs, pairs[:, ::-1]).T
    order[2 * starts + ranks], order[2 * ends - 1 - ranks] = front, back


@jax.jit
def _signs(vectors: Vectors, pairs: jax.Array, is_last: jax.Array) -> jax.Array:
    """One loop over all stretches, so that every pass runs the same program."""

    def overlap(total: jax.Array, step: Any) -> jax.Array:
        return vectors.overlap(total, step[0])

    def added(total: jax.Array, sign: jax.Array, step: Any) -> jax.Array:
        pair, ends_stretch = step
        total = vectors.added(total, sign, pair)
        return lax.cond(ends_stretch, jnp.zeros_like, lambda x: x, total)

    return signs_in_turn(overlap, added, vectors.zero_sum(), (pairs, is_last))
