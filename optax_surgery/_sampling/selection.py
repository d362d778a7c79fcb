"""The task and index of every example in a run, for a loader to read."""

import bisect
import operator
import zlib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from optax_surgery._sampling.dealing import deal

# A chunk of about this many counts is unpacked to read one batch.
_CHUNK_COUNTS = 2**13
_LEAST_CHUNK_STEPS = 16


class Selection:
    """`selection[position]` is `(task, index within that task)`, as Python ints.

    Step s has the positions from `s * batch_size`. It holds only each batch's counts,
    compressed, so it can be pickled and read in any order.
    """

    def __init__(
        self, names: tuple[Hashable, ...], batch_size: int, counts: Iterable[np.ndarray]
    ) -> None:
        self._num_tasks, self._batch_size = len(names), batch_size
        self._dtype = np.min_scalar_type(batch_size)
        self._starts, self._chunks = [0], list[bytes]()
        totals, checksum = np.zeros(len(names), np.int64), 0
        height = max(_CHUNK_COUNTS // len(names), _LEAST_CHUNK_STEPS)
        for block in counts:
            for chunk in np.split(block, range(height, len(block), height)):
                packed = totals.tobytes() + chunk.T.astype(self._dtype).tobytes()
                self._chunks.append(zlib.compress(packed, 1))
                self._starts.append(self._starts[-1] + len(chunk))
                totals += chunk.sum(axis=0)
                checksum = zlib.crc32(packed, checksum)
        # Grain refuses a loader's checkpoint if this has changed.
        contents = f"tasks {list(names)}, crc {checksum:08x}"
        self._summary = f"{len(self)} positions, {contents}"
        self._recent: tuple[int, list[tuple[int, int]]] = -1, []

    def __len__(self) -> int:
        return self._starts[-1] * self._batch_size

    def __getitem__(self, position: int) -> tuple[int, int]:
        position, length = operator.index(position), len(self)
        if not -length <= position < length:
            raise IndexError(
                f"position must be under {length}, got {position}. Make the selection "
                "with more steps."
            )
        step, place = divmod(position % length, self._batch_size)
        recent = self._recent  # read once, since another thread may replace it
        if recent[0] != step:
            self._recent = recent = step, self._batch(step)
        return recent[1][place]

    def __repr__(self) -> str:
        return f"Selection({self._summary})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recent": (-1, [])}

    def _batch(self, step: int) -> list[tuple[int, int]]:
        number = bisect.bisect_right(self._starts, step) - 1
        packed, row = zlib.decompress(self._chunks[number]), step - self._starts[number]
        totals = np.frombuffer(packed, np.int64, self._num_tasks)
        chunk = np.frombuffer(packed, self._dtype, offset=totals.nbytes)
        chunk = chunk.reshape(self._num_tasks, -1).astype(np.int64)
        counts, firsts = chunk[:, row], totals + chunk[:, :row].sum(axis=1)

        tasks = np.repeat(np.arange(self._num_tasks, dtype=np.int16), counts)
        ranks = np.arange(self._batch_size) - (np.cumsum(counts) - counts)[tasks]
        dealt, indices = deal(tasks, step), np.empty_like(ranks)
        indices[dealt.argsort(kind="stable")] = firsts[tasks] + ranks
        return list(zip(dealt.tolist(), indices.tolist()))
