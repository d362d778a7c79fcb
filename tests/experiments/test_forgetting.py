"""The comparison of replay's weights and budgets, on a tiny random GPT-2."""

import jax
import numpy as np
import optax
import pytest

from experiments.comparisons import forgetting, last_block, protocol, report
from experiments.comparisons.last_block import LENGTH, gpt2
from experiments.comparisons.protocol import Splits

SIZES = Splits(160, 16, 16)


@pytest.fixture(scope="module")
def tiny():
    """The whole model, and two texts that go round the same tokens in opposite ways."""
    config = gpt2.Config(
        vocab_size=8, eos_token_id=0, n_positions=LENGTH, n_embd=16, n_head=2, n_layer=2
    )
    counting = np.arange(sum(SIZES) * (LENGTH + 1))
    texts = {"new": counting % 8, "old": -counting % 8}
    tokens = {name: last_block.deal(x, SIZES) for name, x in texts.items()}
    whole = jax.jit(gpt2.GPT2(config).init)(jax.random.key(0), counting[:LENGTH] % 8)
    return config, whole, tokens


def test_no_token_is_dealt_twice():
    dealt = last_block.deal(np.arange(10 * (LENGTH + 1)), Splits(5, 2, 1))
    assert [len(x) for x in dealt] == [5, 2, 1]
    assert len(np.unique(np.concatenate(dealt))) == 8 * (LENGTH + 1)
    with pytest.raises(ValueError, match="has 3 sequences, and needs 8"):
        last_block.deal(np.arange(100), Splits(5, 2, 1))


@pytest.mark.long
def test_the_last_block_gives_the_whole_models_losses(tiny):
    config, whole, tokens = tiny
    model = last_block.freeze(config, whole["params"], tokens)
    held_out = tokens["old"].test
    logits = jax.vmap(gpt2.GPT2(config).apply, (None, 0))(whole, held_out[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, held_out[:, 1:])
    found = model.data.test["old"].first_losses
    np.testing.assert_allclose(found, losses.mean(axis=1), rtol=1e-5)


@pytest.mark.long
def test_each_way_to_keep_the_old_text_forgets_less_than_none(tiny):
    config, whole, tokens = tiny
    problem = forgetting.problem(last_block.freeze(config, whole["params"], tokens), 4)
    assert problem.evaluate(problem.init(None), problem.data.test)["lost"] == (
        pytest.approx(0, abs=1e-6)
    )
    alone, *others = (
        protocol.compete(problem, name, protocol.Budget(1, 1, 1))["curves"]["lost"]
        for name in ("replay at 0", "replay at 1", "loss_budget at 0.05", "dualproj")
    )
    assert np.shape(alone) == (1, 1)
    assert np.max(others) < alone[0][0]


def test_a_run_is_judged_against_the_sweep_at_its_own_forgetting():
    def entry(lost, new):
        return report.Entry({}, {"lost": [[lost]] * 2, "new": [[new]] * 2}, 1.0, 1)

    entries = {x: entry(1 - w, 2 + w) for x, w in forgetting.SWEEP.items()}
    entries |= dict.fromkeys([*forgetting.HELD, "dualproj"], entry(0.5, 2.6))
    assert "| 2.600 ± 0.000 | +4.0 |" in forgetting.report(entries).tables
