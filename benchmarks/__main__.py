"""Prints each benchmark as a Markdown table, on whatever backend JAX finds."""

import argparse
import os

import jax

from benchmarks import (
    balancer,
    compiling,
    groups,
    kernels,
    lazy,
    mixtures,
    pinn,
    solvers,
    steering,
    steps,
    timing,
    token_order,
    unrolled,
)

SUITES = {
    "ordering": steps.ordering,
    "long_batches": steps.long_batches,
    "own_batches": steps.own_batches,
    "shared_batch": steps.shared_batch,
    "groups": groups.equal_groups,
    "grafting": kernels.grafting,
    "gram": kernels.gram,
    "ntk": pinn.ntk_weights,
}
NAMES = [*SUITES, "balancer", "lazy", "deep", "mixtures", "solvers"]
NAMES += ["steering", "compiling", "unrolled", "token_order"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(NAMES)}; by default, all that fit")
    add("--sizes", type=int, nargs="+", default=[1, 10], help="multiples of each model")
    add("--seconds", type=float, default=10, help="to spend timing each table")
    add("--no-rivals", action="store_true", help="leave out the slow contenders")
    args = parser.parse_args(argv)
    for name in set(args.names) - set(NAMES):
        parser.error(f"no benchmark {name!r}; choose from {NAMES}")

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, with {os.cpu_count()} CPU cores\n")
    on_cpu = jax.default_backend() == "cpu"
    reports = {
        "balancer": lambda: balancer.report(args.seconds),
        "lazy": lambda: lazy.report(args.seconds, not args.no_rivals),
        "deep": lambda: lazy.deep_report(args.seconds),
        "mixtures": mixtures.report,
        "solvers": lambda: solvers.report(args.seconds, not args.no_rivals),
        "steering": lambda: steering.report(args.seconds),
        "compiling": compiling.report,
        "unrolled": unrolled.report,
        "token_order": token_order.report,
    }
    for name in args.names or [x for x in NAMES if not (on_cpu and x == "deep")]:
        if name in reports:
            print(reports[name](), end="\n\n")
            continue
        for size in args.sizes:
            for title, contenders in SUITES[name](size, not args.no_rivals):
                print(timing.report(title, contenders, args.seconds) + "\n", flush=True)
                contenders.clear()  # frees the arrays before the next are made


if __name__ == "__main__":
    main()
