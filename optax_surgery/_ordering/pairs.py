"""Balancing the differences within pairs of examples, which needs no mean."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import arguments, buffers, prng
from optax_surgery._core.paths import PyTree, Vector, refill
from optax_surgery._ordering import lift
from optax_surgery._ordering.balance import balance
from optax_surgery._ordering.lift import ordering
from optax_surgery._ordering.state import OrderingState, as_marks, record
from optax_surgery._rows.colocated import Colocated
from optax_surgery._rows.stored import StoredRows


class PairMemory(NamedTuple):
    """`unpaired` is the gradient that waits for its partner in the next batch."""

    signed_sum: PyTree
    unpaired: PyTree
    unpaired_is_finite: jax.Array

    def next_epoch(self) -> "PairMemory":
        return buffers.zeros_like(self)


class CoordinatedMemory(NamedTuple):
    signed_sum: PyTree

    def next_epoch(self) -> "CoordinatedMemory":
        return buffers.zeros_like(self)


def pair_grab(
    num_examples: int,
    *,
    key: prng.Key = 0,
    initial_order: Any = None,
    sketch_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """PairBalance: like `grab`, but balances the difference of each consecutive pair.

    One of each pair goes to the front of the next order, and the other to the back. A
    pair may straddle two batches. It needs no stale mean, so it helps from the first
    epoch, and costs less. The state holds two arrays the size of the parameters.

    Args:
      num_examples: The number of examples in an epoch.
      key: An int or a JAX key, for the first order.
      initial_order: The first order, in place of a random one.
      sketch_size: As for `grab`.

    Returns:
      A transformation from a row for each example to the batch's mean gradient.

    References:
      Cooper et al., Coordinating Distributed Example Orders for Provably Accelerated
      Training, 2023. https://arxiv.org/abs/2302.00845
    """

    def init_memory(params: PyTree) -> PairMemory:
        zeros = buffers.zero_sums
        return PairMemory(zeros(params), zeros(params), jnp.zeros((), bool))

    shape = (lift.example_count(num_examples),)
    return ordering(shape, key, initial_order, init_memory, _pair_step, sketch_size)


def cd_grab(
    num_examples: int,
    num_workers: int,
    *,
    key: prng.Key = 0,
    initial_order: Any = None,
    sketch_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """CD-GraB: `pair_grab` where examples stay with their worker.

    Worker w owns the w-th of `num_workers` equal ranges of example ids, and supplies
    the w-th block of every batch. All workers' pairs are balanced against one running
    sum: each worker's first pair, then each one's second, and so on. Pairs don't
    straddle batches, so the state holds one array the size of the parameters.

    Args:
      num_examples: The number of examples over all workers. It and the batch size must
        be divisible by `2 * num_workers`.
      num_workers: The number of data shards, which needn't be that of devices.
      key: An int or a JAX key, for the first order.
      initial_order: The first order, `[num_workers, num_examples / num_workers]`.
      sketch_size: As for `grab`.

    Returns:
      A transformation from a row for each example to the batch's mean gradient.

    References:
      Cooper et al., Coordinating Distributed Example Orders for Provably Accelerated
      Training, 2023. https://arxiv.org/abs/2302.00845
    """
    count = lift.example_count(num_examples)
    workers = arguments.integer("num_workers", num_workers)
    check_divisible("num_examples", count, workers)

    def init_memory(params: PyTree) -> CoordinatedMemory:
        return CoordinatedMemory(buffers.zero_sums(params))

    shape = (workers, count // workers)
    return ordering(
        shape, key, initial_order, init_memory, _coordinated_step, sketch_size
    )


@lift.on_stored_rows
def _coordinated_step(rows: StoredRows, state: OrderingState) -> Any:
    workers = len(state.order)
    check_divisible("The batch size", rows.count, workers)
    indices, counts = lift.live_first(rows, workers)
    total = jax.tree.leaves(state.memory.signed_sum)
    signs, total = _balance_pairs(rows.colocated(), indices, counts, total)
    memory = CoordinatedMemory(refill(state.memory.signed_sum, total))
    return rows.mean(), record(state, as_marks(signs), counts, memory)


def check_divisible(name: str, value: int, workers: int) -> None:
    if value % (2 * workers):
        raise ValueError(
            f"{name} must be divisible by 2 * num_workers = {2 * workers} for cd_grab, "
            f"got {value}. Round it to a multiple of that."
        )


def _balance_pairs(
    rows: Colocated, indices: jax.Array, counts: jax.Array, total: Vector
) -> tuple[jax.Array, Vector]:
    """Signs for `indices`, `[workers, rows]`, whose first `counts` pair up in turn."""
    workers, pairs = len(indices), indices.shape[1] // 2
    signs = jnp.zeros(indices.shape, jnp.int8)
    if not pairs:
        return signs, total
    first, second = (indices[:, i : 2 * pairs : 2].T.reshape(-1) for i in range(2))
    live = (jnp.arange(pairs)[:, None] < counts[None, :] // 2).reshape(-1)
    chosen, total = balance(
        rows, lambda at: rows.take(first[at]).minus(rows.take(second[at])), live, total
    )
    chosen = chosen.reshape(pairs, workers).T
    both = jnp.stack([chosen, -chosen], axis=2).reshape(workers, -1)
    return signs.at[:, : 2 * pairs].set(both), total


@lift.on_stored_rows
def _pair_step(rows: StoredRows, state: OrderingState) -> Any:
    memory, whole = state.memory, rows.colocated()
    total, unpaired = map(jax.tree.leaves, (memory.signed_sum, memory.unpaired))
    (indices,), (count,) = lift.live_first(rows)

    # The first row completes a pair that the last batch began.
    completes = (state.position % 2 == 1) & (count > 0)

    def complete(total: Vector) -> tuple[jax.Array, Vector]:
        def difference(at: jax.Array) -> Colocated:
            row = whole.take(indices[:1])
            return row.minus_vector(whole.shard(unpaired)).scaled(jnp.full(1, -1.0))

        return balance(whole, difference, memory.unpaired_is_finite[None], total)

    (sign,), total = lax.cond(
        completes, complete, lambda total: (jnp.zeros(1, jnp.int8), total), total
    )
    last = jnp.where(completes, state.position - 1, len(state.marks))
    state = state._replace(marks=state.marks.at[last].set(as_marks(sign), mode="drop"))

    used = completes.astype(jnp.int32)
    rest = jnp.roll(indices, -used)[None]
    signs, total = _balance_pairs(whole, rest, (count - used)[None], total)
    signs = jnp.where(completes, jnp.roll(signs, 1).at[0, 0].set(-sign), signs)

    def hold(_: Any) -> tuple[Vector, jax.Array]:
        row = whole.take(indices[count - 1][None])
        finite = jnp.isfinite(row.peaks())[0]
        held = buffers.cast_like(row.unshard(row.combine(jnp.ones(1), None)), unpaired)
        # With a `where`, XLA would work out `finite` again for every leaf.
        return lax.cond(finite, lambda x: x, buffers.zeros_like, held), finite

    is_odd, before = (count - used) % 2 == 1, (unpaired, memory.unpaired_is_finite)
    unpaired, is_finite = lax.cond(is_odd, hold, lambda x: x, before)
    sums = refill(memory.signed_sum, total), refill(memory.unpaired, unpaired)
    memory = PairMemory(*sums, is_finite)
    return rows.mean(), record(state, as_marks(signs), count[None], memory)
