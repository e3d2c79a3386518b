"""A kernel's parameters, declared as its body first asks for them, and the values that the host computes for a plan."""

import functools
import operator
from collections.abc import Collection, Mapping

from opgen.ir.naming import candidates, readable
from opgen.ir.nodes import Axis, Node, Op, walk
from opgen.ir.plan import ALIGNED, Argument, HostValue
from opgen.ir.printer import formula
from opgen.lower.arithmetic import type_of
from opgen.lower.expressions import ONE, Expr, Var, integer
from opgen.lower.statements import Parameter
from opgen.schedule.memory import Memory

_FORMATS = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}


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


class Parameters:
    def __init__(self, host: HostTable, names: Mapping[Node, str]) -> None:
        self.host, self.names = host, names
        self.declared: dict[object, Parameter] = {}

    def _declare(self, key: object, var: Var, argument: Argument, meaning: str = "") -> Var:
        return self.declared.setdefault(key, Parameter(var, argument, meaning)).var

    def pointer(self, memory: Memory) -> Var:
        shape = f"[{', '.join(readable(size, 'rows') for size in memory.shape)}]" if memory.dims else "one element"
        var = Var((f"{memory.name}_ptr",), memory.dtype, pointer=True)
        return self._declare(memory.name, var, Argument("pointer", memory.name, 0, "P"), shape)

    def stride(self, memory: Memory, dim: int) -> Expr:
        """In elements."""
        if memory.strided and dim < len(memory.dims) - 1:
            axis = readable(memory.dims[dim][0].name)
            names = (f"{memory.name}_stride",) * (len(memory.dims) == 2) + (f"{memory.name}_{axis}_stride",)
            argument = Argument("stride", memory.name, dim, "q")
            return self._declare((memory.name, dim), Var(names, "int64"), argument, f"from one {axis} to the next")
        inner = sorted((axis for axes in memory.dims[dim + 1 :] for axis in axes), key=lambda axis: not axis.static)
        return functools.reduce(operator.mul, map(self.size, inner), ONE)

    def size(self, axis: Axis) -> Expr:
        if isinstance(axis.size, int):
            return integer(axis.size)
        given = not axis.kind and "*" not in axis.size
        name = (
            readable(axis.size, "rows")
            if given
            else f"{readable(axis.name).removesuffix('y')}{'ie' * axis.name.endswith('y')}s"
        )
        var = Var((f"n_{name}", f"n_{readable(axis.size, 'rows')}"), "int64")
        return self._declare(("size", axis.size), var, Argument("size", axis.size, 0, "q"))

    def whole_blocks(self, span: int) -> Var:
        meaning = f"min(width, 2^32) / {span} for one row with every pointer aligned to {ALIGNED} bytes; else 0"
        return self._declare("whole", Var(("n_whole",), "int32"), Argument("whole", "", span, "i"), meaning)

    def value(self, node: Node) -> Expr:
        """A node that the host computes."""
        if node.op is Op.SIZE and len(node.over) == 1:
            return self.size(node.over[0])
        if node in self.declared:
            return self.declared[node].var
        dtype = "int32" if node.dtype == "bool" else type_of(node)
        inner = node.args[0] if node.op is Op.CAST else node
        meaning = formula(node, {}) if len(walk([node])) < 24 else "computed from the scalars"
        names = candidates(node if node in self.names else inner, self.names)
        names = (inner.attr, *names) if inner.op is Op.SCALAR else names
        argument = Argument("value", "", self.host.number(node), _FORMATS[dtype])
        return self._declare(node, Var(names, dtype), argument, "" if meaning == names[0] else meaning)

    def used(self, mentioned: Collection[Var]) -> list[Parameter]:
        """Each pointer with its strides, then the sizes, then the scalars."""
        kept = [parameter for parameter in self.declared.values() if parameter.var in mentioned]
        buffers = [p.argument.name for p in kept if p.argument.kind == "pointer"]

        def rank(parameter: Parameter) -> tuple[int, int, int]:
            kind, name, index = parameter.argument.kind, parameter.argument.name, parameter.argument.index
            if kind in ("pointer", "stride"):
                return buffers.index(name), kind == "stride", index
            return len(buffers), kind == "value", kind == "whole"

        return sorted(kept, key=rank)
