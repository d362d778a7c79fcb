"""Lines on stderr that show long work on the host to be moving."""

import sys
import time
from collections.abc import Callable

_FIRST_WAIT, _LONGEST_WAIT = 2.0, 30.0  # seconds between lines


def reporter(name: str) -> Callable[[str], None]:
    """Returns `report(done)`, which prints seldom, and never for short work."""
    start, due = time.monotonic(), _FIRST_WAIT

    def report(done: str) -> None:
        nonlocal due
        if (spent := time.monotonic() - start) > due:
            print(f"{name}: {done} in {spent:.0f} s", file=sys.stderr)
            due = spent + min(spent, _LONGEST_WAIT)

    return report
