"""Readable names for values that the spec left unnamed, made from how they are computed: `sum_dy_weight`."""

import itertools
import math
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping

from opgen.ir.nodes import GROUPED, POINTWISE, SWEEPS, Node, Op, Scan

_LONGEST = 24  # characters of a name that is tried first
_TOO_LONG = 32

_TRANSPARENT = (Op.CAST, Op.STOP, Op.NARROW, Op.CUSTOM, Op.RESHAPE, Op.WINDOW)
_KINDS = {"peak": "max", "unrolled": "sum"}
_BETWEEN = {
    Op.ADD: "plus",
    Op.SUB: "minus",
    Op.MUL: "",
    Op.DIV: "over",
    Op.FLOORDIV: "div",
    Op.MOD: "mod",
    **dict.fromkeys((Op.DOT, Op.PAIR_DOT, Op.PAIR_PRODUCT, Op.GROUPED_DOT, Op.GROUPED_OUTER), "dot"),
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
    **dict.fromkeys((Op.FAST_EXP, Op.SMALL_EXP, Op.FAST_EXP2), "exp"),
    **dict.fromkeys((Op.SCATTER, Op.SEGMENT_SUM), "scattered"),
    **dict.fromkeys((Op.GATHER, Op.LOOKUP), "gathered"),
    Op.WHERE: "masked",
    Op.FLOORDIV: "divided",
    Op.MOD: "wrapped",
    Op.FAST_RCP: "inv",
    Op.FAST_SIGMOID: "sigmoid",
    Op.PREFIX: "cumsum",
    Op.STEPS: "carried",
    Op.TOP_K: "top",
}
# For an op whose two operands go by one name, or whose phrase would be too long
_RESULTS = {Op.ADD: "sum", Op.SUB: "difference", Op.MUL: "product", Op.DOT: "product", Op.DIV: "ratio"}
_RESULTS |= {Op.LT: "is_less", Op.LE: "is_within", Op.EQ: "matches", Op.WHERE: "selected"}
_CONSTANTS = {0: "zero", 1: "one", math.inf: "inf", -math.inf: "minus_inf"}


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
    made.sort(key=lambda name: (_stutters(name), max(len(name), _LONGEST)))
    made = [name for name in made if len(name) <= _TOO_LONG and not _stutters(name)] or [_phrase(node, names, 0)]
    own = [names[node]] if node in names else []
    # A pointwise value that shares another's name is mostly an update of it, and any other mostly a helper's parameter.
    own += [f"new_{name}" for name in own if node.op in POINTWISE]
    return (*own, *made, *(f"{prefix}_{(own or made)[0]}" for prefix in ("new", "next", "other")))


def _stutters(name: str) -> bool:
    words = name.split("_")
    return len(set(words)) < len(words)


def _joined(*words: str) -> str:
    """With no word twice in a row, so a clamp from both sides is `clamped_ids`."""
    return "_".join(word for word, _ in itertools.groupby("_".join(filter(None, words)).split("_")))


def _operands(node: Node) -> list[Node]:
    """Those that say something about a value: no constants, conditions, indices or counts."""
    first_only = node.op in (*_TRANSPARENT, Op.GATHER, Op.LOOKUP, Op.SCATTER, Op.SEGMENT_SUM, Op.OR_ELSE)
    args = node.args[1:] if node.op in (Op.WHERE, Op.TRACE) else node.args[:1] if first_only else node.args
    args = node.args[::2] if node.op in SWEEPS else node.args[:2] if node.op in GROUPED else args
    return [arg for arg in args if arg.op is not Op.CONST] or list(node.args[:1])


def _phrase(node: Node, names: Mapping[Node, str], depth: int) -> str:
    """Describes `depth` levels of operations. Below those, a value goes by the first name that it depends on."""

    def inner(arg: Node, depth: int) -> str:
        for _ in range(100):  # in a long chain, each value would go back to the start
            if arg in names or not arg.args or arg.op is Op.FINAL or (depth > 0 and arg.op not in _TRANSPARENT):
                return names.get(arg) or _phrase(arg, names, depth)
            arg = _operands(arg)[0]
        return "value"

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
    if node.op is Op.REDUCE and first.startswith("partial_"):
        return first.removeprefix("partial_")
    if node.op is Op.PAIR_REDUCE:
        return f"{node.attr.kind}_{first}"
    if node.op in (Op.REDUCE, Op.PARTIAL):
        return _joined(_KINDS.get(node.attr, node.attr), first)
    if node.op is Op.AND and (first == last or _is_range(node)):
        return f"{inner(operands[0], 0).removesuffix('_in_range')}_in_range"
    if len(operands) == 2 and node.op in _BETWEEN:
        if node.op is Op.MUL and operands[0] is operands[1]:
            return f"{first}_sq"
        if depth and first != last:
            return "_".join(filter(None, (first, _BETWEEN[node.op], last)))
        return _joined(min(first, last, key=len), _RESULTS.get(node.op, "term"))
    if node.op in (Op.MAXIMUM, Op.MINIMUM) and len(operands) == 2 and not any(arg.on_host for arg in operands):
        return _joined(node.op.value[:3], first)
    if node.dtype == "bool" and node.op is not Op.NOT:
        return f"{first}_{_test(node)}"
    if node.op is Op.SUB and node.args[1].op is Op.CONST and node.args[1].attr == 1:
        return f"last_{first.removeprefix('n_')}" if operands[0].op is Op.SIZE else f"{first}_minus_one"
    if node.op is Op.SUB and node.args[0].op is Op.CONST and node.args[0].attr == 1:
        return f"one_minus_{first}"
    inverse = node.op is Op.DIV and node.args[0].op is Op.CONST
    return _joined("inv" if inverse else _PREFIXES.get(node.op, node.op.value), first)


def _is_range(both: Node) -> bool:
    """Whether it is `low <= x & x < high`."""
    low, high = both.args
    return {low.op, high.op} <= {Op.LT, Op.LE} and low.args[1] is high.args[0]


def _test(node: Node) -> str:
    """What a condition says of its one operand that is not a constant."""
    left, right = (arg.attr if arg.op is Op.CONST else None for arg in (node.args[0], node.args[-1]))
    if node.op is Op.EQ:
        return f"is_{_CONSTANTS[right]}" if right in _CONSTANTS else "matches"
    signs = {Op.LT: ("positive", "negative"), Op.LE: ("not_negative", "not_positive")}
    return signs[node.op][right == 0] if node.op in signs and 0 in (left, right) else "in_range"
