"""How many tasks there are and, where a dict says so, what they are called.

Rows have no names, so a dict's keys only put its values in order. Two dicts with other
keys, or in another order, would pair one task's value with another's.
"""

import dataclasses
import difflib
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Self

from optax_surgery._core import arguments

NumTasks = int | Mapping[Any, Any]

MAX_TASKS = 1024


class TaskKeysError(ValueError):
    """Two dicts that should name the same tasks don't."""


@dataclasses.dataclass(frozen=True)
class _Keys:
    """A dict's keys in row order. It has none for row `skips`, if that is given."""

    owner: str
    keys: tuple[Any, ...]
    skips: int | None = None

    def check(self, whole: Self) -> None:
        expected = [key for row, key in enumerate(whole.keys) if row != self.skips]
        if list(self.keys) != expected:
            besides = "" if self.skips is None else " besides the primary one"
            raise TaskKeysError(
                f"{self.owner} has the tasks {list(self.keys)}, but {whole.owner} has "
                f"{expected}{besides}. Use the same keys in both, and an OrderedDict "
                "for both or for neither."
            )


@dataclasses.dataclass(frozen=True)
class TaskSet:
    """The number of tasks, and the keys of the dicts that a factory was given."""

    count: int
    dicts: tuple[_Keys, ...] = ()

    @classmethod
    def of(
        cls, num_tasks: "NumTasks | TaskSet", *, limited: bool = True, **options: Any
    ) -> "TaskSet":
        """`options` are the factory's per-task ones, as the user gave them."""
        if isinstance(num_tasks, TaskSet):
            return num_tasks
        is_named = isinstance(num_tasks, Mapping)
        count = arguments.integer(
            "num_tasks",
            len(num_tasks) if is_named else num_tasks,  # type: ignore[arg-type]
            remedy=" It may also be a dict with the tasks' keys.",
        )
        if limited and count > MAX_TASKS:
            raise ValueError(
                f"num_tasks must be at most {MAX_TASKS}, got {count}. Group the tasks, "
                "or sample a subset of them at each step."
            )
        return cls(count).check(num_tasks=num_tasks, **options)

    def check(self, skips: int | None = None, **values: Any) -> Self:
        """Checks the dicts among `values`, and returns a set that knows them too."""
        dicts = self.dicts + tuple(
            _Keys(name, tuple(arguments.task_keys(x)), skips)
            for name, x in values.items()
            if isinstance(x, Mapping)
        )
        if whole := [x for x in dicts if x.skips is None]:
            for keys in dicts:
                keys.check(whole[0])
        return dataclasses.replace(self, dicts=dicts)

    def check_call(self, extra_args: Mapping[str, Any]) -> Self:
        """The same for the per-task arguments of an `update`."""
        given = {name: extra_args.get(name) for name in ("row_mask", "row_counts")}
        if all(value is None for value in given.values()):
            _warn_of_misspelling(extra_args, list(given))
        # Losses of some other number are meant for another transformation.
        losses = extra_args.get("task_losses")
        if isinstance(losses, Mapping) and len(losses) == self.count:
            given["task_losses"] = losses
        return self.check(**given)

    def row_of(self, name: str, task: Any) -> int:
        """`task` is a key of `num_tasks`, or else the index of a row."""
        keys = [key for x in self.dicts if x.owner == "num_tasks" for key in x.keys]
        if isinstance(task, Hashable) and task in keys:
            return keys.index(task)
        if (
            isinstance(task, str)
            or arguments.integer(name, task, minimum=0) >= self.count
        ):
            named = f"one of {keys}" if keys else "a key, if num_tasks is a dict"
            raise ValueError(
                f"{name} must be a row from 0 to {self.count - 1} or {named}, got "
                f"{task!r}."
            )
        return int(task)


def _warn_of_misspelling(extra_args: Mapping[str, Any], known: list[str]) -> None:
    """Not an error, since it may be meant for another transformation in the chain."""
    for name in extra_args.keys() - known:
        spelt = "row_mask" if name == "mask" else name
        for meant in difflib.get_close_matches(spelt, known, n=1, cutoff=0.75):
            warnings.warn(
                f"The aggregator ignores {name}=, so every row counts. To leave out "
                f"absent tasks, pass it as {meant}=.",
                stacklevel=2,
            )
