"""The special functions against PyTorch in float64: over their whole domains, and to the third derivative."""

import math
from typing import Annotated

import mpmath
import numpy as np
import pytest
import torch

import opgen as og

Vector = Annotated[og.Float, "n"]
Table = Annotated[og.Float, "n word"]
UNARY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "erfc", "lgamma", "digamma")
BINARY = ("atan2", "hypot", "logaddexp")
WORDS = UNARY + BINARY


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param):
        yield


def call(library, word, a, b):
    return getattr(library, word)(*(a, b)[: 1 + (word in BINARY)])


@og.op
def words(a: Table, b: Table) -> Table:
    return og.stack([call(og, *each) for each in zip(WORDS, og.unstack(a, "word"), og.unstack(b, "word"))], "word")


def twin(a, b):
    return torch.stack([call(torch, word, a[:, n], b[:, n]) for n, word in enumerate(WORDS)], -1)


@np.vectorize
def polygamma(order, x):
    with mpmath.workdps(40):
        return float(mpmath.polygamma(int(order), float(x)))


def columns(values, dtype):
    return np.repeat(np.array(values, dtype)[:, None], len(WORDS), 1)


def ends(dtype):
    """Zeros, poles and their neighbours, the ends of [-1, 1], and the largest and least magnitudes."""
    limits = np.finfo(dtype)
    sizes = [
        0.0,
        limits.tiny * 4,
        1e-20,
        1e-4,
        0.3,
        0.5,
        1 - limits.epsneg,
        1,
        1 + limits.eps,
        1.5707963,
        2,
        2.999,
        7.25,
    ]
    sizes += [9.5, 30.1, 88, 1e4 + 0.25, 1e20, limits.max / 2, math.inf]
    return [sign * size for size in sizes for sign in (1, -1)] + [math.nan]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_at_the_ends_of_each_domain(dtype):
    a, b = (columns(grid.ravel(), dtype) for grid in np.meshgrid(ends(dtype), ends(dtype)))
    with np.errstate(over="ignore"):
        expected = twin(torch.tensor(a).double(), torch.tensor(b).double()).numpy().astype(dtype)
    between_poles = (a[:, 8] < 0) & (a[:, 8] > -3) & np.isfinite(expected[:, 8])  # PyTorch loses digits next to one
    expected[between_poles, 8] = polygamma(0, a[between_poles, 8])
    eps, found = np.finfo(dtype).eps, words(a, b)
    for n, word in enumerate(WORDS):
        absolute = 4 * eps if word in ("lgamma", "digamma", "logaddexp") else np.finfo(dtype).tiny  # near their roots
        np.testing.assert_allclose(found[:, n], expected[:, n], rtol=8 * eps, atol=absolute, err_msg=word)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
def test_gradients_and_tangents(dtype, tolerance):
    rng = np.random.default_rng(0)
    a, b, dy = rng.uniform(-5, 5, (3, 200, len(WORDS))).astype(dtype)
    a[:, 1:3] /= 5
    leaves = [torch.tensor(x).double().requires_grad_() for x in (a, b)]
    wanted = [x.numpy() for x in torch.autograd.grad(twin(*leaves), leaves, torch.tensor(dy).double())]
    wanted[0][:, 8] = dy[:, 8] * polygamma(1, a[:, 8])  # PyTorch's trigamma has 9 digits
    found = list(words.vjp(a, b)[1](dy).values())
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 10)
    np.testing.assert_allclose(words.jvp(a, b, tangents={"a": dy})[1], wanted[0], rtol=tolerance, atol=tolerance / 10)


def test_the_second_derivative_of_asin_does_not_cancel_near_zero():
    @og.op
    def slope(x: Annotated[og.Float, "n"]) -> Annotated[og.Float, "n"]:
        return og.grad(og.asin)(x)

    x = np.float32([1e-8, 1e-6, 0.3, 0.9])
    np.testing.assert_allclose(slope.vjp(x)[1](np.ones_like(x))["x"], x * (1 - x.astype(float) ** 2) ** -1.5, rtol=1e-6)


def test_gradients_keep_their_range_and_their_digits():
    a, b = columns([0, 3e30, 3e-30, 1 - 2**-20], np.float32), columns([0, 4e30, 4e-30, 1], np.float32)
    da = words.vjp(a, b)[1](np.ones_like(a))["a"]
    slope = dict(zip(WORDS, da.T))
    np.testing.assert_allclose(slope["hypot"][:3], [0, 0.6, 0.6], rtol=1e-6)
    np.testing.assert_allclose(slope["atan2"][:3], [0, 1.6e-31, 1.6e29], rtol=1e-6)
    np.testing.assert_allclose(slope["asin"][3], (1 - (1 - 2**-20) ** 2) ** -0.5, rtol=3e-7)
    a, b = columns([-math.inf, -math.inf, 0], np.float32), columns([-math.inf, 2, 50], np.float32)
    da, db = (x[:, -1] for x in words.vjp(a, b)[1](np.ones_like(a)).values())
    np.testing.assert_allclose([da, db], [[0, 0, math.exp(-50)], [0, 1, 1]], rtol=1e-6)


def test_second_and_third_derivatives():
    @og.op
    def curvature(a: Table, b: Table) -> Table:
        return og.grad(lambda a: og.grad(words)(a, b))(a)

    rng = np.random.default_rng(1)
    a, b = rng.uniform(-3, 3, (2, 50, len(WORDS)))
    a[:, 1:3] /= 3.1
    a[0, -1] = b[0, -1]  # logaddexp is smooth where its operands are equal
    leaves = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    (first,) = torch.autograd.grad(twin(*leaves).sum(), leaves[0], create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), leaves[0], create_graph=True)
    found, pullback = curvature.vjp(a, b)
    np.testing.assert_allclose(found, second.detach(), rtol=1e-7, atol=1e-12)
    third = torch.autograd.grad(second.sum(), leaves)
    np.testing.assert_allclose(list(pullback(np.ones_like(a)).values()), np.array(third), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-13)])
def test_each_derivative_of_digamma_against_mpmath(dtype, tolerance):
    @og.op
    def orders(x: Vector) -> Table:
        functions = [og.digamma]
        for _ in range(5):
            functions.append(og.grad(functions[-1]))
        return og.stack([f(x) for f in functions], "word")

    x = np.array([1e-4, 0.2, 1, 2.5, 5.9, 6.1, 11.9, 17.5, 300, 1e5, -1e-3, -0.3, -2.8, -41.1], dtype)
    expected = polygamma(np.arange(6), x[:, None])
    np.testing.assert_allclose(orders(x), expected, rtol=tolerance)


def test_they_pass_their_check_and_nvrtc():
    for dtype in ("float32", "float64"):
        s = words.specialize(a=dtype, b=dtype, word=len(WORDS))
        assert s.compile() and "polygamma(1, " in str(s.formulas)
    og.check(words, word=len(WORDS))
