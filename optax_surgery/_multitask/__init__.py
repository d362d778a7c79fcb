"""Aggregators, which resolve conflicts between tasks.

Most go through five stages: read the rows, measure their geometry, choose weights,
combine the rows, and write a tree like the parameters. A file in `methods/` supplies
the third stage, and `lift` the rest. `method` is the interface that lets a file in
`wrappers/` put its own stage in place of one of them.
"""
