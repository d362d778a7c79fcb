"""The published methods, a family to a file, each written as its paper has it.

Most are a function from `Geometry` to weights. None sees a kernel or a mesh.

Write the weights as a function at the module's level, under `jax.jit`, and pass it to
`lift.stateless` with its options by name, as `cagrad.py` does. For a method with state,
give `lift.stateful` a function to a `lift.Solution`, and the first memory, as `pcd.py`.

- The memory is a `NamedTuple` of arrays, and a random key in it is named `key`. List
  its fields in `_training/carry_over.py`, by their axes and how they start.
- `tasks.relative_norms` is rescaled at every step. To remember a norm, use
  `tasks.stats.norms`.
- A masked task looks like a zero row, and `tasks.live` is False for it. Leave its
  memory as it was.
- Check options with `_core/arguments.py`, and a decay with its `decay_rate`. Give
  per-task ones to `TaskSet.of`, and read them with its `option`.
- For a TPU, use `where` in place of `.at[]`, whose scatter is slow, and
  `solvers/svd.py` in place of `jnp.linalg.svd`, which loses small values. Put a custom
  derivative under `jax.default_matmul_precision("highest")`, which `lift` doesn't.
- The docstring needs `Returns:`, and `References:` with a link.
"""
