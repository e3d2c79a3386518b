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


@og.op(examples=[{"word": 2000, "feature": 8}])
def looked_up(
    table: Annotated[og.Float, "word feature"], ids: Annotated[og.Int, "..."], weight: Annotated[og.Float, "out feature"]
) -> Annotated[og.Float, "... out"]:
    """Its plans have products and a sort."""
    return 123.0 * og.dot(og.gather(table, "word", ids), weight, "feature")


@og.op(examples=[{"hidden": 384, "source": 384}])
def recurrence(
    x: Annotated[og.Float, "batch time hidden"], weight: Annotated[og.Float, "hidden source"]
) -> Annotated[og.Float, "batch time hidden"]:
    """Its plans loop over the steps."""

    def step(h, x):
        h = og.tanh(x + og.dot(og.rename(h, hidden="source"), weight, "source"))
        return h, 123.0 * h

    return og.scan(step, 0.0, x, "time")[1]
