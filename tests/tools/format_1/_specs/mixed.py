"""The spec of the frozen package."""

import enum
from typing import Annotated, NamedTuple

import opgen as og


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


class Gain(NamedTuple):
    value: Annotated[og.Float, "feature"]


@og.op(examples=[{"feature": 8, "sign": Sign.MINUS}])
def mixed(
    x: Annotated[og.Float, "... feature"], gain: Gain, shift: float = 0.0, *, sign: og.Comptime[Sign] = Sign.PLUS
) -> Annotated[og.Float, "..."]:
    """A weighted sum of each row."""
    y = sign.value * 123.0 * og.sum(x * gain.value, "feature") + shift
    return y
