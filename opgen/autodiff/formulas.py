"""An op's forward and backward as SymPy expressions, for reading. They are built unevaluated, so SymPy changes nothing.

A value gets a line of its own if the spec names it, if it is used twice, or if its user would grow too long.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from opgen.ir import build
from opgen.ir.graph import Graph
from opgen.ir.nodes import POINTWISE, Axes, Node, Op, Scan, walk

_LONGEST = 16  # nodes in one formula
_LARGEST_DENOMINATOR = 2**24

Line = tuple[Any, Any]  # a symbol, and what it stands for


class _Notation(sympy.Function):
    """A function that is spelled by a template. Operands that bind less tightly than `bare` get parentheses."""

    text: str
    tex: str
    bare: Sequence[int] = ()
    precedence = PRECEDENCE["Func"]

    def _levels(self) -> Iterable[tuple[Any, int]]:
        return zip(self.args, itertools.chain(self.bare, itertools.repeat(0)))

    def _sympystr(self, printer: Any) -> str:
        return self.text.format(*(printer.parenthesize(arg, level) for arg, level in self._levels()))

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        tex = self.tex % tuple(printer.parenthesize(arg, level) for arg, level in self._levels())
        return tex if exp is None else rf"\left({tex}\right)^{{{exp}}}"


def _notation(name: str, text: str, tex: str, *bare: int, precedence: int = PRECEDENCE["Func"]) -> Any:
    return type(name, (_Notation,), {"text": text, "tex": tex, "bare": bare, "precedence": precedence})


def _infix(name: str, text: str, tex: str, level: int, operands: int) -> Any:
    return _notation(name, f"{{}} {text} {{}}", f"%s {tex} %s", operands, operands, precedence=level)


def _over(name: str, tex: str) -> Any:
    """A reduction, whose first argument is the axis."""
    return _notation(name, f"{name}({{1}}, {{0}})", tex + r"_{%s}\left(%s\right)")


def _call(name: str, *args: Any) -> Any:
    return sympy.Function(name)(*args)


_RELATION, _PRODUCT, _SUM = PRECEDENCE["Relational"], PRECEDENCE["Mul"], PRECEDENCE["Add"]
_INFIX = {
    Op.LT: _infix("less", "<", "<", _RELATION, _RELATION),
    Op.LE: _infix("at_most", "<=", r"\le", _RELATION, _RELATION),
    Op.EQ: _infix("equal", "==", "=", _RELATION, _RELATION),
    Op.AND: _infix("both", "&", r"\wedge", PRECEDENCE["And"], _RELATION),
    Op.OR: _infix("either", "|", r"\vee", PRECEDENCE["Or"], _RELATION),
    Op.XOR: _infix("differ", "^", r"\oplus", PRECEDENCE["Xor"], _RELATION),
    Op.FLOORDIV: _infix("quotient", "//", r"\mathbin{/\!/}", _SUM, _PRODUCT),
    Op.MOD: _infix("remainder", "%", r"\bmod", _SUM, _PRODUCT),
}
_REDUCTIONS = {
    "sum": _over("sum", r"\sum"),
    "prod": _over("prod", r"\prod"),
    "min": _over("min", r"\min"),
    "any": _over("any", r"\bigvee"),
    "all": _over("all", r"\bigwedge"),
    **dict.fromkeys(("max", "peak"), _over("max", r"\max")),
}
_SCATTERS = {"sum": "scatter_add", "max": "scatter_max"}
_ELEMENTARY = {
    Op.EXP: sympy.exp,
    Op.LOG: sympy.log,
    Op.SQRT: sympy.sqrt,
    Op.TANH: sympy.tanh,
    Op.ERF: sympy.erf,
    Op.ERFC: sympy.erfc,
    Op.SIN: sympy.sin,
    Op.COS: sympy.cos,
    Op.TAN: sympy.tan,
    Op.ASIN: sympy.asin,
    Op.ACOS: sympy.acos,
    Op.ATAN: sympy.atan,
    Op.ATAN2: sympy.atan2,
    Op.SINH: sympy.sinh,
    Op.COSH: sympy.cosh,
    Op.ABS: sympy.Abs,
    Op.SIGN: sympy.sign,
    Op.FLOOR: sympy.floor,
    Op.CEIL: sympy.ceiling,
}
_sigmoid = _notation("sigmoid", "sigmoid({})", r"\sigma\left(%s\right)")
_not = _notation("negation", "~{}", r"\neg %s", PRECEDENCE["Pow"])
_unequal = _infix("unequal", "!=", r"\ne", _RELATION, _RELATION)
_indicator = _notation("indicator", "indicator({})", r"\left[%s\right]")
_at = _notation("at", "{}[{}]", r"%s\left[%s\right]", PRECEDENCE["Pow"])
_where = _notation(
    "where", "where({1}, {0}, {2})", r"\begin{cases} %s & \text{if } %s \\ %s & \text{otherwise} \end{cases}"
)


class _Text(StrPrinter):
    """With the spec's words where SymPy has its own."""

    def _print_Infinity(self, _: Any) -> str:
        return "inf"

    def _print_NegativeInfinity(self, _: Any) -> str:
        return "-inf"

    def _print_Abs(self, expression: Any) -> str:
        return f"abs({self.doprint(expression.args[0])})"

    def _print_ceiling(self, expression: Any) -> str:
        return f"ceil({self.doprint(expression.args[0])})"


class Formulas(dict[str, Any]):
    """Each gradient's expression, by parameter. `definitions` gives the other symbols, in the order of computation."""

    def __init__(self, gradients: dict[str, Any], sections: dict[str, list[Line]], requires: Sequence[Any]) -> None:
        super().__init__(gradients)
        self.sections, self.requires = {title: lines for title, lines in sections.items() if lines}, requires
        self.definitions = dict(line for lines in sections.values() for line in lines)

    def __repr__(self) -> str:
        def text(expression: Any) -> str:
            return _Text({"order": "none", "full_prec": False}).doprint(expression)

        parts = [[f"# {title}", *(f"{a} = {text(b)}" for a, b in lines)] for title, lines in self.sections.items()]
        parts += [["# NaN unless", *map(text, self.requires)]] if self.requires else []
        return "\n\n".join(map("\n".join, parts))

    def _repr_latex_(self) -> str:
        every = [*self.definitions, *self.definitions.values(), *self.requires]
        words = {symbol for expression in every for symbol in expression.free_symbols if len(symbol.name) > 1}
        names = {s: r"\mathit{" + s.name.replace("_", r"\_") + "}" for s in words}

        def tex(expression: Any) -> str:
            return sympy.latex(expression, order="none", symbol_names=names, mul_symbol=r"\,")

        rows = []
        for title, lines in self.sections.items():
            rows += [rf"& \textbf{{{title}}}", *(f"{tex(a)} &= {tex(b)}" for a, b in lines)]
        rows += [rf"\text{{NaN unless}} &\quad {tex(condition)}" for condition in self.requires]
        return "$$\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}$$"


def write(forward: Graph, backward: Graph | None, wrt: Sequence[int]) -> Formulas:
    """`wrt` has the number of the input that each of the backward's outputs belongs to."""
    writer = _Writer([forward, *([backward] if backward else [])])
    requires = [_shown(condition) for condition in forward.requires if condition is not build.TRUE]
    sections = {"forward": writer.lines(forward, requires)}
    sections["backward"] = writer.lines(backward) if backward else []
    defined = dict(sections["backward"])
    symbols = [sympy.Symbol(port.name) for port in backward.outputs] if backward else []
    gradients = {forward.inputs[number].name: defined[symbol] for number, symbol in zip(wrt, symbols)}
    return Formulas(gradients, sections, [writer.spelled[condition] for condition in requires])


def _shown(node: Node) -> Node:
    """The node, past those that a reader need not see."""
    while True:
        renames = node.op is Op.RESHAPE and _stems(node.over) == _stems(node.into)
        converts = node.op is Op.CAST and node.dtype != "int64" and node.args[0].dtype != "bool"
        if not (renames or converts or node.op in (Op.STOP, Op.CUSTOM, Op.TRACE)):
            return node
        node = node.args[node.op is Op.TRACE]


def _stems(axes: Axes) -> list[str]:
    """A scan's step has its own copy of the time axis."""
    return [re.sub(r"'\d+$", "", axis.name) for axis in axes]


def _unclamped(ids: Node, axes: Axes) -> Node:
    """An index is clamped before it is used, and the guard around it discards what was out of range."""
    beneath = [ids]
    while beneath[-1].op in (Op.MAXIMUM, Op.MINIMUM) and len(beneath) < 3:
        beneath.append(beneath[-1].args[0])
    return next((raw for raw in reversed(beneath) if build.clamp(raw, axes) is ids), ids)


def _operands(node: Node) -> list[Node]:
    return [_shown(arg) for arg in node.args]


def _axes(axes: Axes) -> Any:
    names = _stems(axes)
    return sympy.Symbol(names[0] if len(names) == 1 else f"({', '.join(names)})")


def _number(value: float) -> Any:
    if not math.isfinite(value):
        return sympy.Symbol("nan") if math.isnan(value) else sympy.oo if value > 0 else -sympy.oo
    if isinstance(value, int) or (value.is_integer() and abs(value) < 1e15):
        return sympy.Integer(int(value))
    return sympy.Float(value, 9)


def _factors(expression: Any) -> list[Any]:
    return list(expression.args) if expression.is_Mul else [expression]


def _product(*parts: Any) -> Any:
    """One flat product: a number, then the other factors in their order, with equal ones as a power."""
    number, powers = sympy.S.One, Counter[tuple[Any, bool]]()
    for factor in (factor for part in parts for factor in _factors(part)):
        base, power = factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        if base.is_Number and base.is_finite and base.is_nonzero and (power == 1 or base.is_Integer):
            number *= base**power
        else:
            powers[base, power < 0] += power  # x / x is not 1
    factors = [base if n == 1 else sympy.Pow(base, n, evaluate=False) for (base, _), n in powers.items()]
    return sympy.Mul(*([] if number == 1 else [number]), *factors, evaluate=False)


def _sum(*parts: Any) -> Any:
    return sympy.Add(*(term for part in parts for term in (part.args if part.is_Add else [part])), evaluate=False)


def _reciprocal(expression: Any) -> Any:
    return sympy.Pow(expression, -1, evaluate=False)


class _Writer:
    """Spells the nodes of several graphs in turn. What one has named, the next refers to."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.spelled: dict[Node, Any] = {}
        self.defined: dict[Any, Any] = {}  # each line's symbol, by its expression and axes
        self.lengths: dict[Node, int] = {}
        self.scans: dict[Node, tuple[Scan, int]] = {}
        self.hints: dict[Node, str] = {}
        for graph in graphs:
            for node in graph.nodes():
                if node in graph.names:
                    self.hints.setdefault(_shown(node), graph.names[node])
                if node.op is Op.SCAN:
                    scan = Scan.of(node)
                    self.scans |= {hole: (scan, number) for number, hole in enumerate(scan.holes)}
        roots = [_shown(root) for graph in graphs for root in graph.values] + list(map(_shown, graphs[0].requires))
        self.following = {_shown(scan.following[number]) for scan, number in self.scans.values()}
        reached = walk([*roots, *self.following], self._reads)
        self.uses = Counter([*roots, *(arg for node in reached for arg in self._reads(node))])
        self.taken = {*_REDUCTIONS} - {"peak"}
        self.taken |= {port.name for graph in graphs for port in graph.inputs + graph.outputs}
        self.taken |= {node.attr for graph in graphs for node in graph.scalars}
        self.taken |= {axis.name for graph in graphs for node in graph.nodes() for axis in node.axes}
        self.symbols: dict[Node, Any] = {}

    def _reads(self, node: Node) -> list[Node]:
        """The operands that a node's formula shows. A carry's value at the step before is written by name."""
        if node.op is Op.HOLE:
            scan, number = self.scans[node]
            return [_shown(scan.initial[number])]
        if node.op is Op.FINAL:
            return [_shown(Scan.of(node.args[0]).following[node.attr])]
        if node.op is Op.UNIFORM:
            return _operands(node)[:1]
        if node.op in (Op.GATHER, Op.SCATTER):
            return [
                _shown(node.args[0]),
                _shown(_unclamped(node.args[1], node.over if node.op is Op.GATHER else node.into)),
            ]
        return _operands(node)

    def _symbol(self, node: Node) -> Any:
        if node not in self.symbols:
            hint = self.hints.get(node, "") or self._carried(node)
            others = [f"{hint}_{word}" for word in self._roles(node) if hint]
            if not hint and node.op is Op.HOLE:
                scan, number = self.scans[node]
                hint = f"{self._symbol(_shown(scan.following[number]))}_{self._roles(node)[0]}"
            numbered = (f"{hint}_{n}" if hint else f"t{n}" for n in itertools.count(1))
            name = next(name for name in itertools.chain([hint], others, numbered) if name and name not in self.taken)
            self.taken.add(name)
            self.symbols[node] = sympy.Symbol(name)
        return self.symbols[node]

    def _carried(self, node: Node) -> str:
        """A name for what a step hands to the next, if that is what the node is."""
        holes = (hole for hole, (scan, number) in self.scans.items() if _shown(scan.following[number]) is node)
        return next((f"{self.hints[hole]}_carry" if hole in self.hints else "carry" for hole in holes), "")

    def _roles(self, node: Node) -> list[str]:
        """Words that tell a value from another of the same name."""
        if node.op is Op.HOLE:
            return ["later" if self.scans[node][0].reverse else "earlier"]
        return ["sum"] if node.op is Op.DOT or node.attr == "sum" else ["step"] if node.holes else []

    def lines(self, graph: Graph, more: Sequence[Node] = ()) -> list[Line]:
        results = [(sympy.Symbol(port.name), _shown(value)) for port, value in zip(graph.outputs, graph.values)]
        for symbol, node in results:
            if node.args and node not in self.spelled:
                self.symbols.setdefault(node, symbol)
        lines: list[Line] = []
        pending = [*(node for _, node in results), *more]
        while pending:
            order = [node for node in walk(pending, self._reads) if node not in self.spelled]
            for node in order:
                lines += self._visit(node)
            carries = (self.scans[node] for node in order if node.op is Op.HOLE)
            pending = [_shown(scan.following[number]) for scan, number in carries]
        defined = {symbol for symbol, _ in lines}
        return lines + [(symbol, self.spelled[node]) for symbol, node in results if symbol not in defined]

    def _visit(self, node: Node) -> list[Line]:
        reads = self._reads(node)
        expression = self._spell(node, [self.spelled[arg] for arg in reads])
        length = 1 + sum(self.lengths[arg] for arg in reads)
        shared = self.uses[node] > 1 and (length > 3 or node.op not in POINTWISE)
        named = node in self.symbols or node in self.following or (reads and (node in self.hints or shared))
        if not (named or length > _LONGEST):
            self.spelled[node], self.lengths[node] = expression, length
            return []
        line = expression, frozenset(_stems(tuple(node.axes)))
        if node not in self.symbols and node not in self.following and line in self.defined:
            self.spelled[node], self.lengths[node] = self.defined[line], 1  # the backward computes it again
            return []
        self.spelled[node], self.lengths[node] = self._symbol(node), 1
        self.defined[line] = self.spelled[node]
        return [(self.spelled[node], expression)]

    def _spell(self, node: Node, args: list[Any]) -> Any:
        if node.op in _INFIX:
            return _INFIX[node.op](*args)
        if node.op in _ELEMENTARY:
            return _ELEMENTARY[node.op](*args, evaluate=False)
        match node.op:
            case Op.INPUT | Op.SCALAR:
                return sympy.Symbol(node.attr[0] if node.op is Op.INPUT else node.attr)
            case Op.CONST:
                return sympy.Symbol(str(node.attr)) if node.dtype == "bool" else _number(node.attr)
            case Op.SIZE:
                return _call("size", _axes(node.over))
            case Op.IOTA:
                return _call("arange", _axes(node.into))
            case Op.NEG:
                return _product(sympy.S.NegativeOne, *args)
            case Op.ADD:
                return _sum(*args)
            case Op.SUB:
                return _sum(args[0], _product(sympy.S.NegativeOne, args[1]))
            case Op.MUL:
                return _product(*map(_as_fraction, _operands(node), args))
            case Op.DIV:
                return _product(args[0], _reciprocal(args[1]))
            case Op.POW:
                return sympy.Pow(*args, evaluate=False)
            case Op.RSQRT:
                return sympy.Pow(*args, -sympy.S.Half, evaluate=False)
            case Op.SIGMOID:
                return _sigmoid(*args)
            case Op.SECH2:
                return sympy.Pow(sympy.sech(*args, evaluate=False), 2, evaluate=False)
            case Op.OR_ELSE:
                return _where(args[1], _call("isnan", args[0]), args[0])
            case Op.NOT:
                return _unequal(*args[0].args) if isinstance(args[0], _INFIX[Op.EQ]) else _not(*args)
            case Op.WHERE:
                return _where(args[1], args[0], args[2])
            case Op.CAST:
                return _indicator(*args) if node.args[0].dtype == "bool" else _call("int", *args)
            case Op.NARROW:
                return _call(node.attr, *args)
            case Op.UNIFORM:
                return _call("uniform", args[0], sympy.Integer(node.attr))
        return self._structural(node, args)

    def _structural(self, node: Node, args: list[Any]) -> Any:
        match node.op:
            case Op.REDUCE:
                return _REDUCTIONS[node.attr](_axes(node.over), *args)
            case Op.DOT:
                return _REDUCTIONS["sum"](_axes(node.over), _product(*args))
            case Op.GATHER:
                return _at(args[0], _INFIX[Op.EQ](_axes(node.over), args[1]) if args[1].is_Number else args[1])
            case Op.SCATTER:
                return _call(_SCATTERS[node.attr], *args, _axes(node.over), _axes(node.into))
            case Op.ARGSORT:
                return _call("descending_ids" if node.attr else "ascending_ids", *args, _axes(node.over))
            case Op.TOP_K:
                return _call("top_ids", *args, _axes(node.over), sympy.Integer(node.into[0].length))
            case Op.WINDOW:
                position = _sum(_axes(node.into), sympy.Integer(node.attr)) if node.attr else _axes(node.into)
                return _at(args[0], position)
            case Op.RESHAPE:
                name = "split" if len(node.into) > 1 else "merge" if len(node.over) > 1 else "rename"
                return _call(name, *args, _axes(node.over), _axes(node.into))
            case Op.HOLE:
                scan, number = self.scans[node]
                carry = self._symbol(_shown(scan.following[number]))
                return _call("later" if scan.reverse else "earlier", carry, _axes((scan.time,)), *args)
            case Op.FINAL:
                scan = Scan.of(node.args[0])
                return _call("first" if scan.reverse else "last", *args, _axes((scan.time,)))
        return _call(node.op.value, *args)


def _as_fraction(node: Node, expression: Any) -> Any:
    """A factor such as 0.00130208333 reads better as a division by 768."""
    if node.op is not Op.CONST or not 1 / _LARGEST_DENOMINATOR <= abs(node.attr) < 1:
        return expression
    whole = round(1 / node.attr)
    if 1 / whole != node.attr or len(repr(node.attr)) < len("0.00001"):
        return expression
    return sympy.Rational(1, whole)
