"""Readable names for values that the spec left unnamed, made from how they are computed: `sum_dy_weight`."""

import itertools
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping

from opgen.ir.nodes import Node, Op, Scan

_LONGEST = 24  # characters of a name that is tried first

_TRANSPARENT = (Op.CAST, Op.STOP, Op.NARROW, Op.CUSTOM, Op.RESHAPE, Op.WINDOW)
_KINDS = {"peak": "max", "unrolled": "sum"}
_BETWEEN = {
    Op.ADD: "plus",
    Op.SUB: "minus",
    Op.MUL: "",
    Op.DIV: "over",
    Op.FLOORDIV: "div",
    Op.MOD: "mod",
    Op.DOT: "dot",
    Op.LT: "below",
    Op.LE: "upto",
    Op.EQ: "is",
    Op.AND: "and",
    Op.OR: "or",
    Op.WHERE: "or",
}
# For an op that has one operand beside constants. Any other op's own name is used.
_PREFIXES = {
    **dict.fromkeys((Op.ADD, Op.SUB), "shifted"),
    **dict.fromkeys((Op.MUL, Op.DIV), "scaled"),
    **dict.fromkeys((Op.MAXIMUM, Op.MINIMUM), "clamped"),
    **dict.fromkeys((Op.FAST_EXP, Op.SMALL_EXP), "exp"),
    **dict.fromkeys((Op.SCATTER, Op.SEGMENT_SUM), "scattered"),
    **dict.fromkeys((Op.GATHER, Op.LOOKUP), "gathered"),
    Op.WHERE: "masked",
    Op.FAST_RCP: "inv",
    Op.FAST_SIGMOID: "sigmoid",
    Op.PREFIX: "cumsum",
    Op.TOP_K: "top",
}


def identifier(text: str) -> str:
    """Any text as an identifier that is no macro's name."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    spelled = "".join(c if c.isascii() else unicodedata.name(c, "x").split()[-1].lower() for c in letters)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    if len(name) > 1 and (name[0].isupper() or name.startswith("cuda")):
        name = name.lower()
    return name if name[:1].isalpha() else f"v{name}"


def readable(name: object, word: str = "row") -> str:
    """The name of an axis or of a size, with a word in place of `...`."""
    text = str(name).removeprefix("...") if str(name)[3:4].isalpha() else str(name)
    return text.replace("...1", "column").replace("...2", "depth").replace("...", word)


def first_free(names: Iterable[str], taken: Container[str]) -> str:
    """The first of the names that is not taken. If all are, the first one gets a number."""
    names = list(names)
    numbered = (f"{names[0]}_{count}" for count in itertools.count(2))
    return next(name for name in itertools.chain(names, numbered) if name not in taken)


def candidates(node: Node, names: Mapping[Node, str]) -> tuple[str, ...]:
    """Names for a value, the best first."""
    if node.op is Op.TRACE and (node not in names or node.args[1].op is Op.HOLE):
        steps = candidates(node.args[1], names)
        return (f"previous_{steps[0]}", *steps) if node.args[1].op is Op.HOLE else steps
    if node.op is Op.HOLE and node in names:
        return names[node], f"{names[node]}_carry"
    made = list(dict.fromkeys(_phrase(node, names, depth) for depth in (3, 2, 1)))
    made.sort(key=lambda name: max(len(name), _LONGEST))
    made = made if len(made[0]) <= _LONGEST + 8 else [_phrase(node, names, 0), *made]
    own = [names[node], f"new_{names[node]}"] if node in names else []
    return (*own, *made, *(f"{prefix}_{(own or made)[0]}" for prefix in ("new", "next", "other")))


def _operands(node: Node) -> list[Node]:
    """Those that say something about a value: no constants, conditions, indices or counts."""
    first_only = node.op in (*_TRANSPARENT, Op.GATHER, Op.LOOKUP, Op.SCATTER, Op.SEGMENT_SUM, Op.OR_ELSE)
    args = node.args[1:] if node.op in (Op.WHERE, Op.TRACE) else node.args[:1] if first_only else node.args
    return [arg for arg in args if arg.op is not Op.CONST] or list(node.args[:1])


def _phrase(node: Node, names: Mapping[Node, str], depth: int) -> str:
    """Describes `depth` levels of operations. Below those, a value goes by the first name that it depends on."""

    def inner(arg: Node, depth: int) -> str:
        while arg not in names and arg.args and arg.op is not Op.FINAL and (depth <= 0 or arg.op in _TRANSPARENT):
            arg = _operands(arg)[0]
        return names.get(arg) or _phrase(arg, names, depth)

    match node.op:
        case Op.INPUT:
            return node.attr[0]
        case Op.SCALAR:
            return node.attr
        case Op.FINAL:
            return f"last_{inner(Scan.of(node.args[0]).holes[node.attr], 0)}"
        case Op.CONST | Op.HOLE | Op.UNIFORM | Op.SCAN:
            return {Op.CONST: "constant", Op.UNIFORM: "uniform"}.get(node.op, "carry")
        case Op.SIZE | Op.IOTA:
            axes = "_".join(readable(axis.name) for axis in node.over + node.into)
            return f"n_{axes}" if node.op is Op.SIZE else axes
    operands = _operands(node)
    if node.op in (*_TRANSPARENT, Op.TRACE):
        return inner(operands[0], depth)
    first, last = (inner(arg, depth - 1) for arg in (operands[0], operands[-1]))
    if node.op in (Op.REDUCE, Op.PARTIAL):
        return f"{_KINDS.get(node.attr, node.attr)}_{first}"
    if node.op is Op.AND and first == last:
        return f"{first}_in_range"
    if len(operands) == 2 and node.op in _BETWEEN and not depth:
        return f"{min(first, last, key=len)}_{'product' if node.op in (Op.MUL, Op.DOT) else 'term'}"
    if len(operands) == 2 and node.op in _BETWEEN:
        squared = node.op is Op.MUL and operands[0] is operands[1]
        return f"{first}_sq" if squared else "_".join(filter(None, (first, _BETWEEN[node.op], last)))
    if node.dtype == "bool" and node.op is not Op.NOT:
        return f"{first}_{'matches' if node.op is Op.EQ else 'in_range'}"
    inverse = node.op is Op.DIV and node.args[0].op is Op.CONST
    return f"{'inv' if inverse else _PREFIXES.get(node.op, node.op.value)}_{first}"
