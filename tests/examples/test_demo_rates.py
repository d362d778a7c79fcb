"""The rule by which the demo chooses a learning rate."""

import numpy as np
import pytest

from examples.multitask_digits import choose_rate


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [
        ({1: [3.0], 2: [2.7], 4: [2.9], 8: [4.4]}, 2),
        ({1: [3.0], 2: [2.7], 4: [2.5], 8: [4.4]}, 2),  # 4 is at the edge
        ({8: [np.nan], 4: [2.5], 2: [2.7], 1: [3.0]}, 2),
        ({1: [3.0], 2: [2.7], 4: [2.5]}, 4),  # no edge was found
        ({1: [9.0], 2: [2.7], 4: [9.0]}, 2),  # no other works
        ({1: [2.8, 2.8], 2: [2.4, 3.6]}, 1),  # one lucky run
        ({1: [2.8, 2.8], 2: [2.4, np.nan]}, 1),
        ({1: [2.8]}, 1),
    ],
)
def test_the_best_mean_short_of_the_edge(scores, chosen):
    for unit in (1, 100):
        in_units = {rate: unit * np.array(x) for rate, x in scores.items()}
        assert choose_rate(in_units) == chosen
