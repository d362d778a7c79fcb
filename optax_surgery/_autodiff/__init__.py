"""What differentiates a user's function, to give a row for each task or example.

`differentiation` and `mixed` have the three `value_and_*` functions. `mapping` makes
their dense rows, `factoring` factored ones, and `passes` lazy ones. `with_modules`
stands in front of them all, and makes a function of NNX modules pure.
"""
