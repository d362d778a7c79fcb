"""What to do about a function that `vmap` refuses, gets wrong, or makes wasteful."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from optax_surgery._core.chunks import UNROLLED, Function
from optax_surgery._core.paths import PyTree
from optax_surgery._jaxpr import inspection

# Convolutions, over all rows. Each takes its own time to compile.
_MOST_UNROLLED = 48


def chunk_size_for(
    fn: Function,
    *args: PyTree,
    chunk_size: int | None,
    is_example: bool = False,
    dense_rows: int = 0,
) -> int | None:
    """1 in place of `chunk_size`, if `vmap` would break an operation in `fn`.

    A caller that wants some number of `dense_rows`, with no mesh, may get `UNROLLED`.
    """
    if chunk_size == 1 and not is_example:
        return 1
    found = inspection.contents_if_traceable(fn, *args)
    if found and is_example and found.divides_length_1:
        warnings.warn(
            "fun sees one row, but divides an axis of length 1 over devices, as when a "
            "model's constraint on its batch axis meets x[None]. Every device then "
            "computes every row. Leave the model batched: give each row a whole batch, "
            "with value_and_example_grads(fun, lazy=True, chunk_size=1), and use "
            "gradient_balancer.",
            stacklevel=2,
        )
    if found and found.resists_vmap:
        return 1
    # A CPU takes twice as long over convolutions under `vmap`, and more in a loop.
    if found and chunk_size is None and jax.default_backend() == "cpu":
        is_same = not (found.draws_by_position or found.outer_refs)
        if is_same and 0 < dense_rows * found.convolutions <= _MOST_UNROLLED:
            return UNROLLED
    return chunk_size


@contextlib.contextmanager
def taking_rows(
    loss_of: Function, params: PyTree, chunk_size: int | None
) -> Iterator[int | None]:
    """Gives the chunk size for one example's `loss_of`, and explains a failure."""
    loss = functools.partial(loss_of, params)
    size = chunk_size_for(loss, chunk_size=chunk_size, is_example=True)
    with blamed(functools.partial(jax.grad(loss_of), params), size):
        yield size


@contextlib.contextmanager
def blamed(one_row: Callable[[], Any], chunk_size: int | None) -> Iterator[None]:
    """Names the remedy for an error that `one_row`, with no `vmap`, doesn't raise."""
    try:
        yield
    except Exception as error:
        if chunk_size in (1, UNROLLED) or not _traces(one_row):
            raise
        raise NotImplementedError(
            "The rows can't be taken together under vmap, though one alone can. Pass "
            f"chunk_size=1, which uses no vmap. JAX said: {error}"
        ) from error


def _traces(fn: Callable[[], Any]) -> bool:
    with contextlib.suppress(Exception):
        jax.eval_shape(fn)
        return True
    return False
