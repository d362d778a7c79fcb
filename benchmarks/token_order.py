"""`token_order` on a memory map: its speed, and whether its memory grows."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import optax_surgery as surgery
from benchmarks.timing import table

VOCABULARY, PART = 50_000, 2**23
# The length of a sequence, and the number of tokens. 2**26 fill one window.
CORPORA = [(32, 2**23), (128, 2**26), (2048, 2**26), (2048, 10 * 2**26)]


def write_corpus(path: Path, size: int) -> None:
    """Ids whose frequencies follow Zipf's law, as words' do."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(size // PART):
            (VOCABULARY ** rng.random(PART)).astype("uint16").tofile(file)


def _held() -> int:
    """Without the file's own pages, which the system drops when it needs the room."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure(tokens: np.ndarray) -> tuple[float, int]:
    """The seconds, compiling included, and the most bytes that were added."""
    readings, done = [_held()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(_held())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    surgery.token_order(tokens)
    done.set()
    return time.perf_counter() - start, max(readings) - readings[0]


def report() -> str:
    surgery.token_order([[0], [1]])  # starts JAX
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, "tokens"), max(size for _, size in CORPORA))
        for length, size in CORPORA:
            tokens = np.memmap(path, "uint16", "r", shape=(size // length, length))
            seconds, memory = measure(tokens)
            figures = size / 1e6, seconds, size / seconds / 1e6, memory / 2**20
            lines.append([str(length), *(f"{x:.1f}" for x in figures)])
    header = ["Length", "Million tokens", "Seconds", "Million a second", "MiB"]
    return f"### `token_order`\n\n{table(header, lines)}"
