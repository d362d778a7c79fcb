"""The same tasks' rows from two batches, for methods that multiply one by the other."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.norms import vector_norms
from optax_surgery._core.numerics import as_multiplier, inverse_scale
from optax_surgery._core.paths import Vector
from optax_surgery._core.scaling import Scaled
from optax_surgery._rows.rows import Rows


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
            "fold_scale",
        ):
            raise AttributeError(name)
        return getattr(self.first, name)

    def cross(self, weights: jax.Array) -> Scaled:
        """`first @ second.T @ weights`."""
        vector = self.second.combine(weights)
        (norm,) = vector_norms([lax.stop_gradient(vector)], 0)
        multiplier = inverse_scale(jnp.where(norm == 0, 1, norm))
        products = self.first.inner(
            [x * as_multiplier(multiplier, x.dtype) for x in vector]
        )
        return Scaled(jnp.where(self.live, products, 0), 1 / multiplier)

    def combine(self, weights: jax.Array) -> Vector:
        halves = (rows.combine(weights / 2) for rows in (self.first, self.second))
        return jax.tree.map(jnp.add, *halves)

    def subset(self, leaves: Sequence[int]) -> Self:
        return type(self)(self.first.subset(leaves), self.second.subset(leaves))

    def stored(self) -> Self:
        return type(self)(self.first.stored(), self.second.stored())
