"""Lowers a pointwise node to an expression, with the conversions and helpers that its operands' bounds call for."""

from collections.abc import Sequence

from opgen.ir import dtypes
from opgen.ir.nodes import COMPARISONS, Node, Op
from opgen.lower.expressions import ZERO, Apply, Call, Expr, convert, equal, select

_WRAPPING = {Op.ADD: "wrapping_add", Op.SUB: "wrapping_sub", Op.MUL: "wrapping_mul"}


def type_of(node: Node) -> str:
    """Integers are 64 bits wide, but one whose bounds allow it is held in 32."""
    narrow = node.bounds and dtypes.INT32[0] <= node.bounds[0] and node.bounds[1] <= dtypes.INT32[1]
    return "int32" if narrow else node.dtype


def pointwise(node: Node, args: Sequence[Expr]) -> Expr:
    op, dtype = node.op, type_of(node)
    match op:
        case Op.CAST if dtypes.is_float(node.args[0].dtype) and node.dtype == "int64":
            return Apply(Op.CAST, (args[0],), "int64")
        case Op.CAST | Op.STOP:
            return convert(args[0], dtype)
        case Op.RANK:
            return Call("signed_rank", tuple(args), dtype)
        case Op.NARROW:
            return convert(convert(args[0], node.attr), dtype)
        case Op.NEG if node.bounds == dtypes.INT64:
            return Call(_WRAPPING[Op.SUB], (ZERO, *args), dtype)
        case Op.NOT | Op.NEG:
            wide = convert(args[0], dtype) if dtype == "int64" else args[0]
            return convert(Apply(op, (wide,), wide.type), dtype)
        case Op.WHERE:
            return select(args[0], convert(args[1], dtype), convert(args[2], dtype))
        case Op.EQ:
            return equal(*args)
        case _ if node.dtype == "int64" and op not in COMPARISONS:
            return convert(_on_integers(node, args), dtype)
    return Apply(op, tuple(args), dtype)


def _on_integers(node: Node, args: Sequence[Expr]) -> Expr:
    dtype = "int64" if "int64" in (type_of(node), *(arg.type for arg in args)) else "int32"
    if node.op in (Op.SIGN, Op.ABS, Op.MAXIMUM, Op.MINIMUM):
        return Apply(node.op, tuple(convert(arg, dtype) for arg in args), dtype)
    if node.op in _WRAPPING and node.bounds == dtypes.INT64:  # which is what bounds become when they overflow
        return Call(_WRAPPING[node.op], tuple(args), "int64")
    (low, _), (least, _) = (arg.bounds or dtypes.INT64 for arg in node.args)
    if node.op in (Op.FLOORDIV, Op.MOD) and not (low >= 0 and least > 0):
        return Call("floor_div" if node.op is Op.FLOORDIV else "floor_mod", tuple(args), "int64")
    left, right = args
    return Apply(node.op, (left if right.type == dtype else convert(left, dtype), right), dtype)
