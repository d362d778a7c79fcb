"""Rows in the order of an aggregator's list of names, with no copy made of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from optax_surgery._core.paths import PyTree, Vector
from optax_surgery._core.scaling import Scaled
from optax_surgery._rows.rows import Rows
from optax_surgery._rows.stored import Piece, Reduced, StoredRows


@dataclasses.dataclass(frozen=True)
class Reordered:
    """`Rows` whose row i is row `places[i]` of `rows`."""

    rows: Rows
    places: np.ndarray

    def __getattr__(self, name: str) -> Any:
        """`count`, `dtype` and the rest that have no order."""
        return getattr(self.rows, name)

    @property
    def mask(self) -> jax.Array | None:
        return None if self.rows.mask is None else self.live

    @property
    def live(self) -> jax.Array:
        return self.rows.live[self.places]

    def gram(self) -> jax.Array:
        return self.rows.gram()[self.places][:, self.places]

    def scaled_gram(self, by_leaf: bool = False) -> Scaled:
        gram, scale = self.rows.scaled_gram(by_leaf)
        gram = gram[..., self.places, :][..., self.places]
        return Scaled(gram, scale[..., self.places])

    def inner(self, vector: Vector) -> jax.Array:
        return self.rows.inner(vector)[self.places]

    def combine(self, weights: jax.Array, scale: jax.Array | None = None) -> Vector:
        return self.rows.combine(weights[self.places.argsort()], scale)

    def sweep(self, visit: Callable[[Piece], Reduced]) -> list[Reduced]:
        return self.rows.sweep(lambda x: visit(x._replace(rows=self._taken(x.rows))))

    def each(self, fn: Callable[[Rows], PyTree]) -> PyTree:
        return jax.tree.map(lambda x: x[self.places], self.rows.each(fn))

    def for_user(self) -> list[Any]:
        return self.stored().for_user()

    def masked(self, mask: jax.Array | None) -> Self:
        own = None if mask is None else mask[self.places.argsort()]
        return dataclasses.replace(self, rows=self.rows.masked(own))

    def subset(self, leaves: Sequence[int]) -> Self:
        return dataclasses.replace(self, rows=self.rows.subset(leaves))

    def stored(self) -> StoredRows:
        return self._taken(self.rows.stored())

    def _taken(self, rows: StoredRows) -> StoredRows:
        places = jax.numpy.asarray(self.places)
        mask = None if rows.mask is None else rows.mask[places]
        return StoredRows([x.take(places) for x in rows.leaves], mask, rows.count)
