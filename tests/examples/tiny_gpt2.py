"""The language-model example's modules, and a tiny random GPT-2 to run them on."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples")
    gpt2, text_folders, script, flag_parser = map(
        importlib.import_module,
        ["gpt2", "text_folders", "language_model", "language_model_flags"],
    )

ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789"
WIDTH, INNER, HEADS, LAYERS, POSITIONS, EPSILON = 12, 20, 3, 2, 16, 1e-2
CONFIG = {
    "model_type": "gpt2",
    "vocab_size": len(ALPHABET) + 1,
    "eos_token_id": len(ALPHABET),
    "n_positions": POSITIONS,
    "n_embd": WIDTH,
    "n_inner": INNER,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "layer_norm_epsilon": EPSILON,
}


def random_weights():
    shapes = {"ln_f": (WIDTH,)}
    for i in range(LAYERS):
        shapes |= {
            f"h.{i}.ln_1": (WIDTH,),
            f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{i}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{i}.ln_2": (WIDTH,),
            f"h.{i}.mlp.c_fc": (WIDTH, INNER),
            f"h.{i}.mlp.c_proj": (INNER, WIDTH),
        }
    biases = {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}
    shapes |= {"wte": (len(ALPHABET) + 1, WIDTH), "wpe": (POSITIONS, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | biases
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(x, np.float32) / 2 for name, x in shapes.items()}


WEIGHTS = random_weights()


def numpy_logits(tokens, weights=WEIGHTS):
    """GPT-2 in float64, a layer and a head at a time."""
    w = {name: x.astype(np.float64) for name, x in weights.items()}

    def norm(x, name):
        centred = x - x.mean(1, keepdims=True)
        unit = centred / np.sqrt(x.var(1, keepdims=True) + EPSILON)
        return unit * w[f"{name}.weight"] + w[f"{name}.bias"]

    def affine(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def attend(q, k, v):
        scores = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
        return scores / scores.sum(1, keepdims=True) @ v

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{i}" for i in range(LAYERS)):
        parts = np.hsplit(affine(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3 * HEADS)
        heads = [attend(*parts[head::HEADS]) for head in range(HEADS)]
        x = x + affine(np.hstack(heads), f"{h}.attn.c_proj")
        y = affine(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + affine(y, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def numpy_loss(tokens, weights=WEIGHTS):
    logits = numpy_logits(tokens[:-1], weights)
    right = logits[np.arange(len(logits)), tokens[1:]]
    return np.mean(np.log(np.exp(logits).sum(1)) - right)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def configure(**changes):
    write({"model/config.json": json.dumps(CONFIG | changes).encode()})


TWO = "--domain words=words --domain digits=digits"


def arguments(text):
    return f"--model model --length 8 --learning-rate 0.03 {text}".split()


def prepare(text):
    flags = script.parse_flags(arguments(text))
    config, domains = script.load_domains(flags)
    loader = script.batches(domains, script.make_sampler(domains, flags.steps), flags)
    return flags, config, domains, loader


def refusal(text):
    with pytest.raises(SystemExit) as caught:
        script.main(arguments(text))
    assert "\n" not in caught.value.code
    return caught.value.code
