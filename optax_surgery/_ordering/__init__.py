"""Choosing the order of examples by balancing their gradients.

`balance` gives each vector the sign that keeps a running sum short. An ordering says
which vectors to balance, and their signs send examples to the front or the back of the
next epoch's order, which `state` keeps. Before training, `halving` does the same with
stand-ins for the gradients: counts of `tokens`, or a user's `features`.
"""
