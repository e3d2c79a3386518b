"""Which nodes of a kernel get a variable, what it is called, and the expression for one element of any node."""

import functools
import re
from collections.abc import Mapping

from opgen.ir import build
from opgen.ir.naming import candidates
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, Scan, walk
from opgen.ir.printer import formula
from opgen.lower.arithmetic import pointwise, type_of
from opgen.lower.builder import Array, Element
from opgen.lower.expressions import ZERO, Const, Expr, Var, convert, integer, lift
from opgen.lower.positions import Positions
from opgen.lower.statements import Text
from opgen.schedule.kernel import Kernel

LONGEST_EXPRESSION = 6  # nodes


class Values:
    def __init__(self, kernel: Kernel, positions: Positions, names: Mapping[Node, str]) -> None:
        self.kernel, self.positions, self.code, self.names = kernel, positions, positions.code, names
        self.past_length = False  # in the loop over a scan's padding, where what it records is 0
        self.vars: dict[Node, Var] = {}
        lookups = [node for node in kernel.nodes if node.op is Op.LOOKUP]
        indices = [index for node in lookups for index in kernel.operands(node)[node not in kernel.loads :]]
        indices += [node.args[1] for node in kernel.nodes if node.op in (Op.FLOORDIV, Op.MOD) and kernel.operands(node)]
        self._indexing = {axis for node in walk(indices, kernel.operands) if node.op is Op.IOTA for axis in node.into}
        self._known = {**names, **{node: load.memory.name for node, load in kernel.loads.items() if node not in names}}
        self._known |= {node: access.memory.name for node, access in kernel.tiles.items() if access}
        self.stacked = self._find_stacks()
        self.inlined = self._choose_inlined()

    def _find_stacks(self) -> dict[Node, Axis]:
        """The selects that choose by a position which each thread holds whole, as `stack` does, with that axis."""
        found: dict[Node, Axis] = {}
        for node in self.kernel.nodes:
            if node in self.kernel.loads:
                continue
            if node.op is Op.EQ and node.args[1].op is Op.CONST:
                axis = build.direct_axis(node.args[0])
                if axis in self.code.roles.unthreaded and self.code.held([axis]):
                    found[node] = axis
            elif node.op is Op.WHERE and node.args[0] in found:
                found[node] = found[node.args[0]]
        return found

    def _choose_inlined(self) -> set[Node]:
        """A short value with one use, no name, and as many elements as its user, is written where it is used."""
        kernel, code = self.kernel, self.code
        users = {arg: node for node in kernel.nodes for arg in kernel.operands(node)}
        user_axes = {arg: self._work(node, arg) for arg, node in users.items()}
        user_axes |= {store.value: frozenset(store.memory.axes) for store in kernel.stores}
        scattered = {arg for node in kernel.heavy if node.op is Op.SCATTER for arg in node.args}  # read repeatedly
        lengths: dict[Node, int] = {}
        for node in kernel.nodes:
            if node in kernel.loads:
                continue
            length = 1 + sum(lengths.get(arg, 0) for arg in kernel.operands(node))
            unnamed_register = self.picks_register(node) and node not in self.names
            if node.on_host or node.op in (Op.IOTA, Op.TRACE, Op.FINAL) or unnamed_register:
                lengths[node] = length - 1
            elif node in self.stacked:  # only the outermost select of a stack has an array
                if node.op is Op.EQ or (kernel.uses[node] == 1 and self.stacked.get(users.get(node, node)) is not None):
                    lengths |= {node: 0} if node in users else {}
            elif node.op in POINTWISE and node.op is not Op.UNIFORM and not (node in self.names or node in scattered):
                user = user_axes[node] - {self.stacked.get(users.get(node, node))}
                alike = [(code.held(axes), code.loops_of(axes)) for axes in (node.axes, user)]
                trivial = length == 1 and node.op in (Op.NEG, Op.NOT)
                if trivial or (kernel.uses[node] == 1 and length <= LONGEST_EXPRESSION and alike[0] == alike[1]):
                    lengths[node] = length
        return set(lengths)

    def _work(self, user: Node, operand: Node) -> frozenset[Axis]:
        """The axes of the loops in which `user` reads `operand`."""
        if user.op is Op.PREFIX and user not in self.kernel.loads and operand in user.args[2:]:
            return operand.axes
        if user.op in (Op.REDUCE, Op.PARTIAL, Op.PREFIX, Op.TOP_K, Op.ARGSORT) and user not in self.kernel.loads:
            return operand.axes.union(user.over)
        return user.axes if user.op in POINTWISE or user in self.kernel.loads else operand.axes

    def picks_register(self, node: Node) -> bool:
        constant = node.op is Op.LOOKUP and all(index.op is Op.CONST for index in node.args[1:])
        return constant and not self.code.placement.through_shared(node)

    def names_of(self, node: Node) -> tuple[str, ...]:
        load = self.kernel.loads.get(node)
        if load is None:
            return candidates(node, self._known)
        source = load.memory.name
        own = (self.names[node],) if node in self.names and node.op is Op.LOOKUP else ()
        moved = (f"{source}_at",) if self.kernel.operands(node) else ()
        return (*own, *moved, source, f"{source}_value", f"other_{source}", f"loaded_{source}")

    def keep(self, node: Node, array: Array) -> None:
        self.code.keep(node, array)
        self.vars[node] = array.var

    def define(self, node: Node) -> Array:
        """Computes a pointwise node into a variable of its own."""
        code, axis = self.code, self.stacked.get(node)
        if axis is None:
            return code.define(self.names_of(node), type_of(node), node.axes, functools.partial(self.compute, node))
        array = code.declare(self.names_of(node), type_of(node), node.axes)
        with code.each(node.axes - {axis}) as element:
            for position in range(axis.length):
                at = {**element, axis: integer(position)}
                code.assign(array.at(at), self.compute(node, at))
        return array

    def at(self, node: Node, element: Element) -> Expr:
        array = self.code.find(node)
        if array:
            return array.at(element)
        assert node in self.inlined or node.on_host, f"{node} is not computed yet"
        return self.compute(node, element)

    def compute(self, node: Node, element: Element) -> Expr:
        """From its operands."""
        dtype = type_of(node)
        if node.op is Op.CONST:
            return Const(node.attr, dtype)
        if node.on_host:
            value = self.positions.parameters.value(node)
            self.vars |= {node: value} if isinstance(value, Var) else {}
            return value
        match node.op:
            case Op.IOTA:
                return convert(self.flat(node.into, element), dtype)
            case Op.TRACE:
                return Const(0, dtype) if self.past_length else convert(self.at(node.args[1], element), dtype)
            case Op.FINAL:
                return self.at(Scan.of(node.args[0]).holes[node.attr], element)
            case Op.LOOKUP:
                picked = {axis: integer(index.attr) for axis, index in zip(node.over, node.args[1:])}
                return self.at(node.args[0], {**element, **picked})
        return pointwise(node, [self.at(arg, element) for arg in node.args])

    def flat(self, axes: tuple[Axis, ...], element: Element) -> Expr:
        """An element's index over several axes. Where it addresses or divides, an idle thread's stays in range."""
        positions = self.positions
        wide = sum(axis.length.bit_length() if axis.static else 32 for axis in axes) > 31

        def extend(flat: Expr, axis: Axis) -> Expr:
            position = (positions.clamped if axis in self._indexing else positions.position)(axis, element)
            if flat == ZERO or axis.size == 1:
                return flat + position
            size = positions.parameters.size(axis)
            return flat * (convert(size, "int64") if wide else size) + position

        return functools.reduce(extend, axes, lift(0))

    def describe(self, name: str | Var, root: Node) -> Text:
        """A comment's formula, down to the values that are loaded, have several uses, or have a name of the spec's."""
        kernel, known = self.kernel, dict[Node, str | Var]()

        def operands(node: Node) -> tuple[Node, ...]:
            computed = node.op in POINTWISE and not node.on_host
            if node in kernel.loads and node.op is Op.LOOKUP:
                known.setdefault(node.args[0], kernel.loads[node].memory.name)
            if node in kernel.loads and node is root:
                known[node] = kernel.loads[node].memory.name
            elif (
                node in self.vars and node is not root and (not computed or node in self.names or kernel.uses[node] > 1)
            ):
                known[node] = self.vars[node]
            return () if node in known or node.op is Op.SCAN else node.args

        walk([root], operands)
        if root in known:
            return name, " = ", known[root]
        meanings = list(known.values())
        pieces = re.split(r"\0(\d+)\0", formula(root, {node: f"\0{number}\0" for number, node in enumerate(known)}))
        return name, " = ", *(meanings[int(piece)] if n % 2 else piece for n, piece in enumerate(pieces))


def joined(texts: list[Text]) -> Text:
    return tuple(piece for text in texts for piece in ("; ", *text))[1:]
