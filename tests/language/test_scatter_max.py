"""`scatter_max` against PyTorch's `scatter_reduce`, by each of the methods that a scatter has."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
from torch_twin import assert_matches

import opgen as og

RNG = np.random.default_rng(0)


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param, sanitize=True):
        yield


def highest(x, ids, size):
    """Along the last axis. An id out of range goes to a target that is then dropped."""
    ids = torch.where((ids >= 0) & (ids < size), ids, size).expand(x.shape)
    return x.new_full((*x.shape[:-1], size + 1), -math.inf).scatter_reduce(-1, ids, x, "amax")[..., :size]


@og.op
def in_rows(
    x: Annotated[og.Float, "... entry"], ids: Annotated[og.Int, "... entry"], size: og.Comptime[int]
) -> Annotated[og.Float, "... target"]:
    return og.exp(og.scatter_max(x, ids, "entry", og.axis("target", size)))


@og.op(dynamic=["edge"])
def across_rows(
    x: Annotated[og.Float, "edge head"], ids: Annotated[og.Int, "edge"], size: og.Comptime[int]
) -> Annotated[og.Float, "node head"]:
    return og.exp(og.scatter_max(x, ids, "edge", og.axis("node", size)))


@pytest.mark.parametrize(("entries", "size"), [(4, 3), (60, 40), (700, 300)])
def test_within_a_row(entries, size):
    x, ids = RNG.integers(-4, 0, (5, entries)).astype(float), RNG.integers(-1, size + 1, (5, entries))
    assert_matches(in_rows, lambda x, ids, size: highest(x, ids, size).exp(), x, ids, size)


@pytest.mark.parametrize("size", [5, 200])
def test_across_rows(size):
    x, ids = RNG.integers(-4, 0, (300, 3)).astype(float), RNG.integers(-1, size + 1, 300)
    assert_matches(across_rows, lambda x, ids, size: highest(x.T, ids, size).T.exp(), x, ids, size)
    x[7, 1], ids[7] = math.nan, 2
    assert np.argwhere(np.isnan(across_rows(x, ids, size))).tolist() == [[2, 1]]
    assert not across_rows(x[:0], ids[:0], size).any()


def test_integers_and_second_derivatives():
    @og.op
    def both(
        x: Annotated[og.Float, "entry"], ids: Annotated[og.Int, "entry"]
    ) -> tuple[Annotated[og.Int, "target=3"], Annotated[og.Float, "entry"]]:
        last = og.scatter_max(og.arange("entry"), ids, "entry", "target")
        return last, og.grad(lambda u: og.exp(2 * og.scatter_max(u, ids, "entry", "target")))(x)

    (last, slope), pullback = both.vjp(np.array([0.0, 0, -1, 1]), np.array([0, 0, 2, 2]))
    assert last.tolist() == [1, -(2**63), 3]
    np.testing.assert_allclose(slope, [1, 1, 0, 2 * math.e**2])
    np.testing.assert_allclose(pullback((None, np.ones(4)))["x"], [2, 2, 0, 4 * math.e**2])


def test_it_passes_its_check_at_ties():
    x = RNG.integers(-3, 0, (5, 60)).astype(float)
    report = og.check(in_rows, inputs={"x": x}, size=40)
    assert ("dx", "differences") in {(each.name, each.against) for each in report.comparisons}


def test_the_winner_of_a_short_product_is_found_again_in_the_backward():
    @og.op
    def best(x: Annotated[og.Float, "... n"], ids: Annotated[og.Int, "..."]) -> Annotated[og.Float, "n"]:
        return og.scatter_max(og.prod(1 + 0.2 * og.tanh(og.shift(x, "n", -2)), "n"), ids, ..., "n")

    x, ids = np.random.default_rng(0).standard_normal((16, 16), np.float32), np.arange(16)
    twin = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    (1 + 0.2 * twin[:, 2:].tanh()).prod(1).sum().backward()
    np.testing.assert_allclose(best.vjp(x, ids)[1](np.ones(16, np.float32))["x"], twin.grad, atol=1e-6)
    assert any(isinstance(buffer.shape[0], str) for buffer in best.specialize(x=x).plan.forward.saved)
