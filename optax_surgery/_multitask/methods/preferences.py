"""Preferences of which only the ratios matter."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, inverse_scale, mean
from optax_surgery._core.tasks import NumTasks, TaskSet
from optax_surgery._multitask import lift
from optax_surgery._rows.geometry import Geometry


def read(num_tasks: NumTasks, preference: Any) -> tuple[TaskSet, Any]:
    """The tasks, and their checked preferences as a vector or None."""
    task_set = TaskSet.of(num_tasks, preference=preference)
    preference = arguments.flattened(preference)
    given = arguments.on_host(preference)
    if given is not None and given.dtype.kind in "biuf" and given.size:
        arguments.check_entries("preference", given.astype(float), minimum=0)
        if not given.any():
            raise ValueError("preference is all 0. Give some task a positive one.")
        # Counts of tokens, say, may not fit in 32 bits.
        preference = given.astype(float) / float(given.max())
    return lift.read_preference(task_set, preference)


def shares(tasks: Geometry, preference: jax.Array | None) -> jax.Array:
    """The preferences at a mean of 1 over the live tasks, and 0 for the others."""
    if preference is None:
        return tasks.live.astype(tasks.dtype)
    live = jnp.where(tasks.live, jnp.maximum(preference.astype(tasks.dtype), 0), 0)
    live = live * inverse_scale(jax.lax.stop_gradient(live.max()))
    return divide(live, mean(live, tasks.live))
