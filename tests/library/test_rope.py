"""`rope`, against multiplication of complex numbers."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_matches, normal, wide, widths_and_dtypes

import opgen as og
from opgen.specs.rope import rope


def oracle(x, cos, sin, interleaved=False):
    z = torch.complex(x[..., 0::2], x[..., 1::2]) if interleaved else torch.complex(*x.chunk(2, -1))
    z = z * torch.complex(cos, sin)[..., None, :]
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


def draw(batch, time, heads, half, dtype="float32"):
    angle = normal((time, half), wide(dtype), scale=3, seed=1)
    return {"x": normal((batch, time, heads, 2 * half), dtype), "cos": np.cos(angle), "sin": np.sin(angle)}


@pytest.mark.parametrize(
    "half, dtype, interleaved",
    [(*case, number % 2 == 0) for number, case in enumerate(widths_and_dtypes(0))]
    + [(64, "bfloat16", False), (32, "bfloat16", True), (40, "float32", False)],
)
def test_widths(half, dtype, interleaved):
    leading = (3, 7, 5) if half < 512 else (2, 1, 3)
    y, _ = assert_matches(rope, oracle, **draw(*leading, half, dtype), interleaved=interleaved, terms=1)
    assert y.dtype == dtype


@pytest.mark.parametrize("leading", [(0, 7, 5), (3, 0, 5), (3, 7, 0), (1, 1, 1)])
def test_empty_and_single(leading):
    assert_matches(rope, oracle, **draw(*leading, 40))


def test_queries_cut_from_a_fused_projection_and_tables_cut_from_longer_ones():
    x, cos, sin = draw(2, 9, 12, 40).values()
    assert_matches(rope, oracle, x=x[:, :5, :4], cos=cos[4:], sin=sin[4:])


def test_heads_before_time_in_memory():
    x, cos, sin = draw(2, 5, 3, 40).values()
    assert_matches(rope, oracle, x=x.swapaxes(1, 2).copy().swapaxes(1, 2), cos=cos, sin=sin)


@pytest.mark.parametrize("dim, axis", [(7, "'dim'"), (12, "'half'")])
def test_tables_must_cover_half_of_the_features(dim, axis):
    with pytest.raises(og.ArgumentError, match=axis):
        rope(normal((1, 2, 1, dim)), normal((2, 3)), normal((2, 3)))


def test_a_table_for_each_sequence():
    x, angle = normal((3, 5, 2, 16)), normal((3, 5, 8), scale=3, seed=1)
    assert_matches(rope, oracle, x=x, cos=np.cos(angle), sin=np.sin(angle), terms=1)
    with pytest.raises(og.ArgumentError, match="'batch' has size 2 in cos"):
        rope(x, angle[:2], angle[:2])
    with pytest.raises(og.ArgumentError, match='its axes "time half" or "batch time half"'):
        rope(x, angle[0, 0], angle[0, 0])
