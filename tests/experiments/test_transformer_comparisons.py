"""The comparisons on text: their data, their mixtures, and a few steps of each kind."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from experiments.comparisons import (
    corpus,
    grafting,
    language,
    last_block,
    mixtures,
    protocol,
    report,
    text_ordering,
    token_ordering,
)
from experiments.comparisons.__main__ import Comparison, run

SIZES = np.array(list(corpus.SIZES.values()))
EPOCHS, STEPS = 2, 20


@pytest.fixture(scope="module")
def text():
    return corpus.load()


@pytest.fixture
def bigrams(monkeypatch):
    """Stands in for the transformer, which takes seconds to compile for each method."""

    class Bigrams:
        def apply(self, table, inputs):
            return table[inputs % 128]

    monkeypatch.setattr(language, "MODEL", Bigrams())
    monkeypatch.setattr(language, "init", lambda key: jnp.zeros((128, 256)))


def last(problem, name, **options):
    options = {"learning_rate": 0.01, **options}
    *_, (model, state) = protocol.run(problem, name, options, jax.random.key(0))
    return model, state


def test_no_long_line_is_in_two_splits(text):
    def long_lines(passages):
        # A passage's first and last lines are cut short.
        lines = (x.strip() for p in passages for x in bytes(p).splitlines()[1:-1])
        return {x for x in lines if len(x) >= 30}

    for size, *splits in zip(SIZES, *text):
        assert [len(x) for x in splits] == [size, corpus.HELD_OUT, corpus.HELD_OUT]
        for a, b in itertools.combinations(map(long_lines, splits), 2):
            assert a and b and a.isdisjoint(b)


def test_text_that_repeats_itself_is_too_short():
    with pytest.raises(ValueError, match="has 0 passages"):
        corpus.split(b"A line that is long enough to be kept only once.\n" * 5000, 1)


def test_a_sequence_is_a_stretch_of_its_own_domain(text):
    ids = jnp.array([3, 0, 2, 1, 1, 3, 0, 2])
    batch = np.array(jax.jit(mixtures.sequences)(text.train, ids, jax.random.key(0)))
    assert batch.shape == (8, language.LENGTH)
    for domain, sequence in zip(ids.tolist(), batch):
        assert any(bytes(sequence) in bytes(x) for x in text.train[domain])


@pytest.mark.long
def test_the_model_does_not_see_the_byte_that_it_predicts():
    params = language.init(jax.random.key(0))
    # One text, with each of the 256 bytes in turn in its last place.
    texts = jnp.full((256, language.LENGTH), 97).at[:, -1].set(jnp.arange(256))
    losses = np.array(jax.jit(language.byte_losses)(params, texts))
    assert np.exp(-losses[:, -1]).sum() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(np.ptp(losses[:, :-1], axis=0), 0, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "alphas"),
    [("proportional", [1, 1]), ("uniform", [0, 0]), ("annealed", [1, 0.2])],
)
def test_a_sampler_draws_the_mixture_that_it_names(text, bigrams, name, alphas):
    model, _ = last(mixtures.problem(text, EPOCHS, STEPS), name)
    expected = np.mean([SIZES**x / np.sum(SIZES**x) for x in alphas], axis=0)
    np.testing.assert_allclose(model.drawn / model.drawn.sum(), expected, atol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("name", ["doremi", "doge"])
def test_the_last_run_draws_what_the_proxy_learned(text, bigrams, monkeypatch, name):
    finished, whole_run = [], protocol.run

    def recorded(problem, name, *args):
        *_, end = whole_run(problem, name, *args)
        finished.append((name, *end))
        yield end

    monkeypatch.setattr(protocol, "run", recorded)
    problem = mixtures.problem(text, EPOCHS, STEPS)
    model, _ = last(problem, name, step_size=3.0)
    names, models, states = zip(*finished)
    assert names == (*problem.earlier_runs[name], name)

    weights = optax.tree.get(states[-2], "mean_task_weights")
    assert weights.max() > 0.35
    np.testing.assert_allclose(model.drawn / model.drawn.sum(), weights, atol=0.015)
    if name == "doremi":
        np.testing.assert_array_equal(states[-2].memory[1], models[0].params)


@pytest.mark.long
def test_amortized_surgery_trains_the_transformer_on_even_batches(text):
    problem = mixtures.problem(text, EPOCHS, STEPS)
    model, _ = last(problem, "amortized(nash_mtl)")
    figures = problem.evaluate(model, problem.data.validation)
    for name in corpus.SIZES:
        assert figures[name] < 4  # it starts at log(256) = 5.5
        assert figures[f"{name} share"] == 0.25


@pytest.mark.long
def test_sketched_grab_parts_from_reshuffling_after_an_epoch(text, bigrams):
    problem = text_ordering.problem(jax.tree.map(lambda x: x[:2], text), epochs=2)
    plain, grab = (
        list(protocol.train(problem, name, {"learning_rate": 0.01}, seed=0))
        for name in ("reshuffle", "pair_grab")
    )
    np.testing.assert_allclose(grab[0], plain[0], atol=1e-4)
    assert np.abs(grab[1] - plain[1]).max() > 1e-3


@pytest.mark.long
def test_the_graft_takes_adams_tuned_rate_and_beats_it(tmp_path):
    problem = grafting.problem(corpus.sources()["python"], steps=100)
    contenders = {x: problem.contenders[x] for x in ("adam", "muon, tuned", "graft")}
    problem = problem._replace(contenders=contenders)
    budget = protocol.Budget(trials=2, tuning_seeds=1, seeds=2)
    run(Comparison(lambda: problem, budget, report.grafting, 1), tmp_path / "muon")
    results = json.loads((tmp_path / "muon.json").read_text())
    adam, muon, graft = results.values()
    assert (graft["options"], graft["trials"]) == (adam["options"], [])
    assert muon["options"].keys() - adam["options"].keys() == {"factor"}
    assert np.max(graft["curves"]["loss"]) < np.min(adam["curves"]["loss"])


def test_steps_saved_is_where_the_ordered_run_reaches_the_shuffles_loss():
    def ordered(steps):
        return [3.0 - steps, 3.5 - steps]

    losses = {"shuffle": ordered(0.93), "ordered": ordered(1), "shorter": ordered(0.8)}
    np.testing.assert_allclose(token_ordering.steps_saved(losses), 0.07)


@pytest.mark.long
def test_an_ordered_pass_beats_a_shuffle_on_bigrams():
    ids = np.frombuffer(corpus.sources()["python"], np.uint8) % 128
    tokens = last_block.deal(ids, protocol.Splits(1600, 256, 1024))

    def loss(table, x):
        logits = table[x[:, :-1]]
        return optax.softmax_cross_entropy_with_integer_labels(logits, x[:, 1:]).mean()

    data, budget = jax.tree.map(np.int32, tokens), protocol.Budget(2, 1, 5)
    setting = token_ordering.Setting(
        tokens.train, data, lambda _: jnp.zeros((128, 128)), loss, 8, (0.1, 0.3), budget
    )
    assert "| better |" in token_ordering.report(token_ordering.compete(setting)).tables


def test_a_method_is_charged_for_its_earlier_runs(tmp_path, monkeypatch):
    def contender(key, learning_rate):
        return protocol.Learner(lambda _: (), lambda params, *_: (params, ()))

    idle = protocol.Contender(contender, learning_rate=(1, 2))
    figures = ["mean", *corpus.SIZES, *(f"{x} share" for x in corpus.SIZES)]
    problem = protocol.Problem(
        protocol.Splits((), (), ()),
        lambda key: 0.0,
        lambda params, split: dict.fromkeys(figures, 1.0),
        "mean",
        dict.fromkeys(["proportional", "uniform", "doremi"], idle),
        epochs=1,
        steps_per_epoch=1,
        proxies={"proxy": idle},
        earlier_runs={"doremi": ("uniform", "proxy")},
    )
    seconds = {"proportional": 2, "uniform": 2, "doremi": 2.2, "proxy": 3}
    options = {name: {"learning_rate": 1.0} for name in problem.contenders}
    assert protocol.step_seconds(problem, options, 1).keys() == seconds.keys()

    monkeypatch.setattr(protocol, "step_seconds", lambda *_: seconds)
    monkeypatch.setattr(report.Report, "save", lambda *_: None)
    comparison = Comparison(lambda: problem, protocol.Budget(2, 1, 2), report.mixtures)
    assert "| 1.0 + 1.5 + 1.1 |" in run(comparison, tmp_path / "mixtures")
