"""A dense layer, and matrices that are stored in parts."""

from typing import Annotated, NamedTuple, Protocol

import opgen as og

from .activations import Activation, activate

Matrix = Annotated[og.Float, "fan_out fan_in"]


class LinearMap(Protocol):
    """Any structure that `dense` takes in place of a matrix."""

    def apply(self, x: og.Tensor) -> og.Tensor:
        """From `x` along "fan_in" to the product along "fan_out"."""


class SumMatrix(NamedTuple):
    """The matrix `a + b`."""

    a: Matrix
    b: Matrix

    def apply(self, x: og.Tensor) -> og.Tensor:
        matrix = self.a + self.b
        return og.dot(x, matrix, "fan_in")


class LowRank(NamedTuple):
    """The matrix `base + up @ down`, which is never formed. `base` is not trained."""

    base: Annotated[og.Float, "fan_out fan_in", og.Frozen]
    down: Annotated[og.Float, "rank fan_in"]
    up: Annotated[og.Float, "fan_out rank"]

    def apply(self, x: og.Tensor) -> og.Tensor:
        narrow = og.dot(x, self.down, "fan_in")
        return og.dot(x, self.base, "fan_in") + og.dot(narrow, self.up, "rank")


@og.op(examples=[{"fan_in": 256, "weight": "float32", "bias": "float32", "activation": "gelu"}])
def dense(
    x: Annotated[og.Float, "... fan_in"],
    weight: Matrix | LinearMap,
    bias: Annotated[og.Float, "fan_out"] | None = None,
    *,
    activation: og.Comptime[Activation] = "identity",
) -> Annotated[og.Float, "... fan_out"]:
    """`activation(x @ weight.T + bias)`."""
    product = og.dot(x, weight, "fan_in") if isinstance(weight, og.Tensor) else weight.apply(x)
    y = activate(product if bias is None else product + bias, activation)
    return y
