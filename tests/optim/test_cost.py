"""The ratios that `benchmarks/trees.py` measures, in CPU time."""

import runpy
import time
from pathlib import Path

import autograd.misc
import pytest
from jax.flatten_util import ravel_pytree

import opgen as og
from opgen.runtime import simulator

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "trees.py"))
make_tree, milliseconds, round_trip = (BENCHMARK[name] for name in ("make_tree", "milliseconds", "round_trip"))


def cost(flatten, leaves):
    tree = make_tree(leaves)
    return milliseconds(lambda: round_trip(flatten, tree), repeats=3)


def test_flatten_is_20_times_faster_than_autograds():
    tree, start = make_tree(1000), time.process_time()
    round_trip(autograd.misc.flatten, tree)
    assert 1e3 * (time.process_time() - start) > 20 * cost(og.tree.flatten, 1000)


def test_flatten_is_faster_than_ravel_pytree():
    """On 100 leaves, since JAX takes long to compile for more."""
    assert cost(og.tree.flatten, 100) < cost(ravel_pytree, 100)


@pytest.mark.parametrize("work", ["flatten", "Adam"])
def test_time_grows_linearly(work):
    def measure(leaves):
        return cost(og.tree.flatten, leaves) if work == "flatten" else milliseconds(BENCHMARK["adam_step"](leaves), 3)

    assert measure(10_000) < 32 * measure(1000)  # halfway, by ratio, between linear and quadratic


def test_the_benchmark_counts_launches():
    assert BENCHMARK["count_launches"](BENCHMARK["adam_step"](1000), simulator.Kernel) == 4
