"""Ways to mix four domains of unequal size, for a transformer trained from scratch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_surgery as surgery
from experiments.comparisons import corpus, language, protocol
from experiments.comparisons.language import BATCH_SIZE, LENGTH
from experiments.comparisons.protocol import Budget, Contender, Learner, Problem, Splits

BUDGET = Budget(trials=6, tuning_seeds=1, seeds=5)
DOMAINS = len(corpus.SIZES)


class Model(NamedTuple):
    params: Any
    drawn: jax.Array  # how many sequences of each domain it has trained on


class State(NamedTuple):
    opt_state: Any
    step: jax.Array
    memory: Any  # what the method keeps outside its optimizer


class Method(NamedTuple):
    """The parts in which one way of training differs from another."""

    domains: Callable[[State, jax.Array], jax.Array]  # (state, key) -> a batch's ids
    # (params, memory, ids, text) -> gradients, the optimizer's extra arguments, memory
    gradients: Callable[..., tuple[Any, dict[str, Any], Any]]
    aggregator: optax.GradientTransformation = optax.identity()
    memory: Callable[[], Any] = tuple


def init(key: jax.Array) -> Model:
    return Model(language.init(key), jnp.zeros(DOMAINS, jnp.int32))


def evaluate(model: Model, split: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
    losses = jnp.stack([language.passages_loss(model.params, x) for x in split])
    shares = model.drawn / model.drawn.sum()
    return {
        "mean": losses.mean(),
        **dict(zip(corpus.SIZES, losses)),
        **{f"{name} share": share for name, share in zip(corpus.SIZES, shares)},
    }


def sequences(data: tuple[jax.Array, ...], ids: jax.Array, key: jax.Array) -> jax.Array:
    """For each id, `LENGTH` bytes from anywhere in a passage of that domain."""
    passage_key, start_key = jax.random.split(key)
    rows = jnp.arange(len(ids))
    starts = jax.random.randint(start_key, ids.shape, 0, corpus.PASSAGE - LENGTH + 1)
    offers = jnp.stack([jax.random.choice(passage_key, x, ids.shape) for x in data])
    return offers[ids, rows][rows[:, None], starts[:, None] + jnp.arange(LENGTH)]


def sampled(sampler: Callable[[jax.Array], jax.Array]) -> Method:
    def domains(state: State, key: jax.Array) -> jax.Array:
        return _draw(sampler(state.step), key)

    return Method(domains, _plain_gradients)


def aggregated(aggregator: optax.GradientTransformation, lazy: bool) -> Method:
    by_domain = surgery.value_and_mixed_grads(language.loss, DOMAINS, lazy=lazy)

    def gradients(params: Any, memory: Any, ids: jax.Array, text: jax.Array) -> Any:
        _, grads, row_counts = by_domain(params, ids, text)
        return grads, {"row_counts": row_counts}, memory

    return Method(_even, gradients, aggregator)


def doremi_proxy(reference: Callable[[], Any], step_size: float) -> Method:
    """Weights the domains by how far it lags behind the parameters `reference()`."""
    balancer = surgery.doremi(DOMAINS, step_size=step_size)

    def by_domain(losses: jax.Array) -> jax.Array:
        return losses.reshape(DOMAINS, -1).mean(axis=1)  # `_even` sorts the batch

    def loss(params: Any, memory: Any, text: jax.Array) -> Any:
        weights, reference = memory
        losses = language.byte_losses(params, text)
        excess = jnp.maximum(losses - language.byte_losses(reference, text), 0)
        weights = balancer.update(weights, jax.lax.stop_gradient(by_domain(excess)))
        return balancer.loss(weights, by_domain(losses)), (weights, reference)

    def gradients(params: Any, memory: Any, ids: jax.Array, text: jax.Array) -> Any:
        grads, memory = jax.grad(loss, has_aux=True)(params, memory, text)
        return grads, {}, memory

    return Method(_even, gradients, memory=lambda: (balancer.init(), reference()))


def learned(proxy: Callable[[], State]) -> Method:
    """Samples by the mean of the weights over the run that ends in `proxy()`."""
    return Method(
        lambda state, key: _draw(state.memory, key),
        _plain_gradients,
        memory=lambda: optax.tree.get(proxy(), "mean_task_weights"),
    )


def learner(method: Method, adam: optax.GradientTransformation, steps: int) -> Learner:
    tx = optax.chain(method.aggregator, adam)

    def start(model: Model) -> State:
        return State(tx.init(model.params), jnp.zeros((), jnp.int32), method.memory())

    def epoch(model: Model, state: State, data: Any, key: jax.Array) -> Any:
        def step(carry: tuple[Model, State], keys: jax.Array) -> Any:
            (params, drawn), state = carry
            ids = method.domains(state, keys[0])
            text = sequences(data, ids, keys[1])
            grads, extra, memory = method.gradients(params, state.memory, ids, text)
            updates, opt_state = tx.update(grads, state.opt_state, params, **extra)
            model = Model(optax.apply_updates(params, updates), drawn.at[ids].add(1))
            return (model, State(opt_state, state.step + 1, memory)), None

        return jax.lax.scan(step, (model, state), jax.random.split(key, (steps, 2)))[0]

    return Learner(start, epoch)


def problem(data: Splits, epochs: int = 10, steps: int = 100) -> Problem:
    """An epoch is `steps` batches drawn with replacement, not a pass over the text."""
    data = jax.tree.map(jnp.asarray, data)
    sizes = [len(x) for x in data.train]

    def contender(make: Callable[..., Method], **space: Any) -> Contender:
        def build(key: jax.Array, learning_rate: float, **options: float) -> Learner:
            def earlier(name: str, **options: float) -> tuple[Model, State]:
                """A whole run at this learning rate, with a start of its own."""
                options = {"learning_rate": learning_rate, **options}
                *_, last = protocol.run(whole, name, options, key)
                return last

            adam = language.adam(learning_rate, epochs * steps)
            return learner(make(earlier, **options), adam, steps)

        return Contender(build, learning_rate=language.LEARNING_RATES, **space)

    def fixed(method: Method) -> Contender:
        return contender(lambda earlier: method)

    def amortized(aggregator: optax.GradientTransformation) -> Contender:
        return fixed(aggregated(surgery.amortized(aggregator, every_k=20), lazy=True))

    def after(proxy: str, earlier: Callable[..., Any], step_size: float) -> Method:
        return learned(lambda: earlier(proxy, step_size=step_size)[1])

    def doremi(earlier: Callable[..., Any], step_size: float) -> Method:
        return doremi_proxy(lambda: earlier("uniform")[0].params, step_size)

    def doge(earlier: Callable[..., Any], step_size: float) -> Method:
        return aggregated(surgery.doge(DOMAINS, step_size=step_size), lazy=False)

    annealing = surgery.annealing_sampler(
        sizes, steps_per_epoch=steps, total_steps=epochs * steps
    )
    contenders = {
        "proportional": fixed(sampled(surgery.proportional_sampler(sizes))),
        "uniform": fixed(sampled(surgery.uniform_sampler(sizes))),
        "annealed": fixed(sampled(annealing)),
        "doremi": contender(
            functools.partial(after, "doremi proxy"), step_size=(0.01, 10)
        ),
        "doge": contender(functools.partial(after, "doge proxy"), step_size=(1e-4, 1)),
        "amortized(pcgrad)": amortized(surgery.pcgrad(DOMAINS)),
        "amortized(nash_mtl)": amortized(surgery.nash_mtl(DOMAINS)),
    }
    proxies = {"doremi proxy": contender(doremi), "doge proxy": contender(doge)}
    runs = {"doremi": ("uniform", "doremi proxy"), "doge": ("doge proxy",)}
    whole = Problem(
        data, init, evaluate, "mean", contenders, epochs, steps, proxies, runs
    )
    return whole


def _draw(probabilities: jax.Array, key: jax.Array) -> jax.Array:
    """A sorted batch of ids, in which each count is within 1 of its expectation.

    So even probabilities give the batch that surgery gets, and no method gains or
    loses by the noise in its counts.
    """
    points = (jnp.arange(BATCH_SIZE) + jax.random.uniform(key)) / BATCH_SIZE
    return jnp.sum(points[:, None] >= jnp.cumsum(probabilities)[:-1], axis=1)


def _even(state: State, key: jax.Array) -> jax.Array:
    return jnp.arange(BATCH_SIZE) * DOMAINS // BATCH_SIZE


def _plain_gradients(params: Any, memory: Any, ids: jax.Array, text: jax.Array) -> Any:
    return jax.grad(language.loss)(params, text), {}, memory
