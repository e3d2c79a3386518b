"""The expressions of the kernel IR. Each has a type, which is a dtype's name or `KEY128`.

Python's operators on an expression are index arithmetic, and fold constants. `Apply` itself folds nothing.
"""

from dataclasses import dataclass

from opgen.ir import dtypes
from opgen.ir.nodes import Op

KEY128 = "key128"  # a top-k key that does not fit 64 bits


class Expr:
    type: str

    def __add__(self, other: "Expr | int") -> "Expr":
        right = lift(other)
        if isinstance(right, Apply) and right.op is Op.ADD:
            return self + right.args[0] + right.args[1]
        if isinstance(self, Const) and isinstance(right, Const):
            return integer(int(self.value + right.value))
        return right if self == ZERO else self if right == ZERO else _index(Op.ADD, self, right)

    def __sub__(self, other: "Expr | int") -> "Expr":
        right = lift(other)
        if isinstance(self, Const) and isinstance(right, Const):
            return integer(int(self.value - right.value))
        return self if right == ZERO else _index(Op.SUB, self, right)

    def __mul__(self, other: "Expr | int") -> "Expr":
        right = lift(other)
        if self == ZERO or right == ONE:
            return self
        if isinstance(self, Const) and isinstance(right, Const):
            product = integer(int(self.value * right.value))
            return convert(product, "int64") if "int64" in (self.type, right.type) else product
        return right if self == ONE else _index(Op.MUL, self, right)

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        """Of a value that is not negative, like `%`."""
        right = lift(other)
        if isinstance(self, Const) and isinstance(right, Const):
            return integer(int(self.value // right.value))
        return self if right == ONE else _index(Op.FLOORDIV, self, right)

    def __mod__(self, other: "Expr | int") -> "Expr":
        right = lift(other)
        if isinstance(self, Const) and isinstance(right, Const):
            return integer(int(self.value % right.value))
        return ZERO if right == ONE else _index(Op.MOD, self, right)


@dataclass(frozen=True)
class Const(Expr):
    value: float
    type: str
    bits: bool = False  # a mask, which reads best in hexadecimal


@dataclass(eq=False)
class Var(Expr):
    """A scalar, an array in registers, or a pointer to elements of its type. Equal only to itself.

    It gets the first of its `names` that is free when the kernel is printed.
    """

    names: tuple[str, ...]
    type: str
    shape: tuple[int, ...] = ()
    pointer: bool = False


@dataclass(frozen=True)
class Item(Expr):
    """One element of an array in registers."""

    array: Var
    indices: tuple[Expr, ...]
    type: str


@dataclass(frozen=True)
class Registers(Expr):
    """An array in registers from one element on, for a helper that reads or writes several."""

    first: Var | Item
    type: str


@dataclass(frozen=True)
class Address(Expr):
    """A place in global or shared memory: `base` plus the offsets, in elements."""

    base: Var
    offsets: tuple[Expr, ...]
    type: str


@dataclass(frozen=True)
class Column(Expr):
    """Entry `index` in the table that a grouped launch passes, of the column that holds a parameter's values."""

    parameter: Var
    index: Expr
    type: str


@dataclass(frozen=True)
class Apply(Expr):
    """A pointwise op of the graph. On integers, FLOORDIV and MOD take operands that are not negative."""

    op: Op
    args: tuple[Expr, ...]
    type: str


@dataclass(frozen=True)
class Call(Expr):
    """A helper of `templates/cuda`. Its `constants` are numbers, types, or kinds of reduction."""

    function: str
    args: tuple[Expr, ...]
    type: str
    constants: tuple[Expr | int | str, ...] = ()


@dataclass(frozen=True)
class Load(Expr):
    address: Address
    type: str


@dataclass(frozen=True)
class Threads:
    """The threads whose numbers differ only in the bits of `mask`.

    Across warps they exchange values through `scratch`, and a barrier waits for `group` threads, or with 0 for all.
    `in_order`, they are combined from first to last, and not in a tree.
    """

    mask: int
    group: int = 0
    scratch: Var | None = None
    in_order: bool = False


@dataclass(frozen=True)
class Reduce(Expr):
    """A value combined over some threads, each of which gets the result."""

    kind: str
    value: Expr
    threads: Threads
    type: str


THREAD = Var(("threadIdx.x",), "int32")
BLOCK = Var(("blockIdx.x",), "int32")
ZERO, ONE = Const(0, "int32"), Const(1, "int32")


def integer(value: int) -> Const:
    return Const(value, "int32" if dtypes.INT32[0] <= value <= dtypes.INT32[1] else "int64")


def lift(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else integer(value)


def bits(mask: int) -> Const:
    return Const(mask, "int32", bits=True)


def convert(x: Expr, dtype: str) -> Expr:
    if x.type == dtype:
        return x
    if isinstance(x, Const) and x.type == "int32" and dtype in ("int64", "uint64"):
        return Const(x.value, dtype)
    return Apply(Op.CAST, (x,), dtype)


def _wider(*values: Expr) -> str:
    return next((value.type for value in values if value.type in ("int64", "uint64")), values[0].type)


def _index(op: Op, left: Expr, right: Expr) -> Apply:
    return Apply(op, (left, right), _wider(left, right))


def less(left: Expr, right: Expr | int) -> Expr:
    return Apply(Op.LT, (left, lift(right)), "bool")


def equal(left: Expr, right: Expr | int) -> Expr:
    right = lift(right)
    if isinstance(left, Const) and isinstance(right, Const) and not dtypes.is_float(left.type):
        return Const(left.value == right.value, "bool")
    return Apply(Op.EQ, (left, right), "bool")


def smaller(left: Expr, right: Expr | int) -> Expr:
    dtype = _wider(left, lift(right))
    return Apply(Op.MINIMUM, (convert(left, dtype), convert(lift(right), dtype)), dtype)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return chosen if condition.value else otherwise
    return Apply(Op.WHERE, (condition, chosen, otherwise), _wider(chosen, otherwise))


def all_of(conditions: "list[Expr]") -> Expr:
    *rest, last = conditions
    return Apply(Op.AND, (all_of(rest), last), "bool") if rest else last


def address(base: Var, *offsets: Expr) -> Address:
    return Address(base, tuple(offset for offset in offsets if offset != ZERO), base.type)


def item(array: Var, indices: tuple[Expr, ...]) -> Var | Item:
    return Item(array, indices, array.type) if indices else array
