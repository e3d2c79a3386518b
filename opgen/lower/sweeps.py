"""The work on one tile of pairs: first products, pointwise work, masks, and then each sweep's share."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from opgen.ir import build
from opgen.ir.nodes import Axes, Node, Op, volume
from opgen.lower import collectives, reductions
from opgen.lower.arithmetic import pointwise, type_of
from opgen.lower.builder import Array, Element
from opgen.lower.expressions import ZERO, Call, Const, Expr, Var, all_of, convert, select
from opgen.lower.statements import If, Invoke
from opgen.lower.tile_copies import TileOperand
from opgen.lower.values import Values, joined
from opgen.passes import intervals, terms
from opgen.passes.tile_shapes import FRAGMENT

_ROW_LANES = 0b11  # the lanes that share a row
_NEVER = Const(False, "bool")
_EVERY_COLUMN = Const(0xFFFFFFFF, "uint32", bits=True)


def multiply(helper: str, args: Sequence[Expr], sides: tuple[int, int, int], layouts: Sequence[str]) -> Invoke:
    """`sides` are the warp's rows and columns, and the terms of each sum."""
    rows, columns, depth = (side / FRAGMENT for side in sides)
    left = rows if helper == "multiply_tiles" else 4 * rows  # one ldmatrix, or four conversions
    return Invoke(helper, tuple(args), (*sides, *layouts), depth * (2 * rows * columns + columns + left))


class Sweeps:
    """It declares the sums when it is made."""

    def __init__(
        self,
        values: Values,
        need: Callable[[Iterable[Node]], None],
        operands: Mapping[tuple[Node, Axes], TileOperand],
        warp_row: Expr,
    ) -> None:
        self.values, self.code, self.need, self.operands, self.warp_row = values, values.code, need, operands, warp_row
        tiles = self.code.placement.tiles
        assert tiles
        self.tiles, self.kernel, self.axes = tiles, values.kernel, (tiles.row, tiles.column)
        self.peaks = {power: power.args[0].args[0].args[1].args[0] for power in tiles.online.values()}
        self.sums = {node: self._start(node) for node in self.kernel.heavy}
        self._minus_infinite: dict[Node, Node] = {}  # the values that are now -inf outside a mask, with that mask

    def _start(self, node: Node) -> Array:
        axes = (*(axis for axis in self.axes if axis in node.axes), *node.into)
        start = reductions.identity(node.attr.kind, node)
        array = self.code.declare(self.values.names_of(node), type_of(node), axes, start)
        self.values.vars[node] = array.var
        return array

    def add_tile(self, stage: Expr, masked: Expr) -> None:
        kernel, online = self.kernel, self.tiles.online
        direct = [node for node in kernel.loads if node.axes >= set(self.axes) and not kernel.operands(node)]
        self.need(direct)
        loaded = ", ".join(kernel.loads[node].memory.name for node in direct)
        self.code.end_phase(f"Load {loaded}" if direct else "This thread's first column")
        for node in (node for node in kernel.nodes if node.op is Op.PAIR_DOT):
            self._pair_dot(node, stage)
        first = sorted((n for n in kernel.heavy if n not in online), key=lambda n: n not in self.peaks.values())
        for sweeps in (first, sorted(online, key=lambda node: node.op is Op.PAIR_PRODUCT)):
            arrays = self._terms(sweeps, masked)
            for node in sweeps:
                self._add(node, *arrays[node], stage)

    def finish(self) -> None:
        split = [n for n in self.sums if self.tiles.column in n.over and not n.into and n not in self.peaks.values()]
        for node in split:
            collectives.combine(self.code, node.attr.kind, self.sums[node], _ROW_LANES)
        self.code.end_phase("Four lanes share each row")
        for node, array in self.sums.items():
            self.values.keep(node, array)

    def _pair_dot(self, node: Node, stage: Expr) -> None:
        left, right = sorted((self.operands[x, node.over] for x in node.args), key=lambda x: x.axis != self.tiles.row)
        array, shape = self.code.declare(self.values.names_of(node), "float32", self.axes, ZERO), self.tiles.shape
        args = array.registers(), left.tile.at(row=self.warp_row), right.tile.at(stage)
        layouts = [operand.tile.layout(contracts_rows=False) for operand in (left, right)]
        self.code.add(multiply("multiply_tiles", args, (shape.rows, shape.columns, left.tile.width), layouts))
        self.values.keep(node, array)
        self.code.end_phase(self.values.describe(array.var, node))

    def _terms(self, sweeps: Sequence[Node], masked: Expr) -> dict[Node, tuple[Array, tuple[Expr, ...]]]:
        """Each sweep's terms, masked, and the arguments that tell `multiply_kept` which rows to keep."""
        code, values = self.code, self.values
        keys = {
            node: (node.args[0], node.args[1], reductions.identity(node.attr.kind, node.args[0])) for node in sweeps
        }
        arrays: dict[tuple[Node, Node, Const], Array] = {}
        pending = []
        for term, visible, nothing in dict.fromkeys(keys.values()):
            self.need([term])
            needs_mask, own = self._needs_mask(term, visible, masked), code.find(term)
            in_place = own not in arrays.values() and self._may_overwrite(term, visible, sweeps)
            if own is None or own.axes != self.axes or (needs_mask and not in_place):
                own = code.define(values.names_of(term), type_of(term), self.axes, functools.partial(values.at, term))
            elif needs_mask and nothing.value == -float("inf"):
                self._minus_infinite[term] = visible
            arrays[term, visible, nothing] = own
            pending += [(own, visible, nothing)] * needs_mask
            if term.op is not Op.PAIR_DOT:
                code.end_phase(values.describe(own.var, term))
        shields = dict.fromkeys(node.args[3] for node in sweeps if node.into and node.args[3] is not build.TRUE)
        kept = {used: code.declare("kept", "uint32", (), _EVERY_COLUMN).var for used in shields}
        seldom = [used for used in kept if all(intervals.of_positions(c, self.axes) for c in terms.conjuncts(used))]
        for used in (used for used in kept if used not in seldom):
            self._find_used(used, kept[used])
        if masked != _NEVER and (pending or seldom):
            with code.looping(code.scopes[-1].loop, If(Call("as_branch", (masked,), "bool"))):
                for mask in pending:
                    self._mask(*mask)
                for used in seldom:
                    self._find_used(used, kept[used])
                code.end_phase("")
        note = ". A row that no pair uses may hold NaN, and is left out of the product" * bool(kept)
        code.end_phase(f"Mask the tile{note}")
        keeping = {used: (bits, masked if used in seldom else Const(True, "bool")) for used, bits in kept.items()}
        return {node: (arrays[keys[node]], keeping.get(node.args[-1], ()) if node.into else ()) for node in sweeps}

    def _needs_mask(self, term: Node, visible: Node, masked: Expr) -> bool:
        if term in self.peaks and self._minus_infinite.get(term.args[0].args[0].args[0]) is visible:
            return False
        return masked != _NEVER and (visible is not build.TRUE or bool(self._inside({})))

    def _may_overwrite(self, term: Node, visible: Node, now: Sequence[Node]) -> bool:
        """Whether all that is computed later is masked wherever this term is."""
        later = (node for node in self.tiles.online if node not in now)
        return all(set(terms.conjuncts(visible)) <= set(terms.conjuncts(node.args[1])) for node in later)

    def _inside(self, element: Element) -> list[Expr]:
        column = self.tiles.column
        return self.values.positions.within([column], element) if column in self.code.loops else []

    def _mask(self, array: Array, visible: Node, nothing: Const) -> None:
        self.need([visible])

        def value(element: Element) -> Expr:
            tests = [self.values.at(visible, element)] * (visible is not build.TRUE) + self._inside(element)
            return select(all_of(tests), array.at(element), nothing)

        self.code.fill(array, value)

    def _find_used(self, used: Node, kept: Var) -> None:
        code, values = self.code, self.values
        self.need([used])

        def value(element: Element) -> Expr:
            return all_of([values.at(used, element), *values.positions.within([self.tiles.row], element)])

        flags, counts = code.define("used", "bool", self.axes, value), [code.places[a].registers for a in self.axes]
        code.assign(kept, Call("columns_in_use", (flags.registers(),), "uint32", tuple(counts)))

    def _add(self, node: Node, array: Array, kept: tuple[Expr, ...], stage: Expr) -> None:
        code, total, shape = self.code, self.sums[node], self.tiles.shape
        if node.op is Op.PAIR_PRODUCT:
            right = self.operands[node.args[2], node.into].tile
            args = total.registers(), array.registers(), right.at(stage), *kept
            sides = shape.rows, volume(node.into), shape.columns
            code.add(
                multiply(
                    "multiply_kept" if kept else "multiply_registers", args, sides, [right.layout(contracts_rows=True)]
                )
            )
        else:
            online = node in self.peaks.values()
            before = code.define(total.named("previous_{}"), total.type, total.axes, total.at) if online else None
            with code.each(self.axes) as element:
                reductions.update(code, node.attr.kind, total.at(element), convert(array.at(element), total.type))
            if before:
                return self._rescale(node, before)
        return code.end_phase(joined([(*self.values.describe(total.var, node), ", so far")]))

    def _rescale(self, peak: Node, before: Array) -> None:
        """The online softmax."""
        code, values, now = self.code, self.values, self.sums[peak]
        collectives.combine(code, "max", now, _ROW_LANES)
        code.end_phase((*values.describe(now.var, peak), ", so far"))
        for power in (power for power, own in self.peaks.items() if own is peak):
            (difference, scale), shift = power.args[0].args, power.args[0].args[0].args[1]

            def shifted(element: Element, node: Node = shift) -> Expr:
                return pointwise(node, [now.at(element), values.at(node.args[1], {})])

            values.keep(shift, array := code.define(values.names_of(shift), now.type, now.axes, shifted))
            factor = code.declare("rescale", now.type, now.axes)
            with code.each(now.axes) as element:
                change = pointwise(difference, [before.at(element), array.at(element)])
                code.assign(
                    factor.at(element), pointwise(power, [pointwise(power.args[0], [change, values.at(scale, {})])])
                )
            for node in (node for node, own in self.tiles.online.items() if own is power):
                code.fill(self.sums[node], factor.at, Op.MUL)
        code.end_phase("Rescale the sums so far to the new maximum. ex2's factor holds log2(e) and any constant scale")
