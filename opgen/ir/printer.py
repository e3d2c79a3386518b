"""Nodes as the math that a person would write, and graphs as listings."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import Axis, Node, Op, ordered, walk

_INFIX = {
    Op.OR: ("|", 2),
    Op.XOR: ("^", 2),
    Op.AND: ("&", 2),
    Op.LT: ("<", 1),
    Op.LE: ("<=", 1),
    Op.EQ: ("==", 1),
    Op.ADD: ("+", 4),
    Op.SUB: ("-", 4),
    Op.MUL: ("*", 5),
    Op.DIV: ("/", 5),
    Op.FLOORDIV: ("//", 5),
    Op.MOD: ("%", 5),
}
_UNARY, _ATOM = 6, 7
_LONGEST = 400
_SPELLING = {
    Op.FAST_EXP2: "exp2",
    Op.FAST_EXP: "exp",
    Op.SMALL_EXP: "exp",
    Op.FAST_SIGMOID: "sigmoid",
}


def reciprocal_of(number: np.floating) -> int:
    """n, if a number with many digits is 1 / n or -1 / n in its own precision; else 0."""
    if not 2**-24 < abs(number) < 1 or len(np.format_float_scientific(abs(number)).partition("e")[0]) <= 4:
        return 0
    count = round(1 / abs(float(number)))
    return count if type(number)(1) / type(number)(count) == abs(number) else 0


def _axes(axes: Iterable[Axis]) -> str:
    names = [axis.name for axis in axes]
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def _spell(node: Node, args: list[tuple[str, int]]) -> tuple[str, int]:
    def tight(index: int, level: int) -> str:
        text, own = args[index]
        return text if own >= level else f"({text})"

    texts = [text for text, _ in args]
    if node.op in _INFIX:
        symbol, level = _INFIX[node.op]
        chained = level > 2 or node.args[0].op is node.op
        return f"{tight(0, level if chained else 3)} {symbol} {tight(1, max(level + 1, 3))}", level
    match node.op:
        case Op.INPUT:
            return node.attr[0], _ATOM
        case Op.SCALAR:
            return node.attr, _ATOM
        case Op.CONST:
            if isinstance(node.attr, float) and (count := reciprocal_of(np.float64(node.attr))):
                return f"{'-' * (node.attr < 0)}1 / {count}", 5
            text = f"{node.attr:.9g}" if isinstance(node.attr, float) else str(node.attr)
            return text, _UNARY if text.startswith("-") else _ATOM
        case Op.SIZE:
            return f"size({_axes(node.over)})", _ATOM
        case Op.IOTA:
            return f"arange({_axes(node.into)})", _ATOM
        case Op.HOLE:
            return "carry", _ATOM
        case Op.CAST | Op.CUSTOM:
            return args[0]
        case Op.NEG | Op.NOT:
            return ("-" if node.op is Op.NEG else "~") + tight(0, _ATOM), _UNARY
        case Op.FAST_RCP:
            return f"1 / {tight(0, 6)}", 5
        case Op.REDUCE | Op.PARTIAL:
            kind = {"peak": "max", "unrolled": "sum"}.get(node.attr, node.attr)
            return f"{'partial_' * bool(node.into)}{kind}({texts[0]}, {_axes(node.over)})", _ATOM
        case Op.PREFIX | Op.STEPS:
            name = "cumsum" if len(args) == 1 else "affine_scan"
            return f"{'reverse_' * node.attr.reverse}{name}({', '.join(texts)}, {_axes(node.over)})", _ATOM
        case Op.PAIR_DOT:
            return f"dot({', '.join(texts)}, {_axes(node.over)})", _ATOM
        case Op.PAIR_REDUCE | Op.PAIR_PRODUCT:
            name, masks = node.attr.kind if node.op is Op.PAIR_REDUCE else "dot", [f"where={texts[1]}"]
            return f"{name}({', '.join([*texts[::2], _axes(node.over), *masks * (texts[1] != 'True')])})", _ATOM
        case Op.GROUPED_DOT:
            return f"dot({texts[0]}, {tight(1, _ATOM)}[{texts[2]}], {_axes(node.over)})", _ATOM
        case Op.GROUPED_OUTER:
            ends = f"{texts[2]}, {_axes(node.over)}, {_axes(node.attr.groups)}"
            return f"scatter({tight(0, 5)} * {tight(1, 6)}, {ends})", _ATOM
        case Op.GATHER | Op.LOOKUP:
            return f"{tight(0, _ATOM)}[{', '.join(texts[1:])}]", _ATOM
        case Op.SCATTER:
            name = "scatter_max" if node.attr == "max" else "scatter"
            return f"{name}({', '.join(texts)}, {_axes(node.over)}, {_axes(node.into)})", _ATOM
        case Op.SEGMENT_SUM:
            return f"segment_{node.attr}({', '.join(texts)}, {_axes(node.over)})", _ATOM
        case Op.ARGSORT:
            return f"argsort({texts[0]}, {_axes(node.over)}{', descending' * node.attr})", _ATOM
        case Op.SCAN:
            return f"scan({node.over[0]})", _ATOM
        case Op.TRACE:
            return f"steps({texts[1]})", _ATOM
    attr = (
        node.attr and node.attr.operands if node.op is Op.DOT else None if node.attr in ("term", False) else node.attr
    )
    extra = [str(attr)] * (attr is not None) + [_axes(axes) for axes in (node.over, node.into) if axes]
    return f"{_SPELLING.get(node.op, node.op.value)}({', '.join(texts + extra)})", _ATOM


def formula(root: Node, names: Mapping[Node, str]) -> str:
    """`root` in terms of the named nodes beneath it."""

    def opened(node: Node) -> bool:
        return node is root or node not in names

    spelled: dict[Node, tuple[str, int]] = {}
    for node in walk([root], lambda node: node.args if opened(node) and node.op is not Op.SCAN else ()):
        spelled[node] = (
            _spell(node, [spelled[a] for a in node.args if a in spelled]) if opened(node) else (names[node], _ATOM)
        )
        if len(spelled[node][0]) > _LONGEST:  # shared values are spelled at each use, which can double each level
            spelled[node] = (f"{spelled[node][0][:_LONGEST]} ...", 0)
    return spelled[root][0]


def _port(port: Port) -> str:
    dims = ["*".join(f"{a.name}={a.size}" if a.static else a.name for a in dim) for dim in port.dims]
    return f"{port.name}: {port.dtype}[{', '.join(dims)}]"


def listing(graph: Graph) -> str:
    """The graph with one node on each line."""
    parameters = [*map(_port, graph.inputs), *(f"{node.attr}: {node.dtype}" for node in graph.scalars)]
    lines = [f"graph {graph.name}({', '.join(parameters)})"]
    names: dict[Node, str] = {}
    seen: Counter[str] = Counter(port.name for port in graph.inputs)
    for node in graph.nodes():
        if node.args:
            stem = graph.names.get(node, "%")
            seen[stem] += 1
            text = formula(node, names)
            names[node] = f"%{seen[stem]}" if stem == "%" else stem if seen[stem] == 1 else f"{stem}.{seen[stem]}"
            lines.append(f"    {names[node]}: {node.dtype}[{', '.join(map(str, ordered(node.axes)))}] = {text}")
    lines += [f"    require {names.get(node) or formula(node, {})}" for node in graph.requires]
    for port, value in zip(graph.outputs, graph.values):
        lines.append(f"    return {_port(port)} = {names.get(value) or formula(value, {})}")
    return "\n".join(lines)
