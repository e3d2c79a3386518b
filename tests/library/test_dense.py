"""dense with each kind of weight, against PyTorch with the matrix written out."""

import functools
import tracemalloc
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_twin import assert_matches

import opgen as og
from opgen.specs.dense import LowRank, SumMatrix, dense

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclass
class Diagonal:
    entries: Annotated[og.Float, "fan_in"]

    def apply(self, x):
        return og.rename(x * self.entries, fan_in="fan_out")


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def dense_in_torch(x, weight, bias=None, *, activation="identity"):
    match weight:
        case SumMatrix(a, b):
            weight = a + b
        case LowRank(base, down, up):
            weight = base.detach() + up @ down
        case Diagonal(entries):
            weight = torch.diag(entries)
    return ACTIVATIONS[activation](functional.linear(x, weight, bias))


@pytest.mark.parametrize(
    ("weight", "activation"),
    [
        (draw((7, 7))[0], "gelu"),
        (SumMatrix(*draw((5, 7), (5, 7))), "relu"),
        (LowRank(*draw((5, 7), (2, 7), (5, 2))), "silu"),
        (Diagonal(*draw(7)), "gelu_tanh"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_matches_the_matrix_written_out(weight, activation):
    x, bias = draw((2, 3, 7), 5 if isinstance(weight, tuple) else 7)
    assert_matches(dense, dense_in_torch, x, weight, bias, activation=activation)


@pytest.mark.parametrize("rows", [(), (4,), (0,)])
def test_one_row_many_or_none_with_no_bias(rows):
    assert_matches(dense, dense_in_torch, *draw((*rows, 7), (5, 7)))


def test_a_structures_gradient_has_its_class_and_shares_no_memory():
    x, *parts = draw((4, 7), (5, 7), (5, 7), 5)
    y, pullback = dense.vjp(x, SumMatrix(*parts[:2]), parts[2], activation="relu")
    gradient = pullback(y)["weight"]
    assert type(gradient) is SumMatrix and not np.shares_memory(*gradient)


def test_low_rank_never_forms_its_product():
    x, *parts = (array.astype(np.float32) for array in draw((3, 1024), (1024, 1024), (2, 1024), (1024, 2)))

    def forward_and_backward():
        y, pullback = dense.vjp(x, LowRank(*parts))
        pullback(y)

    with og.config(sanitize=False):
        forward_and_backward()
        tracemalloc.start()
        forward_and_backward()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert x.nbytes < peak < parts[0].nbytes / 8


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (SumMatrix(*draw((5, 7), (4, 7))), r"'fan_out' has size 4 in weight\.b, but 5 in weight\.a"),
        (LowRank(*draw((5, 6), (2, 6), (5, 2))), r"'fan_in' has size 7 in x, but 6 in weight\.base"),
        ("matrix", "weight must be an array .* or a LinearMap"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(weight, message):
    with pytest.raises(og.ArgumentError, match=message):
        dense(np.zeros((4, 7)), weight)
