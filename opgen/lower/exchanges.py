"""Moves elements between the threads of a tile: a look-up in a computed value, and a scatter within a row."""

import contextlib

from opgen.ir.nodes import Axes, Axis, Node, volume
from opgen.lower import expressions as cpp
from opgen.lower.access import Accessor
from opgen.lower.expressions import Expr
from opgen.lower.frame import Array, Frame
from opgen.lower.statements import Let, Shared
from opgen.lower.values import Values
from opgen.schedule.memory import Access, Memory

_DTYPES = {"bool": "bool", "int": "int32", "long long": "int64", "float": "float32", "double": "float64"}


class Exchanger:
    def __init__(self, frame: Frame, values: Values) -> None:
        self.frame, self.values = frame, values

    def _memory(self, node: Node, last: Axes = ()) -> Memory:
        axes = self.frame.order(node.axes.intersection(self.frame.roles.tile).difference(last))
        return Memory("", _DTYPES[cpp.type_of(node)], tuple((axis,) for axis in axes) + ((last,) if last else ()))

    def _allocate(self, hint: str, memory: Memory) -> Expr:
        """This tile's part of a new array in shared memory."""
        frame, ctype = self.frame, cpp.STORED[memory.dtype]
        size, tiles, name = volume(memory.axes), frame.placement.tiles_per_block, frame.namer(f"{hint}_shared")
        frame.add(Shared(ctype, name, size * tiles))
        if tiles > 1:
            start = cpp.plus(Expr(name, "int"), cpp.times(frame.tile_number(), cpp.integer(size)))
            name = frame.namer(f"{hint}_row")
            frame.add(Let(f"{ctype}* const", name, start.text))
        if len(frame.scopes) > 1:  # the loop's last turn may still be reading it
            frame.barrier()
        return Expr(name, f"{ctype}*")

    def _one_replica(self, axes: frozenset[Axis]) -> list[str]:
        return self.frame.first_replica(self.frame.placement.tile_mask & ~self.frame.placement.mask(axes))

    def lookup(self, node: Node) -> Array:
        frame, values, source = self.frame, self.values, node.args[0]
        if not frame.placement.through_shared(node):
            return self._select(node)
        memory = self._memory(source)
        shared = frame.find(("shared", source))
        if shared is None:
            with frame.hoisted(source.axes):
                hint = values.spelled.get(source) or values.hint(source)
                shared = Array(self._allocate(hint, memory).text, "", ())
                writer = Accessor(frame, Access.at(memory), shared.at({}), values.at)
                writer.store(hint, lambda e: values.at(source, e), frame.find(source), self._one_replica(source.axes))
                frame.barrier()
                frame.keep(("shared", source), shared)
        access = Access.at(memory, dict(zip(node.over, node.args[1:])))
        return Accessor(frame, access, shared.at({}), values.at).load(values.hint(node), cpp.type_of(node), node.bounds)

    def _select(self, node: Node) -> Array:
        """Registers cannot be indexed at run time, so each is compared in turn."""
        frame, values, source, ctype = self.frame, self.values, node.args[0], cpp.type_of(node)
        result = frame.declare(values.hint(node), ctype, node.axes, cpp.literal(0, ctype))
        with frame.each(node.axes) as element, frame.each(node.over) as register:
            matches = (
                cpp.infix(values.at(i, element), "==", Expr(register.get(a, "0"), "int"), cpp.COMPARE)
                for a, i in zip(node.over, node.args[1:])
            )
            with frame.when(match.text for match in matches):
                frame.do(f"{result.at(element)} = {values.at(source, {**element, **register})}")
        return result

    def scatter(self, node: Node) -> Array:
        """The threads that hold entries take turns to add them, so repeated ids need no atomics and add in order."""
        frame, values, (x, ids), ctype = self.frame, self.values, node.args, cpp.type_of(node)
        hint, memory = values.hint(node), self._memory(node, node.into)
        base = self._allocate(hint, memory)
        whole = Accessor(frame, Access.at(memory), base, values.at)
        whole.store("zeros", lambda _: cpp.literal(0, ctype), None, self._one_replica(node.axes))
        frame.barrier()
        kept = memory.dims[:-1]
        flat = memory._replace(dims=(*kept, (node.into[0]._replace(size=volume(node.into)),)))
        target = Accessor(frame, Access(flat, (*Access.at(flat).indices[:-1], ids)), base, values.at)
        axes = x.axes | ids.axes
        with contextlib.ExitStack() as turns:
            conditions = self._one_replica(axes)
            for place in (frame.places[axis] for axis in node.over):
                if place.threads > 1:
                    turn = turns.enter_context(frame.counting(place.threads, unrolled=place.threads <= 8))
                    conditions.append(f"{frame.lane(place.threads, place.shift)} == {turn}")
            with frame.when(conditions), frame.each(axes) as element, frame.when(frame.within(axes, element)):
                target.add(cpp.convert(values.at(x, element), ctype), element)
            frame.barrier()
        return whole.load(hint, ctype)
