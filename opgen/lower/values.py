"""Which nodes of a kernel get a variable, what it is called, and the expression for one element of any node."""

import functools
from collections.abc import Mapping

from opgen.ir.nodes import COMPARISONS, POINTWISE, Axis, Node, Op, Scan, walk
from opgen.ir.printer import formula
from opgen.lower import expressions as cpp
from opgen.lower.expressions import Expr
from opgen.lower.frame import Array, Element, Frame
from opgen.schedule.kernel import Kernel

LONGEST_EXPRESSION = 6  # nodes
LONGEST_COMMENT = 110

_NOUNS = {
    **dict.fromkeys((*COMPARISONS, Op.AND, Op.OR, Op.NOT), "holds"),
    **dict.fromkeys((Op.ADD, Op.SUB), "term"),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.NEG, Op.FAST_RCP), "factor"),
    **dict.fromkeys((Op.EXP, Op.FAST_EXP, Op.SMALL_EXP), "e"),
    Op.FAST_SIGMOID: "sigmoid",
    Op.SECH2: "slope",
    Op.WHERE: "chosen",
    Op.SCATTER: "scattered",
    Op.PREFIX: "running",
    Op.TOP_K: "best",
    Op.HOLE: "carry",
    Op.UNIFORM: "drawn",
    Op.SEGMENT_SUM: "total",
}


class Values:
    def __init__(self, kernel: Kernel, frame: Frame, names: Mapping[Node, str]) -> None:
        self.kernel, self.frame, self.names = kernel, frame, names
        self.past_length = False  # in the loop over a scan's padding, where what it records is 0
        self.spelled: dict[Node, str] = {}
        indices = [
            i
            for node in kernel.nodes
            if node.op is Op.LOOKUP
            for i in kernel.operands(node)[node not in kernel.loads :]
        ]
        indices += [node.args[1] for node in kernel.nodes if node.op in (Op.FLOORDIV, Op.MOD) and kernel.operands(node)]
        self._indexing = {axis for node in walk(indices, kernel.operands) if node.op is Op.IOTA for axis in node.into}
        self.inlined = self._choose_inlined()

    def _choose_inlined(self) -> set[Node]:
        """A short value with one use, no name, and as many elements as its user, is written where it is used."""
        kernel, frame = self.kernel, self.frame
        user_axes = {arg: self._work(node, arg) for node in kernel.nodes for arg in kernel.operands(node)}
        user_axes |= {store.value: frozenset(store.memory.axes) for store in kernel.stores}
        scattered = {arg for node in kernel.heavy if node.op is Op.SCATTER for arg in node.args}  # read in every turn
        lengths: dict[Node, int] = {}
        for node in kernel.nodes:
            if node in kernel.loads:
                continue
            length = 1 + sum(lengths.get(arg, 0) for arg in kernel.operands(node))
            unnamed_register = self.picks_register(node) and node not in self.names
            if node.on_host or node.op in (Op.IOTA, Op.TRACE, Op.FINAL) or unnamed_register:
                lengths[node] = length - 1
            elif (
                node.op in POINTWISE and node.op is not Op.UNIFORM and node not in self.names and node not in scattered
            ):
                alike = [(frame.held(axes), frame.loops_of(axes)) for axes in (node.axes, user_axes[node])]
                trivial = length == 1 and node.op in (Op.NEG, Op.NOT)
                if trivial or (kernel.uses[node] == 1 and length <= LONGEST_EXPRESSION and alike[0] == alike[1]):
                    lengths[node] = length
        return set(lengths)

    def _work(self, user: Node, operand: Node) -> frozenset[Axis]:
        """The axes of the loops in which `user` reads `operand`."""
        if user.op in (Op.REDUCE, Op.PARTIAL, Op.PREFIX, Op.TOP_K) and user not in self.kernel.loads:
            return operand.axes.union(user.over)
        return user.axes if user.op in POINTWISE or user in self.kernel.loads else operand.axes

    def picks_register(self, node: Node) -> bool:
        constant = node.op is Op.LOOKUP and all(index.op is Op.CONST for index in node.args[1:])
        return constant and not self.frame.placement.through_shared(node)

    def hint(self, node: Node) -> str:
        source = self.kernel.loads[node].memory.name if node in self.kernel.loads else None
        if source and node.op is not Op.LOOKUP:
            return source
        if node in self.names:
            return self.names[node]
        if node.op is Op.LOOKUP:
            return f"{source or self.hint(node.args[0])}_at" if self.kernel.operands(node) or not source else source
        if node.op in (Op.REDUCE, Op.PARTIAL):
            inner = self.names.get(node.args[0])
            return (
                f"{node.attr}_{inner}"
                if inner
                else {"sum": "total", "any": "some", "all": "every"}.get(node.attr, "extreme")
            )
        return "index" if node.dtype == "int64" and node.op in POINTWISE else _NOUNS.get(node.op, node.op.value)

    def keep(self, node: Node, array: Array) -> None:
        self.frame.keep(node, array)
        self.spelled[node] = array.name

    def at(self, node: Node, element: Element) -> Expr:
        array = self.frame.find(node)
        if array:
            return array.at(element)
        assert node in self.inlined or node.on_host, f"{node} is not computed yet"
        return self.compute(node, element)

    def compute(self, node: Node, element: Element) -> Expr:
        """From its operands."""
        ctype = cpp.type_of(node)
        if node.op is Op.CONST:
            return cpp.literal(node.attr, ctype)
        if node.on_host:
            self.spelled[node] = self.frame.parameters.value(node).text
            return self.frame.parameters.value(node)
        match node.op:
            case Op.IOTA:
                return cpp.convert(self.flat(node.into, element), ctype)
            case Op.TRACE:
                return cpp.literal(0, ctype) if self.past_length else cpp.convert(self.at(node.args[1], element), ctype)
            case Op.FINAL:
                return self.at(Scan.of(node.args[0]).holes[node.attr], element)
            case Op.LOOKUP:
                return self.at(node.args[0], {**element, **{a: str(i.attr) for a, i in zip(node.over, node.args[1:])}})
        return cpp.spell(node, [self.at(arg, element) for arg in node.args])

    def flat(self, axes: tuple[Axis, ...], element: Element) -> Expr:
        """An element's index over several axes. Where it addresses or divides, an idle thread's stays in range."""
        frame = self.frame

        def extend(flat: Expr, axis: Axis) -> Expr:
            position = (frame.clamped if axis in self._indexing else frame.position)(axis, element)
            size = frame.parameters.size(axis) if flat.text != "0" else cpp.integer(1)
            wide = sum(a.length.bit_length() if a.static else 32 for a in axes) > 31 and size.text != "1"
            return cpp.plus(cpp.times(flat, cpp.convert(size, "long long") if wide else size), position)

        return functools.reduce(extend, axes, cpp.integer(0))

    def describe(self, name: str, root: Node) -> str:
        """A comment's formula, down to the values that are loaded, have several uses, or have a name of the spec's."""
        known: dict[Node, str] = {}

        def operands(node: Node) -> tuple[Node, ...]:
            kernel, computed = self.kernel, node.op in POINTWISE and not node.on_host
            if node in kernel.loads and node.op is Op.LOOKUP:
                known.setdefault(node.args[0], kernel.loads[node].memory.name)
            if node in kernel.loads and node is root:
                known[node] = kernel.loads[node].memory.name
            elif (
                node in self.spelled
                and node is not root
                and (not computed or node in self.names or kernel.uses[node] > 1)
            ):
                known[node] = self.spelled[node]
            return () if node in known or node.op is Op.SCAN else node.args

        walk([root], operands)
        text = f"{name} = {known.get(root) or formula(root, known)}"
        return text if len(text) <= LONGEST_COMMENT else f"{text[: LONGEST_COMMENT - 4].rpartition(' ')[0]} ..."
