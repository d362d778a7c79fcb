import collections
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import optax_surgery as surgery
from optax_surgery._core import progress
from optax_surgery._diagnostics import survey as running
from optax_surgery._diagnostics.findings import Survey
from optax_surgery._diagnostics.tally import GROUPS, Tally, standard_errors
from tests.helpers import as_matrix, assert_close, random_tree

pytestmark = pytest.mark.long

# The gradient of a linear loss is its data, so a batch is simply the rows.
linear = surgery.value_and_example_grads(lambda w, row: w @ row)


def of_rows(batches, **options):
    return surgery.survey(linear, jnp.zeros(batches.shape[-1]), batches, **options)


def draws(seed, truth, noise, count, size, shared=0.0):
    """`truth` is padded to `size`. A part `shared` of the noise is all tasks'."""
    rng = np.random.default_rng(seed)
    truth = np.pad(truth, ((0, 0), (0, size - np.shape(truth)[1])))
    own, common = (rng.normal(size=(count, n, size)) for n in (len(truth), 1))
    mixed = np.sqrt(1 - shared) * own + np.sqrt(shared) * common
    return np.float32(truth + noise * mixed / np.sqrt(size))


def tallied(batches):
    """Without sketches, and so without their share of the errors."""
    tally = Tally()
    for rows in batches:
        tally.add(rows, np.ones(len(rows), bool))
    found = tally.estimate()
    of_sketch = (1 - found.cosines**2) ** 2 / batches.shape[-1]
    found = found._replace(errors=np.sqrt(np.maximum(found.errors**2 - of_sketch, 0)))
    return Survey(list("abcdefghij"[: batches.shape[1]]), found, len(batches), {})


def in_float64(batches, present):
    """Norms, noise and cosines, pair of batches by pair of batches."""
    tasks = range(batches.shape[1])
    rows = [np.float64(batches[present[:, t], t]) for t in tasks]
    ids = [np.flatnonzero(present[:, t]) for t in tasks]
    products = np.array(
        [
            [(rows[i] @ rows[j].T)[ids[i][:, None] != ids[j]].mean() for j in tasks]
            for i in tasks
        ]
    )
    norms = np.sqrt(np.diag(products))
    noise = [np.sqrt(x.var(axis=0, ddof=1).sum()) for x in rows]
    return norms, np.array(noise), np.clip(products / np.outer(norms, norms), -1, 1)


def assert_finds(found, expected, tol=0.02):
    assert_close((found.norms, found.noise, found.cosines), expected, tol)


def words(found):
    return " ".join(str(found).split())


PAIR = [[1, 0], [-0.4, np.sqrt(0.84)]]
THREE = [[2, 0, 0], [-1, 1, 0], [1, 0, 1]]


def test_sees_through_noise_eight_times_the_gradient():
    found = of_rows(draws(0, [*PAIR, PAIR[0]], 8, 60, 4000))
    truth = [[1, -0.4, 1], [-0.4, 1, -0.4], [1, -0.4, 1]]
    assert np.abs(found.cosines - truth).max() < 0.1
    assert_close(found.norms, [1, 1, 1], 0.1)
    assert_close(found.noise, [8, 8, 8], 0.02)


@pytest.mark.parametrize("shared", [0, 0.9])
@pytest.mark.parametrize(("noise", "count", "size"), [(3, 40, 300), (0.5, 8, 20)])
def test_two_error_bars_cover_the_truth_and_are_not_idle(shared, noise, count, size):
    runs = [tallied(draws(s, PAIR, noise, count, size, shared)) for s in range(100)]
    misses = np.array([x.cosines[0, 1] + 0.4 for x in runs])
    errors = np.array([x.errors[0, 1] for x in runs])
    assert np.mean(np.abs(misses) < 2 * errors) >= 0.85
    assert np.nanmean(errors) < 2 * np.nanstd(misses)


@pytest.mark.parametrize("size", [2, 200])
def test_noise_alone_is_seldom_called_a_conflict(size):
    runs = [tallied(draws(s, [[1], [0]], 1, 20, size, 0.5)) for s in range(100)]
    assert np.mean(["In conflict" in str(x) for x in runs]) <= 0.05
    assert np.mean([np.isnan([x.norms[1], x.cosines[0, 1]]) for x in runs]) >= 0.9


def test_many_unrelated_pairs_raise_few_false_alarms():
    runs = [tallied(draws(s, np.eye(10), 2, 20, 50)) for s in range(40)]
    assert np.mean(["In conflict" in str(x) for x in runs]) <= 0.1


def test_a_small_sketch_widens_the_errors():
    rows = np.random.default_rng(0).normal(size=(12, 2000))
    found = of_rows(np.float32([rows] * 4), sketch_size=64)
    pairs = np.triu_indices(12, 1)
    misses = np.abs(found.cosines - np.corrcoef(rows))[pairs]
    assert misses.max() > 0.1 and np.mean(misses < 2 * found.errors[pairs]) >= 0.85


def test_the_batches_that_it_asks_for_are_enough():
    truth, told = [[1, 0], [-0.15, 1]], []
    for seed in range(40):
        first = words(tallied(draws(seed, truth, 2, 10, 100)))
        if asked := re.search(
            r"a with b .* Survey about ([\d,]+) batches to find", first
        ):
            count = int(asked[1].replace(",", ""))
            assert 10 < count < 1000
            told.append(
                "Can't" not in str(tallied(draws(~seed % 99, truth, 2, count, 100)))
            )
    assert len(told) > 10 and np.mean(told) > 0.7


def test_on_digits_it_is_right_where_single_batches_are_wrong():
    """A task, the same on other batches, and a rival with smoothed labels."""
    images, labels = load_digits(return_X_y=True)
    data = np.float32(images / 16), np.eye(10, dtype="float32")[labels]

    def loss(params, batch, smoothing):
        logits = jnp.tanh(batch[0] @ params[0]) @ params[1]
        targets = optax.smooth_labels(batch[1], smoothing)
        return optax.softmax_cross_entropy(logits, targets).mean()

    def losses(params, batch, other):
        return [
            loss(params, batch, 0),
            loss(params, other, 0),
            loss(params, batch, 0.05),
        ]

    def step(_, carry):
        grads = jax.grad(lambda p: sum(losses(p, data, data)[::2]))(carry[0])
        updates, state = tx.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    tx = optax.adam(0.01)
    params = [x / 8 for x in random_tree(0, [(64, 32), (32, 10)])]
    params, _ = jax.lax.fori_loop(0, 100, step, (params, tx.init(params)))
    grads = surgery.value_and_task_grads(losses)
    ids = np.random.default_rng(0).integers(len(labels), size=(1000, 2, 32))
    batches = [tuple((data[0][i], data[1][i]) for i in pair) for pair in ids]

    def cosines(*batch):
        rows = as_matrix(compiled(params, *batch)[1])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows @ rows.T

    compiled = jax.jit(grads)
    truth, read = cosines(data, data), np.mean([cosines(*x) for x in batches], axis=0)
    found, longer = (
        surgery.survey(grads, params, batches[:n], sketch_size=2**13)
        for n in (200, 1000)
    )
    assert read[0, 1] < 0.5 and truth[0, 2] < -0.3 and read[0, 2] > 0
    assert np.all(np.abs(found.cosines - truth) < 2 * found.errors + 1e-6)
    assert np.abs(longer.cosines - truth).max() < 0.1
    assert "In conflict" in str(found) and "helps the other: 0 with 1" in words(found)


def model_loss(params, x):
    hidden = jnp.tanh(x @ params["first"])
    return jnp.mean((hidden @ params["second"] - x[..., :4]) ** 2)


PARAMS = jax.tree.map(
    lambda x: x / 3, random_tree(0, {"first": (8, 16), "second": (16, 4)})
)
X = np.float32(
    np.random.default_rng(1).normal(size=(12, 3, 6, 8)) + np.eye(3, 8)[:, None]
)
IDS = np.repeat(np.arange(3), 6)
EVERYWHERE = np.ones((12, 3), bool)


def plain_rows():
    grad = jax.jit(jax.vmap(jax.grad(model_loss), (None, 0)))
    return np.stack([as_matrix(grad(PARAMS, x)) for x in X])


def task_losses(params, x):
    return {name: model_loss(params, own) for name, own in zip("abc", x)}


def flat(differentiate):
    return lambda params, x: differentiate(params, IDS, x.reshape(18, 8))


def by_example(fun, **options):
    return surgery.value_and_example_grads(fun, **options)


GRADIENT_FUNCTIONS = {
    "tasks": surgery.value_and_task_grads(task_losses),
    "lazy tasks, aux": surgery.value_and_task_grads(
        lambda *args: (task_losses(*args), jnp.zeros(3)), has_aux=True, lazy=True
    ),
    "one at a time": by_example(model_loss, lazy=True, chunk_size=1),
    "factored": by_example(model_loss, factored=True),
    "lazy mixed": flat(surgery.value_and_mixed_grads(model_loss, 3, lazy=True)),
}


@pytest.mark.parametrize("name", GRADIENT_FUNCTIONS)
def test_takes_every_gradient_function(name):
    found = surgery.survey(GRADIENT_FUNCTIONS[name], PARAMS, X)
    assert_finds(found, in_float64(plain_rows(), EVERYWHERE))
    assert found.names == list("abc" if "tasks" in name else "012")


def with_task_means(params, ids, x):
    return surgery.task_means(jax.vmap(model_loss, (None, 0))(params, x), ids, 3)


@pytest.mark.parametrize(
    "differentiate",
    [
        surgery.value_and_mixed_grads(model_loss, 3),
        surgery.value_and_task_grads(with_task_means, has_aux=True),
    ],
)
def test_an_absent_task_is_not_a_zero_gradient(differentiate):
    present = np.arange(12)[:, None] % [1, 2, 3] == 0
    batches = [
        (np.where(here[IDS], IDS, -1), x.reshape(18, 8)) for here, x in zip(present, X)
    ]
    found = surgery.survey(differentiate, PARAMS, batches)
    expected = in_float64(plain_rows(), present)
    told = ~np.isnan(found.norms)
    assert told[:2].all()
    assert_close(found.noise, expected[1], 0.02)
    assert_close(found.cosines[told][:, told], expected[2][told][:, told], 0.02)


def test_a_task_that_comes_once_in_each_lap_of_the_groups_is_measured():
    batches = draws(0, PAIR, 0.1, 5 * GROUPS, 10)
    counts = np.arange(len(batches))[:, None] % [1, GROUPS] == 0
    batches[~counts] = np.nan
    function = lambda w, rows, counts: (*linear(w, rows), counts.astype(int))  # noqa: E731
    found = surgery.survey(function, jnp.zeros(10), zip(batches, counts))
    assert_finds(found, in_float64(batches, counts))
    assert 0 < found.errors[0, 1] < 0.05


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_changes_only_the_lengths(scale):
    batches = draws(0, THREE, 1, 10, 50)
    norms, noise, cosines = in_float64(batches, np.ones((10, 3), bool))
    assert_finds(of_rows(scale * batches), (scale * norms, scale * noise, cosines))


def test_the_sentences():
    truth = [[9, 0, 0], [-1, 1, 0], [0, 0, 9], [8, 4, 0]]
    names = ["big", "small", "apart", "ally"]
    text = words(of_rows(draws(0, truth, 1, 30, 50), task_names=names))
    assert re.search(r"Lengths differ: \w+'s gradient is 6.\d times small's\.", text)
    assert re.search(
        r"harms the other: big with small \(-0.[67]\d ± 0.0\d\) and small", text
    )
    assert re.search(r"helps the other: big with ally \(\+0.\d\d ± 0.0\d\)\.", text)
    assert re.search(r"Unrelated.*big with apart", text) and "Can't" not in text
    assert "Lengths are alike" in str(of_rows(draws(0, PAIR, 1, 30, 50)))


@pytest.mark.parametrize("length", [1, 0])
def test_it_says_when_one_tasks_noise_drowns_another(length):
    quiet, loud = (draws(i, [[length]], x, 40, 2000) for i, x in enumerate([2, 24]))
    text = words(of_rows(np.hstack([quiet, loud]), task_names=["quiet", "loud"]))
    ratio = np.hypot(length, 24) / np.hypot(length, 2)
    assert f"noise included, loud's gradient is {ratio:.0f} times quiet's." in text
    assert "Lengths differ" not in text
    assert "noise included" not in words(of_rows(draws(0, PAIR, 8, 40, 2000)))
    assert "noise included" not in words(of_rows(draws(0, [[9], [1]], 1, 40, 2000)))


@pytest.mark.filterwarnings("error")
def test_one_odd_task_leaves_the_others_alone():
    batches = draws(0, [*PAIR, [0, 0], [1, 0], [0, 0], [1, 0]], 1, 20, 50)
    batches[:, 2], batches[7:9, 3, 0] = 0, np.inf
    counts = np.ones((20, 6), int)
    counts[1:, 5] = 0
    function = lambda w, rows, counts: (*linear(w, rows), counts)  # noqa: E731
    found = surgery.survey(function, jnp.zeros(50), zip(batches, counts))
    assert_close(found.cosines[:2, :2], of_rows(batches[:, :2]).cosines)
    assert np.isnan(found.cosines[2:]).all() and np.isnan(found.errors[2:]).all()
    assert found.norms[2] == 0 and np.isnan(found.norms[3:]).all()
    for part in (
        "for 2: the gradient is zero",
        "for 3: the gradient isn't finite in batch 7",
        "for 4: the gradient is lost in its noise",
        "survey about 80 batches",
        "for 5: it takes at least 3 batches",
    ):
        assert part in words(found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("tasks", "count"), [(1, 5), (2, 2), (60, 5)])
def test_any_survey_prints_briefly(tasks, count):
    found = of_rows(draws(0, np.eye(tasks), 1, count, 64), sketch_size=256)
    assert len(str(found).splitlines()) < 40 and "nan" not in str(found)
    assert np.isnan(found.cosines).all() == (count == 2)


def test_names_follow_the_losses_and_a_named_tuple_is_one_argument():
    Batch = collections.namedtuple("Batch", "x y")

    def losses(w, batch):
        return {"walk": {"value": w @ batch.x, "policy": w @ batch.y}}

    batches = [Batch(*x) for x in draws(0, PAIR, 0.1, 5, 4)]
    found = surgery.survey(surgery.value_and_task_grads(losses), jnp.ones(4), batches)
    assert found.names == ["walk/policy", "walk/value"]


def test_the_losses_own_names_are_matched_in_any_order():
    f = surgery.value_and_task_grads(lambda w, x: {"small": w @ x, "big": 9 * w @ x})
    batches = draws(0, [[1.0]], 1, 5, 2)[:, 0]
    found = surgery.survey(f, jnp.zeros(2), batches, task_names=["small", "big"])
    assert found.names == ["big", "small"] and found.noise[0] > found.noise[1]
    with pytest.raises(ValueError, match="Leave task_names out"):
        surgery.survey(f, jnp.zeros(2), batches, task_names=["Small", "Big"])


def test_batches_that_repeat_are_left_out():
    batches = draws(0, PAIR, 1, 12, 4)
    assert "left out" not in words(of_rows(batches))
    cycled = of_rows(np.tile(batches, (4, 1, 1)))
    assert_finds(cycled, in_float64(batches, np.ones((12, 2), bool)))
    assert "36 of the 48 batches" in words(cycled)


def test_gradients_that_never_change_have_no_noise():
    found = of_rows(np.float32([PAIR] * 3))
    assert_close((found.norms, found.cosines[0, 1]), (np.ones(2), -0.4))
    assert "of that one batch" in words(found)


def test_a_zero_gradient_that_comes_again_is_no_repeat():
    batches = draws(0, PAIR, 0.1, 40, 4)
    batches[:, 0], batches[1::2, 1] = batches[0, 0], 0
    assert_finds(of_rows(batches), in_float64(batches, np.ones((40, 2), bool)))


def by_name(values):
    """Not in the order of the losses."""
    return collections.OrderedDict(b=values[1], a=values[0])


@pytest.mark.parametrize(
    "place",
    [
        lambda losses, grads, n: (losses, grads, by_name(n)),
        lambda losses, grads, n: ((losses, by_name(n)), grads),
        lambda losses, grads, n: ((losses, dict(by_name(n))), grads),
        lambda losses, grads, n: ((losses, list(n)), grads),
        lambda losses, grads, n: ((losses, {"n": n, "step": 1}), grads),
        lambda losses, grads, n: (
            (losses, {"counts": by_name(n), "accuracy": n / n, "note": "text"}),
            grads,
        ),
    ],
)
def test_counts_in_any_form_mark_the_absent_tasks(place):
    batches = draws(0, PAIR, 0.3, 24, 10)
    present = np.arange(24)[:, None] % [1, 3] == 0
    f = surgery.value_and_task_grads(lambda w, x: {"a": w @ x[0], "b": w @ x[1]})
    found = surgery.survey(
        lambda w, x, n: place(*f(w, x), n),
        jnp.ones(10),
        zip(batches * present[..., None], 5 * present),
    )
    assert_finds(found, in_float64(batches, present))


def test_too_many_tasks_are_refused():
    with pytest.raises(ValueError, match="at most 1,024 tasks, but got 1,025"):
        of_rows(np.ones((3, 1025, 2), np.float32))


@pytest.mark.parametrize("chance", [0.025, 0.001, 1e-7])
def test_the_margins_are_students(chance):
    batches = np.arange(40.0).reshape(2, -1)
    expected = stats.t.isf(chance, np.clip(batches, 2, GROUPS) - 1)
    np.testing.assert_allclose(standard_errors(batches, chance), expected, 1e-6)
    np.testing.assert_allclose(
        standard_errors(batches[0, :1], chance), expected[0, :1], 1e-6
    )


def test_a_batch_of_the_wrong_form_is_explained():
    with pytest.raises(TypeError, match="passed params and 2 more"):
        f = surgery.value_and_task_grads(lambda w, batch: [w @ x for x in batch])
        surgery.survey(f, jnp.zeros(2), [(np.ones(2), np.ones(2))] * 3)


def test_it_traces_once_and_holds_a_bounded_number_of_sketches(monkeypatch):
    traces, tally = [], Tally()
    monkeypatch.setattr(running, "Tally", lambda: tally)
    function = lambda *args: traces.append(0) or linear(*args)  # noqa: E731
    surgery.survey(function, jnp.zeros(500), draws(0, PAIR, 1, 99, 500), sketch_size=16)
    assert len(traces) == 1
    assert sum(x.rows.size for x in tally._groups.values()) == GROUPS * 2 * 16


def test_only_a_long_run_shows_progress(capsys, monkeypatch):
    class Clock:
        def __init__(self, tick):
            self.monotonic = itertools.count(0, tick).__next__

    for tick, expected in ((0.01, ""), (1, "survey: 3 of 5 batches in 3 s\n")):
        monkeypatch.setattr(progress, "time", Clock(tick))
        of_rows(draws(0, PAIR, 1, 5, 4))
        assert capsys.readouterr() == ("", expected)


ROWS = draws(0, PAIR, 1, 3, 4)


@pytest.mark.parametrize(
    ("function", "batches", "error", "message"),
    [
        (linear(np.ones(4), ROWS[0]), ROWS, TypeError, "without calling it"),
        (linear, {"x": ROWS}, TypeError, "a dict for each batch"),
        (linear, iter([]), ValueError, "batches gave 0.*used up"),
        (linear, ROWS[:1], ValueError, "batches gave 1"),
        (linear, [ROWS[0], ROWS[1, :1]], ValueError, "the same tasks"),
        (lambda w, x: x, ROWS, TypeError, r"must return \(losses, grads\)"),
        (
            jax.value_and_grad(lambda w, x: jnp.sum(x @ w)),
            ROWS,
            ValueError,
            "1 losses and 4 rows",
        ),
    ],
)
def test_bad_input(function, batches, error, message):
    with pytest.raises(error, match=message):
        surgery.survey(function, jnp.ones(4), batches)


def test_under_jit_it_says_so():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(of_rows)(ROWS)
