"""The same tasks' rows from two batches, for methods that multiply one by the other."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import as_factor, normalizer
from optax_surgery._rows.rows import Rows, Vector


@dataclasses.dataclass(frozen=True)
class PairedRows:
    """As much of `Rows` as wrappers need. A row is the mean of the two batches'."""

    first: Rows
    second: Rows

    def __getattr__(self, name: str) -> Any:
        if name not in (
            "count",
            "num_leaves",
            "dtype",
            "live",
            "replicate",
            "fold_gain",
        ):
            raise AttributeError(name)
        return getattr(self.first, name)

    def cross(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`first @ second.T @ weights`, as a vector and a factor, lest it overflow."""
        vector = self.second.combine(weights)
        (norm,) = vector_norms([lax.stop_gradient(vector)], 0)
        unit = normalizer(jnp.where(norm == 0, 1, norm))
        products = self.first.inner([x * as_factor(unit, x.dtype) for x in vector])
        return jnp.where(self.live, products, 0), 1 / unit

    def combine(self, weights: jax.Array) -> Vector:
        halves = (rows.combine(weights / 2) for rows in (self.first, self.second))
        return jax.tree.map(jnp.add, *halves)

    def subset(self, leaves: Sequence[int]) -> Self:
        return type(self)(self.first.subset(leaves), self.second.subset(leaves))

    def stored(self) -> Self:
        return type(self)(self.first.stored(), self.second.stored())
