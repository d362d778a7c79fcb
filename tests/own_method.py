import jax.numpy as jnp

import optax_surgery as surgery


def damp_spikes(num_tasks, *, decay=0.8):
    """Damps a task whose norm spikes above its own running geometric mean."""
    count = len(num_tasks) if isinstance(num_tasks, dict | list) else num_tasks

    def fn(stats, memory, *, row_mask, **extra_args):
        live = row_mask & (stats.norms > 0)
        now = jnp.log(jnp.where(live, stats.norms, 1))
        usual = jnp.where(memory["seen"], memory["log_norm"], now)
        trust = jnp.exp(jnp.minimum(usual - now, 0))
        weights = jnp.where(row_mask, trust, 0) / jnp.maximum(row_mask.sum(), 1)
        log_norm = jnp.where(
            live, decay * usual + (1 - decay) * now, memory["log_norm"]
        )
        return weights, {"log_norm": log_norm, "seen": memory["seen"] | live}

    def init():
        return {"log_norm": jnp.zeros(count), "seen": jnp.zeros(count, bool)}

    return surgery.weight_by_gram(num_tasks, fn, init=init)
