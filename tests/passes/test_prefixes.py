"""Scans whose steps are composed, against the same steps taken one at a time in float32."""

from typing import Annotated

import numpy as np
import pytest

import opgen as og

Along = Annotated[og.Float, "batch time"]
Across = Annotated[og.Float, "time batch"]
STEPS = {
    "decays": lambda h, a, b, where: a * h + b,
    "resets": lambda h, a, b, where: a * where(b == 7, 0, h) + b,
    "increments": lambda h, a, b, where: h + a * (b - h),
    "maxima": lambda h, a, b, where: (og.maximum if where is og.where else np.maximum)(h + a, b),
}


def scanned(form, layout, reverse):
    def spec(a: layout, b: layout, h0: Annotated[og.Float, "batch"]) -> layout:
        return og.scan(lambda h, x: (STEPS[form](h, *x, og.where),) * 2, h0, (a, b), "time", reverse=reverse)[1]

    return og.op(spec)


def one_at_a_time(form, a, b, h):
    with np.errstate(all="ignore"):
        return np.stack([h := STEPS[form](h, *now, np.where) for now in zip(a.T, b.T)], 1)


def hard_sequences(form):
    rng = np.random.default_rng(0)
    a, b, h0 = np.ones((9, 1300), np.float32), np.zeros((9, 1300), np.float32), np.ones(9, np.float32)
    a[0], b[0] = rng.random(1300), rng.random(1300)  # an easy one, in the same warp as the others
    if form == "maxima":  # whole numbers, whose sums are exact
        a[:], b[:] = rng.integers(-3, 3, a.shape), rng.integers(-50, 0, a.shape)
        b[1, 500], b[2], h0[3], a[4, 700], a[5, 40:44] = np.nan, -np.inf, -np.inf, -np.inf, (3e38, 3e38, 0, 0)
        h0[5], b[5] = -3e38, -np.inf
        return a, b, h0
    if form == "increments":
        a[1:6], b[1:6], h0[1:6] = np.float32([[0.01], [-0.02], [0.9], [2.05], [2.5]]), 0.7, 0.7
        a[6], b[6], h0[6] = 0.5, 1, 1e30
        a[7], b[7], h0[7] = 0.3, 0, 1e30
        a[8], b[8, 600:] = 0.25, 3
        return a, b, h0
    for row, factor in ((1, 0.1), (2, 10)):  # the carry stays in range, and the product of 60 steps does not
        a[row, 412:442], a[row, 442:502] = factor, 1 / factor
    a[3], h0[3], b[3, -2] = 1e10, 0, 1
    a[4:6], b[4:6], b[4:6, 3] = 0.1, 1, (np.nan, np.inf)
    a[6], b[6], b[6, 3], b[6, 700] = 0.5, 1, np.nan, 7
    a[7], b[7] = -1.5, 2.5  # 1 is a fixed point, from which any error grows
    a[8, 1020:1028], h0[8] = 1e-8, 1e37
    return a, b, h0


@pytest.mark.parametrize(
    ("form", "layout", "reverse"),
    [
        ("decays", Across, False),
        ("resets", Along, True),
        ("increments", Along, False),
        ("increments", Across, True),
        ("maxima", Along, False),
    ],
    ids=["decays", "resets", "increments", "increments across", "maxima"],
)
def test_composing_steps_keeps_what_single_steps_keep(form, layout, reverse):
    op, (a, b, h0) = scanned(form, layout, reverse), hard_sequences(form)

    def run(length):
        arrays = [x[:, :length][:, :: -1 if reverse else 1] for x in (a, b)]
        with og.config(sanitize=True):
            y = op(*(np.ascontiguousarray(x if layout is Along else x.T) for x in arrays), h0)
        return (y if layout is Along else y.T)[:, :: -1 if reverse else 1]

    long, short, expected = run(1300), run(788), one_at_a_time(form, a, b, h0)
    np.testing.assert_allclose(long, expected, rtol=1e-5, atol=1e-37)
    assert np.array_equal(short, long[:, :788], equal_nan=True)
    assert form != "increments" or (long[1:6] == np.float32(0.7)).all()
