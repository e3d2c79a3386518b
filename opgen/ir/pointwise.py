"""What each pointwise op means, in NumPy, on float64, int64 and bool."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen.ir import dtypes, gamma, philox
from opgen.ir.nodes import Op

_erf, _erfc = np.frompyfunc(math.erf, 1, 1), np.frompyfunc(math.erfc, 1, 1)


def _as_in_c(of_arrays: Callable[..., Any], of_numbers: Callable[..., float]) -> Callable[..., Any]:
    """NumPy's last bit depends on the processor. Single numbers get the C library's, as they do in a C launcher."""

    def function(*args: Any) -> Any:
        if all(arg.ndim == 0 and arg.dtype == np.float64 for arg in args):
            with contextlib.suppress(OverflowError, ValueError):  # where C gives an infinity or NaN
                return np.float64(of_numbers(*args))
        return of_arrays(*args)

    return function


_exp = _as_in_c(np.exp, math.exp)


def _sigmoid(x: Any) -> Any:
    small = _exp(-np.abs(x))
    return np.where(x >= 0, 1.0, small) / (1.0 + small)


def _maximum(a: Any, b: Any) -> Any:
    """As on a GPU, +0 is above -0. NumPy gives either."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


def _minimum(a: Any, b: Any) -> Any:
    return np.where((a == 0) & (b == 0), -(-a - b), np.minimum(a, b))


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.NEG: np.negative,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.mod,
    Op.POW: _as_in_c(np.power, math.pow),
    Op.EXP: _exp,
    Op.EXP2: _as_in_c(np.exp2, math.exp2),
    Op.EXPM1: _as_in_c(np.expm1, math.expm1),
    Op.LOG: _as_in_c(np.log, math.log),
    Op.LOG2: _as_in_c(np.log2, math.log2),
    Op.LOG1P: _as_in_c(np.log1p, math.log1p),
    Op.SQRT: np.sqrt,
    Op.RSQRT: lambda x: 1.0 / np.sqrt(x),
    Op.TANH: _as_in_c(np.tanh, math.tanh),
    Op.SECH2: lambda x: 4.0 * _sigmoid(2.0 * x) * _sigmoid(-2.0 * x),
    Op.SIGMOID: _sigmoid,
    Op.SOFTPLUS: lambda x: np.logaddexp(x, 0.0),
    Op.ERF: lambda x: np.asarray(_erf(x), np.float64),
    Op.ERFC: lambda x: np.asarray(_erfc(x), np.float64),
    Op.SIN: _as_in_c(np.sin, math.sin),
    Op.COS: _as_in_c(np.cos, math.cos),
    Op.TAN: _as_in_c(np.tan, math.tan),
    Op.ASIN: _as_in_c(np.arcsin, math.asin),
    Op.ACOS: _as_in_c(np.arccos, math.acos),
    Op.ATAN: _as_in_c(np.arctan, math.atan),
    Op.ATAN2: _as_in_c(np.arctan2, math.atan2),
    Op.HYPOT: np.hypot,
    Op.SINH: _as_in_c(np.sinh, math.sinh),
    Op.COSH: _as_in_c(np.cosh, math.cosh),
    Op.LGAMMA: gamma.lgamma,
    Op.DIGAMMA: lambda x: gamma.polygamma(0, x),
    Op.POLYGAMMA: gamma.polygamma,
    Op.ABS: np.abs,
    Op.SIGN: lambda x: np.sign(x) + 0,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.MAXIMUM: _maximum,
    Op.MINIMUM: _minimum,
    Op.OR_ELSE: lambda x, y: np.where(np.isnan(x), y, x),
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.WHERE: np.where,
    Op.STOP: lambda x: x,
    Op.FAST_EXP: _exp,
    Op.SMALL_EXP: _exp,
    Op.FAST_EXP2: np.exp2,
    Op.FAST_SIGMOID: _sigmoid,
    Op.FAST_RCP: lambda x: 1.0 / x,
}


def widen(x: Any, dtype: str) -> np.ndarray:
    """`x` as the evaluator holds a value of `dtype`: every float is a float64."""
    return np.asarray(x).astype(np.float64 if dtypes.is_float(dtype) else dtype, copy=False)


def _to_integer(x: np.ndarray) -> np.ndarray:
    """Truncates and saturates, as the GPU does; NaN gives the most negative integer."""
    low, high = dtypes.INT64
    inside = np.where(np.abs(x) < 2.0**63, x, 0.0).astype(np.int64)
    return np.where(x >= 2.0**63, high, np.where(x > -(2.0**63), inside, low))


def apply(op: Op, args: Sequence[np.ndarray], dtype: str, attr: Any = None) -> np.ndarray:
    """The value of a pointwise node. Call it under `np.errstate(all="ignore")`."""
    if op is Op.CAST:
        return _to_integer(args[0]) if dtype == "int64" and args[0].dtype.kind == "f" else widen(args[0], dtype)
    if op is Op.NARROW:
        return widen(dtypes.rounded(args[0], attr), dtype)
    if op is Op.RANK:
        bits = np.asarray(args[0] + 0.0, attr).view(attr.replace("float", "int"))
        highest = np.iinfo(bits.dtype).max
        return widen(np.where(np.isnan(args[0]), highest, np.where(bits < 0, bits ^ highest, bits)), dtype)
    if op is Op.UNIFORM:
        return (philox.word(args[0], attr, args[1]) >> 8) * 2.0**-24
    return np.asarray(_FUNCTIONS[op](*args))
