"""The vocabulary that works element by element, and `require`."""

import math
from typing import Any

from opgen.errors import ArgumentError, SpecError, suggest
from opgen.ir import build, dtypes
from opgen.ir.nodes import Op
from opgen.language import tracer
from opgen.language.tensor import Tensor, Value, arithmetic, as_float, broadcast, lift, of_dtype, promote, real


def exp(x: Value) -> Tensor:
    return real(Op.EXP, x)


def exp2(x: Value) -> Tensor:
    return real(Op.EXP2, x)


def expm1(x: Value) -> Tensor:
    return real(Op.EXPM1, x)


def log(x: Value) -> Tensor:
    return real(Op.LOG, x)


def log2(x: Value) -> Tensor:
    return real(Op.LOG2, x)


def log1p(x: Value) -> Tensor:
    return real(Op.LOG1P, x)


def sqrt(x: Value) -> Tensor:
    return real(Op.SQRT, x)


def rsqrt(x: Value) -> Tensor:
    return real(Op.RSQRT, x)


def tanh(x: Value) -> Tensor:
    return real(Op.TANH, x)


def sigmoid(x: Value) -> Tensor:
    return real(Op.SIGMOID, x)


def softplus(x: Value) -> Tensor:
    return real(Op.SOFTPLUS, x)


def log_sigmoid(x: Value) -> Tensor:
    return -softplus(-lift(x))


def erf(x: Value) -> Tensor:
    return real(Op.ERF, x)


def sin(x: Value) -> Tensor:
    return real(Op.SIN, x)


def cos(x: Value) -> Tensor:
    return real(Op.COS, x)


def tan(x: Value) -> Tensor:
    return real(Op.TAN, x)


def asin(x: Value) -> Tensor:
    return real(Op.ASIN, x)


def acos(x: Value) -> Tensor:
    return real(Op.ACOS, x)


def atan(x: Value) -> Tensor:
    return real(Op.ATAN, x)


def sinh(x: Value) -> Tensor:
    return real(Op.SINH, x)


def cosh(x: Value) -> Tensor:
    return real(Op.COSH, x)


def erfc(x: Value) -> Tensor:
    return real(Op.ERFC, x)


def lgamma(x: Value) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return real(Op.LGAMMA, x)


def digamma(x: Value) -> Tensor:
    """The derivative of `lgamma`."""
    return real(Op.DIGAMMA, x)


def atan2(y: Value, x: Value) -> Tensor:
    """The angle of the point (x, y). Its gradient at the origin is 0."""
    return real(Op.ATAN2, y, x)


def hypot(a: Value, b: Value) -> Tensor:
    """sqrt(a**2 + b**2), with no overflow or underflow on the way. Its gradient at the origin is 0."""
    return real(Op.HYPOT, a, b)


def logaddexp(a: Value, b: Value) -> Tensor:
    """log(exp(a) + exp(b)). Two equal infinities give that infinity, with gradient 0."""
    a, b = real(Op.ADD, a, -0.0), real(Op.ADD, b, -0.0)  # as floats, before they are compared
    swapped = arithmetic(Op.LT, a, b)
    high, low = where(swapped, b, a), where(swapped, a, b)
    return where(arithmetic(Op.EQ, a, b) & ~isfinite(a), stop_gradient(a), high + softplus(low - high))


def relu(x: Value) -> Tensor:
    """Its gradient at 0 is 0."""
    return where(lift(x) <= 0, 0, x)


def silu(x: Value) -> Tensor:
    return x * sigmoid(x)


def gelu(x: Value) -> Tensor:
    """The erf form. 1 + erf(u) is written erfc(-u), which does not cancel where u < 0."""
    return x * (0.5 * erfc(x * -math.sqrt(0.5)))


def abs(x: Value) -> Tensor:
    """Its gradient at 0 is 0."""
    return arithmetic(Op.ABS, x)


def sign(x: Value) -> Tensor:
    return arithmetic(Op.SIGN, x)


def _whole(op: Op, x: Value) -> Tensor:
    return real(op, x) if dtypes.is_float(lift(x).node.dtype) else lift(x)


def floor(x: Value) -> Tensor:
    return _whole(Op.FLOOR, x)


def ceil(x: Value) -> Tensor:
    return _whole(Op.CEIL, x)


def round(x: Value) -> Tensor:
    """Halves go to the even neighbour."""
    return _whole(Op.ROUND, x)


def maximum(a: Value, b: Value) -> Tensor:
    """Propagates NaN, and shares a tie's gradient evenly."""
    return arithmetic(Op.MAXIMUM, a, b)


def minimum(a: Value, b: Value) -> Tensor:
    """Propagates NaN, and shares a tie's gradient evenly."""
    return arithmetic(Op.MINIMUM, a, b)


def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Tensor:
    """`x` held within the bounds that are given. On a bound the gradient goes to `x`."""
    x = lift(x)
    if all(
        lift(each).node.dtype == "int64" for each in (x, low, high) if each is not None
    ):  # whose range is then known
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)
    # Unlike `<`, these compare with a bound as it is given, so that the result never lies outside it.
    x = x if low is None else where(arithmetic(Op.LT, x, low) | isnan(low), low, x)
    return x if high is None else where(arithmetic(Op.LT, high, x) | isnan(high), high, x)


def where(condition: Value, a: Value, b: Value) -> Tensor:
    """`a` where the condition holds, else `b`. No gradient, not even NaN, passes through the branch not taken."""
    test = of_dtype(condition, "bool", "where's first argument")
    sides = [lift(a), lift(b)]
    nodes = promote(sides)
    if dtypes.is_float(nodes[0].dtype) and (test.dims or not test.node.on_host):
        nodes = [build.cast(node, test.tracer.compute) for node in nodes]
    return Tensor(build.where(test.node, nodes[0], nodes[1]), broadcast(*(side.dims for side in sides), test.dims))


def isnan(x: Value) -> Tensor:
    return lift(x) != x


def isfinite(x: Value) -> Tensor:
    return real(Op.ABS, x) < math.inf


def cast(x: Value, dtype: Any) -> Tensor:
    """Rounds `x` to `dtype`; arithmetic goes on in the compute dtype. Between floats the gradient passes through."""
    name = dtypes.canonical(dtype)
    if name is None:
        raise SpecError(f"{dtype!r} is not a dtype. {suggest(str(dtype), dtypes.ALL, 'dtypes')}")
    x = lift(x)
    if name == "bool":
        return x if x.node.dtype == "bool" else x != 0
    node = as_float(x).node if dtypes.holds_floats(name) else build.cast(x.node, "int64")
    if dtypes.itemsize(name) < (8 if node.on_host else dtypes.itemsize(node.dtype)):  # the host works in 64 bits
        node = build.apply(Op.NARROW, node, attr=name)
    return Tensor(node, x.dims)


def stop_gradient(x: Value) -> Tensor:
    x = lift(x)
    return Tensor(build.apply(Op.STOP, x.node), x.dims) if dtypes.is_float(x.node.dtype) else x


def require(condition: Value, message: str = "") -> None:
    """Declares what valid input is.

    Where the condition is false, every float output and gradient is NaN. A condition on flags, sizes and scalars
    alone raises `ArgumentError` instead, with `message` if there is one.
    """
    state = tracer.current()
    node = of_dtype(condition, "bool", "require's argument").node
    frame = state.user_frame()
    reason = tracer.cite(frame.f_code.co_filename, frame.f_lineno, message or "this requirement does not hold.")
    if node is build.FALSE and not lift(condition).dims:
        raise ArgumentError(reason)
    if node is not build.TRUE:
        state.requires.append((node, reason))
