"""Stored exact results: see the `source` entry of each file in `data/`."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_surgery as surgery
from tests.helpers import aggregate, assert_close, reference_cases

pytestmark = pytest.mark.long

CASES = reference_cases("aggregators")
MOST_ROWS, MOST_COLUMNS = np.max([np.shape(x["jacobian"]) for x in CASES], 0).tolist()
SEQUENCES = reference_cases("stateful")
OUR_NAMES = {
    "robust_step_size": "step_size",
    "n_warmup_steps": "warmup_steps",
    "lr": "learning_rate",
}


def error(update, expected, rows):
    floor = 0.01 * np.linalg.norm(rows, axis=1).max()
    return np.linalg.norm(update - np.array(expected)) / max(
        np.linalg.norm(expected), floor
    )


def options_of(case):
    return {OUR_NAMES.get(name, name): value for name, value in case["kwargs"].items()}


@functools.cache
def first_update(method, options):
    """One program for each setting: cases are padded to a size, and masked."""

    def run(rows, mask, preference):
        given = {} if preference is None else {"preference": preference}
        tx = getattr(surgery, method)(MOST_ROWS, **json.loads(options), **given)
        return aggregate(tx, rows, row_mask=mask)

    return jax.jit(run)


def padded(values, shape, filling=0):
    widths = [(0, most - size) for most, size in zip(shape, np.shape(values))]
    return np.pad(np.float32(values), widths, constant_values=filling)


@pytest.mark.default_flags
@pytest.mark.parametrize("case", CASES, ids=lambda x: f"{x['method']}-{x['name']}")
def test_aggregator(case):
    rows, options = case["jacobian"], dict(case["kwargs"])
    count, size = np.shape(rows)
    preference = options.pop("preference", None)
    update = first_update(case["method"], json.dumps(options))(
        padded(padded(rows, (count, MOST_COLUMNS)), (MOST_ROWS, MOST_COLUMNS), np.nan),
        np.arange(MOST_ROWS) < count,
        preference and padded(preference, [MOST_ROWS]),
    )
    update = np.asarray(update)[:size]
    assert update.dtype == jnp.float32
    assert error(update, case["expected"], rows) <= case["tol"]


@pytest.mark.default_flags
@pytest.mark.parametrize(
    "case", [x for x in SEQUENCES if "jacobians" in x], ids=lambda x: x["method"]
)
def test_stateful_aggregator(case):
    steps, options = jnp.array(case["jacobians"]), options_of(case)
    first = steps.shape[1]
    if "inner" in options:
        first = getattr(surgery, options.pop("inner"))(first)
    tx = getattr(surgery, case["method"])(first, **options)
    state, step = tx.init(steps[0, 0]), jax.jit(tx.update)
    for rows, expected in zip(steps, case["expected"], strict=True):
        update, state = step(rows, state)
        assert error(update, expected, rows) <= case["tol"]


@pytest.mark.default_flags
@pytest.mark.parametrize(
    "case", [x for x in SEQUENCES if "losses" in x], ids=lambda x: x["method"]
)
def test_balancer(case):
    name, steps, options = case["method"], jnp.array(case["losses"]), options_of(case)
    if "s" in options:  # the stored values hold the scales fixed
        start = "initial_log_scales" if name == "imtl_l" else "initial_log_variances"
        options = {start: options["s"], "learning_rate": 0.0}
    balancer = getattr(surgery, name)(steps.shape[1], **options)
    state, afters = balancer.init(), case.get("losses_after", case["losses"])
    differentiate = jax.jit(jax.value_and_grad(balancer.loss, argnums=1))
    step = jax.jit(balancer.update)
    for losses, after, expected in zip(steps, afters, case["expected"], strict=True):
        value, weights = differentiate(state, losses)
        assert_close(
            weights if name in ("dwa", "famo") else value, expected, case["tol"]
        )
        state = step(state, losses, after)
        assert_close(state.task_weights, weights)


@pytest.mark.parametrize(
    "case", reference_cases("ordering"), ids=lambda x: f"{x['method']}-{x['name']}"
)
def test_ordering(case):
    vectors = jnp.array(case["vectors"], jnp.float32)
    tx = getattr(surgery, case["method"])(
        case["n"], initial_order=case["initial_order"]
    )
    state = tx.init(vectors[0])
    for expected in case["orders"]:
        for ids, mask in zip(*surgery.epoch_batches(state, case["batch_size"])):
            _, state = tx.update(vectors[ids], state, row_mask=mask)
        state = surgery.next_epoch(state)
        assert surgery.example_order(state).tolist() == expected
