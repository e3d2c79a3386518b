"""The vocabulary that consumes axes: reductions, what is built from them, and `dot`."""

import builtins
import math
from collections.abc import Callable
from typing import Any

from opgen.errors import ArgumentError
from opgen.ir import build
from opgen.ir.nodes import Axes, Op
from opgen.language import pointwise
from opgen.language.control import custom_gradient
from opgen.language.pointwise import exp, log, where
from opgen.language.tensor import Tensor, Value, as_float, as_number, broadcast, lift, named, promote, real
from opgen.language.tracer import AxisLike

# As exponents of 2: the largest magnitudes whose squares can be summed, and what scales any other to about that range.
_RESCALING = {"float32": (-50, 44, -85, 94), "float64": (-400, 400, -600, 600)}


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


def norm(x: Value, axis: AxisLike, p: float = 2) -> Tensor:
    """The p-norm, for a comptime p. Nothing overflows or underflows on the way, and the gradient at 0 is 0.

    As in NumPy, p = 0 counts the elements that are not 0, and p = inf or -inf gives the largest or least magnitude.
    """
    x, p = as_float(x), lift(p)._comptime()
    if math.isnan(p):
        raise ArgumentError("norm's p must be a number, not NaN.")
    size = pointwise.abs(x)
    if p in (0, 1):
        return sum(size if p else as_float(x != 0), axis)
    extreme = max(size, axis) if p > 0 else min(size, axis)
    if math.isinf(p):
        return where(extreme <= 0, 0, extreme)
    return _scaled_length(x, axis, float(p), named(pointwise.stop_gradient(extreme), "largest" if p > 0 else "least"))


@custom_gradient
def _scaled_length(x: Tensor, axis: AxisLike, p: float, extreme: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The gradient is written in the scaled values. The chain rule would cancel the scale, and lose the range."""
    if p == 2:  # a power of two scales exactly, so a row of ordinary sizes has the bits of the plain formula
        low, high, down, up = _RESCALING[x.node.dtype]
        scale = named(where(extreme > 2.0**high, 2.0**down, where(extreme < 2.0**low, 2.0**up, as_float(1))), "scale")
        scaled = named(x * scale, "scaled")
        root = named(pointwise.sqrt(sum(scaled * scaled, axis)), "root")
        length, slope = root / scale, scaled / root
    else:
        unit = named(where(pointwise.isfinite(extreme), extreme, 1), "unit")
        scaled = named(pointwise.abs(x) / unit, "scaled")
        root = named(sum(where(x == 0, 0, scaled**p), axis) ** (1 / p), "root")
        length, slope = root * unit, where(x == 0, 0, pointwise.sign(x) * (scaled / root) ** (p - 1))
    return where(extreme <= 0, 0, length), lambda dy: (where(extreme <= 0, 0, dy * slope), None, None, None)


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
