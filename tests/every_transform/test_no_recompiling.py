"""Outside `jit`, nothing is compiled after the first step."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_surgery as surgery
from tests.catalog import ROWS, TRANSFORMS, extra_args
from tests.helpers import random_tree


def later_compilations(step):
    """Those in `step(2)` and `step(3)`. Adam's state settles its types in `step(0)`."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    step(0), step(1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        step(2), step(3)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return len(events)


def test_the_count_sees_a_compilation():
    assert later_compilations(lambda _: jax.jit(lambda x: x + 1)(1.0)) == 2


@pytest.mark.long
@pytest.mark.parametrize("row", TRANSFORMS, ids=str)
def test_under_inject_hyperparams(row):
    static = [k for k, v in row.arguments.items() if type(v) is int or callable(v)]
    tx = optax.inject_hyperparams(row.factory, static_args=static)(**row.options)
    params, grads = jnp.ones(6), random_tree(0, (6,), (ROWS,) if row.stacked else ())
    state = tx.init(params)

    def step(i):
        nonlocal state
        _, state = tx.update(grads, state, params, **extra_args(i))

    assert later_compilations(step) == 0


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_chunks(chunk_size):
    by_task = surgery.value_and_task_grads(lambda w, x: x @ w, chunk_size=chunk_size)
    by_example = surgery.value_and_example_grads(jnp.dot, chunk_size=chunk_size)
    w, x = jnp.ones(2), jnp.ones((3, 2))
    assert later_compilations(lambda _: (by_task(w, x), by_example(w, x))) == 0
