"""Rotary position embedding."""

from typing import Annotated

import opgen as og

Table = Annotated[og.Float, "time half"] | Annotated[og.Float, "batch time half"]


@og.op(
    examples=[
        {"dim": 128, "half": 64, "x": "bfloat16", "interleaved": False},  # Llama
        {"dim": 64, "half": 32, "x": "bfloat16", "interleaved": True},  # DeepSeek-V3
    ]
)
def rope(
    x: Annotated[og.Float, "batch time head dim"],
    cos: Table,
    sin: Table,
    *,
    interleaved: og.Comptime[bool] = False,
) -> Annotated[og.Float, "batch time head dim"]:
    """Rotates each pair of features by its position's angle. Pair i is (i, i + half), or (2i, 2i + 1) interleaved."""
    factors = {"half": None, "pair": 2} if interleaved else {"pair": 2, "half": None}
    real, imag = og.unstack(og.split(x, "dim", **factors), "pair")
    rotated = og.stack([real * cos - imag * sin, real * sin + imag * cos], into="pair")
    y = og.merge(rotated, tuple(factors), into="dim")
    return y
