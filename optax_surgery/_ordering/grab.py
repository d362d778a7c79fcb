"""GraB: gradient balancing against the last epoch's mean."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_surgery._core import buffers, prng
from optax_surgery._core.numerics import divide
from optax_surgery._core.paths import PyTree, refill
from optax_surgery._ordering import lift
from optax_surgery._ordering.balance import balance
from optax_surgery._ordering.state import OrderingState, as_marks, record
from optax_surgery._rows.stored import StoredRows


class GraBMemory(NamedTuple):
    signed_sum: PyTree
    last_mean: PyTree
    gradient_sum: PyTree
    num_summed: jax.Array

    def next_epoch(self) -> "GraBMemory":
        def mean(total: jax.Array, last: jax.Array) -> jax.Array:
            return divide(total, self.num_summed.astype(total.dtype), otherwise=last)

        last_mean = jax.tree.map(mean, self.gradient_sum, self.last_mean)
        return buffers.zeros_like(self)._replace(last_mean=last_mean)


def grab(
    num_examples: int,
    *,
    key: prng.Key = 0,
    initial_order: Any = None,
    sketch_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """GraB: returns the batch's mean, and finds a better order for the next epoch.

    Each gradient is centred on the last epoch's mean, and given the sign that keeps the
    running signed sum short. Examples signed +1 fill the next order from the front, and
    the others from the back. Feed it per-example gradients in `example_order`, in
    batches of any size, and call `next_epoch` between epochs. The state holds three
    arrays the size of the parameters.

    Args:
      num_examples: The number of examples in an epoch.
      key: An int or a JAX key, for the first order.
      initial_order: The first order, in place of a random one.
      sketch_size: Balance `sketch`es of this size, such as 4096, and not the gradients.
        The state is then small, and lazy rows are never made dense.

    Returns:
      A transformation from a row for each example to the batch's mean gradient.

    Examples:
      >>> tx = surgery.grab(4, initial_order=[0, 1, 2, 3])
      >>> _, state = tx.update(jnp.array([1.0, 1.0, -1.0, -1.0]), tx.init(0.0))
      >>> surgery.example_order(surgery.next_epoch(state)).tolist()
      [0, 2, 3, 1]

    References:
      Lu, Guo and De Sa, GraB: Finding Provably Better Data Permutations than Random
      Reshuffling, 2022. https://arxiv.org/abs/2205.10733
    """

    def init_memory(params: PyTree) -> GraBMemory:
        sums = (buffers.zero_sums(params) for _ in range(3))
        return GraBMemory(*sums, jnp.zeros((), jnp.int32))  # type: ignore[call-arg]

    shape = (lift.example_count(num_examples),)
    return lift.ordering(shape, key, initial_order, init_memory, _step, sketch_size)


@lift.on_stored_rows
def _step(rows: StoredRows, state: OrderingState) -> Any:
    memory, whole = state.memory, rows.colocated()
    last_mean = whole.shard(jax.tree.leaves(memory.last_mean))
    sums = jax.tree.leaves(memory.signed_sum)
    signs, signed_sum = balance(
        whole, lambda at: whole.take(at).minus_vector(last_mean), rows.live, sums
    )

    # One pass serves both the update and the epoch's sum. A power of two is exact.
    shrink = 2.0 ** -rows.count.bit_length()
    weights = jnp.full(rows.count, shrink, rows.dtype)
    batch_sum, finite = rows.combine(weights), signs != 0
    ways = lambda: batch_sum, lambda: rows.masked(finite).combine(weights)
    finite_sum = lax.cond(jnp.all(finite == rows.live), *ways)
    total = jax.tree.leaves(memory.gradient_sum)
    total = buffers.add(total, [x / shrink for x in finite_sum])
    memory = GraBMemory(
        refill(memory.signed_sum, signed_sum),
        memory.last_mean,
        refill(memory.gradient_sum, total),
        memory.num_summed + finite.sum(dtype=jnp.int32),
    )
    indices, counts = lift.live_first(rows)
    stretch = divide(1, shrink * counts[0].astype(rows.dtype))
    mean = [x * stretch for x in batch_sum]
    return mean, record(state, as_marks(signs[indices]), counts, memory)
