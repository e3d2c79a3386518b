"""`norm`, `flip`, `roll`, `cumprod` and `cummax` against PyTorch in float64."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
from graphs import PerRow, Rows, differentiated
from torch_twin import assert_matches

import opgen as og
from opgen.ir.nodes import Op, walk

RNG = np.random.default_rng(0)
ORDERS = (2, 1, 3, 0.5, -1.5, math.inf, -math.inf, 0)


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param, sanitize=True):
        yield


@og.op
def norms(x: Rows) -> Annotated[og.Float, "... p"]:
    return og.stack([og.norm(x, "n", p) for p in ORDERS], "p")


@og.op
def length(x: Rows) -> PerRow:
    return og.norm(x, "n")


def test_norms_of_every_order():
    x = RNG.standard_normal((4, 7))
    assert_matches(norms, lambda x: torch.stack([torch.linalg.vector_norm(x, p, -1) for p in ORDERS], -1), x)
    x[0], x[1, 2] = 0, 0
    y, pullback = norms.vjp(x)
    dx = pullback(np.ones_like(y))["x"]
    assert not y[0].any() and not dx[0].any() and dx[1, 2] == 0 and np.isfinite(dx).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_norm_neither_overflows_nor_underflows(dtype):
    limits = np.finfo(dtype)
    units = np.exp2(np.arange(limits.minexp - limits.nmant, limits.maxexp - 4, dtype=float)).astype(dtype)
    y, pullback = length.vjp(units[:, None] * dtype([5, -12]))
    np.testing.assert_array_equal(y, 13 * units)
    dx = pullback(np.ones_like(y))["x"]
    np.testing.assert_allclose(dx, np.broadcast_to([5 / 13, -12 / 13], dx.shape), rtol=4 * limits.eps)
    odd = length(dtype([[math.inf, 1], [math.nan, math.inf], [0, -0.0]]))
    np.testing.assert_array_equal(odd, [math.inf, math.nan, 0])


@og.op
def moved(x: Rows, by: Annotated[og.Int, "..."]) -> Annotated[og.Float, "... n word"]:
    return og.stack([og.flip(x, "n"), og.roll(x, "n", 3), og.roll(x, "n", by), og.flip(x * x, "... n")], "word")


@pytest.mark.parametrize("static", [(), ("n",)])
@pytest.mark.parametrize("width", [1, 37])
def test_flip_and_roll(width, static):
    def twin(x, by):
        each = torch.stack([row.roll(n % width) for row, n in zip(x, by.tolist())])
        return torch.stack([x.flip(1), x.roll(3, 1), each, (x * x).flip(0, 1)], -1)

    op = og.op(static=static)(moved.__wrapped__)
    x, by = RNG.standard_normal((4, width)), np.array([0, -1, 40, -(2**63)])
    assert_matches(op, twin, x, by)
    assert Op.SCATTER not in {node.op for node in walk(differentiated(op, x, by)[1].values)}


def test_no_nan_passes_a_mask_through_a_flip():
    @og.op
    def masked(x: Rows) -> Rows:
        return og.where(og.flip(x, "n") > 0, og.flip(og.sqrt(x), "n"), 0)

    assert masked.vjp(np.array([4.0, -1, 0]))[1](np.ones(3))["x"].tolist() == [0.25, 0, 0]


@og.op
def running(x: Rows) -> tuple[Rows, Rows]:
    return og.cumprod(x, "n"), og.cummax(x, "n")


def test_running_products_and_maxima_through_zeros_and_ties():
    x = RNG.integers(-2, 4, (30, 9)).astype(float)
    assert_matches(running, lambda x: (x.cumprod(-1), x.cummax(-1).values), x)
    np.testing.assert_array_equal(running(np.array([-math.inf, 1, math.nan, 2]))[1], [-math.inf, 1, math.nan, math.nan])


def test_second_derivatives():
    def mixed(library, x):
        axis = "n" if library is og else -1
        rolled = og.roll(x, "n", 2) if library is og else x.roll(2, -1)
        best = og.cummax(x, "n") if library is og else x.cummax(-1).values
        length = og.norm(x, "n") if library is og else x.norm(dim=-1, keepdim=True)
        return library.cumprod(x, axis) * rolled * library.flip(x, (axis,)) + best * length

    @og.op
    def slope(x: Rows) -> Rows:
        return og.grad(lambda x: mixed(og, x))(x)

    x = RNG.standard_normal((3, 5))
    x[0, 1] = x[1, [0, 3]] = 0
    assert_matches(slope, lambda x: torch.autograd.grad(mixed(torch, x).sum(), x, create_graph=True)[0], x)


def test_integers_keep_their_dtype():
    @og.op
    def whole(x: Annotated[og.Int, "n"]) -> Annotated[og.Int, "word n"]:
        return og.stack([og.cumprod(x, "n"), og.cummax(x, "n"), og.flip(x, "n"), og.roll(x, "n", 1)], "word")

    assert whole(np.array([-3, -5, 2])).tolist() == [[-3, 15, 30], [-3, -3, 2], [2, -5, -3], [2, -3, -5]]
