"""Two ops that look only at the past. One compiled kernel serves every sequence length."""

from math import inf
from typing import Annotated

import numpy as np

import opgen as og


@og.op(examples=[{"scores": "bfloat16"}], dynamic=["key"])
def causal_softmax(
    scores: Annotated[og.Float, "... query key"], scale: float = 1.0
) -> Annotated[og.Float, "... query key"]:
    """Attention probabilities. The last query sees every key, so there may be cached keys before the first query."""
    og.require(og.size("key") >= og.size("query"), "there must be a key for every query.")
    visible = og.arange("key") <= og.arange("query") + (og.size("key") - og.size("query"))
    return og.softmax(og.where(visible, scores * scale, -inf), "key")


@og.op(examples=[{"tap": 4, "x": "bfloat16"}], dynamic=["time"])
def causal_conv(
    x: Annotated[og.Float, "batch time channel"],
    weight: Annotated[og.Float, "channel tap"],
    bias: Annotated[og.Float, "channel"],
) -> Annotated[og.Float, "batch time channel"]:
    """A depthwise convolution over the past, then SiLU. The last tap meets the present step."""
    total = bias
    for delay, tap in enumerate(reversed(og.unstack(weight, "tap"))):
        total = total + tap * og.shift(x, "time", delay)
    return og.silu(total)


def main():
    print(causal_softmax(np.zeros((3, 3), np.float32)))
    compiles = og.cache_info().compiles
    print(causal_softmax(np.zeros((2, 5), np.float32)))
    print(f"the new length compiled {og.cache_info().compiles - compiles} kernels")

    impulse = np.float32([0, 10, 0, 0, 0]).reshape(1, 5, 1)
    print("impulse response:", causal_conv(impulse, np.float32([[3, 2, 1]]), np.float32([0])).ravel())


if __name__ == "__main__":
    main()
