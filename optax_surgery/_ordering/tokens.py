"""An order from each sequence's counts of tokens, and of pairs of them."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import prng
from optax_surgery._ordering.halving import as_table, order_in_windows

# A large table would be most of a short sequence's cost.
_BUCKETS_PER_TOKEN, _BUCKET_RANGE = 2**11, (2**16, 2**20)
# Checking each index would take longer than using it.
_IN_BOUNDS: Any = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def token_order(
    tokens: Any, *, mask: Any = None, key: prng.Key = 0, passes: int = 10
) -> np.ndarray:
    """An order in which every stretch of sequences is close to the whole corpus.

    It is `herding_order` on each sequence's counts of tokens and of neighbouring pairs,
    hashed, and each times its frequency to the power -1/4. Batches that are read in
    this order have less noise in their gradients, from the first epoch on.

    Call it once, before training and outside `jit`. It runs on the CPU, and gives the
    same order on every host. More than 2**26 tokens are dealt at random into windows,
    which are read and ordered one at a time. Long work reports its progress on stderr.

    Args:
      tokens: Ids from 0 to 2**32 - 1, `[sequences, length]`, in an array or a memory
        map.
      mask: Of the same shape, and False or 0 at padding, whose ids aren't read. For
        packed sequences, give the segment ids, counted from 1, so that no pair spans
        two documents.
      key: An int or a JAX key, for the shuffle that it starts from.
      passes: Of balancing. With 0, the result is that shuffle.

    Returns:
      A permutation of the sequences' indices, as a NumPy array.

    Examples:
      >>> tokens = np.repeat([[1, 2, 3], [7, 8, 9]], 32, axis=0)
      >>> order = surgery.token_order(tokens)
      >>> (tokens[order].reshape(4, -1) == 7).sum(axis=1).tolist()
      [8, 8, 8, 8]
    """
    if_ragged = "Pad the sequences to one length, and mark the padding with mask=."
    given, tokens = type(tokens).__name__, as_table("tokens", tokens, if_ragged)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(
            f"tokens must hold integer ids, got {given} of {tokens.dtype}. Give the "
            "tokenizer's ids as one array, or embeddings to herding_order."
        )
    if tokens.ndim != 2 and tokens.size:
        raise ValueError(
            f"tokens must have shape [sequences, length], got {tokens.shape}. Cut it "
            "into the sequences that you train on, with reshape(-1, length)."
        )
    mask = None if mask is None else as_table("mask", mask, if_ragged)
    if mask is not None and mask.shape != tokens.shape:
        raise ValueError(
            f"mask must have the shape of tokens, {tokens.shape}, got {mask.shape}. "
            "Give an entry for each token, such as tokens != pad_id."
        )
    shape = len(tokens), tokens[:1].size
    return order_in_windows(
        "token_order", shape, lambda ids: _read(tokens, mask, ids), key, passes
    )


class _Counts(NamedTuple):
    """A sequence's vector is made when needed, as a bucket for each token and pair.

    The running sum is held times the weights, so an inner product just adds up buckets.
    Bucket 0 is for what is masked, and has no weight.
    """

    tokens: jax.Array
    is_token: jax.Array | None
    is_pair: jax.Array | None
    squared_weights: jax.Array

    def zero_sum(self) -> jax.Array:
        return jnp.zeros_like(self.squared_weights)

    def overlap(self, total: jax.Array, pair: jax.Array) -> jax.Array:
        held = total.at[self.buckets(pair)].get(**_IN_BOUNDS)
        first, second = held.astype("int64").sum(axis=1)
        return first - second

    def added(self, total: jax.Array, sign: jax.Array, pair: jax.Array) -> jax.Array:
        buckets, signs = self.buckets(pair), jnp.stack([sign, -sign])[:, None]
        weights = self.squared_weights.at[buckets].get(**_IN_BOUNDS)
        return total.at[buckets].add(signs * weights, **_IN_BOUNDS)

    def buckets(self, rows: jax.Array) -> jax.Array:
        def taken(table: jax.Array) -> jax.Array:
            # For a gather from so large an array, XLA would wake its other threads.
            return jnp.stack([table[row] for row in rows])

        ids = taken(self.tokens).astype("uint32")
        singles = _scrambled(ids)
        hashes = jnp.hstack([singles, _scrambled(singles[:, :-1] + ids[:, 1:])])
        buckets = (1 + hashes % (len(self.squared_weights) - 1)).astype("int32")
        if self.is_token is None or self.is_pair is None:
            return buckets
        live = jnp.hstack([taken(self.is_token), taken(self.is_pair)])
        return jnp.where(live, buckets, 0)

    @jax.jit
    def totals(self) -> jax.Array:
        def add(row: jax.Array, counts: jax.Array) -> jax.Array:
            return counts.at[self.buckets(jnp.reshape(row, 1))].add(1, **_IN_BOUNDS)

        return lax.fori_loop(0, len(self.tokens), add, self.zero_sum())


def _scrambled(x: jax.Array) -> jax.Array:
    """A hash that sends neighbouring ids far apart, and doesn't send 0 to 0."""
    for _ in range(2):
        x = (x + 1) * np.uint32(0x9E3779B1)  # 2**32 over the golden ratio
        x ^= x >> 15
    return x


def _read(tokens: np.ndarray, mask: np.ndarray | None, ids: np.ndarray) -> _Counts:
    rows, is_token, is_pair = tokens[ids], None, None
    if mask is not None:
        segments = mask[ids]
        _check_mask(segments, ids)
        is_token = segments != 0
        is_pair = is_token[:, 1:] & (segments[:, 1:] == segments[:, :-1])
        rows *= is_token
    _check_range(rows, ids)

    narrow = rows.astype(np.min_scalar_type(rows.max()), copy=False)
    blank = np.zeros(np.clip(_BUCKETS_PER_TOKEN * rows.shape[1], *_BUCKET_RANGE), "i4")
    counts = jax.device_put(_Counts(narrow, is_token, is_pair, jnp.asarray(blank)))
    totals = np.asarray(counts.totals())
    # No bucket of the sum can then pass 2**15 * sqrt(2**27), which fits int32.
    squared_weights = np.rint(2**15 / np.sqrt(np.maximum(totals, 1))).astype("int32")
    squared_weights[0] = 0
    return counts._replace(squared_weights=jax.device_put(squared_weights))


def _check_mask(segments: np.ndarray, ids: np.ndarray) -> None:
    if not np.can_cast(segments.dtype, float, "same_kind"):
        raise TypeError(f"mask must hold bools or segment ids, got {segments.dtype}.")
    is_valid = segments >= 0
    if segments.dtype.kind not in "biu":
        is_valid &= np.isfinite(segments) & (segments == np.floor(segments))
    if not is_valid.all():
        row, place = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise ValueError(
            f"mask must hold bools, or segment ids with 0 at padding, but sequence "
            f"{ids[row]} has {segments[row, place]}. For weights, give weights > 0."
        )
    # Padding on the left comes with no segment ids, and seldom fills a sequence.
    is_odd = segments[:, 0] == 0 if segments.max() > 1 else ~segments.any(axis=1)
    if is_odd.mean() > 0.5:
        warnings.warn(
            "mask is 0 in most sequences' first document, whose tokens are then left "
            "out as padding. Count segment ids from 1, and give True for real tokens.",
            stacklevel=6,
        )


def _check_range(rows: np.ndarray, ids: np.ndarray) -> None:
    for at in (rows.argmin(), rows.argmax()):
        if not 0 <= (token := int(rows.flat[at])) < 2**32:
            raise ValueError(
                f"tokens must lie in [0, 2**32), but sequence "
                f"{ids[at // rows.shape[1]]} has {token}. Mark any padding with mask=, "
                "and check that a memory map has the file's dtype."
            )
