"""The vocabulary that consumes axes: reductions, what is built from them, and `dot`."""

import builtins
import math

from opgen.ir import build
from opgen.ir.nodes import Axes, Op
from opgen.language import pointwise
from opgen.language.pointwise import exp, log, where
from opgen.language.tensor import Tensor, Value, as_float, as_number, broadcast, named, promote, real
from opgen.language.tracer import AxisLike


def _consume(x: Tensor, axis: AxisLike) -> Axes:
    return x.tracer.resolve(axis, x.dims, consumed=True)


def _reduce(kind: str, x: Tensor, axis: AxisLike) -> Tensor:
    over = _consume(x, axis)
    node = x.node
    if kind == "prod":  # one axis at a time, which is how its gradient is derived
        for single in reversed(over):
            node = build.reduce(kind, node, [single])
    else:
        node = build.reduce(kind, node, over)
    return Tensor(node, (dim for dim in x.dims if dim not in over))


def sum(x: Value, axis: AxisLike) -> Tensor:
    return _reduce("sum", as_number(x), axis)


def prod(x: Value, axis: AxisLike) -> Tensor:
    return _reduce("prod", as_number(x), axis)


def max(x: Value, axis: AxisLike) -> Tensor:
    """Propagates NaN, and shares a tie's gradient evenly."""
    return _reduce("max", as_number(x), axis)


def min(x: Value, axis: AxisLike) -> Tensor:
    """Propagates NaN, and shares a tie's gradient evenly."""
    return _reduce("min", as_number(x), axis)


def any(x: Value, axis: AxisLike) -> Tensor:
    return _reduce("any", pointwise.cast(x, "bool"), axis)


def all(x: Value, axis: AxisLike) -> Tensor:
    return _reduce("all", pointwise.cast(x, "bool"), axis)


def mean(x: Value, axis: AxisLike) -> Tensor:
    x = as_float(x)
    return sum(x, axis) / Tensor(build.size(_consume(x, axis)))


def var(x: Value, axis: AxisLike) -> Tensor:
    """Divides by n."""
    centered = named(x - mean(x, axis), "centered")
    return mean(centered * centered, axis)


def _first(kind: str, x: Value, axis: AxisLike) -> Tensor:
    x = pointwise.stop_gradient(as_number(x))
    over = _consume(x, axis)
    wins = (x == _reduce(kind, x, axis)) | pointwise.isnan(x)
    return min(where(wins, Tensor(build.iota(*over), over), Tensor(build.size(over)) - 1), axis)


def argmax(x: Value, axis: AxisLike) -> Tensor:
    """The first index of the largest element, or of the first NaN. Over several axes the index is flat."""
    return _first("max", x, axis)


def argmin(x: Value, axis: AxisLike) -> Tensor:
    """The first index of the smallest element, or of the first NaN. Over several axes the index is flat."""
    return _first("min", x, axis)


def _exponentials(x: Value, axis: AxisLike) -> tuple[Tensor, Tensor, Tensor]:
    x = as_float(x)
    peak = named(_reduce("peak", x, axis), "peak")
    e = named(exp(x - peak), "e")
    return peak, e, named(sum(e, axis), "total")


def softmax(x: Value, axis: AxisLike) -> Tensor:
    _, e, total = _exponentials(x, axis)
    return e / total


def log_softmax(x: Value, axis: AxisLike) -> Tensor:
    peak, _, total = _exponentials(x, axis)
    return (as_float(x) - peak) - log(total)


def logsumexp(x: Value, axis: AxisLike) -> Tensor:
    """A row that is all -inf gives -inf, with gradient 0. A row that holds +inf gives +inf, with gradient NaN."""
    peak, _, total = _exponentials(x, axis)
    return where(peak == -math.inf, peak, real(Op.OR_ELSE, peak + log(total), peak))


def dot(a: Value, b: Value, axis: AxisLike) -> Tensor:
    """The sum of `a * b` along `axis`. Other axes that both have are batch axes."""
    sides = [as_number(a), as_number(b)]
    broadcast(*(side.dims for side in sides))
    dims = tuple(dict.fromkeys(sides[0].dims + sides[1].dims))
    state = sides[0].tracer
    searched = [dims] if state.probing else [side.dims for side in sides]  # a carry may not have the axis yet
    over = builtins.min((state.resolve(axis, found, consumed=True) for found in searched), key=len)
    left, right = promote(sides)
    return Tensor(build.dot(left, right, over), (dim for dim in dims if dim not in over))
