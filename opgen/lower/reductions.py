"""Reductions: fold a thread's registers, then combine across the threads of the reduced axes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axis, Node, Op
from opgen.lower import expressions as cpp
from opgen.lower.expressions import Expr
from opgen.lower.frame import Array, Element, Frame
from opgen.lower.statements import Let
from opgen.lower.values import Values
from opgen.passes.arithmetic import below_peak, is_softmax_total
from opgen.schedule.memory import Store


class Sink(NamedTuple):
    """Something to do for each element of some axes, once the roots are computed there."""

    roots: tuple[Node, ...]
    axes: frozenset[Axis]
    emit: Callable[[], None]
    store: Store | None = None


Run = Callable[[Sequence[Sink]], None]


def across(frame: Frame, kind: str, x: Expr, mask: int) -> Expr:
    if x.type == "bool":
        holds = x.text if kind == "any" else f"!{x.within(cpp.UNARY)}"
        found = (
            f"any_lane<{mask:#x}>({holds})"
            if mask < 32
            else across(frame, "max", Expr(f"int({holds})", "int"), mask).text
        )
        return Expr(found if kind == "any" else f"!{found}", "bool")
    return cpp.call(f"across_{_scope(mask)}<{_how(frame, kind, x.type, mask)}>", x.type, x)


def _scope(mask: int) -> str:
    return "lanes" if mask < 32 else "warps" if mask & 31 == 31 else "block"


def _how(frame: Frame, kind: str, ctype: str, mask: int) -> str:
    """A collective's template arguments."""
    real = ctype in ("float", "double")
    op = {"sum": "Sum", "prod": "Product", "min": "Min" if real else "Least"}.get(kind, "Max" if real else "Greatest")
    return f"{op}, {mask:#x}" + f", {frame.group}" * bool(frame.group and mask >= 32)


def combine(frame: Frame, kind: str, array: Array, mask: int) -> None:
    if _scope(mask) == "block" and array.axes and array.type != "bool":
        count = frame.placement.registers(array.axes)
        frame.do(f"each_across_block<{count}, {_how(frame, kind, array.type, mask)}>({array.start})")
    elif mask:
        with frame.each(array.axes) as element:
            frame.do(f"{array.at(element)} = {across(frame, kind, array.at(element), mask)}")


def online_peak(node: Node, among: Iterable[Node]) -> Node | None:
    """The peak that a softmax's total can be summed beside, in one pass, by rescaling as the peak grows."""
    found = below_peak(node.args[0]) if is_softmax_total(node) else None
    return found[1] if found and found[1] in among else None


class Reducer:
    def __init__(self, frame: Frame, values: Values, run: Run) -> None:
        self.frame, self.values, self.run = frame, values, run

    def pairs(self, a: Node, b: Node) -> bool:
        """Whether two reductions, if neither waits for the other, can share the barriers that each would need."""
        alike = a is not b and all(
            (n.op, n.attr, n.axes, n.over, n.dtype) == (Op.REDUCE, a.attr, a.axes, a.over, a.dtype) for n in (a, b)
        )
        return alike and dtypes.is_float(a.dtype) and _scope(self.frame.placement.mask(a.over)) == "warps"

    def reduce(self, nodes: Sequence[Node], riders: Sequence[Sink] = ()) -> None:
        """Reductions along the same loops, in one pass that `riders` share. A peak comes before its total."""
        frame, values = self.frame, self.values
        if len(nodes) == 1 and self._one_element_each(nodes[0]):
            return
        totals = {peak: node for node in nodes if (peak := online_peak(node, nodes))}
        arrays: dict[Node, Array] = {}
        looped = frame.loops_of(frozenset(nodes[0].over))

        def start(node: Node) -> Array:
            ctype = cpp.type_of(node)
            first = build.identity(_kind(node), node.dtype).attr
            first = min(max(first, dtypes.INT32[0]), dtypes.INT32[1]) if ctype == "int" else first
            return frame.declare(values.hint(node), ctype, node.axes, cpp.literal(first, ctype))

        def accumulate(node: Node) -> None:
            arrays[node] = arrays.get(node) or start(node)
            if node in homes:
                self._move("unpark", node, arrays[node], homes[node])
                self._fold(node, arrays[node])
                self._move("park", node, arrays[node], homes[node])
            elif node in totals:
                self._online(node, arrays[node], totals[node], arrays[totals[node]])
            else:
                self._fold(node, arrays[node])

        arrays |= {node: start(node) for node in nodes if looped}
        homes = self._homes(arrays)
        own = [node for node in nodes if node not in totals.values()]
        sinks = [Sink(n.args[:1], n.args[0].axes.union(n.over), functools.partial(accumulate, n)) for n in own]
        self.run([*sinks, *riders])
        for node, home in homes.items():
            self._move("unpark", node, arrays[node], home)
        paired = len(nodes) == 2 and not totals and self.pairs(*nodes)
        if paired:
            (a, b), mask = (arrays[node] for node in nodes), frame.placement.mask(nodes[0].over)
            with frame.each(a.axes) as element:
                helper = f"both_across_warps<{_how(frame, nodes[0].attr, a.type, mask)}>"
                frame.do(f"{helper}({a.at(element)}, {b.at(element)})")
        for node in nodes:
            mask = 0 if paired else frame.placement.mask(node.over)
            if node.op is Op.PARTIAL:
                mask = frame.placement.summed_mask & ~frame.placement.tile_mask
            before = self._copy(arrays[node]) if node in totals else None
            combine(frame, _kind(node), arrays[node], mask)
            if before:
                self._rescale(totals[node], arrays[totals[node]], before, arrays[node], final=True)
            values.keep(node, arrays[node])
        frame.end_phase("; ".join(values.describe(arrays[node].name, node) for node in nodes))

    def running_sum(self, node: Node) -> Array:
        """One turn's part of it. What the turns before have summed lives just outside their loop."""
        frame, (axis,), ctype = self.frame, node.over, cpp.type_of(node)
        others, zero, place = frame.order(node.axes - {axis}), cpp.literal(0, ctype), frame.places[axis]
        with frame.before_loop():
            earlier = frame.declare("earlier", ctype, others, zero)
        sums = frame.declare(self.values.hint(node), ctype, (*others, axis), zero)
        with frame.each(sums.axes) as element, frame.when(frame.within([axis], element)):
            frame.do(f"{sums.at(element)} = {self.values.at(node.args[0], element)}")
        with frame.each(others) as element:
            helper = f"running_sum<{place.vector}, {place.steps}, {place.mask:#x}, {cpp.literal(node.attr, 'bool')}>"
            frame.do(f"{helper}({sums.address(element | {axis: '0'})}, {earlier.at(element)})")
        return sums

    def _homes(self, arrays: Mapping[Node, Array]) -> dict[Node, str]:
        """Gives each parked sum its place in shared memory, and moves it there."""
        homes, offset, frame = {}, 0, self.frame
        for node, count in frame.placement.parked.items():
            if node in arrays:
                homes[node] = frame.namer(f"{arrays[node].name}_home")
                start = cpp.plus(cpp.call("dynamic_shared<float>", "float"), cpp.integer(offset))
                frame.add(Let("float* const", homes[node], start.text))
                self._move("park", node, arrays[node], homes[node])
            offset += count * frame.placement.block
        return homes

    def _move(self, verb: str, node: Node, array: Array, home: str) -> None:
        placement = self.frame.placement
        self.frame.do(f"{verb}<{placement.parked[node]}, {placement.block}>({array.start}, {home})")

    def _one_element_each(self, node: Node) -> bool:
        """Emits a reduction to which each thread brings just one element, if this is one."""
        frame, (x, *_), over = self.frame, node.args, frozenset(node.over)
        mask = frame.placement.mask(over)
        if not mask or frame.held(x.axes | over) or frame.loops_of(over) or any(map(frame.overhangs, over)):
            return False
        self.run([Sink((x,), x.axes, lambda: None)])
        own = cpp.convert(self.values.at(x, {}), cpp.type_of(node))
        name = frame.let(self.values.hint(node), across(frame, _kind(node), own, mask)).text
        self.values.keep(node, Array(name, own.type, ()))
        frame.end_phase(self.values.describe(name, node))
        return True

    def _over(self, node: Node, element: Element) -> list[str]:
        rows = self.frame.live[-1:] if node.op is Op.PARTIAL else []
        return rows + self.frame.within(node.over, element)

    @contextlib.contextmanager
    def _subtotal(self, node: Node, total: Array) -> Iterator[Array]:
        """Each turn of a loop sums its own terms first, so that rounding errors pile up over far fewer additions."""
        frame, over = self.frame, frozenset(node.over)
        if _kind(node) != "sum" or not (dtypes.is_float(node.dtype) and frame.loops_of(over) and frame.held(over)):
            yield total
            return
        turn = frame.declare(f"{total.name}_turn", total.type, total.axes, cpp.literal(-0.0, total.type))
        yield turn
        with frame.each(total.axes) as element:
            frame.do(f"{total.at(element)} += {turn.at(element)}")

    def _fold_pairwise(self, node: Node, total: Array) -> None:
        frame, x, over = self.frame, node.args[0], self.frame.held(frozenset(node.over))
        terms = frame.find(x)
        zero = cpp.literal(0, total.type) if self._over(node, {}) else None
        if zero or not terms or terms.axes != (*total.axes, *over):
            terms = frame.declare(f"{total.name}_terms", total.type, (*total.axes, *over), zero)
            with frame.each(terms.axes) as element, frame.when(self._over(node, element)):
                frame.do(f"{terms.at(element)} = {self.values.at(x, element)}")
        with frame.each(total.axes) as element:
            first = terms.address(element | dict.fromkeys(over, "0"))
            frame.do(f"{total.at(element)} += pairwise<{frame.placement.registers(over)}>({first})")

    def _fold(self, node: Node, whole: Array) -> None:
        frame, values, (x, *_), kind = self.frame, self.values, node.args, _kind(node)
        rounds = kind == "sum" and dtypes.is_float(x.dtype)
        fused = rounds and x.op is Op.MUL and x.attr == "term" and x in values.inlined and not x.on_host
        masked_loop = frame.loops_of(frozenset(node.over)) and self._over(node, {})  # a select for every term
        if rounds and not (fused or masked_loop) and frame.placement.registers(node.over) > 3:
            self._fold_pairwise(node, whole)
            return
        with (
            self._subtotal(node, whole) as array,
            frame.each(x.axes.union(node.over)) as element,
            frame.when(self._over(node, element)),
        ):
            total = array.at(element)
            if fused:
                factors = [values.at(arg, element) for arg in x.args]
                frame.do(
                    f"{total} = {cpp.call('fmaf' if array.type == 'float' else 'fma', array.type, *factors, total)}"
                )
            elif kind in ("sum", "prod", "any", "all"):
                frame.do(f"{total} {dict(sum='+', prod='*', any='|', all='&')[kind]}= {values.at(x, element)}")  # noqa: C408
            else:
                function = ("min" if kind == "min" else "max") + "_nan" * dtypes.is_float(x.dtype)
                frame.do(f"{total} = {function}({total}, {cpp.convert(values.at(x, element), array.type)})")

    def _copy(self, array: Array) -> Array:
        if not array.axes:
            return Array(self.frame.let(f"{array.name}_before", array.at({})).text, array.type, ())
        twin = self.frame.declare(f"{array.name}_before", array.type, array.axes)
        with self.frame.each(array.axes) as element:
            self.frame.do(f"{twin.at(element)} = {array.at(element)}")
        return twin

    def _exp(self, total: Node, x: Expr, shift: Expr) -> Expr:
        return cpp.spell(total.args[0], [cpp.infix(x, "-", shift, cpp.SUM)])

    def _rescale(self, node: Node, total: Array, before: Array, peak: Array, *, final: bool = False) -> None:
        with self.frame.each(total.axes) as element:
            now = peak.at(element) if final else _finite(peak.at(element))
            self.frame.do(f"{total.at(element)} *= {self._exp(node, _finite(before.at(element)), now)}")

    def _online(self, node: Node, peak: Array, total_node: Node, total: Array) -> None:
        frame, before = self.frame, self._copy(peak)
        self._fold(node, peak)
        self._rescale(total_node, total, before, peak)
        with (
            self._subtotal(total_node, total) as turn,
            frame.each(node.args[0].axes.union(node.over)) as element,
            frame.when(self._over(node, element)),
        ):
            term = self._exp(total_node, self.values.at(node.args[0], element), _finite(peak.at(element)))
            frame.do(f"{turn.at(element)} += {term}")


def _kind(node: Node) -> str:
    return "sum" if node.op is Op.SEGMENT_SUM else node.attr


def _finite(peak: Expr) -> Expr:
    """While a thread has seen only -inf, its shift is the lowest finite number, and its terms are 0 rather than NaN."""
    lowest = -3.4028234663852886e38 if peak.type == "float" else -1.7976931348623157e308
    return cpp.call("max_nan", peak.type, peak, cpp.literal(lowest, peak.type))
