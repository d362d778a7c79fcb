"""The Gram matrix from the rows' sketches and norms, which need one row at a time."""

import jax
import jax.numpy as jnp

from optax_surgery._core import prng
from optax_surgery._core.numerics import normalizer
from optax_surgery._core.scaling import Rescued
from optax_surgery._kernels import count_sketch
from optax_surgery._rows.dense import Dense
from optax_surgery._rows.geometry import measure
from optax_surgery._rows.products import total_norms
from optax_surgery._rows.rows import Piece, Rows, Swept
from optax_surgery._rows.stored import StoredRows


def sketched_gram(rows: Rows, size: int) -> Rescued:
    """As `rows.rescaled_gram()`, with cosines right to about `1 / sqrt(size)`."""

    def summarize(rows: Rows) -> tuple[jax.Array, jax.Array]:
        def visit(piece: Piece) -> Swept:
            sketches = count_sketch.of_piece(rows, piece, size, prng.data(0))
            return Swept((sketches, piece.rows.norms()))

        sketches, norms = zip(*(x.summary for x in rows.sweep(visit)))
        return count_sketch.total(sketches, rows.dtype), total_norms(norms, rows.dtype)

    return _from_summaries(*rows.each(summarize), rows.live)


@jax.jit
def _from_summaries(sketches: jax.Array, norms: jax.Array, live: jax.Array) -> Rescued:
    cosines = measure(StoredRows([Dense(sketches)], live, len(live))).cosines
    sound = jnp.isfinite(norms)
    factors = normalizer(jnp.where(sound, norms, 1))
    lengths = jnp.where(sound, norms * factors, 0)
    gram = cosines * jnp.outer(lengths, lengths)
    # The diagonal also carries the NaN of a row that isn't finite.
    squares = jnp.where(sound, lengths**2, norms)
    return Rescued(
        jnp.where(jnp.eye(len(live), dtype=bool), squares[None], gram), factors
    )
