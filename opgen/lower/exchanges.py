"""Moves elements between the threads of a tile: a look-up in a computed value, and a scatter within a row."""

import contextlib

from opgen.ir import build
from opgen.ir.nodes import Axes, Axis, Node, Op, volume
from opgen.lower.access import Accessor
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array
from opgen.lower.expressions import ZERO, Const, Expr, Var, address, convert, equal
from opgen.lower.statements import Declare
from opgen.lower.values import Values
from opgen.schedule.memory import Access, Memory


class Exchanger:
    def __init__(self, values: Values) -> None:
        self.values, self.code, self.positions = values, values.code, values.positions

    def _memory(self, node: Node, last: Axes = ()) -> Memory:
        axes = self.code.order(node.axes.intersection(self.code.roles.tile).difference(last))
        return Memory("", type_of(node), tuple((axis,) for axis in axes) + ((last,) if last else ()))

    def _allocate(self, names: tuple[str, ...], memory: Memory) -> Var:
        """This tile's part of a new array in shared memory."""
        code, size, tiles = self.code, volume(memory.axes), self.code.placement.tiles_per_block
        base = code.shared.allocate(tuple(f"{name}_shared" for name in names), memory.dtype, size * tiles)
        if tiles > 1:
            start = address(base, self.positions.tile_number() * size)
            base = Var(tuple(f"{name}_row" for name in names), memory.dtype, pointer=True)
            code.add(Declare(base, start, constant=True))
        if len(code.scopes) > 1:  # the loop's previous iteration may still be reading it
            code.barrier()
        return base

    def _one_replica(self, axes: frozenset[Axis]) -> list[Expr]:
        placement = self.code.placement
        return self.positions.first_replica(placement.tile_mask & ~placement.mask(axes))

    def lookup(self, node: Node) -> Array:
        code, values, source = self.code, self.values, node.args[0]
        if not code.placement.through_shared(node):
            return self._select(node)
        memory = self._memory(source)
        shared = code.find(("shared", source))
        if shared is None:
            with code.hoisted(source.axes):
                names = values.names_of(source)
                shared = Array(self._allocate(names, memory))
                writer = Accessor(values, Access.at(memory), shared.var)
                writer.store(
                    names[0], lambda e: values.at(source, e), code.find(source), self._one_replica(source.axes)
                )
                code.barrier()
                code.keep(("shared", source), shared)
        access = Access.at(memory, dict(zip(node.over, node.args[1:])))
        return Accessor(values, access, shared.var).load(values.names_of(node), type_of(node), node.bounds)

    def _select(self, node: Node) -> Array:
        """Registers cannot be indexed at run time, so each is compared in turn."""
        code, values, source, dtype = self.code, self.values, node.args[0], type_of(node)
        result = code.declare(values.names_of(node), dtype, node.axes, Const(0, dtype))
        with code.each(node.axes) as element, code.each(node.over) as register:
            indices = zip(node.over, node.args[1:])
            with code.when(equal(values.at(index, element), register.get(axis, ZERO)) for axis, index in indices):
                code.assign(result.at(element), values.at(source, {**element, **register}))
        return result

    def scatter(self, node: Node) -> Array:
        """Threads add into shared memory one after another, in a fixed order, so the sum is deterministic."""
        code, values, positions, (x, ids), dtype = self.code, self.values, self.positions, node.args, type_of(node)
        names, memory = values.names_of(node), self._memory(node, node.into)
        base = self._allocate(names, memory)
        whole = Accessor(values, Access.at(memory), base)
        nothing = Const(build.identity(node.attr, node.dtype).attr, dtype)
        whole.store("zeros" if node.attr == "sum" else "lowest", lambda _: nothing, None, self._one_replica(node.axes))
        code.barrier()
        flat = memory._replace(dims=(*memory.dims[:-1], (node.into[0]._replace(size=volume(node.into)),)))
        target = Accessor(values, Access(flat, (*Access.at(flat).indices[:-1], ids)), base)
        axes = x.axes | ids.axes
        with contextlib.ExitStack() as loops:
            conditions = self._one_replica(axes)
            for place in (code.places[axis] for axis in node.over):
                if place.threads > 1:
                    adder = loops.enter_context(code.counting(place.threads, unroll=place.threads <= 8 or None))
                    conditions.append(equal(positions.lane(place.threads, place.shift), adder))
            with code.when(conditions), code.each(axes) as element, code.when(positions.within(axes, element)):
                target.update(
                    Op.ADD if node.attr == "sum" else Op.MAXIMUM, convert(values.at(x, element), dtype), element
                )
            code.barrier()
        return whole.load(names, dtype)
