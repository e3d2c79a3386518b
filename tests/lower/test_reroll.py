"""A merge of pieces reads as a loop, and computes what its terms did."""

import re
from typing import Annotated

import numpy as np
from graphs import PerRow, Rows

import opgen as og
from opgen import compiler
from opgen.interop.numpy import ADAPTER
from opgen.runtime import backends
from opgen.runtime.runner import Runner


@og.op
def log_total(x: Rows) -> PerRow:
    return og.logsumexp(x, "n")


def test_a_merge_of_pieces_is_a_loop_with_the_same_bits():
    x = np.random.default_rng(0).normal(0, 5, (3, 70001)).astype(np.float32)
    x[1, :30000] = -np.inf
    specialization = log_total.specialize(x=x)
    unrolled = compiler.program_of(compiler.emit(specialization.ir("fuse_loops")))
    assert re.search(r"piece_peak_\d", unrolled.source) and not re.search(r"piece_\w+_\d", specialization.source)
    assert "peak = max_nan(peak, piece_peak[i])" in specialization.source
    runner = Runner(unrolled, "plain", backends.Simulated(unrolled.source, "unrolled.cu", True))
    assert runner.run(ADAPTER, None, [x], {})[0].tobytes() == log_total(x).tobytes()


def test_terms_that_differ_stay_as_they_are():
    @og.op
    def weighted(x: Annotated[og.Float, "... n=5"], ids: Annotated[og.Int, "..."]) -> PerRow:
        a, b, c, d, e = (og.gather(x, "n", n) for n in range(5))
        return a + b + c * ids + d + e

    x, ids = np.arange(15, dtype=np.float32).reshape(3, 5), np.array([2, 3, 4])
    np.testing.assert_array_equal(weighted(x, ids), x.sum(1) + x[:, 2] * (ids - 1))
