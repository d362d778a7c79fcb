"""Every transform, as a row that the shared suites run.

A row's `degree` is the power of the gradients' scale in the update: 0 if the method
normalises them, and None if there is no such power. If identical rows g don't give g,
add the length to `LENGTHS_FOR_IDENTICAL_ROWS` in `test_guarantees.py`. Once the suites
pass, add the method to `LIKE_ANOTHER`, unless it brings a new kind of state.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import optax_surgery as surgery
from tests.own_method import damp_spikes

ROWS = 4
EXAMPLES = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """`factory(**options)` takes gradients with `ROWS` rows, if `stacked`.

    `degree` is the power of the gradients' scale that the update has, if it has one.
    `descends` is for a whole optimizer, whose update needs no learning rate after it.
    """

    name: str
    factory: Callable
    options: dict
    stacked: bool = True
    descends: bool = False
    degree: float | None = 1

    def build(self, **changes):
        return self.factory(**{**self.options, **changes})

    @functools.cached_property
    def tx(self):
        """One instance for all tests, so that they share its compilations."""
        return self.build()

    @property
    def arguments(self):
        bound = inspect.signature(self.factory).bind(**self.options)
        bound.apply_defaults()
        return bound.arguments

    def __str__(self):
        return self.name


def method(name, degree=1, **options):
    options = {"num_tasks": ROWS, **options}
    return Row(name, getattr(surgery, name), options, degree=degree)


def on_one_batch(name, degree=1, **options):
    """A method that needs two batches, given the same one twice."""

    @functools.wraps(getattr(surgery, name))
    def factory(**options):
        tx = getattr(surgery, name)(**options)

        def update(grads, state, params=None, **extra_args):
            return tx.update(grads, state, params, other_grads=grads, **extra_args)

        return tx._replace(update=update)

    return Row(name, factory, {"num_tasks": ROWS, **options}, degree=degree)


def ordering(name, **options):
    return Row(name, getattr(surgery, name), {"num_examples": EXAMPLES, **options})


METHODS = [
    method("average"),
    method("weighted_sum"),
    method("weight_by_gram", fn=lambda stats: 1 / (5 + stats.cosines.sum(1))),
    method("pcgrad"),
    method("ppcgrad"),
    method("mgda"),
    method("upgrad"),
    method("dualproj"),
    method("cagrad"),
    method("imtl_g"),
    method("aligned_mtl"),
    method("conflict_free"),
    method("fairgrad", degree=-1 / 3, alpha=2.0),
    method("nash_mtl", degree=0),
    method("gradvac"),
    method("gradnorm"),
    method("pcd"),
    method("krum", num_byzantine=0, num_selected=2),
    method("equal_norms"),
    method("doge", degree=None, step_size=0.01),
    on_one_batch("modo", degree=None, step_size=0.002),
    on_one_batch("sdmgrad", step_size=0.01),
    Row("own_method", damp_spikes, {"num_tasks": ROWS}),
    method("random_weights"),
    method("graddrop"),
    method("trimmed_mean", trim=1),
    method("excess_mtl", step_size=1.0, warmup_steps=0),  # learns within a few steps
    Row(
        "crmogm",
        lambda num_tasks, alpha: surgery.crmogm(surgery.mgda(num_tasks), alpha=alpha),
        {"num_tasks": ROWS, "alpha": 0.5},
    ),
]
ORDERINGS = [
    ordering("grab"),
    ordering("pair_grab"),
    ordering("cd_grab", num_workers=2),
    ordering("reshuffle"),
    Row(
        "sketched_pair_grab",
        surgery.pair_grab,
        {"num_examples": EXAMPLES, "sketch_size": 4},
    ),
]


def first_leaf_only(params):
    structure = jax.tree.structure(params)
    return structure.unflatten(i == 0 for i in range(structure.num_leaves))


def matrices(params):
    return jax.tree.map(lambda x: jnp.ndim(x) > 1, params)


graft = functools.partial(Row, factory=surgery.graft, stacked=False, descends=True)
PARENTS = {"magnitude": optax.adam(0.03), "direction": optax.sgd(1.0, momentum=0.5)}
WRAPPERS = [
    Row(
        "shared_only",
        surgery.shared_only,
        {"aggregator": surgery.pcgrad(ROWS), "shared": first_leaf_only},
    ),
    Row(
        "amortized",
        surgery.amortized,
        {"aggregator": surgery.pcgrad(ROWS), "every_k": 2},
    ),
    Row(
        "measure_on",
        surgery.measure_on,
        {"aggregator": surgery.pcgrad(ROWS), "leaves": first_leaf_only},
    ),
    Row(
        "with_penalties",
        surgery.with_penalties,
        {"aggregator": surgery.pcgrad(ROWS), "fixed": {1: 0.5}},
    ),
    Row("per_leaf", surgery.per_leaf, {"aggregator": surgery.pcgrad(ROWS)}),
    Row(
        "multi_steps",
        surgery.multi_steps,
        {
            "tx": optax.chain(surgery.pcgrad(ROWS), optax.adam(0.05)),
            "num_tasks": ROWS,
            "every_k": 2,
        },
        descends=True,
    ),
    graft("graft", options={**PARENTS, "start_step": 1}),
    graft("graft_where", options={**PARENTS, "where": matrices}),
    graft("graft_global", options={**PARENTS, "norm": "global"}),
]
TRANSFORMS = METHODS + ORDERINGS + WRAPPERS


def named(names):
    return [next(x for x in TRANSFORMS if x.name == name) for name in names.split()]


# The Gram-based methods share all but their solver, so one can stand for them.
KINDS_OF_STATE = named("average pcgrad excess_mtl crmogm grab pair_grab") + WRAPPERS

# A Gram-based method sees only the geometry, however its rows are held or sharded. So
# the sweeps over those take one with no memory (mgda), one with a key (pcgrad), one
# with an array (gradvac), and any that asks more of its rows, as krum and modo do. A
# new method is in them until it is listed here.
LIKE_ANOTHER = named("""
    weight_by_gram ppcgrad upgrad dualproj cagrad imtl_g aligned_mtl conflict_free
    fairgrad nash_mtl pcd equal_norms doge own_method
""")
REPRESENTATIVES = [row for row in TRANSFORMS if row not in LIKE_ANOTHER]

BALANCERS = {
    "famo": {},
    "uncertainty_weighting": {},
    "imtl_l": {},
    "dwa": {"steps_per_epoch": 1},
    "random_loss_weights": {},
    "smooth_tchebycheff": {},
    "geometric_mean": {},
    "doremi": {},
    "pbi": {"theta": 0.2},
    "cosmos": {"strength": 0.01},
    "loss_budget": {},
}


def build_balancer(name, tasks):
    """`loss_budget` holds the last task, whose loss is about 1 in most tests."""
    options = BALANCERS[name]
    if name == "loss_budget":
        *free, held = "abcd"[:tasks] if isinstance(tasks, int) else sorted(tasks)
        options = {"budgets": dict.fromkeys(free, float("inf")) | {held: 0.8}}
    return getattr(surgery, name)(tasks, **options)


def extra_args(step=0, rows=ROWS):
    """What `gradnorm` needs, and every other transform must ignore."""
    return {"task_losses": 1 / (1 + step * jnp.arange(rows, dtype=jnp.float32))}
