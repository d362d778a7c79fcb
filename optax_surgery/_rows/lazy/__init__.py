"""Stacked gradients that hold the backward pass instead of its result.

A weighted sum of the rows is one ordinary pass. Anything else runs the pass that gives
every row, and reduces each layer's as soon as they exist, so they are never all held.
"""
