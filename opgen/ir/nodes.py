"""The one node type, over named axes. Equal nodes are the same object, so `is` compares whole expressions.

Nodes carry no serial number: every order comes from a walk of the graph, which keeps output byte-stable
whatever else the process has compiled. Build them with `opgen.ir.build`, which folds and keeps bounds.
"""

import enum
import math
import operator
import weakref
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opgen.support import forks


class Kind(enum.IntEnum):
    """What an axis that the compiler has made is for."""

    PLAIN = 0
    PIECES = 1  # counts the pieces of a long row, each of which gets a block
    PARTS = 2  # counts the blocks that share the rows of a sum
    CHUNKS = 3  # counts the chunks of a loop
    ENTRIES = 4  # counts sorted entries, which may be as many as an array has elements
    BLOCKS = 5  # counts the blocks of a scan's steps


class Axis(NamedTuple):
    """A named axis. Its size is a number, or the name of a size that is known only at run time."""

    name: str
    size: int | str
    kind: Kind = Kind.PLAIN

    @property
    def static(self) -> bool:
        return isinstance(self.size, int)

    @property
    def length(self) -> int:
        assert isinstance(self.size, int), f"{self} has a run-time size"
        return self.size

    def __str__(self) -> str:
        return self.name


Axes = tuple[Axis, ...]


def ordered(axes: Iterable[Axis]) -> Axes:
    """A set of axes in an order that does not depend on the hash seed."""
    return tuple(sorted(axes, key=lambda axis: (axis.name, str(axis.size), axis.kind)))


def volume(axes: Iterable[Axis], run_time: int = 1024) -> int:
    """How many elements the axes span, counting `run_time` for each size that is not known."""
    return math.prod(axis.length if axis.static else run_time for axis in axes)


def joint_size(axes: Axes) -> int | str:
    """The size of one axis that stands for all of these."""
    return volume(axes) if all(axis.static for axis in axes) else " * ".join(str(axis.size) for axis in axes)


def fresh(axis: Axis, taken: Container[Axis]) -> Axis:
    """An axis of the same size that is not in `taken`. No spec can write its name."""
    while axis in taken:
        axis = Axis(axis.name + "'", axis.size)
    return axis


class Op(enum.Enum):
    # Leaves
    INPUT = "input"  # attr: (name, stored dtype), and the bounds of a computed value that is read back
    SCALAR = "scalar"  # attr: name; passed by value
    CONST = "const"  # attr: the value
    SIZE = "size"  # the product of the sizes of `over`
    IOTA = "iota"  # the flat index over `into`, outermost first
    HOLE = "hole"  # attr: its identity; a scan's carry, or a custom gradient's cotangent

    # Pointwise
    NEG = "neg"
    ADD = "add"  # attr: "window" for a position plus a start that is as aligned as its axis's length
    SUB = "sub"
    MUL = "mul"  # attr: "term" for a term of a dot, which need not be rounded before it is summed
    DIV = "div"
    FLOORDIV = "floordiv"
    MOD = "mod"
    POW = "pow"
    EXP = "exp"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG2 = "log2"
    LOG1P = "log1p"
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    TANH = "tanh"
    SECH2 = "sech2"  # 1 - tanh(x)**2, without the cancellation
    SIGMOID = "sigmoid"
    SOFTPLUS = "softplus"
    ERF = "erf"
    ERFC = "erfc"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    ATAN2 = "atan2"
    HYPOT = "hypot"
    SINH = "sinh"
    COSH = "cosh"
    LGAMMA = "lgamma"
    DIGAMMA = "digamma"
    POLYGAMMA = "polygamma"  # (n, x): the nth derivative of digamma, for a constant n of at least 1
    ABS = "abs"
    SIGN = "sign"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    OR_ELSE = "or_else"  # (x, y): x, or y where x is NaN. The whole gradient goes to x either way.
    LT = "lt"
    LE = "le"
    EQ = "eq"
    AND = "and"
    OR = "or"
    XOR = "xor"
    NOT = "not"
    WHERE = "where"
    CAST = "cast"  # between the four value dtypes
    NARROW = "narrow"  # attr: a stored dtype; rounds to it and widens again
    STOP = "stop_gradient"
    UNIFORM = "uniform"  # (key, index); attr: the draw's place in the spec
    # Pointwise, made by the scheduler
    FAST_EXP = "fast_exp"  # of a value that is at most 0; a denormal result is flushed to 0
    SMALL_EXP = "small_exp"  # the same, but it keeps denormals
    FAST_EXP2 = "fast_exp2"  # like FAST_EXP, in base 2
    FAST_SIGMOID = "fast_sigmoid"  # for results in half precision
    RANK = "rank"  # an integer as wide as the float (attr) that orders as a sort does
    FAST_RCP = "fast_rcp"  # of a value that is at least 1

    # Structural. Each consumes the axes `over` and brings in the axes `into`.
    # attr: sum, prod, max, min, any or all; peak, a max whose value cannot matter; or unrolled, a sum term by term
    REDUCE = "reduce"
    GATHER = "gather"  # (x, ids): ids are flat over `over`, and in range
    SCATTER = "scatter"  # (x, ids): reduces along `over`; ids are flat over `into`, and in range; attr: sum or max
    TOP_K = "top_k"  # the ids, flat over `over`
    ARGSORT = "argsort"  # the stable order along one axis, which is both `over` and `into`; attr: descending
    RESHAPE = "reshape"
    WINDOW = "window"  # y[j] = x[j + attr], or 0 outside x
    DOT = "dot"  # attr: its Precision, or None if it rounds nothing
    CUSTOM = "custom"  # (value, cotangent hole, *arguments, *gradients); attr: the holes of all its helper's outputs
    SCAN = "scan"  # (lengths, *holes, *initial values, *next values); attr: reverse
    TRACE = "trace"  # (scan, a value of its step): that value at every step, 0 past the length
    FINAL = "final"  # (scan,); attr: which carry
    # Structural, made by the scheduler
    LOOKUP = "lookup"  # (x, *indices): one index for each axis of `over`, all applied at once
    PARTIAL = "partial"  # a reduction's first stage; `into` is the axis of its partial results
    # Along `over`, which it keeps; attr: a Stepping. (x,): the running sum. (b, a, h): h before each h = a * h + b.
    PREFIX = "prefix"
    STEPS = "steps"  # the latter, along a short axis within each thread
    SORT = "sort"  # (keys,): their stable order, flat over `over`; attr: the axes that a key is flat over
    RUN = "run"  # (sort,); attr: begin or end; where each key's run does so in that order
    SEGMENT_SUM = "segment_sum"  # (x, count): reduces the first `count` elements along `over`; attr: sum or max
    # On tensor cores, a tile at a time; attr: a Tiling. `over` and `into` are in the order of memory.
    PAIR_DOT = "pair_dot"  # (a, b): a short product for each pair of their rows, which is never stored
    PAIR_REDUCE = "pair_reduce"  # (x, visible): reduces the visible elements of x, which is made from PAIR_DOTs
    PAIR_PRODUCT = "pair_product"  # (x, visible, b, used): their product with b, whose rows count as 0 unless `used`
    # On tensor cores, a group of entries at a time; attr: a Grouping. `into` has all the axes of the result.
    GROUPED_DOT = "grouped_dot"  # (x, stack, ids): each entry of x times the matrix that its id picks
    GROUPED_OUTER = "grouped_outer"  # (a, b, ids, counted): for each id, the sum of its entries' outer products

    __hash__ = object.__hash__  # Enum's own hashes the name in Python, and passes hash ops all the time


_OPS = list(Op)
POINTWISE = frozenset(_OPS[_OPS.index(Op.NEG) : _OPS.index(Op.FAST_RCP) + 1])
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ})
SWEEPS = frozenset({Op.PAIR_REDUCE, Op.PAIR_PRODUCT})
GROUPED = frozenset({Op.GROUPED_DOT, Op.GROUPED_OUTER})


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    op: Op
    args: tuple["Node", ...]
    dtype: str
    attr: Any
    over: Axes
    into: Axes
    # The rest follows from the fields above.
    axes: frozenset[Axis]  # a value is constant along every other axis
    holes: frozenset[Any]  # the identities of the holes that it depends on and does not bind
    on_host: bool  # made of constants, sizes and by-value scalars alone
    bounds: tuple[int, int] | None  # of an integer, inclusive

    def __repr__(self) -> str:
        return f"<{self.op.value} {'' if self.attr is None else self.attr} {[a.name for a in ordered(self.axes)]}>"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_lock = forks.lock()
_NONE: frozenset[Any] = frozenset()


def make(
    op: Op,
    args: tuple[Node, ...],
    dtype: str,
    attr: Any = None,
    over: Axes = (),
    into: Axes = (),
    bounds: tuple[int, int] | None = None,
) -> Node:
    """The node with these fields, exactly as given."""
    # By repr, 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself.
    key = (op, args, dtype, repr(attr) if op is Op.CONST else attr, over, into)
    with _lock:
        node = _interned.get(key)
        if node is None:
            on_host = op in (Op.CONST, Op.SCALAR, Op.SIZE) or (op in POINTWISE and all(a.on_host for a in args))
            axes, holes = _axes(op, args, over, into), _holes(op, args, attr)
            node = _interned[key] = Node(op, args, dtype, attr, over, into, axes, holes, on_host, bounds)
        return node


def _axes(op: Op, args: tuple[Node, ...], over: Axes, into: Axes) -> frozenset[Axis]:
    if op in (Op.GATHER, Op.LOOKUP):  # the indices may carry the very axis that is gathered
        return args[0].axes.difference(over).union(*(index.axes for index in args[1:]))
    if op is Op.CUSTOM:
        return args[1].axes
    if op in (Op.PREFIX, Op.STEPS):
        return _NONE.union(over, *(arg.axes for arg in args))
    if op in (Op.TRACE, Op.FINAL, Op.SORT) or op in GROUPED:
        return frozenset(into)
    return _NONE.union(*(arg.axes for arg in args)).difference(over).union(into)


def _holes(op: Op, args: tuple[Node, ...], attr: Any) -> frozenset[Any]:
    if op is Op.HOLE:
        return frozenset({attr})
    if op in (Op.TRACE, Op.FINAL):
        return args[0].holes
    holes = _NONE.union(*(arg.holes for arg in args))
    if op is Op.SCAN:
        return holes.difference(hole.attr for hole in args[1 : 1 + len(args) // 3])
    return holes.difference(attr) if op is Op.CUSTOM else holes


_T = TypeVar("_T")


def walk(roots: Iterable[_T], operands: Callable[[_T], Iterable[_T]] = operator.attrgetter("args")) -> list[_T]:
    """Every node that the roots reach through `operands`, each after its operands, left to right."""
    order: list[_T] = []
    seen: set[_T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(operands(root)))]
        while stack:
            node, rest = stack[-1]
            for operand in rest:
                if operand not in seen:
                    seen.add(operand)
                    stack.append((operand, iter(operands(operand))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order


class Precision(NamedTuple):
    """The half-precision dtypes to which a DOT rounds. It sums in float32."""

    operands: str
    result: str | None = None


class Stepping(NamedTuple):
    """Of a PREFIX or STEPS.

    With "decays" a step is a * h + b, and with "resets" too, but a = 0 drops even a NaN. With "increments" it is
    h + a * h + b, and with "maxima" max(h + a, b).
    """

    reverse: bool
    form: str = "decays"

    @property
    def idle(self) -> tuple[float, float]:
        """The a and the b of a step that leaves the carry alone."""
        return {"increments": (0.0, -0.0), "maxima": (-0.0, -math.inf)}.get(self.form, (1.0, -0.0))


class Tiling(NamedTuple):
    """The two axes along which pairs are cut into tiles, the operands' dtype, and the kind of reduction."""

    axes: tuple[Axis, Axis]
    dtype: str
    kind: str = "sum"


class Grouping(NamedTuple):
    """Ids are flat over `groups`, and there is one for each position of `entries`.

    A group's matrix has the axes `rows` and `columns`. A GROUPED_DOT contracts the rows.
    """

    precision: Precision
    groups: Axes
    entries: Axes
    rows: Axes
    columns: Axes


class Scan(NamedTuple):
    """The parts of a SCAN node. A step's values have the time axis, like any other tensor."""

    time: Axis
    reverse: bool
    lengths: Node
    holes: tuple[Node, ...]
    initial: tuple[Node, ...]
    following: tuple[Node, ...]

    @classmethod
    def of(cls, node: Node) -> "Scan":
        count, rest = len(node.args) // 3, node.args[1:]
        return cls(node.over[0], node.attr, node.args[0], rest[:count], rest[count : 2 * count], rest[2 * count :])

    def step(self, traced: Iterable[Node] = ()) -> list[Node]:
        """The nodes that depend on a carry and that a carry, or one of `traced`, depends on, in order."""
        mine = {hole.attr for hole in self.holes}
        bound = mine.union(*(node.holes for node in self.following))  # a custom gradient's cotangent is not
        reached = walk((*self.holes, *self.following, *traced), lambda node: node.args if node.holes & mine else ())
        return [node for node in reached if node.holes & mine and node.holes <= bound]
