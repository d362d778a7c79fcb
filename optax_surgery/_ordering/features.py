"""An order from any vectors that stand in for the examples' gradients."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_surgery._core import prng
from optax_surgery._ordering.halving import as_table, order_in_windows


def herding_order(features: Any, *, key: prng.Key = 0, passes: int = 10) -> np.ndarray:
    """An order in which every stretch of examples has about the mean of all features.

    Call it once, before training and outside `jit`. It runs on the CPU, and gives the
    same order on every host. More than 2**26 numbers are dealt at random into windows,
    which are read and ordered one at a time. Long work reports its progress on stderr.

    Args:
      features: A row of real numbers for each example, such as an embedding or a
        one-hot label, in an array or a memory map. Closeness is Euclidean, so a column
        counts for more if its spread is larger. Each is rounded to about a millionth
        of the widest column's range.
      key: An int or a JAX key, for the shuffle that it starts from.
      passes: Of balancing. With 0, the result is that shuffle.

    Returns:
      A permutation of the examples' indices, as a NumPy array.

    Examples:
      >>> labels = np.repeat([0, 1], 32)
      >>> order = surgery.herding_order(np.eye(2)[labels])
      >>> labels[order].reshape(4, 16).sum(axis=1).tolist()
      [8, 8, 8, 8]

    References:
      Lu, Guo and De Sa, GraB: Finding Provably Better Data Permutations than Random
      Reshuffling, 2022. https://arxiv.org/abs/2205.10733
    """
    if_ragged = "Give each example one vector, such as its tokens' mean embedding."
    table = as_table("features", features, if_ragged)
    if not np.can_cast(table.dtype, float, "same_kind"):
        raise TypeError(
            f"features must be an array of real numbers, got {table.dtype}. Give one "
            "array with a row for each example, and a label as a one-hot row."
        )
    if table.ndim < 2 and table.size:
        raise ValueError(
            f"features must have shape [examples, size], got {table.shape}. Give class "
            "labels as one-hot rows, and one number for each as features[:, None]."
        )
    shape = len(table), math.prod(table.shape[1:])
    return order_in_windows(
        "herding_order", shape, lambda ids: _read(table, ids), key, passes
    )


class _Rounded(NamedTuple):
    rows: jax.Array

    def zero_sum(self) -> jax.Array:
        return jnp.zeros(self.rows.shape[1], "int64")

    def overlap(self, total: jax.Array, pair: jax.Array) -> jax.Array:
        return jnp.sum(total * self._difference(pair))

    def added(self, total: jax.Array, sign: jax.Array, pair: jax.Array) -> jax.Array:
        return total + sign * self._difference(pair)

    def _difference(self, pair: jax.Array) -> jax.Array:
        return (self.rows[pair[0]] - self.rows[pair[1]]).astype("int64")


def _read(table: np.ndarray, ids: np.ndarray) -> _Rounded:
    rows = table[ids].reshape(len(ids), -1).astype(float, copy=False)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        raise ValueError(
            f"features must be finite, but row {ids[is_finite.argmin()]} holds a NaN "
            "or an infinity. Mend such rows, or leave them out."
        )
    # Only differences matter, so a large offset needn't use up the digits.
    lowest, highest = rows.min(axis=0) / 2, rows.max(axis=0) / 2
    rows -= lowest + highest
    # Greedy signs keep |s|^2 under the sum of all |c|^2, so this keeps s . c in int64.
    bits = (60 - rows.shape[1].bit_length() - len(rows).bit_length() // 2) // 2
    np.ldexp(rows, bits - math.frexp((highest - lowest).max())[1], out=rows)
    return _Rounded(jax.device_put(np.rint(rows, out=rows).astype("int32")))
