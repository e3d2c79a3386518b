"""The derivative of each smooth primitive, which SymPy finds from the primitive's definition.

SymPy only ever sees these one-primitive templates. A user's expression never enters it: its identities hold for
real numbers, and not in floating point.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
from sympy import cos, cosh, erf, erfc, exp, log, polygamma, sin, sinh, sqrt, tan, tanh

from opgen.ir import build
from opgen.ir.nodes import Node, Op

a, b, y = sympy.symbols("a b y")  # the operands and the result
s, r, t, q = sympy.symbols("s r t q")  # sigmoid(a), sigmoid(-a), tanh(a) and 1 - tanh(a)**2
h, w = sympy.symbols("h w")  # hypot(a, b), and sqrt(1 - a**2) with no cancellation next to 1

DEFINITIONS: dict[Op, Any] = {
    Op.NEG: -a,
    Op.ADD: a + b,
    Op.SUB: a - b,
    Op.MUL: a * b,
    Op.DIV: a / b,
    Op.POW: a**b,
    Op.EXP: exp(a),
    Op.EXP2: 2**a,
    Op.EXPM1: exp(a) - 1,
    Op.LOG: log(a),
    Op.LOG2: log(a) / log(2),
    Op.LOG1P: log(1 + a),
    Op.SQRT: sqrt(a),
    Op.RSQRT: 1 / sqrt(a),
    Op.TANH: tanh(a),
    Op.SECH2: 1 - tanh(a) ** 2,
    Op.SIGMOID: 1 / (1 + exp(-a)),
    Op.SOFTPLUS: log(1 + exp(a)),
    Op.ERF: erf(a),
    Op.ERFC: erfc(a),
    Op.SIN: sin(a),
    Op.COS: cos(a),
    Op.TAN: tan(a),
    Op.ASIN: sympy.asin(a),
    Op.ACOS: sympy.acos(a),
    Op.ATAN: sympy.atan(a),
    Op.ATAN2: sympy.atan2(a, b),
    Op.HYPOT: sqrt(a**2 + b**2),
    Op.SINH: sinh(a),
    Op.COSH: cosh(a),
    Op.LGAMMA: sympy.loggamma(a),
    Op.DIGAMMA: polygamma(0, a),
    Op.POLYGAMMA: polygamma(a, b),
}

# How a derivative is rewritten in terms of the result, which the forward has already, and which cannot overflow
# where an exponential would: exp(-a) / (1 + exp(-a))**2 is NaN at -100 in float32. It never subtracts from 1:
# y * (1 - y) is 0 from 17 on, where y rounds to 1.
_IN_TERMS_OF_RESULT: dict[Op, list[tuple[Any, Any]]] = {
    **{op: [(DEFINITIONS[op], y)] for op in (Op.EXP, Op.EXP2, Op.SQRT, Op.TAN, Op.HYPOT)},
    **{op: [(sqrt(1 - a**2), w)] for op in (Op.ASIN, Op.ACOS)},
    Op.ATAN2: [(a**2 + b**2, h**2)],
    Op.DIV: [(a, y * b)],
    Op.TANH: [(tanh(a) ** 2, 1 - q)],
    Op.SECH2: [(tanh(a) ** 2, 1 - y), (tanh(a), t)],
    Op.RSQRT: [(sqrt(a), 1 / y)],
    Op.SIGMOID: [(1 + exp(-a), 1 / y), (exp(-a), r / y)],
    Op.SOFTPLUS: [(1 + exp(a), 1 / (1 - s)), (exp(a), s / (1 - s))],
}
_FUNCTIONS = {exp: Op.EXP, log: Op.LOG, sin: Op.SIN, cos: Op.COS, sinh: Op.SINH, cosh: Op.COSH, polygamma: Op.POLYGAMMA}


class Product(NamedTuple):
    coefficient: Fraction
    factors: tuple[tuple[Node, int], ...] = ()


@functools.cache
def template(op: Op, operand: int) -> Any:
    derivative = sympy.diff(DEFINITIONS[op], (a, b)[operand]).subs(_IN_TERMS_OF_RESULT.get(op, []))
    return sympy.powsimp(derivative) if op is Op.POW else derivative  # b * a**(b - 1), which is defined at a = 0


def derivative(op: Op, operand: int, args: Sequence[Node], result: Node) -> Product:
    """The partial derivative of `result = op(*args)` by one operand."""
    known = {**dict(zip((a, b), args)), y: result, r: build.apply(Op.SIGMOID, build.neg(args[0]))}
    known |= {symbol: build.apply(op, args[0]) for symbol, op in ((s, Op.SIGMOID), (t, Op.TANH), (q, Op.SECH2))}
    if op in (Op.ASIN, Op.ACOS):
        x = args[0]  # near 0, the slope of (1 - x) * (1 + x) would cancel
        small, product = build.less(build.apply(Op.ABS, x), 0.5), build.mul(build.sub(1, x), build.add(1, x))
        known[w] = build.apply(Op.SQRT, build.where(small, build.sub(1, build.mul(x, x)), product))
    if op is Op.ATAN2:
        known[h] = build.apply(Op.HYPOT, *args)
    return _product(template(op, operand), known, result.dtype)


def _product(expression: Any, known: dict[Any, Node], dtype: str) -> Product:
    number, rest = expression.as_independent(*known, as_Add=False)
    factors = [] if number.is_Rational else [(build.const(float(number), dtype), 1)]
    for factor in sympy.Mul.make_args(rest) if rest != 1 else ():
        base, power = factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        factors.append((_node(base, known, dtype), int(power)))
    return Product(Fraction(number.p, number.q) if number.is_Rational else Fraction(1), tuple(factors))


def _node(expression: Any, known: dict[Any, Node], dtype: str) -> Node:
    if expression in known:
        return known[expression]
    if expression.is_number:
        return build.const(float(expression), dtype)
    if expression.is_Mul and expression.could_extract_minus_sign():
        return build.neg(_node(-expression, known, dtype))
    args = [_node(arg, known, dtype) for arg in expression.args]
    if expression.is_Pow:
        return build.mul(args[0], args[0]) if expression.exp == 2 else build.apply(Op.POW, *args)
    if expression.is_Add or expression.is_Mul:
        return functools.reduce(build.add if expression.is_Add else build.mul, args)
    if expression.func is polygamma and expression.args[0] == 0:
        return build.apply(Op.DIGAMMA, args[1])
    return build.apply(_FUNCTIONS[expression.func], *args)
