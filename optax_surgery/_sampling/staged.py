"""A mixture that changes by stage."""

from collections.abc import Mapping
from typing import Any

from optax_surgery._core import arguments
from optax_surgery._sampling.mixtures import Powers, Stages
from optax_surgery._sampling.sampler import TaskSampler
from optax_surgery._sampling.samplers import Sizes, as_number, read_sizes


def staged_sampler(
    stages: Mapping[Any, Sizes | TaskSampler], *, interpolate: bool = False
) -> TaskSampler:
    """Follows one mixture after another.

    Every stage lists the same tasks. To bring one in later or to drop it, give it a
    weight of 0 in the other stages.

    Args:
      stages: Maps each stage's first step to its weights, which are normalised, or to a
        sampler. One starts at 0. A sampler counts its steps from its stage's start, as
        in `optax.join_schedules`.
      interpolate: Move the probabilities in a line, from each stage's to those that the
        next one starts with.

    Returns:
      A `TaskSampler`, which gives each task's probability at any step.

    Examples:
      >>> sampler = surgery.staged_sampler({0: (1, 0), 10: (1, 1)})
      >>> sampler(9).tolist(), sampler(10).tolist()
      ([1.0, 0.0], [0.5, 0.5])
    """
    if not isinstance(interpolate, bool):
        raise TypeError(f"interpolate must be True or False, got {interpolate!r}.")
    samplers: dict[int, TaskSampler] = {}
    for key, stage in stage_items(stages):
        name = "A stage's first step"
        start = arguments.integer(name, as_number(name, key), minimum=0)
        if start in samplers:
            raise ValueError(f"Two stages start at step {start}. Keep one.")
        if not isinstance(stage, TaskSampler):
            names, weights = read_sizes(stage, f"stages[{key!r}]")
            stage = TaskSampler(names, Powers(weights, 1.0))
        samplers[start] = stage
    starts = sorted(samplers)
    if 0 not in samplers:
        raise ValueError(f"One stage must start at step 0, but they start at {starts}.")

    names = samplers[0].names
    for start in starts:
        if (own := samplers[start].names) != names:
            raise ValueError(
                f"The stage at step {start} has the tasks {list(own)}, but the first "
                f"has {list(names)}. List every task in every stage, in the same form, "
                "with a weight of 0 where it isn't used."
            )
    mixtures = tuple(samplers[start]._mixture for start in starts)
    return TaskSampler(names, Stages(tuple(starts), mixtures, interpolate))


def stage_items(stages: Any) -> list[tuple[Any, Any]]:
    if not isinstance(stages, Mapping):
        raise TypeError(
            "stages must map each stage's first step to its weights, as in "
            f"{{0: (1, 0), 1000: (1, 1)}}, got {stages!r}."
        )
    return list(stages.items())
