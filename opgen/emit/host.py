"""Prints a plan's host values as C++ that gives what `opgen.runtime.host_values` gives. Every float is a double."""

import math
from collections.abc import Callable, Mapping, Sequence

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.ir.nodes import COMPARISONS, Op
from opgen.ir.plan import HostValue, Size

_TYPES = {"float32": "double", "float64": "double", "int64": "int64_t", "bool": "bool"}
_IN_MATH_H = (
    *(Op.POW, Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG1P, Op.SQRT, Op.ERF, Op.ERFC, Op.HYPOT),
    *(Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2, Op.SINH, Op.COSH, Op.TANH, Op.FLOOR, Op.CEIL),
)
# In a pattern, {0} and the like are operands, and {} is all of them.
_ANY = {
    Op.MUL: "opgen::mul({})",
    Op.FLOORDIV: "opgen::floor_div({})",
    Op.MOD: "opgen::mod({})",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.WHERE: "{0} ? {1} : {2}",
    Op.STOP: "{0}",
    Op.MAXIMUM: "std::max({})",
    Op.MINIMUM: "std::min({})",
}
_FLOAT = {
    **_ANY,
    **{op: f"::{op.value}({{}})" for op in _IN_MATH_H},
    **dict.fromkeys((Op.FAST_EXP, Op.SMALL_EXP), "::exp({})"),
    **dict.fromkeys((Op.SIGMOID, Op.FAST_SIGMOID), "opgen::sigmoid({})"),
    Op.NEG: "-({0})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.DIV: "{0} / {1}",
    Op.FAST_RCP: "1.0 / {0}",
    Op.RSQRT: "1.0 / ::sqrt({})",
    Op.SECH2: "opgen::mul(4.0 * opgen::sigmoid(2.0 * {0}), opgen::sigmoid(-2.0 * {0}))",
    Op.SOFTPLUS: "opgen::softplus({})",
    Op.ABS: "::fabs({})",
    Op.SIGN: "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    Op.ROUND: "::rint({})",
    Op.MAXIMUM: "opgen::maximum({})",
    Op.MINIMUM: "opgen::minimum({})",
    Op.OR_ELSE: "{0} != {0} ? {1} : {0}",
}
_INTEGER = {
    **_ANY,
    Op.NEG: "opgen::sub(0, {0})",
    Op.ADD: "opgen::add({})",
    Op.SUB: "opgen::sub({})",
    Op.POW: "opgen::power({})",
    Op.ABS: "{0} < 0 ? opgen::sub(0, {0}) : {0}",
    Op.SIGN: "({0} > 0) - ({0} < 0)",
    Op.NOT: "~{0}",
}
_PATTERNS = {"double": _FLOAT, "int64_t": _INTEGER, "bool": {**_ANY, Op.NOT: "!{0}"}}
_NARROWED = {
    **{name: f"{name}_t({{}})" for name in dtypes.INTS},
    "float64": "{}",
    "float32": "float({})",
    "float16": "opgen::narrow({}, 11, -14, 16)",
    "bfloat16": "opgen::narrow({}, 8, -126, 128)",
}


class UnservedError(ArgumentError):
    """Something in a plan that a C launcher cannot do. The message completes "it needs"."""


def print_values(
    values: Sequence[HostValue],
    scalars: Mapping[str, str],
    size: Callable[[Size], str],
    fresh: Callable[[str], str],
) -> tuple[list[str], list[str]]:
    """The declarations, and an operand for each value. `fresh` gives a free identifier that is like its argument."""
    lines: list[str] = []
    operands: list[str] = []
    for value in values:
        op, args = Op(value.op), [operands[number] for number in value.args]
        kind, source = _TYPES[value.dtype], values[value.args[0]].dtype if args else ""
        if op in (Op.SCALAR, Op.CONST):
            operands.append(scalars[value.attr] if op is Op.SCALAR else _literal(value.attr, kind))
        elif op is Op.CAST and _TYPES[source] == kind:
            operands.append(args[0])
        else:
            sizes = f"opgen::product({{{', '.join(map(size, value.attr))}}})" if op is Op.SIZE else None
            operands.append(fresh(f"{op.value}_value"))
            lines.append(f"const {kind} {operands[-1]} = {sizes or _expression(value, args, source)};")
    return lines, operands


def _expression(value: HostValue, args: list[str], source: str) -> str:
    op, kind = Op(value.op), _TYPES[value.dtype]
    if op is Op.CAST:
        return f"{'opgen::to_integer' if kind == 'int64_t' and dtypes.is_float(source) else kind}({args[0]})"
    if op in COMPARISONS and source == "float32":
        args = [f"float({arg})" for arg in args]
    pattern = _NARROWED.get(value.attr) if op is Op.NARROW else _PATTERNS[kind].get(op)
    if pattern is None:
        raise UnservedError(f"{value.attr if op is Op.NARROW else op.value} of a scalar, on the host")
    return pattern.format(", ".join(args)) if "{}" in pattern else pattern.format(*args)


def _literal(number: float, kind: str) -> str:
    if kind == "bool":
        return "true" if number else "false"
    if kind == "int64_t":
        return "INT64_MIN" if number == dtypes.INT64[0] else f"int64_t({number})"
    if math.isfinite(number):
        return repr(float(number))
    return "double(NAN)" if math.isnan(number) else "HUGE_VAL" if number > 0 else "-HUGE_VAL"
