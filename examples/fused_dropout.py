"""A transformer block's tail in one forward kernel: bias, dropout, residual and LayerNorm. No mask is stored."""

from typing import Annotated

import numpy as np

import opgen as og
from opgen.specs.dropout import dropout
from opgen.specs.norms import layer_norm

Rows = Annotated[og.Float, "... feature"]
Features = Annotated[og.Float, "feature"]


@og.op(examples=[{"feature": 768}])
def bias_dropout_add_norm(
    x: Rows,
    bias: Features,
    residual: Rows,
    gain: Features,
    shift: Features,
    p: float = 0.1,
    key: og.Key | None = None,
    *,
    training: og.Comptime[bool] = True,
) -> Rows:
    """`layer_norm(residual + dropout(x + bias))`. The two library ops are inlined."""
    hidden = residual + dropout(x + bias, p, key, training=training)
    return layer_norm(hidden, gain, shift)


def main() -> None:
    numbers = np.random.default_rng(0)
    x, residual, dy = numbers.standard_normal((3, 4, 16, 768), np.float32)
    bias, gain, shift = numbers.standard_normal((3, 768), np.float32)

    with og.rng(0):  # one generator for every op in the block
        y, pullback = bias_dropout_add_norm.vjp(x, bias, residual, gain, shift, 0.1)
    dropped = np.mean(pullback(dy)["x"] == 0)
    print(f"the backward redraws the mask: {dropped:.1%} of the gradient of x is zero")

    key = og.Generator(0).next_key()
    unfused = layer_norm(residual + dropout(x + bias, 0.1, key), gain, shift)
    print(f"largest difference from the separate ops, with the same key: {np.abs(y - unfused).max():.1e}")
    print(bias_dropout_add_norm.specialize().plan)


if __name__ == "__main__":
    main()
