"""Reads one device's program, as the compiler wrote it."""

import math
import re

_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-done)?\("
)


def _arrays(text):
    """The number of elements and of bytes of each array named in `text`."""
    for bits, dimensions in _SHAPE.findall(text):
        count = math.prod(map(int, filter(None, dimensions.split(","))))
        yield count, count * int(bits or 8) // 8


def largest_array(compiled):
    return max(count for count, _ in _arrays(compiled.as_text()))


def largest_exchange(compiled):
    """The elements in the largest array that crosses devices, on any branch."""
    results = _COLLECTIVE.findall(compiled.as_text())
    return max((count for text in results for count, _ in _arrays(text)), default=0)


def bytes_moved(compiled):
    """What a device receives in a step that takes the cheaper side of each `cond`."""
    text = compiled.as_text()
    bodies = dict(
        re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M)
    )

    def cost(line):
        if exchange := _COLLECTIVE.search(line):
            return sum(size for _, size in _arrays(exchange[1]))
        if branches := re.search(r"branch_computations=\{(.*?)\}", line):
            return min(map(total, branches[1].split(", ")))
        if (body := re.search(r"body=(%[\w.-]+)", line)) and (each := total(body[1])):
            return each * int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
        called = re.search(r" call\(.*to_apply=(%[\w.-]+)", line)
        return total(called[1]) if called else 0

    def total(name):
        return sum(map(cost, bodies[name].splitlines()))

    return total(re.search(r"^ENTRY (%\S+)", text, re.M)[1])
