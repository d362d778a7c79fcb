"""The object that every task sampler is."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import arguments, prng
from optax_surgery._sampling import mixtures
from optax_surgery._sampling.apportion import Block, apportion
from optax_surgery._sampling.cursors import Cursor
from optax_surgery._sampling.fine_draws import refine
from optax_surgery._sampling.mixtures import STEPS_AT_ONCE, Mixture
from optax_surgery._sampling.selection import Selection
from optax_surgery._sampling.sizes import Sizes, read_lengths

StepNumber = int | jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class TaskSampler:
    """Each task's probability at each step, and ways to follow them. It has no state.

    Attributes:
      names: The task at each index: a dict's keys in JAX's order, or else 0, 1, ...
    """

    names: tuple[Hashable, ...]
    _mixture: Mixture = dataclasses.field(repr=False)

    def __call__(self, step: StepNumber) -> jax.Array:
        """The probability of each task at `step`, which may be traced."""
        return self._mixture.at(_as_step(step))

    def cumulative(self, step: StepNumber) -> jax.Array:
        """The running sum of the probabilities, which ends at exactly 1."""
        chances = self(step)
        # A parallel sum may round a task with no chance up into having one.
        sums = lax.cummax(jnp.where(chances > 0, jnp.cumsum(chances), 0))
        return jnp.where(sums == sums[-1], 1, jnp.minimum(sums, 1))

    def sample(
        self, key: prng.Key, step: StepNumber, shape: int | Sequence[int] = ()
    ) -> jax.Array:
        """Independent task indices, such as one for each example of a batch.

        `step` is folded into `key`, so hosts and restarts agree.
        """
        lengths = shape if isinstance(shape, Sequence) else [shape]
        shape = tuple(arguments.integer("shape", x, minimum=0) for x in lengths)
        folded = _fold_in(prng.typed(prng.data(key)), _as_step(step))
        draws = jax.random.uniform(folded, shape, jnp.float32)
        sums = jnp.expand_dims(self.cumulative(step), range(len(shape)))
        tasks = jnp.sum(sums <= draws[..., None], axis=-1, dtype=jnp.int32)
        return refine(tasks, self(step), draws, folded)

    def schedule(self, num_steps: int) -> jax.Array:
        """A task index for each step, chosen deterministically, on the host.

        At every step, each task's count so far is within 1 of its expectation.
        """
        count = arguments.integer("num_steps", num_steps, minimum=0)
        with jax.ensure_compile_time_eval():
            return jnp.asarray(apportion(self._blocks(count), count), jnp.int32)

    def selection(
        self,
        num_steps: int,
        batch_size: int,
        *,
        after: Mapping[str, Any] | None = None,
        lengths: Sizes | None = None,
    ) -> Selection:
        """The task of every example in a run, and its index within that task.

        It is deterministic, and worked out on the host. A task's indices run 0, 1,
        2, ..., and no batch depends on the probabilities at later steps. Grain's
        `MapDataset.select_from_datasets` takes it.

        A task gets no example at a step where its probability is 0. Each host's equal
        share of a batch has each task's count to within a few. A worker that reads
        every k-th example sees the right mixture over the run, unless k doesn't divide
        `batch_size` and is near it or larger: it may then favour or miss a rare task.
        The limits are 10 million steps, 4,096 tasks, a billion steps times tasks, and
        batches of 2**20.

        Args:
          num_steps: How many batches it has.
          batch_size: The examples in each, over all hosts.
          after: Another selection's `cursor`, to go on from, whatever its tasks,
            weights and batch size. This sampler's steps then count on from there.
          lengths: Each task's mean number of tokens in an example. The probabilities
            are then shares of the tokens, and not of the examples.

        Examples:
          >>> first = surgery.uniform_sampler({"a": 1, "b": 1}).selection(9, 8)
          >>> sampler = surgery.proportional_sampler({"b": 3, "c": 1})
          >>> sorted(sampler.selection(1, 4, after=first.cursor(5)))
          [(0, 20), (0, 21), (0, 22), (1, 0)]
        """
        count = arguments.integer("num_steps", num_steps)
        size = arguments.integer("batch_size", batch_size)
        start = Cursor.start(self.names, after)
        tasks, product = len(self.names), "num_steps times the number of tasks"
        for name, value, limit, remedy in (
            ("num_steps", count, 10**7, "Use a selection for each part of the run"),
            ("batch_size", size, 2**20, "Count sequences, and not tokens"),
            ("The number of tasks", tasks, 4096, "Group the tasks"),
            (product, count * tasks, 10**9, "Group the tasks, or use sample"),
            ("The run's last step", start.step + count, 2**31 - 1, "Use sample"),
        ):
            if value > limit:
                raise ValueError(
                    f"{name} must be at most {limit:,}, got {value:,}. {remedy}."
                )
        with jax.ensure_compile_time_eval():
            table = self._mixture.table(start.step, start.step + count)
        if lengths is not None:
            tokens = read_lengths(lengths, self.names)
            table = functools.partial(mixtures.by_example, table, tokens)
        return Selection(self.names, table, start, count, size)

    def _blocks(self, num_steps: int) -> Iterator[Block]:
        """The sums round alike, however many steps a table has."""
        table, totals = self._mixture.table(0, num_steps), np.zeros(len(self.names))
        for start in range(0, num_steps, STEPS_AT_ONCE):
            steps = range(start, min(start + STEPS_AT_ONCE, num_steps))
            sums = np.zeros((1, len(totals)))
            for chances in mixtures.in_parts(table, steps, len(totals)):
                sums = np.cumsum(np.vstack([sums[-1], chances]), axis=0)[1:]
                yield chances, totals + sums
            totals = totals + sums[-1]


def _as_step(step: StepNumber) -> Any:
    """An array or, for a step on the host that JAX's integers can't hold, a float."""
    on_host = isinstance(step, int | np.generic | np.ndarray)
    array = np.asarray(step) if on_host else jnp.asarray(step)
    if array.ndim or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"step must be one integer, got {step!r}. For many, use jax.vmap."
        )
    if on_host and step < 0:
        raise ValueError(f"step must be at least 0, got {step}.")
    fits = not on_host or step <= jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    return jnp.asarray(step) if fits else float(step)


def _fold_in(key: jax.Array, step: Any) -> jax.Array:
    """`jax.random.fold_in` alone would repeat itself after 2**32 steps."""
    if isinstance(step, float):
        high, step = map(np.uint32, divmod(int(step), 2**32))
    elif step.dtype.itemsize == 8:
        high = step >> 32
    else:
        return jax.random.fold_in(key, step)
    key = jax.random.fold_in(key, step)
    return jnp.where(high > 0, jax.random.fold_in(key, high), key)
