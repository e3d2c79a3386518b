"""Finds the scans whose steps many threads can share: those that only add, multiply and add, or take a maximum.

With a thread for each sequence, few long sequences would leave most of the device idle.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, inherit, substitute
from opgen.ir.nodes import POINTWISE, Kind, Node, Op, Scan, Stepping, make, walk
from opgen.passes import tuning
from opgen.passes.indexing import index
from opgen.passes.order import AxisOrder
from opgen.passes.pairs import Sizes

_OWN_IDLES = ("increments", "maxima")  # the forms in which a is not a factor of the carry


def find_prefixes(graph: Graph) -> Graph:
    order, sizes, nodes = AxisOrder(graph), Sizes(graph), graph.nodes()
    recorded: dict[Node, list[Node]] = {}  # by each scan's first carry, which a rewrite leaves as it is
    for node in nodes:
        if node.op is Op.TRACE:
            recorded.setdefault(node.args[0].args[1], []).append(node.args[1])

    def rewrite(node: Node) -> Node | None:
        if node.op not in (Op.TRACE, Op.FINAL):
            return None
        scan = Scan.of(node.args[0])
        if scan.time.static and scan.time.length <= tuning.LONGEST_SERIAL_SUM:
            return None
        traced = recorded.get(scan.holes[0], [])
        terms = list(map(_term, scan.holes, scan.following))
        small = not any(sizes.unlike_any_port(hole.axes) for hole in scan.holes)
        if None not in terms:
            along_memory = all(order(hole.axes)[-1] == scan.time for hole in scan.holes)
            shared = along_memory or (small and bool(traced) and scan.time.kind is Kind.PLAIN)
            return _as_sums(node, terms, bool(traced)) if shared else None  # type: ignore[arg-type]
        simple = all(part.op in (*POINTWISE, Op.HOLE) for part in scan.step(traced))
        composed = sum(bool(after.holes) for after in scan.following if after.dtype != "bool")
        return _as_affine(node, graph) if simple and small and 0 < composed <= tuning.MOST_SHARED_CARRIES else None

    return graph.rewrite(rewrite, graph.names)


def _active(loop: Node) -> Node:
    return build.TRUE if loop.args[0] is build.size(loop.over) else build.active(loop)


def _as_sums(node: Node, terms: Sequence[Node], recorded: bool) -> Node | None:
    """This changes only the order of the additions."""
    scan, active = Scan.of(node.args[0]), _active(node.args[0])
    if node.op is Op.TRACE and node.args[1] not in scan.following:
        return None
    number = node.attr if node.op is Op.FINAL else scan.following.index(node.args[1])
    start, term = scan.initial[number], build.where(active, terms[number], 0)
    if node.dtype == "bool":
        if node.op is Op.FINAL:
            return build.any_of([start, build.reduce("any", term, [scan.time])])
        counts = make(Op.PREFIX, (build.cast(term, "float32"),), "float32", Stepping(scan.reverse), (scan.time,))
        return build.all_of([active, build.any_of([start, build.less(0, counts)])])
    sums = make(Op.PREFIX, (term,), node.dtype, Stepping(scan.reverse), (scan.time,), (), node.bounds and dtypes.INT64)
    if node.op is Op.TRACE:
        return build.where(active, build.add(start, sums), 0)
    if recorded:  # the last carry must equal the last output
        last = build.const(0, "int64") if scan.reverse else build.sub(build.size((scan.time,)), 1)
        term = build.where(build.equal(build.iota(scan.time), last), sums, 0)
    return build.add(start, build.reduce("sum", term, [scan.time]))


def _term(carry: Node, following: Node) -> Node | None:
    """What a step adds to a carry, if it does nothing else."""
    others = [arg for arg in following.args if arg is not carry]
    if len(others) != len(following.args) - 1 or any(arg.holes for arg in others):
        return None
    if following.op is Op.SUB and following.args[0] is carry:
        return build.neg(others[0])
    return others[0] if following.op is (Op.OR if carry.dtype == "bool" else Op.ADD) else None


class Affine(NamedTuple):
    """a * carry + b, in one of the forms of `Stepping`."""

    a: Node
    b: Node
    form: str = "decays"

    @property
    def idle(self) -> tuple[float, float]:
        return Stepping(False, self.form).idle


def affine(node: Node, carry: Node) -> Affine | None:
    """`node` in such a form. One that names the carry twice could cancel, so it must add to the carry itself."""
    if node is carry:
        return Affine(build.const(1, node.dtype), build.const(-0.0, node.dtype))
    if not node.holes:
        return Affine(build.const(0, node.dtype), node, "resets")
    if maximum := _maximum(node, carry):
        return maximum
    places = [place for place, arg in enumerate(node.args) if arg.holes]
    if node.op is Op.WHERE and 0 not in places:
        return _either(node.args[0], affine(node.args[1], carry), affine(node.args[2], carry))
    if node.op not in (Op.ADD, Op.SUB, Op.MUL, Op.NEG):
        return None
    found = [affine(node.args[place], carry) for place in places]
    if len(found) == 2:
        return _increment(node, *found)
    inner, shifts = found[0], node.op is Op.ADD or (node.op, places) == (Op.SUB, [0])
    if inner is None or (inner.form in _OWN_IDLES and not shifts):
        return None
    a, b = (build.rebuild(node, [part if arg.holes else arg for arg in node.args]) for part in (inner.a, inner.b))
    if node.op in (Op.ADD, Op.SUB) and inner.form != "maxima":
        return inner._replace(a=build.neg(inner.a) if node.op is Op.SUB and places == [1] else inner.a, b=b)
    return inner._replace(a=a, b=inner.b if build.is_const(inner.b, 0) and not shifts else b)


def _maximum(node: Node, carry: Node) -> Affine | None:
    """max(carry + a, b), also as `cummax` writes it."""
    if node.op not in (Op.MAXIMUM, Op.WHERE) or bool(node.args[-1].holes) == bool(node.args[-2].holes):
        return None
    other, own = sorted(node.args[-2:], key=lambda arg: bool(arg.holes))
    takes_other = build.any_of([build.apply(Op.LE, own, other), build.negate(build.equal(other, other))])
    if node.op is Op.WHERE and node.args != (takes_other, other, own):
        return None
    inner = affine(own, carry)
    return Affine(inner.b, other, "maxima") if inner and _keeps(inner) else None


def _keeps(x: Affine) -> bool:
    return x.form == "decays" and build.is_const(x.a, 1)


def _shift(x: Node, form: str) -> Affine:
    """carry + x, in another form."""
    a, b = (build.const(idle, x.dtype) for idle in Stepping(False, form).idle)
    return Affine(x, b, form) if form == "maxima" else Affine(a, x, form)


def _either(condition: Node, x: Affine | None, y: Affine | None) -> Affine | None:
    if x is None or y is None:
        return None
    if own := next((z.form for z in (x, y) if z.form in _OWN_IDLES), None):
        x, y = (_shift(z.b, own) if _keeps(z) else z for z in (x, y))
        if x.form != y.form:
            return None
    form = y.form if x.form == "decays" else x.form
    return Affine(build.where(condition, x.a, y.a), build.where(condition, x.b, y.b), form)


def _increment(node: Node, x: Affine | None, y: Affine | None) -> Affine | None:
    """As in h + rate * (x - h). Kept apart from the 1, a small rate loses no digits."""
    if x is None or y is None or node.op is Op.MUL or not x.form == y.form == "decays":
        return None
    b = build.rebuild(node, [x.b, y.b])
    if _keeps(x):
        return Affine(y.a if node.op is Op.ADD else build.neg(y.a), b, "increments")
    return Affine(x.a, b, "increments") if _keeps(y) and node.op is Op.ADD else None


def _as_number(following: Node, carry: Node) -> Affine | None:
    """A flag's step is exactly affine in the flag as 0 or 1. A masked cotangent gives a backward such a carry."""
    if carry.dtype != "bool":
        return None
    on, off = (build.cast(substitute([following], {carry: flag})[0], "float32") for flag in (build.TRUE, build.FALSE))
    return Affine(build.sub(on, off), off)


def _delayed(scan: Scan, x: Node, start: Node) -> Node:
    """A carry that only remembers x from the step before."""
    now, last = build.iota(scan.time), build.sub(build.size((scan.time,)), 1)
    if scan.reverse:
        earlier = build.add(now, 1)
        exists, position = build.less(earlier, scan.lengths), build.apply(Op.MINIMUM, earlier, last)
    else:
        exists, position = build.less(0, now), build.apply(Op.MAXIMUM, build.sub(now, 1), 0)
    return build.where(exists, index(x, {scan.time: position}, always_push=True), start)


def _befores(loop: Node, graph: Graph) -> dict[Node, Node] | None:
    """Each carry before each step. A carry may depend in any way on others, if those do not depend on it."""
    scan, active, befores = Scan.of(loop), _active(loop), dict[Node, Node]()
    if any(part.op is Op.SCAN for part in walk(scan.initial)):
        return None
    carries = list(zip(scan.holes, scan.initial, scan.following))
    while carries:
        known = {hole.attr for hole in befores}
        ready = next((each for each in carries if each[2].holes <= known | {each[0].attr}), None)
        if ready is None:
            return None
        carries.remove(ready)
        carry, start, following = ready
        if not following.holes:
            befores[carry] = _delayed(scan, following, start)
            inherit(graph.names, carry, befores[carry])
            continue
        (following,) = substitute([following], befores, graph.names)
        found = affine(following, carry) if dtypes.is_float(carry.dtype) else _as_number(following, carry)
        if found is None:
            return None
        b, a = build.where(active, found.b, found.idle[1]), build.where(active, found.a, found.idle[0])
        args = (b, a, build.cast(start, b.dtype))
        before = make(Op.PREFIX, args, b.dtype, Stepping(scan.reverse, found.form), (scan.time,))
        befores[carry] = build.less(0, before) if carry.dtype == "bool" else before
        inherit(graph.names, carry, befores[carry])
    return befores


def _as_affine(node: Node, graph: Graph) -> Node | None:
    """Each step is still computed as written, from carries that the composed steps before it give."""
    scan, active, befores = Scan.of(node.args[0]), _active(node.args[0]), _befores(node.args[0], graph)
    if befores is None:
        return None
    (value,) = substitute([node.args[1] if node.op is Op.TRACE else scan.following[node.attr]], befores, graph.names)
    if node.op is Op.TRACE:
        return build.where(active, value, 0)
    last = build.const(0, "int64") if scan.reverse else build.sub(scan.lengths, 1)
    only_last = build.where(build.equal(build.iota(scan.time), last), value, 0)
    picked = build.reduce("any" if value.dtype == "bool" else "sum", only_last, [scan.time])
    return build.where(build.less(0, scan.lengths), picked, scan.initial[node.attr])
