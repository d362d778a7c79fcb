"""A preference: how much the user cares for each task."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_surgery._core import arguments
from optax_surgery._core.numerics import divide, inverse_scale, mean, mean_weights
from optax_surgery._core.tasks import NumTasks, TaskSet


def read(num_tasks: NumTasks, preference: Any, **options: Any) -> tuple[TaskSet, Any]:
    """The tasks, and their preferences or None. `options` are other per-task ones."""
    tasks = TaskSet.of(num_tasks, preference=preference, **options)
    if preference is None:
        return tasks, None
    vector = tasks.option("preference", preference, minimum=0)
    if not arguments.is_traced(vector) and not vector.any():
        raise ValueError("preference is all 0. Give some task a positive one.")
    return tasks, vector


def read_ratios(num_tasks: NumTasks, preference: Any) -> tuple[TaskSet, Any]:
    """The same for `ratios`, brought into float32's range."""
    tasks, vector = read(num_tasks, preference)
    return tasks, vector / vector.max() if isinstance(vector, np.ndarray) else vector


def weights(preference: Any, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The live tasks' preferences, as given. The default is the mean's weights."""
    if preference is None:
        return mean_weights(live, dtype)
    return jnp.where(live, jnp.asarray(preference, dtype), 0)


def ratios(preference: Any, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The same at a mean of 1, for a method to which only their ratios matter."""
    if preference is None:
        return live.astype(dtype)
    given = jnp.maximum(weights(preference, live, dtype), 0)
    given *= inverse_scale(lax.stop_gradient(given.max()))
    return divide(given, mean(given, live))
