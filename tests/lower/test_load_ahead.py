"""A load may move ahead of a loop's work only if nothing in that work decides its address."""

from typing import Annotated

import numpy as np

import opgen as og


def test_a_load_at_sorted_ids_waits_for_the_sort():
    @og.op
    def by_rank(keys: Annotated[og.Float, "... n"], x: Annotated[og.Float, "... n"]) -> Annotated[og.Float, "n"]:
        return og.sum(og.gather(x, "n", og.sort(keys, "n")[1]), ...)

    keys, x = np.random.default_rng(0).standard_normal((2, 300, 7))
    assert "iterations at once" in by_rank.specialize(keys=keys, x=x).source
    np.testing.assert_allclose(by_rank(keys, x), np.take_along_axis(x, keys.argsort(1), 1).sum(0))
