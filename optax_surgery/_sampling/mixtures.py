"""How the tasks' probabilities follow from the step."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class Mixture(Protocol):
    def at(self, step: Any) -> jax.Array:
        """In float32. `step` is an array or, past JAX's integers, a float."""

    def table(self, steps: np.ndarray) -> np.ndarray:
        """In float64, on the host: `[steps, tasks]`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Powers:
    """In proportion to `sizes ** alpha`, where `alpha` may be a schedule."""

    sizes: np.ndarray
    alpha: Callable[[Any], Any] | float | jax.Array

    def at(self, step: Any) -> jax.Array:
        alpha = self.alpha(step) if callable(self.alpha) else self.alpha
        logits = jnp.asarray(alpha, jnp.float32) * jnp.asarray(self._logs, jnp.float32)
        return jax.nn.softmax(logits, where=self.sizes > 0)

    def table(self, steps: np.ndarray) -> np.ndarray:
        # Through JAX for a number too, which rounds it as `at` does.
        alpha = self.alpha
        alphas = jax.vmap(alpha)(jnp.asarray(steps)) if callable(alpha) else alpha
        logits = np.outer(np.asarray(jnp.asarray(alphas), float), self._logs)
        logits = np.where(self.sizes > 0, logits, -np.inf)
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        return np.broadcast_to(chances, (len(steps), len(self.sizes)))

    @property
    def _logs(self) -> np.ndarray:
        return np.log(np.where(self.sizes > 0, self.sizes / self.sizes.max(), 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    """Each mixture runs from its start, and counts its steps from there."""

    starts: tuple[int, ...]
    mixtures: tuple[Mixture, ...]
    interpolate: bool

    def at(self, step: Any) -> jax.Array:
        on_host = isinstance(step, float)
        step = step if on_host else unsigned(step)
        result = self._stage(0, step)
        for i, start in enumerate(self.starts[1:], 1):
            if start > (step if on_host else jnp.iinfo(step.dtype).max):
                break
            first = start if on_host else step.dtype.type(start)
            own = step - first if on_host else jnp.maximum(step, first) - first
            result = jnp.where(step >= first, self._stage(i, own), result)
        return result

    def table(self, steps: np.ndarray) -> np.ndarray:
        stages, parts = np.searchsorted(self.starts, steps, side="right") - 1, []
        for i in np.unique(stages):
            own = steps[stages == i] - self.starts[i]
            chances = self.mixtures[i].table(own)
            if length := self._blend_length(i):
                target = self.mixtures[i + 1].table(np.zeros(1, int))
                chances = chances + (own / length)[:, None] * (target - chances)
            parts.append(chances)
        return np.concatenate(parts)

    def _stage(self, i: int, step: Any) -> jax.Array:
        chances = self.mixtures[i].at(step)
        if not (length := self._blend_length(i)):
            return chances
        done = jnp.minimum(jnp.asarray(step, jnp.float32) / float(length), 1)
        return (1 - done) * chances + done * self.mixtures[i + 1].at(jnp.asarray(0))

    def _blend_length(self, i: int) -> int:
        blends = self.interpolate and i + 1 < len(self.starts)
        return self.starts[i + 1] - self.starts[i] if blends else 0


def unsigned(step: jax.Array) -> jax.Array:
    """Under `jit`, an int64 step past 2**31 arrives as a negative int32."""
    return step if step.dtype.itemsize == 8 else step.astype(jnp.uint32)
