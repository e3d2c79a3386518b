"""Quantisation-aware training: rounding with a gradient of our own choice."""

from typing import Annotated

import numpy as np

import opgen as og


@og.custom_gradient
def round_straight_through(x):
    """Rounds, and passes the gradient on as if it had not."""
    return og.round(x), lambda dy: (dy,)


@og.op(examples=[{"x": "bfloat16", "bits": 4}])
def fake_quantize(
    x: Annotated[og.Float, "... channel"],
    step: Annotated[og.Float, "channel"],
    *,
    bits: og.Comptime[int] = 8,
) -> Annotated[og.Float, "... channel"]:
    """`x` at the nearest multiple of `step` that a signed integer of `bits` can count. The step is learned too."""
    limit = 2 ** (bits - 1)
    level = round_straight_through(og.clip(x / step, -limit, limit - 1))
    return level * step


def main():
    x = np.random.default_rng(0).standard_normal((256, 4), np.float32)
    step = np.full(4, 0.05, np.float32)
    for iteration in range(31):
        y, pullback = fake_quantize.vjp(x, step, bits=4, wrt=["step"])
        step = step - 0.05 * pullback((y - x) / len(x))["step"]
        if iteration % 10 == 0:
            print(f"iteration {iteration:2}: squared error {((y - x) ** 2).mean():.4f}")


if __name__ == "__main__":
    main()
