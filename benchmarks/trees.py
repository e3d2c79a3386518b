"""The host's cost of `og.tree.flatten` and of an Adam step on many small leaves, in CPU time.

    python benchmarks/trees.py [--leaves 1000 10000] [--device]

`--device` adds Adam on CuPy arrays, and counts its launches.
"""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import opgen as og

RIVALS_UP_TO = 1000  # leaves: beyond that autograd's unflatten and JAX's first call take minutes


def make_tree(leaves: int, convert: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
    """Layers of an 8 x 8 weight and a bias."""
    numbers = np.random.default_rng(0)

    def leaf(*shape: int) -> Any:
        return convert(numbers.standard_normal(shape, np.float32))

    return {f"layer{number}": {"weight": leaf(8, 8), "bias": leaf(8)} for number in range(leaves // 2)}


def milliseconds(work: Callable[[], object], repeats: int = 9) -> float:
    """The median CPU time of all this process's threads, after one run that compiles."""
    work()
    times = []
    gc.freeze()  # or a collection would be charged for walking whatever else the process has loaded
    try:
        for _ in range(repeats):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
    finally:
        gc.unfreeze()
    return 1e3 * statistics.median(times)


def round_trip(flatten: Callable[[Any], tuple[Any, Callable[[Any], Any]]], tree: Any) -> Any:
    vector, unflatten = flatten(tree)
    return unflatten(vector)


def flatten_rows(leaves: int) -> dict[str, float]:
    tree = make_tree(leaves)
    rows = {"og.tree.flatten, NumPy": milliseconds(lambda: round_trip(og.tree.flatten, tree))}
    if leaves <= RIVALS_UP_TO:
        import jax
        from autograd.misc import flatten
        from jax.flatten_util import ravel_pytree

        rows["autograd.misc.flatten, NumPy"] = milliseconds(lambda: round_trip(flatten, tree), repeats=3)
        on_jax = make_tree(leaves, jax.numpy.asarray)

        def finished(flatten: Any, tree: Any) -> None:
            jax.block_until_ready(round_trip(flatten, tree))

        rows["ravel_pytree, NumPy"] = milliseconds(functools.partial(finished, ravel_pytree, tree))
        rows["og.tree.flatten, JAX"] = milliseconds(functools.partial(finished, og.tree.flatten, on_jax))
        rows["ravel_pytree, JAX"] = milliseconds(functools.partial(finished, ravel_pytree, on_jax))
    return rows


def adam_step(leaves: int, convert: Callable[[np.ndarray], Any] = np.asarray) -> Callable[[], object]:
    params, grads = make_tree(leaves, convert), make_tree(leaves, convert)
    return functools.partial(og.optim.Adam(params).step, params, grads)


def count_launches(work: Callable[[], object], kernel: type) -> int:
    with mock.patch.object(kernel, "launch", autospec=True, side_effect=kernel.launch) as launch:
        work()
    return launch.call_count


def main() -> None:
    from opgen.runtime import simulator
    from opgen.runtime.cuda import driver

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--leaves", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--device", action="store_true")
    options = parser.parse_args()
    for leaves in options.leaves:
        print(f"{leaves:,} leaves")
        for name, cost in flatten_rows(leaves).items():
            print(f"  {name:<32}{cost:>10.1f} ms, there and back")
        steps = {"Adam, simulator": (adam_step(leaves), simulator.Kernel)}
        if options.device:
            import cupy

            steps["Adam, CuPy"] = (adam_step(leaves, cupy.asarray), driver.Kernel)
        for name, (step, kernel) in steps.items():
            print(f"  {name:<32}{milliseconds(step):>10.1f} ms, {count_launches(step, kernel)} launches")


if __name__ == "__main__":
    main()
