"""Scaled dot-product attention."""

from math import inf
from typing import Annotated

import opgen as og

from .activations import soft_cap


@og.op(
    examples=[{"head": 4, "kv_head": 2, "dim": 64, "q": "bfloat16", "k": "bfloat16", "v": "bfloat16", "causal": True}],
    dynamic=["time", "source"],
)
def attention(
    q: Annotated[og.Float, "batch head time dim"],
    k: Annotated[og.Float, "batch kv_head source dim"],
    v: Annotated[og.Float, "batch kv_head source dim"],
    scale: float | None = None,
    softcap: float | None = None,
    lengths: Annotated[og.Int, "batch"] | None = None,
    offset: int = 0,
    *,
    causal: og.Comptime[bool] = False,
    window: og.Comptime[int | None] = None,
) -> Annotated[og.Float, "batch head time dim"]:
    """`softmax(scale * q @ k.T) @ v` over the keys that each query sees, and 0 for a query that sees none.

    `scale` defaults to 1 / sqrt(dim), and `softcap` bounds the scores by a tanh. `lengths` counts each sequence's keys.
    Under `causal`, query i sees the keys up to i + `offset`, and of those the last `window`. Consecutive heads of `q`
    share a head of `k` and `v`.
    """
    heads, kv_heads = int(og.size("head")), int(og.size("kv_head"))
    og.require(kv_heads > 0 and heads % kv_heads == 0, f"k's {kv_heads} heads must divide q's {heads}.")
    og.require(window is None or causal, "a window needs causal=True.")
    og.require(window is None or window >= 1, f"window={window} must be at least 1.")

    grouped = og.split(q, "head", kv_head=kv_heads, group=None)
    scores = og.dot(grouped, k, "dim") * (og.rsqrt(og.size("dim")) if scale is None else scale)
    if softcap is not None:
        scores = soft_cap(scores, softcap)

    visible = og.full(True, "source")
    if lengths is not None:
        og.require((lengths >= 0) & (lengths <= og.size("source")))
        visible = og.arange("source") < lengths
        v = og.where(visible, v, 0)  # padding may hold NaN, which a probability of 0 would keep
    if causal:
        distance = og.arange("time") + offset - og.arange("source")
        visible = visible & (distance >= 0)
        if window is not None:
            visible = visible & (distance < window)

    p = og.where(visible, og.softmax(og.where(visible, scores, -inf), "source"), 0)
    y = og.merge(og.dot(p, v, "source"), ("kv_head", "group"), into="head")
    return y
