"""Lazy rows of random programs, against one `jax.grad` for each row."""

import jax
import pytest

from tests.rows.lazy.random_programs import random_program
from tests.rows.products import Products


@pytest.mark.long
def test_lazy_rows_are_the_gradients(program_seed):
    print(program := random_program(program_seed), program.source, sep="\n")
    products = Products(program.dense_rows())
    read = jax.jit(lambda *args: products.read(program.lazy_rows(*args)))
    products.check(
        read(program.params, program.task_ids, program.data), program.tolerance
    )
