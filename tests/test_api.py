"""The public surface, which changes only with an upgrade step in the changelog."""

import importlib.metadata
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax

import optax_surgery as surgery
from optax_surgery import plots
from tests.catalog import BALANCERS, TRANSFORMS

REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
PINNED = Path(__file__).parent / "data" / "signatures.txt"
TYPES = [name for name in surgery.__all__ if name[0].isupper()]
FUNCTIONS = {x: getattr(surgery, x) for x in surgery.__all__ if x not in TYPES} | {
    f"plots.{name}": getattr(plots, name) for name in plots.__all__
}


def signature(name):
    whole = inspect.signature(FUNCTIONS[name])
    bare = [x.replace(annotation=x.empty) for x in whole.parameters.values()]
    return name + str(inspect.Signature(bare)).replace("'", '"')


SIGNATURES = sorted(map(signature, FUNCTIONS))


def test_signatures_are_the_released_ones():
    assert PINNED.read_text().splitlines() == SIGNATURES


def test_nothing_else_is_public():
    public = {name for name in vars(surgery) if not name.startswith("_")}
    assert public == {*surgery.__all__, "plots"}


def test_the_reference_lists_every_public_name_once():
    listed = re.findall(r"^- `([\w.]+)`$", REFERENCE.read_text(), re.M)
    assert sorted(listed) == sorted([*FUNCTIONS, *TYPES])


def test_each_published_method_cites_and_links_its_paper():
    methods = {x for x in FUNCTIONS if f"{x}(num_" in signature(x)}
    methods |= {"annealing_sampler", "crmogm", "graft", "unimax_sampler"}
    for name in methods - {"average", "reshuffle", "weighted_sum", "weight_by_gram"}:
        references = inspect.getdoc(FUNCTIONS[name]).partition("References:")[2]
        for paper in references.split("\n\n"):
            assert re.fullmatch(r"(?s).+,\s+\d{4}\.\s+https://\S+", paper), name


def test_the_types_are_those_of_the_results():
    balancer, sampler = surgery.famo(2), surgery.uniform_sampler(2)
    steering = surgery.steered_mixture([1], 1)
    rows = list(np.random.default_rng(0).normal(size=(8, 2, 3)))
    examples = {
        "Aggregator": surgery.pcgrad(2),
        "BalancerState": balancer.init(),
        "FeatureSurgery": surgery.feature_surgery(abs, abs, surgery.pcgrad(2)),
        "GradientBalancer": surgery.gradient_balancer(surgery.pcgrad(2)),
        "LossBalancer": balancer,
        "Selection": sampler.selection(1, 1),
        "SteeredFeed": surgery.steered_feed(steering, abs, [[0]], [[0]], batch_size=1),
        "SteeredMixture": steering,
        "Survey": surgery.survey(lambda _, x: (x[:, 0], x), np.zeros(3), rows),
        "TaskSampler": sampler,
        "TaskStats": surgery.task_stats(np.eye(2)),
    }
    assert list(examples) == TYPES
    for name, example in examples.items():
        assert isinstance(example, getattr(surgery, name))


def test_the_version_is_the_installed_one():
    assert surgery.__version__ == importlib.metadata.version("optax_surgery")


def test_every_docstring_says_what_its_function_returns():
    docstrings = {name: inspect.getdoc(x) or "" for name, x in FUNCTIONS.items()}
    assert [name for name, x in docstrings.items() if "\nReturns:\n" not in x] == []


def returning(kind):
    return {
        name
        for name, function in FUNCTIONS.items()
        if inspect.signature(function).return_annotation is kind
    }


def test_the_catalog_has_every_transform_and_balancer():
    names = {row.name for row in TRANSFORMS} - {
        "graft_global",
        "graft_where",
        "sketched_pair_grab",
        "own_method",
    }
    assert returning(optax.GradientTransformationExtraArgs) == names
    assert returning(type(surgery.famo(2))) == set(BALANCERS)


def test_importing_needs_nothing_that_jax_may_remove():
    script = (
        "import sys, jax, jax.extend, optax\n"
        "for name in [x for x in sys.modules if x.startswith('jax.interpreters')]:\n"
        "    sys.modules[name] = None\n"
        "del jax.interpreters\n"
        "import optax_surgery"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_importing_needs_only_jax_and_optax():
    script = "import sys, optax_surgery; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"flax", "equinox", "matplotlib", "sklearn", "tree"} & set(loaded)
