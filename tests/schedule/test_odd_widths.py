"""Rows of run-time width that start or end inside a vector."""

from typing import Annotated

import numpy as np
import pytest

import opgen as og
from opgen.ir import dtypes

Rows, Column = Annotated[og.Float, "... n"], Annotated[og.Float, "n"]
PerRow, Scalar = Annotated[og.Float, "..."], Annotated[og.Float, ""]
Channels = Annotated[og.Float, "... channel n"]


@og.op
def scaled(x: Rows, gain: Column) -> Rows:
    return x * gain


@og.op(dynamic=["n"])
def softmax(x: Rows) -> Rows:
    return og.softmax(x, "n")


@og.op
def centered(x: Channels) -> Channels:
    return x - og.sum(x, "channel")


@og.op(dynamic=["n"])
def energy(x: Rows) -> Scalar:
    return og.sum(x * x, (..., "n"))


def lodged(values, offset, gap=0):
    """A copy that starts `offset` elements after a sector, in rows `gap` apart. All else is NaN, or for integers 1."""
    *rows, width = values.shape
    count = int(np.prod(rows)) * (width + gap)
    room = np.full(count + 96, 1 if values.dtype.kind in "biu" else np.nan, values.dtype)
    start = 32 + -room.ctypes.data % 32 // room.itemsize + offset
    view = room[start : start + count].reshape(*rows, width + gap)[..., :width]
    view[...] = values
    return view


def integers(shape, dtype, most=3):
    """So small that their products and sums are exact in every dtype."""
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtypes.to_numpy(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("op", "signature", "lanes"),
    [(scaled, {}, 8), (softmax, {}, 32), (centered, {"channel": 21}, 8), (energy, {}, 8)],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_neighbouring_lanes_move_neighbouring_elements(op, signature, lanes, dtype):
    fullest = min(lanes * dtypes.itemsize(dtype) / 32, 1)  # of a sector, by the lanes that share a row
    launches = op.specialize(x=dtype, **signature).profile(rows=32, n=1001)
    for backward in (False, True):
        traffic = [launch.traffic for launch in launches if launch.backward == backward]
        moved = sum(sum(each.bytes_by_width.values()) for each in traffic)
        assert moved / (32 * sum(each.request_sectors for each in traffic)) >= 0.75 * fullest


@pytest.mark.parametrize("op", [scaled, softmax], ids=lambda op: op.__name__)
def test_aligned_rows_keep_their_vectors(op):
    widths = op.specialize().profile(rows=8, n=1000)[0].traffic.bytes_by_width
    assert widths[16] > 0.99 * sum(widths.values())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_element_reaches_its_place_at_every_width_and_offset(dtype):
    for width in (*range(1, 20), 63, 65, 255, 257, 1031):
        x, gain, dy = integers((9, width), dtype), integers((width,), dtype, 2), integers((9, width), dtype, 1)
        with og.config(sanitize=True):
            y, pullback = scaled.vjp(lodged(x, width % 16, width % 3), lodged(gain, width % 5))
            dx, dgain = pullback(lodged(dy, 3)).values()
            total = energy(lodged(dy[:1], 5))
        np.testing.assert_array_equal([y, dx], [x * gain, dy * gain])
        np.testing.assert_array_equal(dgain, (x * dy).sum(0))
        assert total == (dy[0] != 0).sum()


@pytest.mark.parametrize("rows", [1, 3, 17])
def test_threads_with_no_row_stay_inside_the_arrays(rows):
    x = integers((rows, 8, 37), "float32")
    with og.config(sanitize=True):
        np.testing.assert_array_equal(centered(lodged(x, 1)), x - x.sum(1, keepdims=True))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_neither_offset_nor_padding_changes_a_bit(dtype):
    x = np.random.default_rng(0).standard_normal((3, 1500)).astype(dtypes.to_numpy(dtype))
    expected = softmax(lodged(x, 0, 4))
    for offset in range(1, 9):
        padded = np.pad(x, [(0, 0), (0, 3 * offset)], constant_values=-np.inf)
        with og.config(sanitize=True):
            assert softmax(lodged(padded, offset))[:, :1500].tobytes() == expected.tobytes()


@pytest.mark.parametrize("offset", [0, 1])
def test_a_row_is_overwritten_in_place_and_its_neighbours_are_kept(offset):
    values, gain = integers((5, 301), "float16"), integers((301,), "float16")
    x = lodged(values, offset)
    with og.config(sanitize=True):
        scaled.into(x)(x, gain)
    np.testing.assert_array_equal(x, values * gain)
    assert np.isnan(x.base).sum() == x.base.size - x.size


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_arrays_of_every_element_size_share_one_stage(dtype):
    Mask, Count = Annotated[og.Bool, "... n"], Annotated[og.Int, "n"]

    @og.op
    def mixed(x: Rows, mask: Mask, small: Count, large: Count) -> tuple[Rows, Mask]:
        return og.where(mask, x * small, large), x > large

    x, small, large = integers((7, 333), dtype), integers((333,), "int8"), integers((333,), "int64", 9)
    with og.config(sanitize=True):
        y, greater = mixed(lodged(x, 1), lodged(x < 0, 3), lodged(small, 2), lodged(large, 1))
    np.testing.assert_array_equal([y, greater], [np.where(x < 0, x * small, large), x > large])
