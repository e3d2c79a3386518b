"""The rule for rewrites: a kernel is finite, exact and in range wherever the formula as written is."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch

import opgen as og
from opgen import generated as ops

Flat = Annotated[og.Float, "..."]
Row = Annotated[og.Float, "... feature"]
Ids = Annotated[og.Int, "..."]


def f32(*values):
    return np.array(values, np.float32)


def gradients(op, *args, **kwargs):
    y, pullback = op.vjp(*args, **kwargs)
    return pullback(np.ones_like(y))


def same_bits(found, expected):
    return found.dtype == expected.dtype and found.tobytes() == expected.tobytes()


def test_correctly_rounded_steps_give_numpys_bits():
    def formulas(a, b, sqrt):
        return sqrt(a * a - b * b), a * b + 0.3, a / 3 / b, 1 / (0 - a), 1 / (a + 0.0), -a * 0 - b * 0

    @og.op
    def steps(a: Flat, b: Flat) -> tuple[Flat, Flat, Flat, Flat, Flat, Flat]:
        return formulas(a, b, og.sqrt)

    a = f32(0.1, 0.3, 1.1, 0.0, -0.0, 3e-39, 1e19, 41)
    b = f32(0.1, 0.3, 1.1, -0.0, 1e-30, 3e-39, 1e19, -7)
    with np.errstate(all="ignore"):
        for found, expected in zip(steps(a, b), formulas(a, b, np.sqrt), strict=True):
            known = ~np.isnan(expected)
            assert same_bits(found[known], expected[known]) and np.isnan(found[~known]).all()


def test_a_row_divided_by_its_maximum_has_numpys_bits():
    @og.op
    def scaled(x: Row) -> Row:
        return x / og.max(x, "feature")

    x = f32([41, 1], [47, 1], [2e-39, 1e-39], [3e38, 1e38])
    assert same_bits(scaled(x), x / x.max(-1, keepdims=True))


def test_a_sure_outcome_of_scaled_logits_has_probability_one_and_no_loss():
    @og.op
    def tempered(x: Annotated[og.Float, "... vocab"], labels: Ids, scale: float) -> tuple[Flat, Flat]:
        chosen = og.gather(og.softmax(x * scale, "vocab"), "vocab", labels)
        return chosen, ops.cross_entropy(x * scale, labels, reduction="none")

    chosen, loss = tempered(f32([1e9, 0, 0], [123456.7, 0, 0], [900.1, 0, 1]), np.zeros(3, int), 0.7)
    assert chosen.tolist() == [1, 1, 1] and loss.tolist() == [0, 0, 0]


@pytest.mark.parametrize("size", [1e12, 1e-12])
def test_a_gradient_keeps_the_range_of_the_forward(size):
    @og.op
    def ratios(x: Flat, s: Flat) -> Flat:
        return (x / s) ** 6 + (x / s) * (x / s) * (x / s) * (x / s)

    found = gradients(ratios, f32(size), f32(size))
    np.testing.assert_allclose([found["x"][0], found["s"][0]], [10 / size, -10 / size], rtol=1e-6)


def test_slopes_and_gelu_keep_their_tails():
    @og.op
    def units(a: Flat, b: Flat, c: Flat) -> tuple[Flat, Flat, Flat]:
        return og.tanh(a), og.sigmoid(b), og.gelu(c)

    x = np.array([-20, -10, -8, -5, 5, 10, 20.0])
    (_, _, gelu), pullback = units.vjp(*[f32(*x)] * 3)
    found = pullback([np.ones(7, np.float32)] * 3)
    np.testing.assert_allclose(found["a"], np.cosh(x) ** -2, rtol=1e-5)
    np.testing.assert_allclose(found["b"], np.cosh(x / 2) ** -2 / 4, rtol=1e-5)
    cdf = torch.special.erfc(torch.tensor(-x / 2**0.5)).numpy() / 2
    np.testing.assert_allclose(gelu, x * cdf, rtol=1e-4, atol=1e-38)
    np.testing.assert_allclose(found["c"], cdf + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5, rtol=1e-4, atol=1e-38)


def test_a_recurrence_keeps_the_slope_of_a_saturated_unit():
    @og.op
    def saturating(x: Annotated[og.Float, "time"]) -> Annotated[og.Float, "time"]:
        return og.scan(lambda h, x: (og.tanh(x + h),) * 2, 0.0, x, "time")[1]

    x = torch.tensor([12.0, 11, -14], dtype=torch.float64)
    before = torch.tensor([0, 1, 1])
    np.testing.assert_allclose(gradients(saturating, f32(*x))["x"], torch.cosh(x + before) ** -2, rtol=1e-4)


@pytest.mark.parametrize("width", [100, 768])
def test_a_constant_row_normalizes_to_zero(width):
    assert not ops.layer_norm(f32([1000.1] * width, [-1e6 - 0.1] * width)).any()


def test_a_sum_of_squares_that_overflows_gives_nan_and_not_zeros():
    y = ops.rms_norm(f32([1e20, -1e20, 1e20], [3, 3, -3]))
    assert np.isnan(y[0]).all() and np.allclose(y[1], [1, 1, -1])


def test_a_function_that_falls_with_a_sum_of_squares_keeps_its_limit():
    @og.op
    def cauchy(x: Row) -> Flat:
        return 1 / (1 + og.sum(x * x, "feature"))

    assert cauchy(f32([1e20, 1], [1, 0])).tolist() == [0, 0.5]


def test_a_running_sum_never_falls_and_ends_in_its_last_carry():
    @og.op
    def running(p: Row) -> tuple[Flat, Row]:
        return og.scan(lambda total, p: (total + p,) * 2, 0.0, p, "feature")

    p = np.random.default_rng(0).random((8, 1500), np.float32) ** 30
    p[:, ::3] = 0
    last, sums = running(p)
    steps = np.diff(sums, prepend=np.float32(0))
    assert (steps >= 0).all() and not steps[p == 0].any() and same_bits(last, sums[:, -1].copy())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_scalar_is_rounded_before_it_meets_a_half_precision_input(dtype):
    Mask = Annotated[og.Bool, "..."]

    @og.op
    def compared(x: Flat, limit: float) -> tuple[Mask, Mask, Mask]:
        return x == 0.1, x > limit, og.abs(x) <= limit

    x = np.array([0.1, 0.3, -0.3, 0.7], dtype)
    t = torch.tensor(x.astype(np.float32)).to(getattr(torch, x.dtype.name))
    assert [y.tolist() for y in compared(x, 0.3)] == [y.tolist() for y in (t == 0.1, t > 0.3, t.abs() <= 0.3)]
