"""What a leaf of stacked gradients that is held in memory can do."""

from typing import Protocol, Self

import jax
import jax.numpy as jnp


class Leaf(Protocol):
    """Stands for a `[rows, *param.shape]` array. Sums cover this device's part."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> jnp.dtype: ...

    @property
    def width(self) -> int:
        """The multiplications in one entry of the Gram matrix."""

    def gram(self, factors: jax.Array | None = None) -> jax.Array:
        """That of `scaled(factors)`, which it avoids making where it can."""

    def squares(self, factors: jax.Array) -> jax.Array:
        """The diagonal of `gram(factors)` alone."""

    def inner(self, vector: jax.Array) -> jax.Array: ...

    def combine(self, weights: jax.Array, mask: jax.Array | None) -> jax.Array: ...

    def peaks(self) -> jax.Array:
        """About the size of each row's largest entry; infinite if one isn't finite."""

    def scaled(self, factors: jax.Array) -> Self: ...

    def take(self, indices: jax.Array) -> Self: ...

    def minus(self, other: Self) -> Self: ...

    def minus_vector(self, vector: jax.Array) -> Self: ...

    def to_array(self) -> jax.Array: ...
