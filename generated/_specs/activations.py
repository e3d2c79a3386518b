"""Activation functions, and the gated linear unit of a transformer's MLP."""

from math import pi, sqrt
from typing import Annotated, Literal

import opgen as og

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu"]


def gelu_tanh(x: og.Tensor) -> og.Tensor:
    """GELU's tanh approximation. (1 + tanh(u)) / 2 is written sigmoid(2u), which does not cancel where u < 0."""
    slope = 2 * sqrt(2 / pi)
    return x * og.sigmoid(x * (slope + 0.044715 * slope * x**2))


def soft_cap(x: og.Tensor, softcap: og.Tensor | float) -> og.Tensor:
    """`x` where it is small, and never beyond `softcap` in magnitude."""
    og.require(softcap > 0, "softcap must be above 0. Pass None for no cap.")
    return softcap * og.tanh(x / softcap)


def activate(x: og.Tensor, name: Activation) -> og.Tensor:
    """The activation function `name`, applied to `x`."""
    if name == "identity":
        return x
    return {"silu": og.silu, "gelu": og.gelu, "gelu_tanh": gelu_tanh, "relu": og.relu}[name](x)


@og.op(
    examples=[
        {"gate": "bfloat16", "up": "bfloat16", "activation": "silu"},  # Llama
        {"gate": "bfloat16", "up": "bfloat16", "activation": "gelu_tanh"},  # Gemma
    ]
)
def glu(
    gate: Annotated[og.Float, "... feature"],
    up: Annotated[og.Float, "... feature"],
    *,
    activation: og.Comptime[Activation] = "silu",
) -> Annotated[og.Float, "... feature"]:
    """`activation(gate) * up`. The two may be halves of one array."""
    activated = activate(gate, activation)
    return activated * up
