"""Four kinds of real text that come with Python, NumPy and scikit-learn."""

import sysconfig
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from experiments.comparisons.protocol import Splits

PASSAGE = 512  # bytes
# In passages. Fixed, so that a new version of a source doesn't change the mixtures.
SIZES = {"python": 2048, "english": 512, "c": 128, "numbers": 32}
HELD_OUT = 24


def sources() -> dict[str, bytes]:
    def joined(paths: Iterable[Path]) -> bytes:
        return b"\n".join(path.read_bytes() for path in sorted(paths))

    table = resources.files("sklearn.datasets.data") / "breast_cancer.csv"
    return {
        "python": joined(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")),
        "english": "\n".join(topics.values()).encode(),
        "c": joined(Path(np.get_include()).rglob("*.h")),
        "numbers": table.read_bytes(),
    }


def without_repeats(text: bytes) -> bytes:
    """Keeps a long line only once, or copied paragraphs would be in two splits."""
    seen, kept = set(), []
    for line in text.splitlines(keepends=True):
        words = line.strip()
        if len(words) < 30 or words not in seen:
            kept.append(line)
        seen.add(words)
    return b"".join(kept)


def split(text: bytes, size: int, held_out: int = HELD_OUT) -> Splits:
    """Deals out the text's passages at random, `size` of them for training."""
    stream = np.frombuffer(without_repeats(text), np.uint8)
    passages = stream[: len(stream) // PASSAGE * PASSAGE].reshape(-1, PASSAGE)
    needed = size + 2 * held_out
    if len(passages) < needed:
        raise ValueError(f"The text has {len(passages)} passages, and needs {needed}.")
    dealt = np.random.default_rng(0).permutation(passages)[:needed]
    return Splits(*np.split(dealt, [size, size + held_out]))


def load() -> Splits:
    """Each split has an array `[passages, PASSAGE]` for each domain of `SIZES`."""
    texts = sources()
    return Splits(*zip(*(split(texts[name], size) for name, size in SIZES.items())))
