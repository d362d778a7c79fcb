"""Weights from some of the leaves, applied to all of them."""

import dataclasses

from optax_surgery._multitask.method import Aggregator, LeafMask, Method


def measure_on(aggregator: Aggregator, leaves: LeafMask) -> Aggregator:
    """Takes the weights from the Gram matrix of some leaves, and applies them to all.

    That is GradNorm's "last shared layer". On lazy rows, measuring goes back no further
    than those leaves. The aggregator's diagnostics and guarantee cover those leaves
    alone.

    Args:
      aggregator: One that gets its weights from the Gram matrix, or `amortized` of one.
        `shared_only` goes around `measure_on`.
      leaves: A tree of bools shaped like `params`, a prefix of one, or a function from
        `params` to either.

    Returns:
      An aggregator, with the same state as `aggregator`.

    Examples:
      >>> grads = {"last": jnp.eye(2), "first": jnp.array([8.0, 0.0])}
      >>> tx = surgery.measure_on(surgery.mgda(2), {"last": True, "first": False})
      >>> params = {"last": jnp.zeros(2), "first": 0.0}
      >>> print(tx.update(grads, tx.init(params), params)[0]["first"].round(4))
      4.0
    """
    inner = Method.of(aggregator)
    if inner.on_leaves is None:
        raise TypeError(
            "aggregator must get its weights from the Gram matrix, as pcgrad(3) does. "
            "Put chains and shared_only around measure_on, not inside it."
        )
    return dataclasses.replace(inner.on_leaves(leaves), init=inner.init).as_aggregator()
