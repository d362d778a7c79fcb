"""Loss balancers, which turn the tasks' losses into one scalar and see no gradient.

Each gives `balancer` a function from its memory and the losses to that scalar, and one
that learns from a step. Masks, checks and losses that aren't finite are handled there.
"""
