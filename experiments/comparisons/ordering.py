"""GraB and PairGraB against random reshuffling, under SGD with momentum."""

import functools

import jax
import jax.numpy as jnp
import optax

import optax_surgery as surgery
from experiments.comparisons import mlp, mnist
from experiments.comparisons.protocol import Budget, Contender, Learner, Problem, Splits

BUDGET = Budget(trials=5, tuning_seeds=2, seeds=5)
BATCH_SIZE, WEIGHT_DECAY = 16, 1e-3


def learner(ordering, num_examples, shape, key, learning_rate) -> Learner:
    order = ordering(num_examples, key=key)
    sgd = optax.chain(
        optax.add_decayed_weights(WEIGHT_DECAY),
        optax.sgd(lambda step: learning_rate * shape(step), momentum=0.9),
    )
    example_grads = surgery.value_and_example_grads(mnist.loss, factored=True)

    def mean_gradient(params, order_state, batch, row_mask):
        if ordering is surgery.reshuffle:
            # It reads no gradients, so the baseline pays for a plain step alone.
            def loss(params):
                return jnp.mean(mnist.loss(params, *batch), where=row_mask)

            return jax.grad(loss)(params), order_state
        _, grads = example_grads(params, *batch)
        return order.update(grads, order_state, params, row_mask=row_mask)

    def epoch(params, state, data, _):
        def step(carry, indices):
            (params, (order_state, sgd_state)), (ids, row_mask) = carry, indices
            batch = [x[ids] for x in data]
            grads, order_state = mean_gradient(params, order_state, batch, row_mask)
            updates, sgd_state = sgd.update(grads, sgd_state, params)
            params = optax.apply_updates(params, updates)
            return (params, (order_state, sgd_state)), None

        batches = surgery.epoch_batches(state, BATCH_SIZE)
        (params, state), _ = jax.lax.scan(step, (params, state), batches)
        return params, surgery.next_epoch(state)

    return Learner(lambda params: (order.init(params), sgd.init(params)), epoch)


def problem(
    data: Splits, hidden: tuple[int, ...], epochs: int = 20, decay: bool = False
) -> Problem:
    """With no hidden layer, this is logistic regression."""
    count, pixels = data.train[0].shape
    steps = -(-count // BATCH_SIZE)
    shape = optax.cosine_decay_schedule(1, epochs * steps, alpha=0 if decay else 1)
    rates = (0.01, 0.16) if decay else (0.0025, 0.04)
    contenders = {
        ordering.__name__: Contender(
            functools.partial(learner, ordering, count, shape), learning_rate=rates
        )
        for ordering in (surgery.reshuffle, surgery.grab, surgery.pair_grab)
    }
    init = functools.partial(mlp.init, widths=(pixels, *hidden, 10))
    evaluate = mnist.evaluator(data.train, WEIGHT_DECAY)
    return Problem(data, init, evaluate, "loss", contenders, epochs, steps)
