import json
import os

import huggingface_hub
import pytest
import safetensors.numpy

from tests.examples.tiny_gpt2 import ALPHABET, WEIGHTS, configure, write


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Saves three domains and a model, which a stand-in hub has as "tiny/gpt2"."""
    monkeypatch.chdir(tmp_path)
    configure()
    vocabulary = {letter: i for i, letter in enumerate(ALPHABET)}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
    }
    write({"model/tokenizer.json": json.dumps(tokenizer).encode()})
    safetensors.numpy.save_file(WEIGHTS, "model/model.safetensors")
    write({"words/a": b"abcde" * 200, "words/b": b"edcba" * 160})
    write({"digits/a": b"0123" * 150, "tail/a": b"xyz" * 100})
    asked = []

    def download(source, name):
        asked.append(name)
        if source != "tiny/gpt2":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        if not os.path.exists(f"model/{name}"):
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return f"model/{name}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked
