"""Is it an optimizer's step size or its direction that matters? Grafting parts them.

An MLP learns handwritten digits under SGD, under Adam, and under each one's direction
with the other's step size, layer by layer. Neither learning rate is tuned: SGD's is low
on purpose, to show which of the two a graft takes after.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from sklearn.datasets import load_digits

import optax_surgery as surgery

BATCH_SIZE = 64
MODEL = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])


def loss(params, images, labels):
    logits = MODEL.apply({"params": params}, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit(static_argnums=0)
def train(tx, params, batches, images, labels):
    def step(carry, ids):
        params, opt_state = carry
        grads = jax.grad(loss)(params, images[ids], labels[ids])
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    (params, opt_state), _ = lax.scan(step, (params, tx.init(params)), batches)
    return loss(params, images, labels), opt_state


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    pixels, labels = load_digits(return_X_y=True)
    images = jnp.asarray(pixels / 16)
    init_key, batch_key = jax.random.split(jax.random.key(args.seed))
    params = jax.jit(MODEL.init)(init_key, images[:1])["params"]
    batches = jax.random.randint(batch_key, (args.steps, BATCH_SIZE), 0, len(images))

    sgd, adam = optax.sgd(1e-3, momentum=0.9), optax.adam(1e-3)
    optimizers = {
        ("sgd", "sgd"): sgd,
        ("sgd", "adam"): surgery.graft(magnitude=sgd, direction=adam),
        ("adam", "sgd"): surgery.graft(magnitude=adam, direction=sgd),
        ("adam", "adam"): adam,
    }
    losses, states = {}, {}
    print("step size  direction  training loss")
    for pair, tx in optimizers.items():
        losses[pair], states[pair] = train(tx, params, batches, images, labels)
        print(f"{pair[0]:<10} {pair[1]:<10} {losses[pair]:13.4f}")

    print("\nAdam's last step over SGD's, in length: a learning rate for each layer")
    for name, ratio in surgery.metrics(states["adam", "sgd"]).items():
        if name.startswith("graft_ratio"):
            print(f"{name:<30} {ratio:6.1f}")
    return losses


if __name__ == "__main__":
    main()
