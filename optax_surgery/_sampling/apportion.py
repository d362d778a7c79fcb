"""A sequence of tasks that tracks changing probabilities as closely as can be.

Tijdeman, The chairman assignment problem, 1980: each turn of a task has a step before
which it would be too early, and one after which it would be too late. Always serving
the earliest deadline keeps every count less than 1 from its expectation. Serving the
task that is furthest behind doesn't.
"""

import heapq
from collections.abc import Iterable
from typing import Any

import numpy as np

# Probabilities, `[steps, tasks]`, and their sums since step 0.
Block = tuple[np.ndarray, np.ndarray]


def apportion(blocks: Iterable[Block], num_steps: int) -> np.ndarray:
    """A task for each step, from the probabilities of a few steps at a time."""
    if num_steps == 0:
        return np.zeros(0, int)
    releases, deadlines = _windows(blocks, num_steps)
    served = [0] * len(releases)
    waiting = [(steps[0], task) for task, steps in enumerate(releases) if steps]
    heapq.heapify(waiting)
    ready: list[tuple[float, int]] = []
    tasks = np.empty(num_steps, int)
    for step in range(num_steps):
        while waiting and (waiting[0][0] <= step or not ready):
            task = heapq.heappop(waiting)[1]
            heapq.heappush(ready, (deadlines[task][served[task]], task))
        tasks[step] = task = heapq.heappop(ready)[1]
        served[task] += 1
        if served[task] < len(releases[task]):
            heapq.heappush(waiting, (releases[task][served[task]], task))
    return tasks


def _windows(
    blocks: Iterable[Block], num_steps: int
) -> tuple[list[list[int]], list[list[float]]]:
    """For each turn of each task, its first and last step."""
    releases: list[Any] = []
    deadlines: list[Any] = []
    start = 0
    for block, expected in blocks:
        count = block.shape[1]
        margin = 1 / (2 * count)
        if not start:
            releases, deadlines = ([[] for _ in range(count)] for _ in range(2))
            before = np.zeros((2, count))
        whole = np.floor(expected)
        offsets = margin, 1 - margin
        for found, offset, turns in zip((releases, deadlines), offsets, before):
            reached = whole + (whole + offset <= expected)
            new = np.diff(reached, axis=0, prepend=turns[None])
            for step, task in np.argwhere(new).tolist():
                found[task] += [start + step] * int(new[step, task])
            turns[:] = reached[-1]
        start, totals = start + len(block), expected[-1]
    # Deadlines past the end are where the last probabilities would put them.
    for task, (first, last) in enumerate(zip(releases, deadlines)):
        if len(last) < len(first):
            short = len(first) - margin - totals[task]
            last.append(num_steps - 1 + np.ceil(short / max(block[-1, task], 1e-300)))
    return releases, deadlines
