"""Combines a value over threads: with shuffles within a warp, and through shared memory across warps."""

from opgen.ir import dtypes
from opgen.ir.nodes import Op
from opgen.lower.builder import Array, Builder
from opgen.lower.expressions import KEY128, Apply, Expr, Reduce, Threads, convert
from opgen.lower.statements import ReduceEach, ReducePair
from opgen.passes.tuning import WARP


def covers_warps(mask: int) -> bool:
    """Whether a mask of thread numbers has several warps, and all of their lanes."""
    return mask >= WARP and mask % WARP == WARP - 1


def _threads(code: Builder, dtype: str, mask: int, count: int = 1) -> Threads:
    if code.placement.in_order:
        return Threads(mask, 0, code.shared.scratch("per_thread", dtype, code.placement.block), in_order=True)
    if mask < WARP:
        return Threads(mask)
    if covers_warps(mask):
        return Threads(mask, code.group, code.shared.scratch("per_warp", dtype, code.placement.block // WARP))
    width = min(count & -count, 1 if dtype == KEY128 else 16 // dtypes.itemsize(dtype))  # as in block_reduce_each
    return Threads(mask, code.group, code.shared.scratch("per_thread", dtype, code.placement.block * width))


def across(code: Builder, kind: str, x: Expr, mask: int) -> Expr:
    if x.type != "bool":
        return Reduce("max" if kind == "peak" else kind, x, _threads(code, x.type, mask), x.type)
    if kind == "all":
        return Apply(Op.NOT, (across(code, "any", Apply(Op.NOT, (x,), "bool"), mask),), "bool")
    if mask < WARP:
        return Reduce("any", x, Threads(mask), "bool")
    return Reduce("max", convert(x, "int32"), _threads(code, "int32", mask), "bool")


def combine(code: Builder, kind: str, array: Array, mask: int) -> None:
    """Each element of an array, in place."""
    if mask >= WARP and not covers_warps(mask) and array.axes and array.type != "bool" and not code.placement.in_order:
        count = code.placement.registers(array.axes)
        threads = _threads(code, array.type, mask, count)
        code.add(ReduceEach("max" if kind == "peak" else kind, array.registers(), count, threads))
    elif mask:
        code.fill(array, lambda element: across(code, kind, array.at(element), mask))


def combine_pair(code: Builder, kind: str, first: Array, second: Array, mask: int) -> None:
    threads = Threads(mask, code.group, code.shared.scratch("per_half_warp", first.type, code.placement.block // 16))
    with code.each(first.axes) as element:
        code.add(ReducePair("max" if kind == "peak" else kind, first.at(element), second.at(element), threads))
