"""Normalisation of each row's features."""

from typing import Annotated

import opgen as og


@og.op(examples=[{"feature": 4096, "x": "bfloat16", "weight": "bfloat16"}])  # Llama 3 8B
def rms_norm(
    x: Annotated[og.Float, "... feature"],
    weight: Annotated[og.Float, "feature"] | None = None,
    eps: float = 1e-6,
) -> Annotated[og.Float, "... feature"]:
    """`x` over its root mean square, times `weight`."""
    mean_square = og.mean(x * x, "feature")
    rstd = og.rsqrt(mean_square + eps)
    normed = x * rstd
    y = normed if weight is None else normed * weight
    return y


@og.op(examples=[{"feature": 768, "x": "bfloat16", "weight": "bfloat16", "bias": "bfloat16"}])  # GPT-2
def layer_norm(
    x: Annotated[og.Float, "... feature"],
    weight: Annotated[og.Float, "feature"] | None = None,
    bias: Annotated[og.Float, "feature"] | None = None,
    eps: float = 1e-5,
) -> Annotated[og.Float, "... feature"]:
    """`x` at mean 0 and variance 1, times `weight`, plus `bias`."""
    mean = og.mean(x, "feature")
    centered = x - mean
    variance = og.mean(centered * centered, "feature")  # mean(x * x) - mean**2 cancels where the mean is large
    rstd = og.rsqrt(variance + eps)
    normed = centered * rstd
    scaled = normed if weight is None else normed * weight
    y = scaled if bias is None else scaled + bias
    return y


@og.op(examples=[{"feature": 4096, "x": "bfloat16", "residual": "bfloat16", "weight": "bfloat16"}])  # Llama 3 8B
def add_rms_norm(
    x: Annotated[og.Float, "... feature"],
    residual: Annotated[og.Float, "... feature"],
    weight: Annotated[og.Float, "feature"],
    eps: float = 1e-6,
) -> tuple[Annotated[og.Float, "... feature"], Annotated[og.Float, "... feature", og.like("residual")]]:
    """`(rms_norm(x + residual), x + residual)`. The sum has the residual's dtype, and is normalised unrounded."""
    hidden = x + residual
    return rms_norm(hidden, weight, eps), hidden
