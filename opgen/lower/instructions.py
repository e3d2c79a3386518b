"""About how many machine instructions each part of the kernel IR takes. The figures are from sm_90's SASS."""

from opgen.ir import dtypes
from opgen.ir.nodes import Op
from opgen.lower.expressions import KEY128, Address, Apply, Call, Const, Item, Load, Reduce, Threads
from opgen.lower.statements import (
    Assign,
    Barrier,
    Invoke,
    LoadVector,
    ReduceEach,
    ReducePair,
    Statement,
    Store,
    StoreVector,
    parts,
)
from opgen.passes.tuning import WARP

BRANCH = 0.5  # many are folded, or shared by a vector's elements
ITERATION = 5  # of a loop that is not unrolled

# In float32. Any op that is not listed takes one.
_OPS = {
    **{Op.NEG: 0, Op.ABS: 0, Op.NOT: 0, Op.FAST_EXP: 2, Op.FAST_SIGMOID: 4, Op.SMALL_EXP: 5, Op.OR_ELSE: 2},
    **{Op.DIV: 9, Op.SQRT: 9, Op.RSQRT: 4, Op.EXP: 8, Op.EXP2: 4, Op.SIGMOID: 11, Op.SECH2: 14, Op.TANH: 16},
    **dict.fromkeys((Op.LOG, Op.LOG2, Op.EXPM1, Op.ERF, Op.SINH, Op.COSH, Op.ASIN, Op.ACOS, Op.ATAN, Op.HYPOT), 24),
    **dict.fromkeys((Op.LOG1P, Op.SIN, Op.COS, Op.TAN, Op.FLOORDIV, Op.MOD), 30),
    **dict.fromkeys((Op.SOFTPLUS, Op.ERFC, Op.ATAN2), 42),
    **dict.fromkeys((Op.POW, Op.LGAMMA, Op.DIGAMMA, Op.POLYGAMMA), 80),
}
_HELPERS = {"draw_one": 70, "floor_div": 40, "floor_mod": 35, "ranked": 4, "long_key": 1, "greater_key": 4}
_DIVISION = 22  # of integers, by a run-time value
_WIDE = ("int64", "uint64", "float64", KEY128)


def of_vector(access: LoadVector | StoreVector, *, staged: bool) -> float:
    """`staged` is for a row of run-time width that is misaligned, or ends inside a vector."""
    width, size, ragged = access.width, dtypes.itemsize(access.address.type), access.ragged
    converts = access.address.type != access.registers.type
    one = -(-width * size // 16) + converts * (width if isinstance(access, LoadVector) else width / 2)
    return one if ragged is None else 12 + ragged.count * (one + staged * (5 * width + 3)) + 25 * staged


def _reduction(threads: Threads, dtype: str, count: int = 1) -> float:
    lanes, warps = (threads.mask % WARP).bit_count(), (threads.mask // WARP).bit_count()
    shared = 10 + count * (2 * warps if threads.mask % WARP == WARP - 1 else 2**warps) if warps else 0
    return (2 * lanes * count + shared) * (1 + (dtype in _WIDE))


def _invoked(statement: Invoke) -> float:
    count, *more = (
        c if isinstance(c, int) else int(getattr(c, "value", 1)) for c in (*statement.constants, 1, 1, 1, 1)
    )
    match statement.function:
        case "draw":
            return 18 * count
        case "sort_keys":
            return count * count.bit_length() ** 2 * 0.6
        case "block_sort":
            return more[1] * (more[1] * more[2]).bit_length() ** 2 * 2
        case "drop_winner":
            return 2 * count
        case "keep_unpacked":
            return 0
    return statement.instructions or count / 4


def _applied(x: Apply) -> float:
    operand = x.args[-1].type
    if dtypes.is_float(operand):
        count = _OPS.get(x.op, 1)
        return count * (3 if count > 1 else 2) if operand == "float64" else count
    if x.op in (Op.FLOORDIV, Op.MOD):
        divisor = x.args[1]
        return _DIVISION if not isinstance(divisor, Const) else 1 if int(divisor.value).bit_count() == 1 else 5
    return _OPS.get(x.op, 1) * (1 + (x.type in _WIDE or operand in _WIDE))


def of_statement(statement: Statement, unrolled: int) -> float:
    """Without its vector access. `unrolled` copies of it share their address arithmetic, unless data decides that."""
    total, skipped = float(isinstance(statement, Assign) and statement.op is not None), set[int]()
    for part in parts(statement):
        match part:
            case Address() | Item() if id(part) not in skipped:
                inside = list(parts(part.indices if isinstance(part, Item) else part.offsets))
                skipped |= set(map(id, inside))
                if isinstance(part, Address):
                    count = len(part.offsets) + sum(_applied(x) for x in inside if isinstance(x, Apply))
                    total += count / 2 / (1 if any(isinstance(x, Item) for x in inside) else unrolled)
            case Apply() if id(part) not in skipped:
                total += _applied(part)
            case Load() | Store() | Barrier():
                total += 1
            case Call(function="tree_sum" | "tree_reduce", constants=(int(count), *_)):
                total += count - 1
            case Call():
                total += _HELPERS.get(part.function, 1)
            case Reduce():
                total += _reduction(part.threads, part.type)
            case ReduceEach():
                total += _reduction(part.threads, part.registers.type, part.count)
            case ReducePair():
                total += _reduction(part.threads, part.first.type) + 6
            case Invoke():
                total += _invoked(part)
    return total
