"""A kernel's parameters, declared as its body first asks for them, and the values that the host computes for a plan."""

from collections.abc import Mapping
from typing import NamedTuple

from opgen.emit.identifiers import Namer
from opgen.ir.nodes import Axis, Node, Op, walk
from opgen.ir.plan import ALIGNED, Argument, HostValue
from opgen.ir.printer import formula
from opgen.lower.expressions import STORED, Expr, integer, times, type_of
from opgen.schedule.memory import Memory

_FORMATS = {"float": "f", "double": "d", "int": "i", "long long": "q"}


class Parameter(NamedTuple):
    type: str
    name: str
    argument: Argument
    meaning: str


class HostTable:
    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {}
        self.values: list[HostValue] = []

    def number(self, root: Node) -> int:
        for node in walk([root], lambda node: () if node in self.numbers else node.args):
            if node not in self.numbers:
                attr = tuple(axis.size for axis in node.over) if node.op is Op.SIZE else node.attr
                self.numbers[node] = len(self.values)
                self.values.append(
                    HostValue(node.op.value, tuple(self.numbers[a] for a in node.args), node.dtype, attr)
                )
        return self.numbers[root]


def readable(name: object, word: str = "row") -> str:
    """The name of an axis or of a size, with a word in place of `...`."""
    text = str(name).removeprefix("...") if str(name)[3:4].isalpha() else str(name)
    return text.replace("...", word)


class Parameters:
    def __init__(self, namer: Namer, host: HostTable, names: Mapping[Node, str]) -> None:
        self.namer, self.host, self.names = namer, host, names
        self.declared: dict[object, Parameter] = {}

    def _declare(self, key: object, ctype: str, hint: str, argument: Argument, meaning: str) -> Expr:
        if key not in self.declared:
            self.declared[key] = Parameter(ctype, self.namer(hint), argument, meaning)
        return Expr(self.declared[key].name, ctype)

    def pointer(self, memory: Memory) -> Expr:
        shape = f"{memory.dtype}[{', '.join(readable(size, 'rows') for size in memory.shape)}]"
        argument = Argument("pointer", memory.name, 0, "P")
        return self._declare(memory.name, f"{STORED[memory.dtype]}*", f"{memory.name}_ptr", argument, shape)

    def stride(self, memory: Memory, dim: int) -> Expr:
        """In elements."""
        if memory.strided and dim < len(memory.dims) - 1:
            hint = f"{memory.name}_stride{dim if len(memory.dims) > 2 else ''}"
            meaning = f"elements from one {readable(memory.dims[dim][0].name)} to the next"
            return self._declare(
                (memory.name, dim), "long long", hint, Argument("stride", memory.name, dim, "q"), meaning
            )
        stride = integer(1)
        for axis in sorted(
            (axis for inner in memory.dims[dim + 1 :] for axis in inner), key=lambda axis: not axis.static
        ):
            stride = times(stride, self.size(axis))
        return stride

    def size(self, axis: Axis) -> Expr:
        if isinstance(axis.size, int):
            return integer(axis.size)
        argument = Argument("size", axis.size, 0, "q")
        name = readable(axis.size, "rows")
        return self._declare(("size", axis.size), "long long", f"n_{name.partition('(')[0]}", argument, "how many")

    def whole_blocks(self, span: int) -> Expr:
        meaning = f"min(width, 2^32) / {span} for one row with every pointer aligned to {ALIGNED} bytes; else 0"
        return self._declare("whole", "int", "n_whole", Argument("whole", "", span, "i"), meaning)

    def value(self, node: Node) -> Expr:
        """A node that the host computes."""
        if node.op is Op.SIZE and len(node.over) == 1:
            return self.size(node.over[0])
        ctype = "int" if node.dtype == "bool" else type_of(node)
        inner = node.args[0] if node.op is Op.CAST else node
        meaning = formula(node, {}) if len(walk([node])) < 24 else "computed from the scalars"
        hint = inner.attr if inner.op is Op.SCALAR else self.names.get(node) or self.names.get(inner)
        scalars = [part.attr for part in walk([node]) if part.op is Op.SCALAR]
        hint = hint or f"{'if' if node.dtype == 'bool' else 'from'}_{scalars[0] if scalars else 'size'}"
        meaning = "" if meaning == hint else meaning
        argument = Argument("value", "", self.host.number(node), _FORMATS[ctype])
        return self._declare(node, ctype, hint, argument, meaning)

    def used(self, identifiers: set[str]) -> list[Parameter]:
        """Each pointer with its strides, then the sizes, then the scalars."""
        kept = [parameter for parameter in self.declared.values() if parameter.name in identifiers]
        buffers = [p.argument.name for p in kept if p.argument.kind == "pointer"]

        def rank(parameter: Parameter) -> tuple[int, int, int]:
            kind, name, index = parameter.argument.kind, parameter.argument.name, parameter.argument.index
            if kind in ("pointer", "stride"):
                return buffers.index(name), kind == "stride", index
            return len(buffers), kind == "value", kind == "whole"

        return sorted(kept, key=rank)
