"""What one `update` was given, and the weights that turn it into an update."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_surgery._core.paths import PyTree, Vector, refill
from optax_surgery._core.tasks import TaskSet
from optax_surgery._rows.named import labelled
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.trees import row_like

ExtraArgs = dict[str, Any]


class Weights(NamedTuple):
    """The update is `scale` times the weighted sum of the rows.

    Attributes:
      value: A weight for each row.
      scale: For methods whose weights would overflow where their update doesn't.
      kept: The rows to sum, for methods that leave out some that count.
    """

    value: jax.Array
    scale: jax.Array | None = None
    kept: jax.Array | None = None

    def apply(self, rows: Rows) -> Vector:
        rows = rows if self.kept is None else rows.masked(self.kept)
        return rows.combine(self.value, self.scale)


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `update` but the state, read and checked.

    Attributes:
      rows: The stacked gradients.
      other_rows: Those of `other_grads`, from a second batch, or None.
      structure: That of the gradients' tree.
      params: As given, so perhaps None.
      extra_args: As given, in the order of `tasks`.
      tasks: Those of the rows.
      counts: The number of examples behind each row, or None.
    """

    rows: Rows
    other_rows: Rows | None
    structure: Any
    params: PyTree
    extra_args: ExtraArgs
    tasks: TaskSet
    counts: jax.Array | None

    @property
    def live(self) -> jax.Array:
        return self.rows.live

    def as_tree(self, rows: Rows) -> PyTree:
        grads = self.structure.unflatten(rows.for_user())
        return labelled(grads, self.tasks, self.counts)

    def like_params(self) -> PyTree:
        return row_like(self.as_tree(self.rows)) if self.params is None else self.params

    def combine(self, weights: Weights) -> Vector:
        """With a second batch, each row is the mean of the two."""
        if self.other_rows is None:
            return weights.apply(self.rows)
        half = weights._replace(value=weights.value / 2)
        return list(map(jnp.add, half.apply(self.rows), half.apply(self.other_rows)))

    def subset(self, flags: Sequence[bool]) -> Self:
        """With None in place of the leaves that aren't flagged."""
        leaves = [i for i, flag in enumerate(flags) if flag]
        return dataclasses.replace(
            self,
            rows=self.rows.subset(leaves),
            other_rows=self.other_rows and self.other_rows.subset(leaves),
            structure=jax.tree.structure(only(flags, self.structure.unflatten(flags))),
            params=only(flags, self.params),
        )


def only(flags: Sequence[bool], tree: PyTree) -> PyTree:
    pairs = zip(jax.tree.leaves(tree), flags)
    return refill(tree, [x if flag else None for x, flag in pairs])
