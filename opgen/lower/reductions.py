"""Reductions: accumulate over a thread's registers and loops, then combine across the threads of the reduced axes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axis, Node, Op
from opgen.lower import collectives
from opgen.lower.arithmetic import pointwise, type_of
from opgen.lower.builder import Array, Builder, Element
from opgen.lower.expressions import Apply, Call, Const, Expr, Item, Var, convert
from opgen.lower.statements import Invoke
from opgen.lower.values import Values, joined
from opgen.schedule.memory import Store

_UPDATES = {"sum": Op.ADD, "prod": Op.MUL, "any": Op.OR, "all": Op.AND}


class Sink(NamedTuple):
    """Something to do for each element of some axes, once the roots are computed there."""

    roots: tuple[Node, ...]
    axes: frozenset[Axis]
    emit: Callable[[], None]
    store: Store | None = None


Run = Callable[[Sequence[Sink]], None]


class Reducer:
    def __init__(self, values: Values, run: Run) -> None:
        self.values, self.code, self.positions, self.run = values, values.code, values.positions, run
        self.placement = self.code.placement

    def pairs(self, a: Node, b: Node) -> bool:
        """Whether two reductions, if neither waits for the other, can share the barriers that each would need."""
        alike = a is not b and all(
            (n.op, n.attr, n.axes, n.over, n.dtype) == (Op.REDUCE, a.attr, a.axes, a.over, a.dtype) for n in (a, b)
        )
        return alike and dtypes.is_float(a.dtype) and collectives.covers_warps(self.placement.mask(a.over))

    def reduce(self, nodes: Sequence[Node], riders: Sequence[Sink] = ()) -> None:
        """Reductions along the same loops, in one pass that `riders` share. A peak comes before its total."""
        code, values = self.code, self.values
        if len(nodes) == 1 and self._one_element_each(nodes[0]):
            return
        totals = {peak: total for total, peak in values.kernel.online.items() if {peak, total} <= set(nodes)}
        looped = code.loops_of(frozenset(nodes[0].over))
        arrays = {node: self._start(node) for node in nodes if looped}
        homes = self._homes(arrays)

        def accumulate(node: Node) -> None:
            if node not in arrays and self._as_tree(node):
                terms, count = self._terms(node), (self.placement.registers(node.over),)
                arrays[node] = code.start(
                    values.names_of(node),
                    terms.type,
                    node.axes,
                    lambda element: Call("tree_sum", (terms.registers(element),), terms.type, count),
                )
                return
            arrays[node] = arrays.get(node) or self._start(node)
            if node in homes:
                self._move("load_accumulators", node, arrays[node], homes[node])
                self._accumulate(node, arrays[node])
                self._move("store_accumulators", node, arrays[node], homes[node])
            elif node in totals:
                self._online(node, arrays[node], totals[node], arrays[totals[node]])
            else:
                self._accumulate(node, arrays[node])

        own = [node for node in nodes if node not in totals.values()]
        sinks = [Sink(n.args[:1], n.args[0].axes.union(n.over), functools.partial(accumulate, n)) for n in own]
        self.run([*sinks, *riders])
        for node, home in homes.items():
            self._move("load_accumulators", node, arrays[node], home)
        paired = len(nodes) == 2 and not totals and self.pairs(*nodes)
        if paired:
            mask = self.placement.mask(nodes[0].over)
            collectives.combine_pair(code, nodes[0].attr, arrays[nodes[0]], arrays[nodes[1]], mask)
        for node in nodes:
            mask = 0 if paired else self.placement.mask(node.over)
            if node.op is Op.PARTIAL:
                mask = self.placement.summed_mask & ~self.placement.tile_mask
            before = self._copy(arrays[node]) if node in totals else None
            collectives.combine(code, node.attr, arrays[node], mask)
            if before:
                self._rescale(totals[node], arrays[totals[node]], before, arrays[node], final=True)
            values.keep(node, arrays[node])
        code.end_phase(joined([values.describe(arrays[node].var, node) for node in nodes]))

    def _start(self, node: Node) -> Array:
        return self.code.declare(self.values.names_of(node), type_of(node), node.axes, identity(node.attr, node))

    def _homes(self, arrays: Mapping[Node, Array]) -> dict[Node, Var]:
        """Gives each accumulator that does not fit the registers its place in shared memory, and moves it there."""
        homes = {}
        for node, count in self.placement.parked.items():
            if node in arrays:
                names = arrays[node].named("{}_shared")
                homes[node] = self.code.shared.allocate(names, arrays[node].type, count * self.placement.block)
                self._move("store_accumulators", node, arrays[node], homes[node])
        return homes

    def _move(self, helper: str, node: Node, array: Array, home: Var) -> None:
        self.code.add(Invoke(helper, (array.registers(), home), (self.placement.parked[node], self.placement.block)))

    def _one_element_each(self, node: Node) -> bool:
        """Emits a reduction to which each thread brings just one element, if this is one."""
        code, values, (x, *_), over = self.code, self.values, node.args, frozenset(node.over)
        mask = self.placement.mask(over)
        if not mask or code.held(x.axes | over) or code.loops_of(over) or any(map(self.positions.overhangs, over)):
            return False
        self.run([Sink((x,), x.axes, lambda: None)])
        own = convert(values.at(x, {}), type_of(node))
        values.keep(node, Array(code.let(values.names_of(node), collectives.across(code, node.attr, own, mask))))
        code.end_phase(values.describe(values.vars[node], node))
        return True

    def _counted(self, node: Node, element: Element) -> list[Expr]:
        """The conditions under which an element is one of a reduction's terms."""
        rows = self.positions.live[-1:] if node.op is Op.PARTIAL else []
        return rows + self.positions.within(node.over, element)

    def _fuses(self, node: Node) -> bool:
        x = node.args[0]
        return _rounds(node) and x.op is Op.MUL and x.attr == "term" and x in self.values.inlined and not x.on_host

    def _as_tree(self, node: Node) -> bool:
        """Whether a thread adds its terms pairwise. In a masked loop that would take a select for every term."""
        masked_loop = self.code.loops_of(frozenset(node.over)) and self._counted(node, {})
        in_order = self._fuses(node) or (masked_loop and not self.placement.pairwise)
        return _rounds(node) and not in_order and self.placement.registers(node.over) > 3

    def _terms(self, node: Node) -> Array:
        """A sum's terms as an array with the reduced axes last, and 0 for those that do not count."""
        code, x, dtype = self.code, node.args[0], type_of(node)
        axes, terms = code.held(node.axes) + code.held(frozenset(node.over)), code.find(x)
        zero = Const(0, dtype) if self._counted(node, {}) else None
        if terms and terms.axes == axes and not zero:
            return terms
        names = self.values.names_of(x)[: not terms] + tuple(f"{name}_terms" for name in self.values.names_of(node))
        terms = code.declare(names, dtype, axes, zero)
        with code.each(axes) as element, code.when(self._counted(node, element)):
            code.assign(terms.at(element), self.values.at(x, element))
        return terms

    @contextlib.contextmanager
    def _subtotal(self, node: Node, total: Array) -> Iterator[Array]:
        """Each iteration of a loop sums its own terms first, so that rounding errors pile up over fewer additions."""
        code, over = self.code, frozenset(node.over)
        if not (_rounds(node) and code.loops_of(over) and code.held(over)):
            yield total
            return
        subtotal = code.declare(total.named("{}_subtotal"), total.type, total.axes, Const(-0.0, total.type))
        yield subtotal
        code.fill(total, subtotal.at, Op.ADD)

    def _accumulate(self, node: Node, whole: Array) -> None:
        code, values, (x, *_), kind = self.code, self.values, node.args, node.attr
        if self._as_tree(node):
            terms, how = self._terms(node), (self.placement.registers(node.over), "Sum")
            code.fill(whole, lambda element: Call("tree_reduce", (terms.registers(element),), whole.type, how), Op.ADD)
            return
        with (
            self._subtotal(node, whole) as array,
            code.each(x.axes.union(node.over)) as element,
            code.when(self._counted(node, element)),
        ):
            total = array.at(element)
            if self._fuses(node):
                factors = [values.at(arg, element) for arg in x.args]
                code.assign(total, Call("fmaf" if array.type == "float32" else "fma", (*factors, total), array.type))
            else:
                update(code, kind, total, values.at(x, element))

    # The online softmax: a total of exp(x - peak) is summed beside its peak, and rescaled whenever that grows.

    def _copy(self, array: Array) -> Array:
        return self.code.define(array.named("previous_{}"), array.type, array.axes, array.at)

    def _exp(self, total: Node, x: Expr, shift: Expr) -> Expr:
        return pointwise(total.args[0], [Apply(Op.SUB, (x, shift), x.type)])

    def _rescale(self, node: Node, total: Array, before: Array, peak: Array, *, final: bool = False) -> None:
        def factor(element: Element) -> Expr:
            return self._exp(
                node, _finite(before.at(element)), peak.at(element) if final else _finite(peak.at(element))
            )

        self.code.fill(total, factor, Op.MUL)

    def _online(self, node: Node, peak: Array, total_node: Node, total: Array) -> None:
        code, before = self.code, self._copy(peak)
        self._accumulate(node, peak)
        self._rescale(total_node, total, before, peak)
        with (
            self._subtotal(total_node, total) as subtotal,
            code.each(node.args[0].axes.union(node.over)) as element,
            code.when(self._counted(node, element)),
        ):
            term = self._exp(total_node, self.values.at(node.args[0], element), _finite(peak.at(element)))
            code.assign(subtotal.at(element), term, Op.ADD)


def identity(kind: str, node: Node) -> Const:
    """What a reduction starts from."""
    dtype, first = type_of(node), build.identity(kind, node.dtype).attr
    return Const(min(max(first, dtypes.INT32[0]), dtypes.INT32[1]) if dtype == "int32" else first, dtype)


def update(code: Builder, kind: str, total: Var | Item, term: Expr) -> None:
    if kind in _UPDATES:
        code.assign(total, term, _UPDATES[kind])
    else:
        op = Op.MINIMUM if kind == "min" else Op.MAXIMUM
        code.assign(total, Apply(op, (total, convert(term, total.type)), total.type))


def _rounds(node: Node) -> bool:
    return node.attr == "sum" and dtypes.is_float(node.dtype)


def _finite(peak: Expr) -> Expr:
    """While a thread has seen only -inf, its shift is the lowest finite number, and its terms are 0 rather than NaN."""
    return Apply(Op.MAXIMUM, (peak, Const(float(np.finfo(peak.type).min), peak.type)), peak.type)
