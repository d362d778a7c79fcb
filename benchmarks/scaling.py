"""Bytes on each device in each step, by formula. Tests check these against XLA's."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.timing import table


class Run(NamedTuple):
    """Float32 gradients, on Explicit axes."""

    parameters: int
    leaves: int
    devices: int
    rows: int
    examples: int

    @property
    def whole(self) -> int:
        return 4 * self.parameters

    @property
    def shard(self) -> int:
        return self.whole // self.devices

    @property
    def stacked(self) -> int:
        return self.rows * self.shard

    @property
    def block(self) -> int:
        """The rows that an ordering balances at once, for large dense leaves."""
        return min(max(self.rows // 8, 1), 16)

    def products(self, count: int) -> int:
        return 4 * count * self.leaves


class Cost(NamedTuple):
    """`moved` is with the parameters sharded, and `moved_by_rows` with the rows.

    `scratch` is a bound, with the parameters sharded. The others are exact.
    """

    gradients: int
    state: int
    scratch: int
    moved: int
    moved_by_rows: int


def _linear(run: Run) -> Cost:
    return Cost(run.stacked, 0, 2 * run.shard, 0, run.whole)


def _gram(run: Run) -> Cost:
    small = run.products(run.rows**2)
    return Cost(run.stacked, 0, 3 * run.shard, small, run.stacked + run.whole + small)


def _graddrop(run: Run) -> Cost:
    return Cost(run.stacked, 0, 2 * run.stacked + 5 * run.shard, 0, 5 * run.whole)


def _trimmed_mean(run: Run) -> Cost:
    scratch = run.stacked // 32 + run.shard
    return Cost(run.stacked, 0, scratch, 0, run.stacked + run.whole)


def _excess_mtl(run: Run) -> Cost:
    scratch, by_rows = 2 * run.stacked + run.shard, (run.rows + 1) * run.whole
    return Cost(run.stacked, run.stacked, scratch, run.products(run.rows), by_rows)


def _ordering(copies: int, vectors: float) -> Callable[[Run], Cost]:
    def cost(run: Run) -> Cost:
        small = run.products(int(vectors * run.rows) * (run.block + 1))
        state = copies * run.shard + 5 * run.examples
        scratch = 4 * (run.block + 1) * run.shard
        by_rows = run.stacked + 2 * run.whole + small
        return Cost(run.stacked, state, scratch, small, by_rows)

    return cost


FAMILIES: dict[str, Callable[[Run], Cost]] = {
    "average": _linear,
    "pcgrad": _gram,
    "graddrop": _graddrop,
    "trimmed_mean": _trimmed_mean,
    "excess_mtl": _excess_mtl,
    "grab": _ordering(3, 1),
    "pair_grab": _ordering(2, 0.5),
    "cd_grab": _ordering(1, 0.5),
    "graft": lambda run: Cost(run.shard, 0, 2 * run.shard, run.products(2), 0),
}


def in_units(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def report() -> str:
    lines = []
    for name, cost in FAMILIES.items():
        rows = 256 if "grab" in name else 8
        sizes = (10**9, 200), (70 * 10**9, 700)
        costs = [cost(Run(*size, 256, rows, 10**7)) for size in sizes]
        cells = [" / ".join(map(in_units, pair)) for pair in zip(*costs)]
        # Eight tasks can't be divided between 256 devices.
        lines.append([f"`{name}`", *cells[:4], cells[4] if rows == 256 else ""])
    header = [
        "1B / 70B",
        "Gradients",
        "State",
        "Scratch",
        "Moved",
        "Moved, rows sharded",
    ]
    return table(header, lines)


if __name__ == "__main__":
    print(report())
