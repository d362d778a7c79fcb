"""Stacked gradients: trees like `params` whose leaves stand for `[rows, *shape]`.

`reading` turns a user's tree into `Rows`, a protocol for all that a method may ask.
`StoredRows` are in memory, and each of their leaves is a `Leaf`: `Dense` or `Factored`.
`LazyRows` hold a backward pass instead. No method can tell which kind it has.
`geometry` reduces rows to norms and cosines, which is all that most methods see.
"""
