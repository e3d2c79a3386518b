"""Reductions over every pair of two arrays' rows, with many features."""

from typing import Annotated

import numpy as np
import pytest
import torch
from torch_twin import assert_matches

import opgen as og


@og.op
def manhattan(x: Annotated[og.Float, "i feature"], y: Annotated[og.Float, "j feature"]) -> Annotated[og.Float, "i j"]:
    return og.sum(og.abs(x - y), "feature")


@og.op(dynamic=["via"])
def shortest(a: Annotated[og.Float, "i via"], b: Annotated[og.Float, "via j"]) -> Annotated[og.Float, "i j"]:
    return og.min(a + b, "via")


@og.op
def chamfer(
    x: Annotated[og.Float, "batch i xyz"], y: Annotated[og.Float, "batch j xyz"]
) -> Annotated[og.Float, "batch"]:
    squares = og.sum((x - y) ** 2, "xyz")
    return og.mean(og.min(squares, "j"), "i") + og.mean(og.min(squares, "i"), "j")


def chamfer_twin(x, y):
    squares = torch.cdist(x, y) ** 2
    return squares.amin(2).mean(1) + squares.amin(1).mean(1)


@pytest.mark.parametrize(
    ("op", "twin", "shapes"),
    [
        (manhattan, lambda x, y: torch.cdist(x, y, 1), [(37, 44), (21, 44)]),
        (shortest, lambda a, b: (a[:, :, None] + b).amin(1), [(13, 70), (70, 35)]),
        (chamfer, chamfer_twin, [(2, 300, 3), (2, 270, 3)]),
    ],
    ids=["manhattan", "shortest", "chamfer"],
)
def test_it_gives_pytorchs_results(op, twin, shapes):
    rng = np.random.default_rng(0)
    with og.config(sanitize=True):
        assert_matches(op, twin, *(rng.standard_normal(shape, np.float32) for shape in shapes), tolerance=2e-6)


@pytest.mark.parametrize(
    ("op", "arrays", "terms"),
    [
        (manhattan, {"x": "f32[8192, 512]", "y": "f32[8192, 512]"}, 8192**2 * 512),
        (chamfer, {"x": "f32[32, 4096, 3]", "y": "f32[32, 4096, 3]"}, 2 * 32 * 4096**2 * 3),
    ],
    ids=["manhattan", "chamfer"],
)
def test_the_estimate_is_that_of_a_few_instructions_for_each_term(op, arrays, terms):
    issued = 132 * 4 * 32 * 1.7e9  # by an H100's threads in a second
    assert op.specialize(**arrays).cost().seconds < 40 * terms / issued
