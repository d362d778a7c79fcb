"""The language-model example's flags, texts and model files, good and bad."""

import json
import os
import shutil
from pathlib import Path

import chex
import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.utils import httpx

from tests.examples.tiny_gpt2 import (
    ALPHABET,
    POSITIONS,
    TWO,
    WEIGHTS,
    configure,
    gpt2,
    numpy_logits,
    refusal,
    script,
    text_folders,
    write,
)

pytestmark = pytest.mark.usefixtures("downloads")


@pytest.mark.parametrize(
    ("source", "prefix", "dtype"),
    [("model", "", "float32"), ("tiny/gpt2", "transformer.", "bfloat16")],
)
def test_logits_are_those_of_numpy(source, prefix, dtype):
    weights = {name: x.astype(dtype) for name, x in WEIGHTS.items()}
    saved = {prefix + name: x for name, x in weights.items()}
    safetensors.numpy.save_file(saved, "model/model.safetensors")
    model = gpt2.GPT2(gpt2.load_config(source))
    variables = gpt2.load_variables(source, model, jax.random.key(0))
    tokens = np.random.default_rng(0).integers(len(ALPHABET), size=POSITIONS)
    logits = jax.jit(model.apply)(variables, tokens)
    np.testing.assert_allclose(logits, numpy_logits(tokens, weights), atol=2e-5)


@pytest.mark.parametrize(("size", "held_out"), [(50, 1), (503, 10), (5000, 32)])
def test_no_token_is_both_trained_on_and_held_out(size, held_out, capsys):
    split = text_folders.split("a", np.arange(size), length=4)
    assert split.held_out.shape == (held_out, 5)
    assert sorted(np.concatenate(split, axis=None)) == list(range(size - size % 5))
    assert f"{size % 5} tokens left over" in capsys.readouterr().out


def test_an_untidy_folder_is_read_and_what_is_skipped_is_named(capsys, monkeypatch):
    text = {"a.txt": b"\xef\xbb\xbfone\r\ntwo\r\n", "b/c/d": "é語".encode()}
    skipped = {
        "blank": b" \n",
        "copy": b"one\ntwo\n",
        "image.png": b"\x89PNG\r\n",
        "latin": "é".encode("latin-1"),
        "wide": "wide".encode("utf-16"),
    }
    files = text | skipped | {".git/HEAD": b"ref", "b/__pycache__/x": b"x"}
    write({f"mine/{name}": content for name, content in files.items()})
    os.symlink("..", "mine/b/loop")
    os.symlink("gone", "mine/broken")
    os.symlink("../tail/a", "mine/link")
    os.mkdir("mine/locked")  # no mode would keep root out
    monkeypatch.setattr(os, "access", lambda path, _: path.name != "locked")
    read = text_folders.read_domains({"mine": Path("mine")})
    assert read == {"mine": ["one\ntwo\n", "é語", "xyz" * 100]}
    assert set(capsys.readouterr().out.splitlines()[1:]) == {
        "  skipped as hidden or a cache: '.git/HEAD', 'b/__pycache__/x'",
        "  skipped as a linked or locked folder, or not a file: "
        "'b/loop', 'broken', 'locked'",
        "  skipped as empty: 'blank'",
        "  skipped as a copy of another file: 'copy' (of mine/a.txt)",
        "  skipped as unreadable as UTF-8: 'image.png', 'latin', 'wide'",
    }


def test_the_default_domains_have_text():
    texts = text_folders.read_domains(dict(script.parse_flags([]).domain))
    assert [sum(map(len, files)) > 100_000 for files in texts.values()] == [True] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--domain a=words", "Add another --domain"),
        (f"{TWO} --domain tail", "isn't NAME=FOLDER"),
        (f"{TWO} --domain words=tail", "Two domains are named words"),
        (f"{TWO} --domain a=gone", "gone is not a folder"),
        (f"{TWO} --domain a=tail/a", "tail/a is not a folder"),
        (f"{TWO} --domain a=empty", "empty has no text"),
        (f"{TWO} --domain a=binary", "binary has no text"),
        (f"{TWO} --domain a=tail/../words", "don't overlap"),
        (f"{TWO} --domain a=.", "don't overlap"),
        (f"{TWO} --keep words=tail", "Two domains are named words"),
        (f"{TWO} --keep a=words", "don't overlap"),
        (f"{TWO} --budget 0.1", "Add --keep"),
        (f"{TWO} --keep a=tail --budget nan", "--budget must be finite"),
        (f"{TWO} --survey-batches 2", "must be at least 3"),
        (f"{TWO} --steps 0", "--steps must be above 0"),
        (f"{TWO} --learning-rate nan", "--learning-rate must be above 0"),
        (f"{TWO} --lora-rank -1", "--lora-rank is negative"),
        (f"{TWO} --seed -1", "--seed must be from 0"),
        (f"{TWO} --plot picture.txt", "--plot must end in"),
        (f"{TWO} --plot tail/a/picture.png", "--plot has no folder"),
        (f"{TWO} --plot gs://b/x.png", "--plot can't be a URL"),
        (f"{TWO} --save gs://b/x", "--save can't be a URL"),
        (f"{TWO} --domain a=gs://b/x", "is not a folder"),
    ],
)
def test_bad_flags_are_refused_before_any_download(text, message, downloads):
    os.mkdir("empty")
    write({"binary/a": b"\xff\0"})
    assert message in refusal(f"--model tiny/gpt2 {text}")
    assert not downloads


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("--domain a=short", {}, "has 89 tokens, and needs 90"),
        ("--length 17", {}, "has 16 positions"),
        ("--model no/such", {}, "Check the name"),
        ("", {"model_type": "bert"}, "model_type 'bert'"),
        ("", {"activation_function": "relu"}, "activation_function='relu'"),
        ("", {"activation_function": "gelu"}, "activation_function='gelu'"),
        ("", {"eos_token_id": [37, 0]}, "past its vocab_size of 37"),
        ("", {"vocab_size": 30, "eos_token_id": 0}, "past its vocab_size of 30"),
        ("", {"eos_token_id": 37}, "past its vocab_size of 37"),
    ],
)
def test_a_misfit_is_refused_before_the_weights_come(text, changes, message, downloads):
    configure(**changes)
    write({"short/a": b"a" * 88})
    assert message in refusal(f"{TWO} --model tiny/gpt2 {text}")
    assert "model.safetensors" not in downloads


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_broken_file_of_the_model_is_named(name):
    shutil.copytree("model", "partial", ignore=shutil.ignore_patterns(name))
    assert f"Can't read partial/{name}" in refusal(f"{TWO} --model partial")
    write({f"model/{name}": b"version 1 of a large-file pointer"})
    assert f"Can't read model/{name}" in refusal(TWO)


@pytest.mark.parametrize("changes", [{"n_layer": 3}, {"n_inner": None}])
def test_weights_that_are_not_the_configuration_s_are_refused(changes):
    configure(**changes)
    assert "has no tensor h." in refusal(TWO)


def load(source):
    model = gpt2.GPT2(gpt2.load_config(source))
    return gpt2.load_variables(source, model, jax.random.key(0))


@pytest.mark.parametrize(
    "changes",
    [
        {"eos_token_id": [len(ALPHABET)]},
        {"eos_token_id": [len(ALPHABET), 3]},
        {"activation_function": "gelu_pytorch_tanh"},
        {"activation_function": "gelu_fast"},
    ],
)
def test_other_spellings_of_a_configuration_are_the_same_model(changes):
    expected = gpt2.load_config("model")
    configure(**changes)
    assert gpt2.load_config("model") == expected


def shard_the_weights():
    os.remove("model/model.safetensors")
    files = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(WEIGHTS)}
    for file in set(files.values()):
        part = {name: x for name, x in WEIGHTS.items() if files[name] == file}
        safetensors.numpy.save_file(part, f"model/{file}")
    index = json.dumps({"metadata": {}, "weight_map": files})
    write({"model/model.safetensors.index.json": index.encode()})


@pytest.mark.parametrize("source", ["model", "tiny/gpt2"])
def test_sharded_weights_load_as_one_file_does(source, downloads):
    expected = load("model")
    shard_the_weights()
    chex.assert_trees_all_equal(load(source), expected)
    assert len(downloads) == len(set(downloads))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("part-1.safetensors", None),
        ("part-1.safetensors", safetensors.numpy.save(WEIGHTS)[:-9]),
        ("model.safetensors.index.json", b'{"weight_map": {"wte.we'),
        ("model.safetensors.index.json", b"{}"),
        ("config.json", b"[]"),
    ],
    ids=["no shard", "cut shard", "cut index", "empty index", "list for config"],
)
def test_a_missing_or_broken_file_of_a_sharded_model_is_named(name, content):
    shard_the_weights()
    os.remove(f"model/{name}")
    if content:
        write({f"model/{name}": content})
    assert f"Can't read model/{name}" in refusal(TWO)


@pytest.mark.parametrize(
    "error",
    [
        httpx.RemoteProtocolError("peer closed connection"),
        httpx.ReadTimeout("timed out"),
        RuntimeError("Data processing error\nin a chunk"),
        OSError("Consistency check failed"),
    ],
)
def test_a_cut_download_is_explained(error, monkeypatch):
    def download(source, name):
        if name == "model.safetensors":
            raise error
        return f"model/{name}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    message = refusal(f"{TWO} --model tiny/gpt2")
    assert "model.safetensors didn't come" in message
    assert str(error).splitlines()[0] in message


@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
    ],
    ids=["column-major", "reversed", "strided", "layers last"],
)
def test_weights_are_saved_alike_however_they_lie_in_memory(lay_out):
    os.mkdir("tuned")
    variables = jax.tree.map(lambda x: lay_out(np.asarray(x)), load("model"))
    gpt2.save(variables, "model", Path("tuned"))
    saved = safetensors.numpy.load_file("tuned/model.safetensors")
    chex.assert_trees_all_equal(saved, WEIGHTS)
