"""A step of Flax's `TrainState` that passes extra arguments on."""

from typing import Any

import optax

from optax_surgery import _arguments
from optax_surgery._paths import PyTree


def apply_gradients(train_state: Any, grads: PyTree, **extra_args: Any) -> Any:
    """`train_state.apply_gradients(grads=grads)`, with `extra_args` for the optimizer.

    Flax's method can't pass `row_mask` or `task_losses` on. Set other fields, such as
    batch statistics, with `.replace` on the result.
    """
    if not all(hasattr(train_state, name) for name in ("tx", "replace", "params")):
        raise TypeError(
            f"train_state must be a Flax TrainState, got {type(train_state).__name__}. "
            "An nnx.Optimizer takes extra arguments in its own update method."
        )
    tx = _arguments.transformation("train_state.tx", train_state.tx)
    bound = optax.GradientTransformationExtraArgs(
        tx.init, lambda *args: tx.update(*args, **extra_args)
    )
    stepped = train_state.replace(tx=bound).apply_gradients(grads=grads)
    return stepped.replace(tx=train_state.tx)
