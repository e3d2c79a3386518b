"""The statements of the kernel IR, a whole kernel, and the walks that passes over them are written with."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from opgen.ir.nodes import Op
from opgen.ir.plan import Argument
from opgen.lower.expressions import ONE, Address, Expr, Item, Registers, Threads, Var

Text = tuple[str | Var, ...]  # a variable stands for the name that it will get


class Case(NamedTuple):
    """The call whose cost is asked for."""

    sizes: Mapping[str, int]
    scalars: Mapping[str, float]


@dataclass
class Comment:
    text: Text = ()


@dataclass
class Declare:
    """An array's `value` can only be zero. A variable that is `constant` is never assigned to."""

    var: Var
    value: Expr | None = None
    constant: bool = False


@dataclass
class Assign:
    """With an `op`, it updates the target, as `+=` does."""

    target: Var | Item
    value: Expr
    op: Op | None = None


@dataclass
class Store:
    address: Address
    value: Expr


@dataclass(frozen=True)
class Ragged:
    """`count` vectors of a row of run-time width, which has `left` elements from the first on.

    If the row is misaligned, each group of `lanes` threads moves it through `staging`, which has `slot` bytes for each.
    """

    count: int
    left: Expr
    staging: Var | None  # a thread that has no neighbours needs none
    lanes: int
    slot: int


@dataclass
class LoadVector:
    registers: Registers
    address: Address
    width: int
    ragged: Ragged | None = None


@dataclass
class StoreVector:
    address: Address
    registers: Registers
    width: int
    ragged: Ragged | None = None


@dataclass
class ReduceEach:
    """Reduces `count` registers in place, with shared barriers."""

    kind: str
    registers: Registers
    count: int
    threads: Threads


@dataclass
class ReducePair:
    """Reduces two values in place over whole warps, with shared shuffles and barriers."""

    kind: str
    first: Var | Item
    second: Var | Item
    threads: Threads


@dataclass
class Barrier:
    """Among an aligned group of `threads`, or with 0 the whole block."""

    threads: int


@dataclass
class Invoke:
    """A helper that changes the registers or the shared memory that it is given. `constants` are as in `Call`."""

    function: str
    args: tuple[Expr, ...]
    constants: tuple[Expr | int | str, ...] = ()
    instructions: float = 0  # about how many it takes, if that does not follow from its name
    copied: int = 0  # bytes that the block reads from the global address among its arguments


@dataclass
class If:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)


@dataclass
class While(If):
    """`expected` gives its iterations, as in `For`."""

    expected: Callable[[Case], tuple[float, float]] = lambda _: (1, 1)


@dataclass
class For:
    """Where data decides how far it goes, `expected` gives the distance to assume from the call's sizes.

    That is a pair: for a usual thread, and for the longest.
    """

    var: Var
    start: Expr
    stop: Expr
    step: Expr = ONE
    unroll: bool | None = None  # None leaves it to the CUDA compiler
    body: list["Statement"] = field(default_factory=list)
    expected: Callable[[Case], tuple[float, float]] | None = None
    serial: int = 0  # the most iterations whose loads are worth issuing at once


@dataclass
class Return:
    pass


Statement = (
    Comment
    | Declare
    | Assign
    | Store
    | LoadVector
    | StoreVector
    | ReduceEach
    | ReducePair
    | Barrier
    | Invoke
    | If
    | For
    | Return
)


@dataclass
class Parameter:
    var: Var
    argument: Argument
    meaning: str = ""
    written: bool = False
    restrict: bool = False


@dataclass(frozen=True)
class SharedArray:
    """`offset` is its place in dynamic shared memory, in bytes, or None if the kernel declares it."""

    var: Var
    count: int
    offset: int | None


@dataclass
class KernelCode:
    """If it has `columns`, a launch passes a table of `sets` values for each of those, before the `parameters`."""

    name: str
    block: int
    all_registers: bool  # the assembler must not save registers to fit more blocks on a multiprocessor
    notes: list[str]
    parameters: list[Parameter]
    shared: list[SharedArray]
    body: list[Statement]
    columns: list[Parameter] = field(default_factory=list)
    sets: int = 0
    registers: int = 32  # about how many a thread takes
    shared_bytes: int = 0
    products: tuple[str, Callable[[Case], int]] | None = None  # on tensor cores: the operands' dtype, and the flops


@functools.cache
def _fields(cls: type) -> tuple[str, ...]:
    opaque = cls in (Var, Comment) or not dataclasses.is_dataclass(cls)
    return () if opaque else tuple(f.name for f in dataclasses.fields(cls) if f.type not in (str, int, bool, Op))


def parts(root: object) -> Iterator[Any]:
    """A statement, an expression or a list of them, and every statement and expression inside, outermost first."""
    stack = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, list | tuple):
            stack += reversed(node)
        else:
            yield node
            stack += [getattr(node, name) for name in reversed(_fields(type(node)))]  # type: ignore[arg-type]


def variables(root: object) -> list[Var]:
    return [part for part in parts(root) if isinstance(part, Var)]


_T = TypeVar("_T")


def written(root: object) -> set[Var]:
    """The variables that some statements declare or change. A helper may change any registers that it is given."""
    targets: list[object] = []
    for part in parts(root):
        if isinstance(part, Declare | Assign | LoadVector):
            targets.append(part)
        elif isinstance(part, ReducePair):
            targets += part.first, part.second
        elif isinstance(part, Invoke | ReduceEach):
            targets += (arg for arg in parts(part) if isinstance(arg, Registers))
    return {variables(target)[0] for target in targets}


def replaced(root: _T, rule: Callable[[Any], Any]) -> _T:
    """A copy in which each part is replaced by what `rule` gives for it, unless that is None."""
    if isinstance(root, list | tuple):
        return type(root)(replaced(node, rule) for node in root)
    if (new := rule(root)) is not None:
        return new
    changes = {name: replaced(getattr(root, name), rule) for name in _fields(type(root))}  # type: ignore[arg-type]
    return dataclasses.replace(root, **changes) if changes else root  # type: ignore[type-var]
