"""`quantize_fp8`, against PyTorch's own cast."""

from typing import Annotated

import numpy as np
import pytest
import torch
from library.against_torch import normal

import opgen as og
from opgen.specs.activations import glu
from opgen.specs.norms import rms_norm
from opgen.specs.quantize import quantize_fp8

Rows = Annotated[og.Float, "... feature"]
Quantized = tuple[Annotated[og.Float8E4M3, "... feature"], Annotated[og.Float32, "... block"]]


@pytest.mark.parametrize(
    ("width", "group", "dtype"), [(7168, 128, "bfloat16"), (96, 32, "float32"), (15, 5, "float16")]
)
def test_values_and_scales_have_pytorchs_bits(width, group, dtype):
    x = normal((2, 3, width), dtype, scale=30)
    x[0, 0, :group] = 0
    with og.config(sanitize=True):
        q, scales = quantize_fp8(x, group=group)
    grouped = torch.tensor(x.astype(np.float32)).unflatten(-1, (-1, group))
    expected = grouped.abs().amax(-1, keepdim=True) / torch.tensor([448.0])
    codes = (grouped / expected).nan_to_num().to(torch.float8_e4m3fn).flatten(-2).view(torch.uint8)
    np.testing.assert_array_equal(scales, expected[..., 0])
    np.testing.assert_array_equal(q.view(np.uint8), codes)
    assert scales.dtype == np.float32 and scales[0, 0, 0] == 0


def test_a_group_must_divide_the_features():
    with pytest.raises(og.ArgumentError, match="size 100, which does not split"):
        quantize_fp8(normal((2, 100)))


@og.op
def after_a_norm(x: Rows, weight: Annotated[og.Float, "feature"]) -> Quantized:
    return quantize_fp8(rms_norm(x, weight))


@og.op
def after_a_gate(x: Rows, weight: Rows) -> Quantized:
    return quantize_fp8(glu(x, weight))


@pytest.mark.parametrize("op", [after_a_norm, after_a_gate])
def test_fused_it_is_one_launch_that_reads_its_input_once(op):
    s = op.specialize(feature=7168, x="bfloat16", weight="bfloat16")
    (forward,) = (launch for launch in s.profile(rows=8) if not launch.backward)
    assert len(s.plan.forward.steps) == 1 and forward.bytes_moved < 1.03 * forward.bytes_ideal


def test_only_the_scales_have_a_gradient():
    x = normal((3, 64), "float32")
    (q, scales), pullback = quantize_fp8.vjp(x, group=32)
    exact = torch.tensor(x).double().requires_grad_()
    (exact.unflatten(-1, (2, 32)).abs().amax(-1) / 448).backward(torch.tensor(scales).double())
    np.testing.assert_allclose(pullback((np.ones_like(q), scales))["x"], exact.grad, rtol=1e-6)
