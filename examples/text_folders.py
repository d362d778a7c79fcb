"""From folders of text to sequences of tokens, for training and held out."""

import collections
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

FEWEST_SEQUENCES = 10  # a tenth is held out
MOST_HELD_OUT = 32


class Split(NamedTuple):
    """Each is `[sequences, length + 1]`, since the last token is only a label."""

    train: np.ndarray
    held_out: np.ndarray


def read_domains(folders: dict[str, Path]) -> dict[str, list[str]]:
    """The text of each domain's files. It prints what it skipped, and why."""
    for name, folder in folders.items():
        if not os.path.isdir(folder):
            raise SystemExit(
                f"Domain {name}: {folder} is not a folder. Give a folder of text files."
            )
    for (name, folder), (other, outer) in itertools.permutations(folders.items(), 2):
        if folder.resolve().is_relative_to(outer.resolve()):
            raise SystemExit(
                f"Domain {name}: the files in {folder} are in domain {other} too. "
                "Give folders that don't overlap."
            )
    seen: dict[str, Path] = {}
    return {name: _read_folder(name, folder, seen) for name, folder in folders.items()}


def cut(name: str, tokens: np.ndarray, length: int) -> np.ndarray:
    """Sequences that don't overlap, `[sequences, length + 1]`."""
    count, spare = divmod(len(tokens), length + 1)
    if count < FEWEST_SEQUENCES:
        raise SystemExit(
            f"Domain {name} has {len(tokens):,} tokens, and needs "
            f"{FEWEST_SEQUENCES * (length + 1):,}. Add text, or lower --length."
        )
    return tokens[: len(tokens) - spare].reshape(count, length + 1)


def split(name: str, tokens: np.ndarray, length: int) -> Split:
    """Holds some sequences out, from all over the text."""
    sequences = cut(name, tokens, length)
    count, spare = len(sequences), len(tokens) - sequences.size
    size = min(count // FEWEST_SEQUENCES, MOST_HELD_OUT)
    held_out = np.random.default_rng(0).choice(count, size, replace=False)
    print(
        f"{name}: {count - size:,} sequences to train on, {size} held out, "
        f"{spare} tokens left over"
    )
    return Split(np.delete(sequences, held_out, axis=0), sequences[held_out])


def _read_folder(name: str, folder: Path, seen: dict[str, Path]) -> list[str]:
    texts, skipped = [], collections.defaultdict(list)
    for path in sorted(folder.rglob("*")):
        if os.path.isdir(path) and not path.is_symlink() and os.access(path, os.R_OK):
            continue  # rglob gives its files too
        label = repr(str(path.relative_to(folder)))
        text, fault = _read_file(path, folder)
        if fault:
            skipped[fault].append(label)
        elif text in seen:  # or it might be both trained on and held out
            skipped["a copy of another file"].append(f"{label} (of {seen[text]})")
        else:
            texts.append(text)
            seen[text] = path
    print(f"{name}: read {len(texts):,} of the files in {folder}")
    for fault, paths in skipped.items():
        more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
        print(f"  skipped as {fault}: {', '.join(paths[:5])}{more}")
    if not texts:
        raise SystemExit(
            f"Domain {name}: {folder} has no text to read. Put UTF-8 text files in it."
        )
    return texts


def _read_file(path: Path, folder: Path) -> tuple[str, str]:
    """Either the text, or the reason to skip it."""
    if any(x[0] == "." or x == "__pycache__" for x in path.relative_to(folder).parts):
        return "", "hidden or a cache"
    if not os.path.isfile(path):
        return "", "a linked or locked folder, or not a file"
    try:
        text = path.read_text("utf-8-sig")  # drops a BOM, and reads CRLF as LF
    except (UnicodeDecodeError, OSError):
        return "", "unreadable as UTF-8"
    return (text, "") if text.strip() else ("", "empty")
