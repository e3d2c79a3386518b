"""Quantization."""

from typing import Annotated

import opgen as og

LARGEST_E4M3 = 448.0


@og.op(examples=[{"feature": 7168, "x": "bfloat16"}])  # DeepSeek-V3
def quantize_fp8(
    x: Annotated[og.Float, "... feature"], *, group: og.Comptime[int] = 128
) -> tuple[Annotated[og.Float8E4M3, "... feature"], Annotated[og.Float32, "... block"]]:
    """E4M3 values, and a scale for each `group` of features: `x` is about `q * scales`.

    A group of zeros has scale 0 and values 0.
    """
    grouped = og.split(x, "feature", block=None, member=group)
    scales = og.cast(og.max(og.abs(grouped), "member") / LARGEST_E4M3, "float32")
    scaled = og.where(scales == 0, 0, grouped / scales)
    q = og.merge(og.cast(scaled, og.Float8E4M3), ("block", "member"), "feature")
    return q, scales
