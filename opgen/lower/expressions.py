"""C++ expressions: their types, literals, and the spelling of each pointwise op, with no spare parentheses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.nodes import COMPARISONS, Node, Op

CHOICE, OR, AND, BITS, COMPARE, SUM, PRODUCT, UNARY, ATOM = range(9)

STORED = {
    "bool": "bool",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
}
HALVES = ("f16", "bf16")

_INFIX = {
    Op.ADD: ("+", SUM),
    Op.SUB: ("-", SUM),
    Op.MUL: ("*", PRODUCT),
    Op.DIV: ("/", PRODUCT),
    Op.LT: ("<", COMPARE),
    Op.LE: ("<=", COMPARE),
    Op.EQ: ("==", COMPARE),
    Op.AND: ("&", BITS),
    Op.OR: ("|", BITS),
    Op.XOR: ("^", BITS),
}
_LOGICAL = {Op.AND: ("&&", AND), Op.OR: ("||", OR), Op.XOR: ("!=", COMPARE)}
_LIBRARY = {Op.ABS: "fabs", Op.ROUND: "rint"}  # any other math function is called as its op is
_HELPERS = {
    Op.SIGMOID: "logistic",
    Op.SOFTPLUS: "log1p_exp",
    Op.SIGN: "signum",
    Op.MAXIMUM: "max_nan",
    Op.MINIMUM: "min_nan",
    Op.OR_ELSE: "or_else",
    Op.FLOORDIV: "real_floor_div",
    Op.MOD: "real_mod",
    Op.FAST_EXP: "fast_exp",
    Op.SMALL_EXP: "small_exp",
    Op.SECH2: "sech2",
    Op.FAST_SIGMOID: "fast_logistic",
    Op.FAST_RCP: "rcp",
}
_INTEGER_HELPERS = {Op.SIGN: "signum", Op.ABS: "abs", Op.MAXIMUM: "max", Op.MINIMUM: "min"}
_WRAPPING = {Op.ADD: "wrapping_add", Op.SUB: "wrapping_sub", Op.MUL: "wrapping_mul"}


class Expr(NamedTuple):
    text: str
    type: str
    level: int = ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def type_of(node: Node) -> str:
    """Integers are 64 bits wide, but one whose bounds allow it is held in 32."""
    narrow = node.bounds and dtypes.INT32[0] <= node.bounds[0] and node.bounds[1] <= dtypes.INT32[1]
    return "int" if narrow else STORED[node.dtype]


def integer(value: int) -> Expr:
    wide = not dtypes.INT32[0] <= value <= dtypes.INT32[1]
    if value in (dtypes.INT32[0], dtypes.INT64[0]):  # its magnitude is too large for its type
        return Expr(f"{integer(value + 1)} - 1", "long long" if wide else "int", SUM)
    return Expr(f"{value}{'LL' * wide}", "long long" if wide else "int", UNARY if value < 0 else ATOM)


def literal(value: float, ctype: str) -> Expr:
    if ctype == "bool":
        return Expr("true" if value else "false", ctype)
    if ctype in ("int", "long long"):
        return convert(integer(int(value)), ctype)
    with np.errstate(all="ignore"):
        number = np.float32(value) if ctype == "float" else np.float64(value)
    level = UNARY if math.copysign(1, number) < 0 else ATOM
    if not math.isfinite(number):
        return convert(
            Expr("NOT_A_NUMBER" if number != number else "-" * (level == UNARY) + "INF", "float", level), ctype
        )
    return Expr(str(number) + "f" * (ctype == "float"), ctype, level)


def convert(x: Expr, ctype: str) -> Expr:
    if x.type == ctype:
        return x
    if x.type in HALVES:
        return convert(call("widen", "float", x), ctype)
    if ctype in HALVES:
        return call(f"narrow<{ctype}>", ctype, x)
    if ctype == "long long" and x.text.lstrip("-").isdigit():
        return Expr(f"{x}LL", ctype, x.level)
    return Expr(f"({ctype}){x.within(UNARY)}", ctype, UNARY) if " " in ctype else call(ctype, ctype, x)


def call(function: str, ctype: str, *args: Expr | str | int) -> Expr:
    return Expr(f"{function}({', '.join(map(str, args))})", ctype)


def infix(left: Expr, symbol: str, right: Expr, level: int, ctype: str | None = None) -> Expr:
    """Mixed && and ||, and anything beside a bitwise operator, get parentheses that only a reader needs."""
    first, second = {OR: (OR, BITS), BITS: (UNARY, UNARY), COMPARE: (SUM, SUM)}.get(level, (level, level + 1))
    first = BITS if level == OR and left.level == AND else first
    wider = "long long" if "long long" in (left.type, right.type) else left.type
    return Expr(f"{left.within(first)} {symbol} {right.within(second)}", ctype or wider, level)


def plus(left: Expr, right: Expr) -> Expr:
    if "0" in (left.text, right.text):
        return right if left.text == "0" else left
    return infix(left, "+", right._replace(level=max(right.level, PRODUCT)) if right.level == SUM else right, SUM)


def times(left: Expr, right: Expr) -> Expr:
    if left.text == "0" or right.text == "1":
        return left
    if left.text.isdigit() and right.text.isdigit():
        return integer(int(left.text) * int(right.text))
    return right if left.text == "1" else infix(left, "*", right, PRODUCT)


def smaller(left: Expr, right: Expr) -> Expr:
    ctype = "long long" if "long long" in (left.type, right.type) else "int"
    return call("min", ctype, convert(left, ctype), convert(right, ctype))


def spell(node: Node, args: Sequence[Expr]) -> Expr:
    """A pointwise node on these operands."""
    op, ctype = node.op, type_of(node)
    match op:
        case Op.CAST if dtypes.is_float(node.args[0].dtype) and node.dtype == "int64":
            return call(f"__{args[0].type}2ll_rz", "long long", args[0])
        case Op.CAST | Op.STOP:
            return convert(args[0], ctype)
        case Op.NARROW:
            return convert(convert(args[0], STORED[node.attr]), ctype)
        case Op.NEG if node.bounds == dtypes.INT64:
            return call(_WRAPPING[Op.SUB], ctype, 0, *args)
        case Op.NOT | Op.NEG:
            symbol = "-" if op is Op.NEG else "!" if ctype == "bool" else "~"
            wide = convert(args[0], ctype) if ctype == "long long" else args[0]
            return convert(Expr(symbol + wide.within(ATOM), wide.type, UNARY), ctype)
        case Op.WHERE:
            a, b = (convert(side, ctype).within(OR) for side in args[1:])
            return Expr(f"{args[0].within(OR)} ? {a} : {b}", ctype, CHOICE)
        case Op.AND | Op.OR | Op.XOR if ctype == "bool":
            return infix(args[0], _LOGICAL[op][0], args[1], _LOGICAL[op][1], ctype)
        case _ if op in COMPARISONS:
            return infix(args[0], _INFIX[op][0], args[1], COMPARE, ctype)
        case _ if node.dtype == "int64":
            return convert(_on_integers(node, args), ctype)
        case _ if op in _INFIX:
            return infix(args[0], _INFIX[op][0], args[1], _INFIX[op][1])
    return call(_HELPERS.get(op) or _LIBRARY.get(op, op.value) + "f" * (ctype == "float"), ctype, *args)


def _on_integers(node: Node, args: Sequence[Expr]) -> Expr:
    ctype = "long long" if "long long" in (type_of(node), *(arg.type for arg in args)) else "int"
    if node.op in _INTEGER_HELPERS:
        return call(_INTEGER_HELPERS[node.op], ctype, *(convert(arg, ctype) for arg in args))
    if node.op in _WRAPPING and node.bounds == dtypes.INT64:  # which is what bounds become when they overflow
        return call(_WRAPPING[node.op], "long long", *args)
    left, right = args
    left = left if right.type == ctype else convert(left, ctype)
    if node.op in _INFIX:
        return infix(left, _INFIX[node.op][0], right, _INFIX[node.op][1], ctype)
    (low, _), (least, _) = (arg.bounds or dtypes.INT64 for arg in node.args)
    if low >= 0 and least > 0:
        return infix(left, "/" if node.op is Op.FLOORDIV else "%", right, PRODUCT, ctype)
    return call("floor_div" if node.op is Op.FLOORDIV else "floor_mod", "long long", *args)
