"""`token_order` and `herding_order`."""

import collections
import hashlib
import itertools
import tracemalloc
import types

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_surgery as surgery
from optax_surgery._core import progress
from optax_surgery._ordering import halving
from tests import oracles


def corpus(count=512, length=16, seed=0):
    """Sorted by topic, each of which has tokens of its own."""
    rng = np.random.default_rng(seed)
    topics = np.sort(rng.integers(4, size=(count, 1)), axis=0)
    return 10 * topics + rng.zipf(1.5, (count, length)) % 20


TOKENS = corpus()
FEATURES = np.random.default_rng(0).integers(-8, 9, (512, 6))
BOTH = pytest.mark.parametrize(
    ("order_of", "rows"),
    [(surgery.token_order, TOKENS), (surgery.herding_order, FEATURES)],
    ids=["tokens", "features"],
)


def halved(vectors, order, passes):
    """In NumPy, for a length that is a power of two."""
    for done in range(passes):
        stretches = np.split(np.array(order), min(2**done, len(order) // 16))
        order = [i for x in stretches for i in oracles.cd_grab(vectors, [list(x)])[0]]
    return order


def counted(tokens):
    """A column for each token and pair."""
    rows = [collections.Counter([*x, *itertools.pairwise(x)]) for x in tokens.tolist()]
    columns = list({key: 0 for row in rows for key in row})
    return np.array([[row[key] for key in columns] for row in rows], float)


def straying(vectors, order, size):
    """The mean square distance of a batch's sum from what it should be."""
    sums = (vectors - vectors.mean(0))[order].reshape(-1, size, vectors.shape[1]).sum(1)
    return np.mean(np.sum(sums**2, axis=1))


@pytest.mark.parametrize("passes", [1, 3, 10])
def test_features_against_numpy(passes):
    start = surgery.herding_order(FEATURES, passes=0)
    expected = halved(FEATURES.astype(float), start, passes)
    assert surgery.herding_order(FEATURES, passes=passes).tolist() == expected


def test_one_pass_is_an_epoch_of_pair_grab():
    start = surgery.herding_order(FEATURES, passes=0)
    tx, rows = surgery.pair_grab(512, initial_order=start), FEATURES.astype("f4")
    state = surgery.next_epoch(tx.update(rows[start], tx.init(rows[0]))[1])
    expected = surgery.example_order(state)
    np.testing.assert_array_equal(surgery.herding_order(rows, passes=1), expected)


def test_tokens_against_numpy():
    tokens = TOKENS % 5  # so few columns that no two share a bucket
    counts = counted(tokens)
    squared_weights = np.rint(2**15 / np.sqrt(counts.sum(0)))
    # Integers keep the ties, which a rounded root of the weight would break.
    vectors = np.repeat(counts, 4, axis=1) * np.concatenate(
        [four_squares(int(x)) for x in squared_weights]
    )
    start = surgery.token_order(tokens, passes=0)
    assert surgery.token_order(tokens).tolist() == halved(vectors, start, 10)


def four_squares(total):
    """Four integers whose squares have this sum."""
    roots = np.arange(int(total**0.5) + 1)
    pairs = {a * a + b * b: (a, b) for a in roots for b in roots}
    return next((*x, *pairs[total - n]) for n, x in pairs.items() if total - n in pairs)


@pytest.mark.parametrize("size", [16, 64])
def test_batches_are_closer_to_the_corpus_than_a_shuffles(size):
    counts = counted(TOKENS)
    vectors = counts * counts.mean(0) ** -0.25
    shuffles = (np.random.default_rng(i).permutation(512) for i in range(10))
    best = min(straying(vectors, x, size) for x in shuffles)
    assert straying(vectors, surgery.token_order(TOKENS), size) < 0.8 * best


def test_pairs_count_where_the_tokens_are_alike():
    is_rising = np.arange(256) < 128
    order = surgery.token_order(np.where(is_rising[:, None], [1, 2, 3], [3, 2, 1]))
    assert np.abs(is_rising[order].reshape(-1, 16).sum(1) - 8).max() <= 1


@BOTH
def test_the_key_alone_sets_the_order(order_of, rows):
    expected = order_of(rows, key=3)
    for key in (np.int64(3), jax.random.key(3), jax.random.PRNGKey(3)):
        np.testing.assert_array_equal(order_of(rows, key=key), expected)
    for same in (rows.tolist(), jnp.asarray(rows), np.asfortranarray(rows, ">i2")):
        np.testing.assert_array_equal(order_of(same, key=3), expected)
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    with jax.enable_x64(True), jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(order_of(rows, key=3), expected)
    assert (order_of(rows, key=4) != expected).mean() > 0.9


def test_every_host_and_version_gives_these_orders():
    """A resumed run works its order out again."""
    rows = np.random.RandomState(0).zipf(1.3, (300, 24)) % 50_000
    orders = surgery.token_order(rows), surgery.herding_order(1 / (1 + rows))
    digests = [hashlib.sha256(x.astype("<i8")).hexdigest()[:12] for x in orders]
    assert digests == ["1f251eb68597", "920dfb57d6c8"]


@settings(max_examples=8)
@given(count=st.integers(0, 70), length=st.integers(0, 2), same=st.booleans())
def test_any_input_gives_a_permutation(count, length, same):
    rows = corpus(count, length) * (not same)
    for order_of in (surgery.token_order, surgery.herding_order):
        assert sorted(order_of(rows)) == list(range(count))


@pytest.mark.parametrize("rows", [[], [[7, 8]], np.ones((0, 4), int), [[0]] * 3])
def test_tiny_inputs_are_ordinary(rows):
    for order in (surgery.token_order(rows), surgery.herding_order(rows)):
        assert order.dtype.kind == "i"
        assert sorted(order) == list(range(len(rows)))


@pytest.mark.parametrize(
    ("scale", "offset"), [(2.0**-1070, 0), (2.0**1020, 0), (1, 1e12)]
)
def test_units_and_offsets_change_nothing(scale, offset):
    order = surgery.herding_order(scale * FEATURES + offset)
    np.testing.assert_array_equal(order, surgery.herding_order(FEATURES))


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, np.uint8])
def test_one_hot_labels_give_each_batch_its_share(dtype):
    labels = np.repeat([0, 1, 2], [384, 96, 32])
    features = np.eye(3, dtype=dtype)[labels]
    batches = labels[surgery.herding_order(features)].reshape(-1, 32)
    counts = np.eye(3)[batches].sum(1)
    assert np.abs(counts - [24, 6, 2]).max() <= 1
    np.testing.assert_array_equal(features, np.eye(3)[labels])


def test_large_ids_are_told_apart():
    is_high = np.arange(256) < 128
    order = surgery.token_order(np.where(is_high, 2**32 - 1, 2**16 - 1)[:, None])
    assert np.abs(is_high[order].reshape(-1, 16).sum(1) - 8).max() <= 1


@pytest.mark.parametrize("dtype", [bool, int, float])
def test_padding_is_not_read(dtype):
    padded = np.pad(TOKENS, ((0, 0), (0, 3)))
    padded[:, -3:] = np.random.default_rng(0).integers(-100, 2**40, (512, 3))
    mask = np.broadcast_to(np.arange(19) < 16, padded.shape).astype(dtype)
    before, order = padded.copy(), surgery.token_order(padded, mask=mask)
    np.testing.assert_array_equal(order, surgery.token_order(TOKENS))
    np.testing.assert_array_equal(padded, before)


def test_no_pair_spans_two_packed_documents():
    segments = np.broadcast_to(np.repeat([1, 2], 8), TOKENS.shape)
    swapped = np.roll(TOKENS, 8, axis=1)
    orders = [surgery.token_order(x, mask=segments) for x in (TOKENS, swapped)]
    np.testing.assert_array_equal(*orders)
    assert (surgery.token_order(swapped) != surgery.token_order(TOKENS)).any()


@pytest.mark.parametrize("mask", [np.arange(16) // 4, np.zeros(16, bool)])
def test_a_mask_that_looks_mistaken_warns(mask, recwarn):
    surgery.token_order(TOKENS, mask=np.broadcast_to(np.arange(16) > 3, TOKENS.shape))
    assert not recwarn
    surgery.token_order(TOKENS, mask=np.broadcast_to(mask, TOKENS.shape))
    assert "Count segment ids from 1" in str(recwarn[0].message)
    assert recwarn[0].filename == __file__


def test_a_memory_map_is_read_a_window_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(halving, "WINDOW_SIZE", 2**17)
    tokens = corpus(2048, 1024).astype("int64")
    np.save(tmp_path / "tokens.npy", tokens)
    mapped = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    order = surgery.token_order(mapped, passes=3)
    assert sorted(order) == list(range(2048))
    # Every window draws on the whole file, which is sorted.
    means = tokens.mean(1, keepdims=True)
    shuffle = np.random.default_rng(0).permutation(2048)
    assert straying(means, order, 32) < 0.5 * straying(means, shuffle, 32)

    tracemalloc.start()
    surgery.herding_order(mapped, passes=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tokens.nbytes / 4


@BOTH
def test_only_long_work_shows_progress(order_of, rows, capsys, monkeypatch):
    for tick, expected in ((0.01, ""), (1, f"{order_of.__name__}: 75% in 3 s\n")):
        clock = types.SimpleNamespace(monotonic=itertools.count(0, tick).__next__)
        monkeypatch.setattr(progress, "time", clock)
        order_of(rows, passes=4)
        assert capsys.readouterr() == ("", expected)


def test_grain_keeps_each_sources_order_in_a_mixture_and_resumes():
    sources = [corpus(64, seed=i) for i in range(2)]
    orders = list(map(surgery.token_order, sources))
    datasets = [
        grain.MapDataset.source(order).map(lambda at, i=i: np.array([i, at]))
        for i, order in enumerate(orders)
    ]
    selection = surgery.proportional_sampler([3, 1]).selection(10, 8)
    mixed = grain.MapDataset.select_from_datasets(datasets, selection).batch(8)
    first, second = (iter(mixed.to_iter_dataset()) for _ in range(2))
    batches = [next(first) for _ in range(4)]
    second.set_state(first.get_state())
    read = np.concatenate([*batches, *second])
    for i, count in enumerate([60, 20]):
        np.testing.assert_array_equal(read[read[:, 0] == i, 1], orders[i][:count])


def changed(rows, value):
    rows = rows.astype(type(value))
    rows[37, 2] = value
    return rows


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        (changed(TOKENS, -100), {}, ValueError, "sequence 37 has -100. Mark any pad"),
        (changed(TOKENS, 2**32), {}, ValueError, "sequence 37 has 4294967296"),
        (TOKENS * 1.0, {}, TypeError, "ids, got ndarray of float64"),
        (["some text"], {}, TypeError, "tokenizer's ids"),
        ({"input_ids": TOKENS}, {}, TypeError, "got dict of .* as one array"),
        (np.ma.masked_equal(TOKENS, TOKENS[0, 0]), {}, TypeError, "a masked array"),
        (TOKENS.ravel(), {}, ValueError, r"got \(8192,\).*reshape"),
        ([[1, 2], [3]], {}, ValueError, "rows of tokens differ in length. Pad"),
        (TOKENS, {"mask": TOKENS[0] > 0}, ValueError, r"\(512, 16\), got \(16,\)"),
        (TOKENS, {"mask": changed(TOKENS, 0.5)}, ValueError, "37 has 0.5. For weights"),
        (TOKENS, {"mask": changed(TOKENS, -1)}, ValueError, "0 at padding"),
        (TOKENS, {"mask": TOKENS.astype(str)}, TypeError, "bools or segment ids"),
        (TOKENS, {"passes": -1}, ValueError, "passes must be at least 0"),
        (TOKENS, {"key": None}, TypeError, "key must be an int"),
    ],
)
def test_bad_tokens(tokens, options, error, message):
    with pytest.raises(error, match=message):
        surgery.token_order(tokens, **options)


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (changed(FEATURES, np.nan), ValueError, "row 37 holds a NaN"),
        (changed(FEATURES, -np.inf), ValueError, "row 37 holds a NaN or an infinity"),
        (FEATURES[:, 0], ValueError, "labels as one-hot rows"),
        (FEATURES * 1j, TypeError, "real numbers, got complex128"),
        ({"a": FEATURES}, TypeError, "Give one array"),
        (np.ma.masked_less(FEATURES, 0), TypeError, "features is a masked array"),
        ([[1, 2], [3]], ValueError, "differ in length"),
    ],
)
def test_bad_features(features, error, message):
    with pytest.raises(error, match=message):
        surgery.herding_order(features)


@pytest.mark.parametrize("order", [surgery.token_order, surgery.herding_order])
def test_ordering_under_jit_is_refused(order):
    for fn in order, lambda _: order(TOKENS):
        with pytest.raises(TypeError, match="can't be ordered under jit"):
            jax.jit(fn)(TOKENS)
