"""Prints the expressions of the kernel IR as C++, with no spare parentheses."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.nodes import Op
from opgen.ir.printer import reciprocal_of
from opgen.lower.collectives import covers_warps
from opgen.lower.expressions import (
    KEY128,
    ZERO,
    Address,
    Apply,
    Call,
    Column,
    Const,
    Expr,
    Item,
    Load,
    Reduce,
    Registers,
    Threads,
    Var,
)

CHOICE, OR, AND, BITS, COMPARE, SUM, PRODUCT, UNARY, ATOM = range(9)

TYPES = {
    "bool": "bool",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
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
    KEY128: "WideKey",
}

_INFIX = {
    Op.ADD: ("+", SUM),
    Op.SUB: ("-", SUM),
    Op.MUL: ("*", PRODUCT),
    Op.DIV: ("/", PRODUCT),
    Op.LT: ("<", COMPARE),
    Op.LE: ("<=", COMPARE),
    Op.EQ: ("==", COMPARE),
}
_ON_INTEGERS = {
    **_INFIX,
    Op.FLOORDIV: ("/", PRODUCT),
    Op.MOD: ("%", PRODUCT),
    Op.AND: ("&", BITS),
    Op.OR: ("|", BITS),
    Op.XOR: ("^", BITS),
}
_ON_BOOLS = {**_INFIX, Op.AND: ("&&", AND), Op.OR: ("||", OR), Op.XOR: ("!=", COMPARE)}
_INTEGER_FUNCTIONS = {Op.SIGN: "signum", Op.ABS: "abs", Op.MAXIMUM: "max", Op.MINIMUM: "min"}
_MATH_LIBRARY = {Op.ABS: "fabs", Op.ROUND: "rint"}  # any other function of it is called as its op is
_HELPERS = {
    **{op: op.value for op in (Op.SIGMOID, Op.SOFTPLUS, Op.SECH2, Op.OR_ELSE)},
    **{op: op.value for op in (Op.FAST_EXP, Op.SMALL_EXP, Op.FAST_SIGMOID)},
    Op.SIGN: "signum",
    Op.MAXIMUM: "max_nan",
    Op.MINIMUM: "min_nan",
    Op.FLOORDIV: "real_floor_div",
    Op.MOD: "real_mod",
    Op.FAST_RCP: "rcp",
    Op.FAST_EXP2: "ex2",
}
_REDUCTIONS = {"sum": ("Sum", "Sum"), "prod": ("Product",) * 2, "max": ("Greatest", "Max"), "min": ("Least", "Min")}


class Printed(NamedTuple):
    text: str
    level: int = ATOM

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


class ExpressionPrinter:
    """`functions` collects the name of everything that the printed text calls."""

    def __init__(self, names: Mapping[Var, str]) -> None:
        self.names = names
        self.functions: set[str] = set()

    def __call__(self, x: Expr) -> str:
        return self._print(x).text

    def call(self, function: str, args: Iterable[Expr | str], constants: Iterable[Expr | int | str] = ()) -> str:
        def listed(items: Iterable[Expr | int | str]) -> str:
            return ", ".join(self(item) if isinstance(item, Expr) else str(item) for item in items)

        self.functions.add(function)
        return f"{function}{f'<{text}>' if (text := listed(constants)) else ''}({listed(args)})"

    def collective(self, helper: str, kind: str, threads: Threads, args: list[Expr], *counts: int) -> str:
        constants = [*counts, _REDUCTIONS[kind][dtypes.is_float(args[0].type)], f"{threads.mask:#x}"]
        scratch = [threads.scratch] if threads.scratch else []
        return self.call(helper, args + scratch, constants + [threads.group] * bool(threads.group))  # type: ignore[arg-type]

    def _print(self, x: Expr) -> Printed:
        match x:
            case Const():
                return _literal(x)
            case Var():
                return Printed(self.names.get(x, x.names[0]))
            case Item():
                return Printed(self(x.array) + "".join(f"[{self(index)}]" for index in x.indices))
            case Registers(first=Item(indices=(index,)) as first) if index == ZERO:
                return self._print(first.array)
            case Registers():
                return Printed(f"&{self(x.first)}", UNARY)
            case Address():
                terms = (self._print(offset) for offset in x.offsets)
                text = " + ".join([self(x.base), *(term.within(SUM) for term in terms)])
                return Printed(text, SUM if x.offsets else ATOM)
            case Column():
                return Printed(f"sets.{self(x.parameter)}[{self(x.index)}]")
            case Load():
                return Printed(self.call("load", [x.address]))
            case Call():
                return Printed(self.call(x.function, x.args, x.constants))
            case Reduce(kind="any"):
                return Printed(self.call("warp_any", [x.value], [f"{x.threads.mask:#x}"]))
            case Reduce(threads=Threads(in_order=True)):
                return Printed(self.collective("block_reduce_in_order", x.kind, x.threads, [x.value]))
            case Reduce(threads=Threads(mask=mask, scratch=scratch)):
                helper = "warp_reduce" if not scratch else "block_reduce" + "_strided" * (not covers_warps(mask))
                return Printed(self.collective(helper, x.kind, x.threads, [x.value]))
        assert isinstance(x, Apply), x
        return self._apply(x)

    def _apply(self, x: Apply) -> Printed:
        op, first, real = x.op, x.args[0], dtypes.is_float(x.args[0].type)
        match x:
            case Apply(op=Op.CAST):
                return self._cast(first, x.type)
            case Apply(op=Op.NOT, args=(Apply(op=Op.LT | Op.EQ) as test,)) if not dtypes.is_float(test.args[0].type):
                return self._infix(test, ">=" if test.op is Op.LT else "!=", COMPARE)
            case Apply(op=Op.ADD, args=(_, Const() as last)) if not real and dtypes.INT32[0] < last.value < 0:
                return self._infix(Apply(Op.SUB, (first, Const(-last.value, last.type)), x.type), "-", SUM)
            case Apply(op=Op.NOT | Op.NEG):
                symbol = "-" if op is Op.NEG else "!" if x.type == "bool" else "~"
                return Printed(symbol + self._print(first).within(ATOM), UNARY)
            case Apply(op=Op.WHERE):
                return Printed("{} ? {} : {}".format(*(self._print(arg).within(OR) for arg in x.args)), CHOICE)
        infix = _ON_BOOLS if x.type == "bool" else _INFIX if real else _ON_INTEGERS
        if op in infix:
            return self._infix(x, *infix[op])
        if not real and op in _INTEGER_FUNCTIONS:
            return Printed(self.call(_INTEGER_FUNCTIONS[op], x.args))
        return Printed(
            self.call(_HELPERS.get(op) or _MATH_LIBRARY.get(op, op.value) + "f" * (x.type == "float32"), x.args)
        )

    def _infix(self, x: Apply, symbol: str, level: int) -> Printed:
        """Mixed && and ||, and anything beside a bitwise operator, get parentheses that only a reader needs."""
        a, b = map(self._print, x.args)
        first, second = {OR: (OR, BITS), BITS: (UNARY, UNARY), COMPARE: (SUM, SUM)}.get(level, (level, level + 1))
        first = BITS if level == OR and a.level == AND else first
        return Printed(f"{a.within(first)} {symbol} {b.within(second)}", level)

    def _cast(self, x: Expr, dtype: str) -> Printed:
        if x.type in dtypes.NARROW_FLOATS and dtype == "float32":
            return Printed(self.call("to_float", [x]))
        if x.type in dtypes.NARROW_FLOATS:
            return self._cast(Apply(Op.CAST, (x,), "float32"), dtype)
        if dtype in dtypes.NARROW_FLOATS:
            return Printed(self.call("round_to", [x], [TYPES[dtype]]))
        if dtypes.is_float(x.type) and dtype == "int64":  # saturates, where a C++ cast is undefined
            return Printed(self.call(f"__{TYPES[x.type]}2ll_rz", [x]))
        if " " in TYPES[dtype]:
            return Printed(f"({TYPES[dtype]}){self._print(x).within(UNARY)}", UNARY)
        return Printed(f"{TYPES[dtype]}({self(x)})")


def _literal(x: Const) -> Printed:
    if x.type in ("bool", KEY128):
        return Printed("{}" if x.type == KEY128 else "true" if x.value else "false")
    if not dtypes.is_float(x.type):
        value, suffix = int(x.value), {"int64": "LL", "uint64": "ULL"}.get(x.type, "")
        if value in (dtypes.INT32[0], dtypes.INT64[0]):  # its magnitude is too large for its type
            return Printed(f"{value + 1}{suffix} - 1", SUM)
        return Printed(f"{value:#x}" if x.bits else f"{value}{suffix}", UNARY if value < 0 else ATOM)
    with np.errstate(all="ignore"):
        number = np.float32(x.value) if x.type == "float32" else np.float64(x.value)
    sign, suffix = "-" * (math.copysign(1, number) < 0), "f" * (x.type == "float32")
    if not math.isfinite(number):
        text = "NOT_A_NUMBER" if number != number else f"{sign}INF"
        return Printed(text, UNARY if sign else ATOM) if suffix else Printed(f"double({text})")
    if count := reciprocal_of(number):
        return Printed(f"{sign}1.0{suffix} / {count}", PRODUCT)
    return Printed(f"{number!s}{suffix}", UNARY if sign else ATOM)
