"""Lazy rows of random programs, against one `jax.grad` for each row."""

import jax
import pytest

import optax_surgery as surgery
from tests.rows.lazy.random_programs import may_fall_back, random_program
from tests.rows.products import Products

pytestmark = [pytest.mark.long, may_fall_back]


def test_lazy_rows_are_the_gradients(program_seed):
    print(program := random_program(program_seed), program.source, sep="\n")
    products = Products(program.dense_rows())
    read = jax.jit(lambda *args: products.read(program.lazy_rows(*args)))
    products.check(
        read(program.params, program.task_ids, program.data), program.tolerance
    )


def test_most_programs_have_a_leaf_that_is_reduced_early():
    """Otherwise they would test only the fallback."""
    found = []
    for program in map(random_program, range(12)):

        def explain(program=program):
            grads = program.lazy_rows(program.params, program.task_ids, program.data)
            lines = surgery.explain_lazy(grads).values()
            found.append(any(line.startswith("early") for line in lines))

        jax.eval_shape(explain)
    assert sum(found) > len(found) / 2
