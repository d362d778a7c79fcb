"""A gradient balancer's state as format 2 laid it out, to stand for an old run's."""

import collections

import numpy as np

AverageGram = collections.namedtuple("AverageGram", "gram factors presence")
State = collections.namedtuple(
    "State", "task_weights task_norms task_cosines average memory"
)


def measured(balancer):
    """A state that has measured rows of different lengths."""
    state = balancer.init()
    lengths = np.arange(1.0, len(state.task_weights) + 1, dtype="float32")
    return balancer.measure(state, np.diag(lengths))


def in_format_2(state):
    return State(*state[:3], AverageGram(*state.average[:3]), state.memory)
