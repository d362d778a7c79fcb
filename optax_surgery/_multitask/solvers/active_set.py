"""Quadratic programs on the cosines, by an active-set method.

`optax.nnls` and the QP solvers of JAXopt (no longer maintained) are first-order methods
that slow down as the matrix nears singularity. Optimistix has no inequality
constraints. An active-set method ends on the exact answer in a few steps per task.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_surgery._core.numerics import divide, epsilon


class _ActiveSet(NamedTuple):
    x: jax.Array
    free: jax.Array  # the variables that are off their bound
    refused: jax.Array  # those that can't join the present free ones
    basis: jax.Array  # basis.T @ basis inverts the free block of the matrix
    settled: jax.Array  # x is optimal over the free variables
    done: jax.Array
    steps: jax.Array


def nonnegative_qp(matrix: jax.Array, linear: jax.Array) -> jax.Array:
    """Minimises `x'Ax / 2 - b'x` over `x >= 0`, for semidefinite A and b in its range.

    Lawson and Hanson's method. A square root of the inverse is updated as variables
    come and go, so a step costs O(n^2). Each step starts from the true residual, and so
    corrects the rounding errors of those before it.
    """
    size, eps = len(linear), epsilon(linear)
    diagonal, magnitudes = jnp.diag(matrix), jnp.abs(matrix)

    def admit(
        basis: jax.Array, entering: jax.Array, descent: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        vector = entering.astype(basis.dtype)
        for _ in range(2):  # Gram-Schmidt loses orthogonality in one pass
            vector -= (basis @ (matrix @ vector)) @ basis
        pivot, least = vector @ matrix @ vector, 4 * eps * (diagonal @ vector**2)
        # A variable that depends on the free ones may seem useful from rounding alone.
        entering &= (pivot > least) | (vector @ descent > jnp.abs(vector) @ noise)
        row = divide(vector, jnp.sqrt(jnp.maximum(pivot, least)))
        return jnp.where(entering[:, None], row[None], basis), entering

    def expel(basis: jax.Array, leaving: jax.Array) -> jax.Array:
        # A reflection leaves one row alone using the variable; that row is dropped.
        unit = leaving.astype(basis.dtype)
        column = basis @ unit
        sign = jnp.where(column @ unit < 0, -1, 1)
        mirror = column + sign * jnp.linalg.norm(column) * unit
        basis -= jnp.outer(divide(2 * mirror, mirror @ mirror), mirror @ basis)
        return jnp.where(leaving[:, None] | leaving[None, :], 0, basis)

    def step(state: _ActiveSet) -> _ActiveSet:
        descent = linear - matrix @ state.x
        noise = 2 * eps * (jnp.abs(linear) + magnitudes @ state.x)
        useful = state.settled & ~state.free & ~state.refused & (descent > noise)
        candidate = useful & _first_largest(jnp.where(useful, descent, 0))
        basis, entering = admit(state.basis, candidate, descent, noise)
        free = state.free | entering
        refused = (state.refused | candidate) & ~entering.any()

        move = (basis @ descent) @ basis
        blocking = free & (state.x + move < 0)
        fractions = jnp.where(blocking, divide(state.x, -move), 1)
        leaving = blocking & _first_largest(jnp.where(blocking, -fractions, -2))
        x = jnp.where(leaving, 0, jnp.maximum(state.x + fractions.min() * move, 0))
        settled = ~leaving.any()
        done = state.settled & settled & ~candidate.any()
        basis, free = expel(basis, leaving), free & ~leaving
        return _ActiveSet(x, free, refused, basis, settled, done, state.steps + 1)

    start = _ActiveSet(
        x=jnp.zeros_like(linear),
        free=jnp.zeros(size, bool),
        refused=jnp.zeros(size, bool),
        basis=jnp.zeros_like(matrix),
        settled=jnp.array(True),
        done=jnp.array(False),
        steps=jnp.array(0),
    )
    return lax.while_loop(lambda s: ~s.done & (s.steps < 5 * size + 10), step, start).x


def least_distance(
    cosines: jax.Array, bounds: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The shortest z with `u_i . z >= bounds[i]`, where the u_i have these cosines.

    Returns `(x, slack)` with `slack * z = sum_i x_i u_i` and `slack = 1 / (1 + |z|^2)`.
    The slack is 0, to within rounding, when there is no such z.
    """
    x = nonnegative_qp(cosines + jnp.outer(bounds, bounds), bounds)
    return x, 1 - bounds @ x


def project_on_cone(cosines: jax.Array, lengths: jax.Array) -> jax.Array:
    """The lengths to add to `sum_i lengths[i] u_i` so that it opposes no u_i."""
    return nonnegative_qp(cosines, -cosines @ lengths)


def _first_largest(values: jax.Array) -> jax.Array:
    return jnp.arange(len(values)) == jnp.argmax(values)
