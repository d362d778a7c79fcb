"""All that knows a JAX primitive's name or parameters.

JAX promises nothing about those, so what a new version breaks is mended here alone.
`graphs` turns a traced function into values that are computed only when asked for, and
`primitives` says which operations are known. Two tables of rules then ask different
things of an operation: `outer_products` whether it keeps a gradient a sum of products,
and `slicing` whether it can be done a layer at a time. `origins` and `scans` use the
second to reduce each layer's rows inside the backward pass's own loop. `inspection` and
`flow` only read a function, for what it holds and for what depends on what.

A scanned leaf is reduced a layer at a time only if every operation of the backward
pass, between the scan and the leaf's gradient, has a rule. `explain_lazy` names one
that has none. To add it:

1. List the primitive in `primitives._PARAMETERS`, with the names in its equation's
   `params`, some of which a printed jaxpr leaves out. If it works entry by entry, put
   it in `ELEMENTWISE` instead, and it needs no rule of its own.
2. Otherwise add a rule to `slicing._RULES`. Given an axis of the result, it returns the
   axis to slice in each operand, or None if a slice of the result needs more than that.
   If a parameter holds the result's shape, `_apply` there must shorten it.
3. Add a model to `tests/deep_zoo.py`, and to `FALL_BACK` one where the rule must
   refuse. `pytest tests/rows/lazy/test_random_programs.py --seeds 0:200` tries more.

When a new JAX gives a primitive another parameter, the operation counts as unknown and
the deep models' tests fail. See whether the rules still hold, and then list it.
"""
