"""Top-k and sort. Each element becomes a key that holds its rank and its index.

A top-k finds the next best key in each of k rounds. A sort passes all the keys through a network.
"""

from collections.abc import Callable

from opgen.ir.nodes import Node, Op, volume
from opgen.lower import collectives
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array, Element, variable
from opgen.lower.expressions import KEY128, ZERO, Apply, Call, Const, Expr, bits, convert, equal, integer
from opgen.lower.reductions import Run, Sink
from opgen.lower.statements import For, Invoke
from opgen.lower.values import Values
from opgen.passes import tuning

_SHORT_INDEX = {"bfloat16": 0xFFFF, "float16": 0x1FFF}  # the bits that are 0 in such a value's float32
_MAKERS = {"uint32": "short_key", "uint64": "long_key", KEY128: "wide_key"}
_IN_16_BYTES = {"uint32": 4, "uint64": 2, KEY128: 1}

Round = Callable[[], Array]  # emits one, and gives its winner


class Ranker:
    """No element's key is 0."""

    def __init__(self, values: Values, run: Run, node: Node) -> None:
        self.values, self.code, self.positions, self.run, self.node = values, values.code, values.positions, run, node
        (self.x,), (self.slot,) = node.args, node.into
        self.kept, self.mask = node.axes - {self.slot}, self.code.placement.mask(node.over)
        load = values.kernel.loads.get(self.x)
        room = _SHORT_INDEX.get(load.memory.dtype, 0) if load and self.x.dtype == "float32" else 0
        self.small = bool(self.x.bounds and self.x.bounds[0] >= -(2**15) and self.x.bounds[1] < 2**15)
        room = 0xFFFF if self.small else room
        short = volume(node.over, run_time=2**31) <= room
        self.key = "uint32" if short else "uint64" if type_of(self.x) in ("float32", "int32") else KEY128
        self.index_bits = (bits(room),) if short else ()

    def top_k(self) -> None:
        code, values, node, k = self.code, self.values, self.node, self.slot.length
        looped = code.loops_of(frozenset(node.over))
        if not looped:
            self.run([Sink((self.x,), self.x.axes, lambda: None)])
        ids = code.declare(values.names_of(node), "int32", node.axes, ZERO)
        sorts = not looped and tuning.sorts(code.placement.registers(node.over), k)
        play = self._from_sorted_keys() if sorts else self._from_all_keys()
        unroll = (k <= tuning.MOST_UNROLLED_ROUNDS and not looped) or None
        rounds = For(variable("round", "int32"), ZERO, integer(k), unroll=unroll)
        with code.looping(None, rounds):
            winner = play()
            with (
                code.each(node.axes) as element,
                code.when([equal(self.positions.position(self.slot, element), rounds.var)]),
            ):
                code.assign(ids.at(element), Call("key_index", (winner.at(element),), "int32", self.index_bits))
        values.keep(node, ids)
        code.end_phase(values.describe(ids.var, node))

    def sort(self) -> None:
        code, values, node, place = self.code, self.values, self.node, self.code.places[self.slot]
        keys, count, slots = self._keys(), 1 << (place.registers - 1).bit_length(), []
        if self.mask >= tuning.WARP:
            width = min(count, _IN_16_BYTES[self.key])  # as in block_sort
            slots.append(code.shared.scratch("per_thread", self.key, code.placement.block * width))
        with code.each(self.kept) as element:
            layout = (place.vector, place.registers, count, place.threads, place.shift, code.group)
            code.add(Invoke("block_sort", (keys.registers(element), *slots), layout))
        ids = code.declare(values.names_of(node), "int32", node.axes, ZERO)
        with code.each(node.axes) as element, code.when(self.positions.within(node.over, element)):
            code.assign(ids.at(element), Call("key_index", (keys.at(element),), "int32", self.index_bits))
        values.keep(node, ids)
        code.end_phase(values.describe(ids.var, node))

    def _key_at(self, element: Element) -> Expr:
        helper = "ranked_integer" if self.x.dtype == "int64" else "ranked"
        x = self.values.at(self.x, element)
        rank: Expr = Call(helper, (x * 2**16 if self.small else x,), "uint64" if self.key == KEY128 else "uint32")
        if self.node.op is Op.ARGSORT and not self.node.attr:  # the greatest key comes first
            rank = Apply(Op.NOT, (rank,), rank.type)
        index = convert(self.values.flat(self.node.over, element), "int32")
        return Call(_MAKERS[self.key], (rank, index), self.key, self.index_bits)

    def _keys(self) -> Array:
        """All of a thread's keys, with 0 past the axis's end."""
        code, over = self.code, self.node.over
        names = ("keys", *(f"{name}_keys" for name in self.values.names_of(self.x)))
        keys = code.declare(names, self.key, (*code.order(self.kept), *over), Const(0, self.key))
        with code.each(keys.axes) as element, code.when(self.positions.within(over, element)):
            code.assign(keys.at(element), self._key_at(element))
        return keys

    def _from_sorted_keys(self) -> Round:
        """Each thread sorts its keys and offers the first. The one whose key wins drops it."""
        code, keys, count = self.code, self._keys(), self.code.placement.registers(self.node.over)
        with code.each(self.kept) as element:
            code.add(Invoke("sort_keys", (keys.registers(element),), (count,)))

        def play() -> Array:
            def best(element: Element) -> Expr:
                head = keys.registers(element).first
                return collectives.across(code, "max", head, self.mask) if self.mask else head

            winner = code.define(("winner", "best_key", "top_key"), self.key, self.kept, best)
            with code.each(self.kept) as element:
                args = (keys.registers(element), winner.at(element))
                code.add(Invoke("drop_winner", args, (min(count, self.slot.length),)))
            return winner

        return play

    def _from_all_keys(self) -> Round:
        """Subtracting the last winner wraps the keys below it around to the top."""
        code, over, zero = self.code, self.node.over, Const(0, self.key)
        names = ("winner", *(f"{name}_winner" for name in self.values.names_of(self.x)))
        winner, axes = code.declare(names, self.key, self.kept, zero), self.x.axes.union(over)

        def play() -> Array:
            gap = code.declare("gap", self.key, self.kept, zero)

            def compare() -> None:
                with code.each(axes) as element, code.when(self.positions.within(over, element)):
                    own = Apply(Op.SUB, (self._key_at(element), winner.at(element)), self.key)
                    code.assign(gap.at(element), Call("greater_key", (gap.at(element), own), self.key))

            self.run([Sink((self.x,), axes, compare)])
            collectives.combine(code, "max", gap, self.mask)
            return code.fill(winner, lambda element: Apply(Op.ADD, (winner.at(element), gap.at(element)), self.key))

        return play
