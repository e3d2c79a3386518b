"""Losses that include the output layer."""

from typing import Annotated, Literal

import opgen as og

from .activations import soft_cap
from .losses import cross_entropy


@og.op(examples=[{"feature": 64, "vocab": 1000, "x": "bfloat16", "weight": "bfloat16"}])
def linear_cross_entropy(
    x: Annotated[og.Float, "... feature"],
    weight: Annotated[og.Float, "vocab feature"],
    labels: Annotated[og.Int, "..."],
    bias: Annotated[og.Float, "vocab"] | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    *,
    reduction: og.Comptime[Literal["mean", "sum", "none"]] = "mean",
) -> Annotated[og.WideFloat, "..."]:
    """`cross_entropy` of the logits `x @ weight.T + bias`. With `softcap`, a tanh first bounds them by that value."""
    logits = og.dot(x, weight, "feature")
    if bias is not None:
        logits = logits + bias
    if softcap is not None:
        logits = soft_cap(logits, softcap)
    loss = cross_entropy(logits, labels, ignore_index, label_smoothing, reduction=reduction)
    return loss
