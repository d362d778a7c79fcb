import gc
import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import HealthCheck, settings

import optax_surgery

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)

# The newest JAX runs these however long they are, since they guard our use of its
# internals...
GUARD_INTERNALS = (
    "tests/jaxpr/",
    "tests/rows/factored/test_factored_rows.py::test_factored_equals_dense",
    "tests/rows/lazy/test_custom_backward_rules.py",
    "tests/rows/lazy/test_lazy_rows.py::test_deep_models",
    "tests/rows/lazy/test_lazy_rows.py::test_shallow_models",
    "tests/rows/lazy/test_lazy_rows.py::test_tasks_and_chunks",
    "tests/rows/lazy/test_one_row_at_a_time.py",
    "tests/rows/lazy/test_random_programs.py::test_lazy_rows",
    "tests/sharded/test_divided_rows.py",
    "tests/sharded/test_lazy_rows.py::test_data_parallel_shard_map",
    "tests/sharded/test_lazy_rows.py::test_devices_share_the_work",
    "tests/sharded/test_lazy_rows.py::test_scratch_of_a_large_transformers_step[Explicit]",
    "tests/sharded/test_lazy_rows.py::test_under_jit",
    "tests/sharded/test_random_programs.py",
)
# ...and the short tests here, which meet its tracing, types and meshes. The rest check
# maths or code on the host, and the contract and the docstrings run their functions.
DEPEND_ON_JAX = (
    "optax_surgery/",
    "tests/autodiff/",
    "tests/core/",
    "tests/every_transform/test_checkpoints.py",
    "tests/every_transform/test_contract.py",
    "tests/every_transform/test_no_recompiling.py",
    "tests/grafting/",
    "tests/kernels/",
    "tests/ordering/test_before_training.py",
    "tests/rows/",
    "tests/sharded/",
    "tests/test_api.py",
    "tests/training/",
)


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="turn XLA's optimizations off, which halves the time for tiny programs",
    )
    parser.addoption(
        "--seeds", default="0:9", help="the random programs to try, as START:STOP"
    )


def pytest_generate_tests(metafunc):
    if "program_seed" in metafunc.fixturenames:
        start, stop = map(int, metafunc.config.getoption("seeds").split(":"))
        metafunc.parametrize("program_seed", range(start, stop))


def pytest_configure(config):
    if not config.getoption("quick_compile"):
        return
    jax.config.update("jax_disable_most_optimizations", True)
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # later versions refuse the flag
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])


def pytest_runtest_setup(item):
    if item.get_closest_marker("default_flags") and item.config.option.quick_compile:
        pytest.fail("This test is about XLA's default flags: drop --quick-compile.")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        is_short = not item.get_closest_marker("long")
        if item.nodeid.startswith(GUARD_INTERNALS) or (
            is_short and item.nodeid.startswith(DEPEND_ON_JAX)
        ):
            item.add_marker("newest_jax")

    # The longest files start first, so that the workers finish together.
    longest = {"contract", "hard_jacobians", "pod_training", "scratch"}
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    cache = tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_programs():
    """Kept loaded, they would take gigabytes and near Linux's limit on memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, surgery=optax_surgery)
