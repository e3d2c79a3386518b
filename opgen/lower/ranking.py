"""Top-k: each element becomes a key that holds its rank and its index, and each of k rounds finds the next best key."""

from collections.abc import Callable
from typing import NamedTuple

from opgen.ir.nodes import Node, volume
from opgen.lower import expressions as cpp
from opgen.lower.expressions import Expr
from opgen.lower.frame import Array, Element, Frame
from opgen.lower.reductions import Run, Sink, across, combine
from opgen.lower.values import Values
from opgen.schedule import tuning

_SHORT_INDEX = {"bfloat16": 0xFFFF, "float16": 0x1FFF}  # the bits that are 0 in such a value's float32

Round = Callable[[], Array]  # emits one, and gives its winner


class _Key(NamedTuple):
    """No element's key is 0. The texts are formats."""

    type: str
    of_rank_and_index: str
    to_index: str


class Ranker:
    def __init__(self, frame: Frame, values: Values, run: Run, node: Node) -> None:
        self.frame, self.values, self.run, self.node = frame, values, run, node
        (self.x,), (self.slot,) = node.args, node.into
        self.kept, self.mask = node.axes - {self.slot}, frame.placement.mask(node.over)
        self.key = self._narrowest_key()

    def top_k(self) -> None:
        frame, values, node, k = self.frame, self.values, self.node, self.slot.length
        looped = frame.loops_of(frozenset(node.over))
        if not looped:
            self.run([Sink((self.x,), self.x.axes, lambda: None)])
        ids = frame.declare(values.hint(node), "int", node.axes, cpp.integer(0))
        sorts = not looped and tuning.sorts(frame.placement.registers(node.over), k)
        play = self._from_sorted_keys() if sorts else self._from_all_keys()
        with frame.rounds(k, unrolled=k <= tuning.MOST_UNROLLED_ROUNDS and not looped) as number:
            winner = play()
            with frame.each(node.axes) as element, frame.when([f"{frame.position(self.slot, element)} == {number}"]):
                frame.do(f"{ids.at(element)} = {self.key.to_index.format(winner.at(element))}")
        values.keep(node, ids)
        frame.end_phase(values.describe(ids.name, node))

    def _narrowest_key(self) -> _Key:
        load = self.values.kernel.loads.get(self.x)
        room = _SHORT_INDEX.get(load.memory.dtype, 0) if load and self.x.dtype == "float32" else 0
        if volume(self.node.over, run_time=2**31) <= room:
            return _Key("unsigned", f"short_key<{room:#x}>({{}}, {{}})", f"~{{}} & {room:#x}")
        if cpp.type_of(self.x) in ("float", "int"):
            return _Key("unsigned long long", "long_key({}, {})", "~unsigned({})")
        return _Key("WideKey", "wide_key({}, {})", "~unsigned({}.low)")

    def _key_at(self, element: Element) -> str:
        rank = f"{'ranked_integer' if self.x.dtype == 'int64' else 'ranked'}({self.values.at(self.x, element)})"
        return self.key.of_rank_and_index.format(rank, cpp.convert(self.values.flat(self.node.over, element), "int"))

    def _from_sorted_keys(self) -> Round:
        """Each thread sorts its keys and offers the first. The one whose key wins drops it."""
        frame, over, count = self.frame, self.node.over, self.frame.placement.registers(self.node.over)
        keys = frame.declare("keys", self.key.type, (*frame.order(self.kept), *over), Expr("{}", self.key.type))
        with frame.each(keys.axes) as element, frame.when(frame.within(over, element)):
            frame.do(f"{keys.at(element)} = {self._key_at(element)}")
        first = dict.fromkeys(over, "0")
        with frame.each(self.kept) as element:
            frame.do(f"sort_keys<{count}>({keys.address(element | first)})")

        def play() -> Array:
            winner = frame.declare("winner", self.key.type, self.kept)
            with frame.each(self.kept) as element:
                head, best = keys.at(element | first), winner.at(element)
                frame.do(f"{best} = {across(frame, 'max', head, self.mask) if self.mask else head}")
                frame.do(f"drop_winner<{min(count, self.slot.length)}>({keys.address(element | first)}, {best})")
            return winner

        return play

    def _from_all_keys(self) -> Round:
        """Subtracting the last winner wraps the keys below it around to the top."""
        frame, over, zero = self.frame, self.node.over, Expr("{}", self.key.type)
        winner, axes = frame.declare("winner", self.key.type, self.kept, zero), self.x.axes.union(over)

        def play() -> Array:
            gap = frame.declare("gap", self.key.type, self.kept, zero)

            def compare() -> None:
                with frame.each(axes) as element, frame.when(frame.within(over, element)):
                    own = f"{self._key_at(element)} - {winner.at(element)}"
                    frame.do(f"{gap.at(element)} = Greatest::of({gap.at(element)}, {own})")

            self.run([Sink((self.x,), axes, compare)])
            combine(frame, "max", gap, self.mask)
            with frame.each(self.kept) as element:
                frame.do(f"{winner.at(element)} = {winner.at(element)} + {gap.at(element)}")
            return winner

        return play
