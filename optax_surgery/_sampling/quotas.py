"""How many examples of each task go in each batch.

A task is owed an example whenever its expected total passes a whole number. The places
left in a batch go, one each, to the tasks that will soonest be owed another. That keeps
every total at most 1 from its expectation, where `apportion.py` keeps it under 1.

It might give a task a last example after its probability has fallen to 0. So such a
task's total is rounded as it leaves, and the others make up the difference.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

# Expectations are in fixed point, so that those of a batch add up to exactly its size.
_BITS = 40
_NEVER = 2**30
_FURTHEST = 1.9

Tables = Callable[[], Iterable[np.ndarray]]


class TooFarError(Exception):
    """A total strayed 2 from its expectation, to keep absent tasks out."""


class _Block(NamedTuple):
    """For each of some steps and each task."""

    owed: np.ndarray  # how many examples fall due
    lead: np.ndarray  # the expected total, less all that have fallen due
    eligible: np.ndarray


def batch_counts(
    tables: Tables, batch_size: int, *, strict: bool
) -> Iterator[np.ndarray]:
    """`[steps, tasks]` for each table of chances. `strict` keeps absent tasks out."""
    start, firsts = 0, []
    for block in _blocks(tables(), batch_size, strict):
        is_due = block.owed > 0
        first = np.where(is_due.any(axis=0), start + is_due.argmax(axis=0), _NEVER)
        firsts.append(first.astype(np.int32))
        start += len(is_due)
    afters = np.vstack([*firsts[1:], np.full_like(firsts[0], _NEVER)])
    afters = np.minimum.accumulate(afters[::-1])[::-1]

    start, ahead = 0, np.zeros(afters.shape[1], np.int64)
    for block, after in zip(_blocks(tables(), batch_size, strict), afters):
        steps = np.arange(start, start := start + len(block.owed))[:, None]
        due = np.vstack([np.where(block.owed > 0, steps, _NEVER)[1:], after])
        deadlines = np.minimum.accumulate(due[::-1])[::-1]
        ranks = np.where(block.eligible, (deadlines - block.lead / 4) / _NEVER, np.inf)
        counts, before = np.empty_like(block.owed), ahead
        for step, row in enumerate(zip(block.owed, block.eligible, ranks)):
            counts[step], ahead = _fill(ahead, *row, batch_size)
        aheads = before + np.cumsum(counts - block.owed, axis=0)
        if strict and np.abs(aheads - block.lead).max() > _FURTHEST:
            raise TooFarError
        yield counts


def _fill(
    ahead: np.ndarray,
    owed: np.ndarray,
    eligible: np.ndarray,
    ranks: np.ndarray,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """One batch's counts, and how far each task is then `ahead` of what it is owed."""
    counts = np.maximum(owed - ahead, 0) * eligible
    ahead = ahead + counts - owed
    spare = size - int(counts.sum())
    while spare:
        order = (ranks + 2 * ahead).argsort(kind="stable")
        if spare > 0:
            chosen, change = order[: min(spare, np.count_nonzero(eligible))], 1
        else:  # from those that are soonest due again, so can soonest catch up
            chosen, change = order[counts[order] > 0][:-spare], -1
        counts[chosen] += change
        ahead[chosen] += change
        spare -= change * len(chosen)
    return counts, ahead


def _blocks(
    tables: Iterable[np.ndarray], batch_size: int, strict: bool
) -> Iterator[_Block]:
    following = iter(tables)
    table: np.ndarray | None = next(following)
    assert table is not None
    fractions = np.zeros(table.shape[1], np.int64)
    rounded_up = np.zeros(table.shape[1], bool)
    while table is not None:
        upcoming = next(following, None)
        owed, sums = _in_fixed_point(table, batch_size, fractions)
        fractions, lead, eligible = sums[-1], sums / 2**_BITS, table > 0
        if strict:
            after = table[-1] if upcoming is None else upcoming[0]
            stays = np.vstack([eligible[1:], after > 0])
            leaves = eligible & ~stays
            early = _round_as_they_leave(owed, lead, leaves, stays, rounded_up)
            owed += np.diff(early.astype(np.int64), axis=0, prepend=rounded_up[None])
            lead, rounded_up = lead - early, early[-1]
        yield _Block(owed, lead, eligible if strict else eligible | (sums > 0))
        table = upcoming


def _in_fixed_point(
    table: np.ndarray, batch_size: int, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The whole numbers that the expected totals pass, and what is left over."""
    parts, wholes = np.modf(table * batch_size)
    parts, wholes = (parts * 2**_BITS).astype(np.int64), wholes.astype(np.int64)
    missing = ((batch_size - wholes.sum(axis=1)) << _BITS) - parts.sum(axis=1)
    parts[np.arange(len(table)), table.argmax(axis=1)] += missing
    sums = fractions + np.cumsum(parts, axis=0)
    return wholes + np.diff(sums >> _BITS, axis=0, prepend=0), sums & (2**_BITS - 1)


def _round_as_they_leave(
    owed: np.ndarray,
    lead: np.ndarray,
    leaves: np.ndarray,
    stays: np.ndarray,
    rounded_up: np.ndarray,
) -> np.ndarray:
    """Whether a task's next example fell due early, so that absent ones balance out."""
    passed = np.cumsum(owed, axis=0)
    early = rounded_up & (passed == 0)
    for step in np.flatnonzero(leaves.any(axis=1)):
        short = (lead[step] - early[step])[~stays[step]].sum()
        candidates = np.flatnonzero(leaves[step] & ~early[step] & (lead[step] > 0))
        chosen = candidates[np.argsort(-lead[step, candidates], kind="stable")]
        chosen = chosen[: max(round(short), 0)]
        early[step:, chosen] = passed[step:, chosen] == passed[step, chosen]
    return early
