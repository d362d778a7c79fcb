"""A leaf of stacked gradients that is held in memory.

It stands for a `[rows, *param.shape]` array, and its sums cover this device's part.
Both kinds answer to the same methods, which `Dense` documents.
"""

from optax_surgery._rows.dense import Dense
from optax_surgery._rows.factored.leaf import Factored

Leaf = Dense | Factored
