"""A kernel under construction: its nested scopes and arrays, and which elements of each axis a thread holds."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opgen.emit.identifiers import LOOP_VARIABLES, Namer, comment
from opgen.ir.nodes import Axes, Axis, Node, volume
from opgen.ir.plan import Count
from opgen.lower import expressions as cpp
from opgen.lower.expressions import Expr
from opgen.lower.parameters import Parameters, readable
from opgen.lower.statements import Comment, Do, If, Let, Loop, Shared, Statement
from opgen.schedule.memory import AxisOrder
from opgen.schedule.placement import Placement

Element = Mapping[Axis, str]  # which of a thread's registers, along each axis that has several


class Array(NamedTuple):
    """A value in registers, with a dimension for each axis along which a thread holds several elements."""

    name: str
    type: str
    axes: Axes

    def at(self, element: Element) -> Expr:
        return Expr(self.name + "".join(f"[{element[axis]}]" for axis in self.axes), self.type)

    def address(self, element: Element) -> str:
        return f"&{self.at(element)}" if len(self.axes) != 1 or element[self.axes[0]] != "0" else self.name

    @property
    def start(self) -> str:
        return self.address(dict.fromkeys(self.axes, "0"))


@dataclass
class Scope:
    loop: Axis | None
    body: list[Statement]
    arrays: dict[object, Array] = field(default_factory=dict)
    phase: Comment | None = None  # heads the statements since the last phase ended


class Frame:
    """In an `unbounded` one, every element is known to lie inside its arrays, and every vector to be aligned."""

    def __init__(
        self, placement: Placement, order: AxisOrder, namer: Namer, parameters: Parameters, *, unbounded: bool = False
    ) -> None:
        self.unbounded = unbounded
        self.placement, self.roles, self.places = placement, placement.roles, placement.places
        self.order, self.namer, self.parameters = order, namer, parameters
        self.loops: Axes = (*self.roles.spread[:1], *self.roles.serial, *placement.loops)
        self.scopes = [Scope(None, [])]
        self.firsts: dict[Axis, Expr] = {}  # along each axis, the index of the thread's first element
        self.left: dict[Axis, Expr] = {}  # from there to the end of an axis of run-time size, if that is near
        self.live: list[str] = []  # the conditions under which its row exists
        self.stages = ""  # the array in shared memory, if the placement has any
        self._nested: list[list[Statement]] = []
        self._depth = 0

    # Statements

    def add(self, statement: Statement) -> None:
        scope = self.scopes[-1]
        if not self._nested and scope.phase is None:
            scope.phase = Comment()
            scope.body.append(scope.phase)
        (self._nested[-1] if self._nested else scope.body).append(statement)

    def do(self, text: str) -> None:
        self.add(Do(text))

    def let(self, hint: str, value: Expr, ctype: str | None = None) -> Expr:
        name = self.namer(hint)
        self.add(Let(f"const {ctype or value.type}", name, value.text))
        return Expr(name, ctype or value.type)

    def end_phase(self, text: str) -> None:
        scope = self.scopes[-1]
        if scope.phase and scope.loop not in self.placement.loops:  # a pass has one comment, above its loop
            scope.phase.text, scope.phase = comment(text), None

    @contextlib.contextmanager
    def inside(self, statement: If | Loop) -> Iterator[None]:
        self.add(statement)
        self._nested.append(statement.body)
        yield
        self._nested.pop()

    def when(self, conditions: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        text = " && ".join(conditions)
        return self.inside(If(text)) if text else contextlib.nullcontext()

    @contextlib.contextmanager
    def counting(self, count: int, step: int = 1, *, unrolled: bool = True) -> Iterator[str]:
        if count <= step:
            yield "0"
            return
        self._depth += 1
        with self.inside(Loop("int", LOOP_VARIABLES[self._depth - 1], "0", str(count), str(step), "UNROLL" * unrolled)):
            yield LOOP_VARIABLES[self._depth - 1]
        self._depth -= 1

    @contextlib.contextmanager
    def each(self, axes: Iterable[Axis], steps: Mapping[Axis, int] = {}) -> Iterator[dict[Axis, str]]:
        """Unrolled loops over a thread's registers."""
        with contextlib.ExitStack() as stack:
            yield {
                a: stack.enter_context(self.counting(self.places[a].registers, steps.get(a, 1)))
                for a in self.held(axes)
            }

    def barrier(self) -> None:
        """Among the threads of one tile."""
        warps = f"sync_group<{self.group}>()" if self.group else "__syncthreads()"
        self.do("__syncwarp()" if self.placement.tile_mask < 32 else warps)

    @property
    def group(self) -> int:
        """How many threads a barrier here waits for, or 0 for the whole block."""
        return self.placement.group if any(scope.loop in self.roles.spread for scope in self.scopes) else 0

    # Values

    def held(self, axes: Iterable[Axis]) -> Axes:
        """Those of the axes along which a thread holds several elements. A tuple keeps its order."""
        return tuple(a for a in (axes if isinstance(axes, tuple) else self.order(axes)) if self.places[a].registers > 1)

    def declare(self, hint: str, ctype: str, axes: Iterable[Axis], start: Expr | None = None) -> Array:
        array = Array(self.namer(hint), ctype, self.held(axes))
        zero = start is not None and start.text in ("0", "0LL", "0.0f", "0.0", "false", "{}")
        value = "" if start is None else start.text if not array.axes else "{}" if zero else ""
        self.add(Let(ctype, array.name, value, tuple(self.places[axis].registers for axis in array.axes)))
        if start is not None and not value:
            with self.each(array.axes) as element:
                self.do(f"{array.at(element)} = {start}")
        return array

    def loops_of(self, axes: frozenset[Axis]) -> set[Axis]:
        return {
            axis for axis in self.loops if axis in axes or (axis in self.roles.spread and axes & set(self.roles.spread))
        }

    @contextlib.contextmanager
    def hoisted(self, axes: frozenset[Axis]) -> Iterator[None]:
        """Adds statements before the open loops that a value of these axes does not vary along."""
        loops, scopes, firsts = self.loops_of(axes), self.scopes, (dict(self.firsts), dict(self.left))
        assert loops <= {scope.loop for scope in scopes} and not self._nested, "a value is needed outside its loops"
        loops |= set(self.roles.spread if self.placement.lean else ())
        self.scopes = scopes[: 1 + max((n for n, scope in enumerate(scopes) if scope.loop in loops), default=0)]
        yield
        self.scopes, (self.firsts, self.left) = scopes, firsts

    @contextlib.contextmanager
    def before_loop(self) -> Iterator[None]:
        innermost = self.scopes.pop()
        yield
        self.scopes.append(innermost)

    @contextlib.contextmanager
    def looping(self, axis: Axis | None, loop: Loop, outer: Loop | None = None) -> Iterator[None]:
        """The loop, or the one around it, joins its scope when it closes, after whatever was hoisted out of it."""
        self.scopes.append(Scope(axis, loop.body))
        yield
        self.scopes.pop()
        self.add(outer or loop)

    @contextlib.contextmanager
    def rounds(self, count: int, *, unrolled: bool) -> Iterator[str]:
        """A loop that no value varies along, so that all are computed before it or in its passes."""
        loop = Loop("int", self.namer("round"), "0", str(count), pragma="UNROLL" * unrolled)
        with self.looping(None, loop):
            yield loop.name

    def find(self, key: object) -> Array | None:
        return next((scope.arrays[key] for scope in reversed(self.scopes) if key in scope.arrays), None)

    def keep(self, key: Node | tuple[str, Node], array: Array) -> None:
        self.scopes[-1].arrays[key] = array

    # Positions

    def position(self, axis: Axis, element: Element, *, aligned: bool = False) -> Expr:
        """An element's index along an axis. An `aligned` one starts a vector."""
        return cpp.plus(self.firsts.get(axis, cpp.integer(0)), self.offset(axis, element, aligned=aligned))

    def offset(self, axis: Axis, element: Element, *, aligned: bool) -> Expr:
        """From the thread's first element."""
        place, register = self.places[axis], element.get(axis, "0")
        threads = place.neighbours
        stride = threads * place.vector
        if register.isdigit():
            offset = cpp.integer(int(register) // place.vector * stride + int(register) % place.vector)
        elif aligned or place.vector == 1:
            offset = cpp.times(Expr(register, "int"), cpp.integer(threads))
        elif place.steps == 1 or threads == 1:
            offset = Expr(register, "int")
        else:
            offset = Expr(f"{register} / {place.vector} * {stride} + {register} % {place.vector}", "int", cpp.SUM)
        return offset

    def _start_at(self, axis: Axis, first: Expr) -> None:
        self.firsts[axis] = first
        if not axis.static and self.overhangs(axis):
            left = cpp.infix(self.parameters.size(axis), "-", first, cpp.SUM)
            self.left[axis] = self.let(f"{first}_left", cpp.smaller(left, cpp.integer(self.places[axis].span)), "int")

    def overhangs(self, axis: Axis) -> bool:
        """Whether some threads hold elements past the axis's end."""
        place = self.places[axis]
        if axis.static:
            return axis.length % place.span != 0
        return not self.unbounded and (place.looped or place.registers > 1)

    def within(self, axes: Iterable[Axis], element: Element, aligned: Collection[Axis] = ()) -> list[str]:
        conditions = []
        for axis in filter(self.overhangs, self.order(axes)):
            starts, place, register = axis in aligned, self.places[axis], element.get(axis, "0")
            if not axis.static:
                conditions.append(f"{self.offset(axis, element, aligned=starts)} < {self.left[axis]}")
                continue
            # A vector is inside or outside as a whole, so its elements share one comparison.
            if starts or place.vector == 1 or register.isdigit():
                offset = self.offset(axis, element, aligned=starts)
            else:
                step = Expr(f"{register} / {place.vector}" if place.steps > 1 else "0", "int", cpp.PRODUCT)
                offset = cpp.times(step, cpp.integer(place.span // place.steps))
            conditions.append(f"{cpp.plus(self.firsts.get(axis, cpp.integer(0)), offset)} < {axis.size}")
        return conditions

    def clamped(self, axis: Axis, element: Element, *, aligned: bool = False) -> Expr:
        """A position that is safe to read: an idle thread reads the last element, or vector, again."""
        position = self.position(axis, element, aligned=aligned)
        if not self.overhangs(axis):
            return position
        last = cpp.integer(axis.length - (self.places[axis].vector if aligned else 1)) if axis.static else None
        return cpp.smaller(position, last or Expr(f"{self.parameters.size(axis)} - 1", "long long", cpp.SUM))

    def lane(self, threads: int, shift: int, *, bounded: bool = False) -> Expr:
        """Some of the bits of the thread's number. If `bounded`, NVRTC can tell how large the result may be."""
        if threads == 1:
            return cpp.integer(0)
        text = (
            "threadIdx.x"
            + f" / {1 << shift}" * (shift > 0)
            + f" % {threads}" * (bounded or threads << shift < self.placement.block)
        )
        return Expr(text, "int", cpp.PRODUCT)

    def first_replica(self, bits: int) -> list[str]:
        """The condition that picks one among the threads that differ in these bits, and so hold the same value."""
        if bits == self.placement.block - 1:
            return ["threadIdx.x == 0"]
        return [f"threadIdx.x % {bits + 1} == 0" if bits & (bits + 1) == 0 else f"(threadIdx.x & {bits:#x}) == 0"] * (
            bits > 0
        )

    def tile_number(self) -> Expr:
        """Which of its block's tiles a thread works on."""
        p = self.placement
        high = self.lane(p.tiles_per_block >> p.low_bits, p.low_bits + p.tile_bits)
        return cpp.plus(cpp.times(high, cpp.integer(1 << p.low_bits)), self.lane(1 << p.low_bits, 0))

    def count(self, axes: Axes, per: int = 1, most: int | None = None) -> Count:
        lanes = [(self.places[axis].lanes, 1) for axis in axes if self.places[axis].lanes > 1]
        return Count((*((axis.size, self.places[axis].span) for axis in axes), *lanes), per, most)

    def _chunks(self, axis: Axis) -> Expr:
        """How many threads one row of an axis takes."""
        size, place = self.parameters.size(axis), self.places[axis]
        if axis.static or place.span == 1:
            return cpp.integer(-(-axis.length // place.span) * place.lanes) if axis.static else size
        spans = Expr(f"({size} + {place.span - 1}) / {place.span}", "long long", cpp.PRODUCT)
        name = f"{readable(axis.name)}_{'threads' if place.lanes > 1 else 'runs'}"
        return self.let(name, cpp.times(spans, cpp.integer(place.lanes)))

    def measure(self, axes: Axes) -> tuple[dict[Axis, Expr], Expr]:
        """Row axes in the order in which they are counted, each with its number of threads; and the product."""
        chunks = {axis: self._chunks(axis) for axis in sorted(axes, key=lambda axis: axis == self.placement.wide)}
        total = cpp.integer(1)
        for count in sorted(chunks.values(), key=lambda count: count.type == "int"):
            total = cpp.times(total, count)
        return chunks, total

    def unflatten(self, index: Expr, chunks: Mapping[Axis, Expr]) -> None:
        chunks = {axis: count for axis, count in chunks.items() if count.text != "1"}
        if len(chunks) > 1 and index.level < cpp.ATOM:
            index = self.let("flat", index)
        for place, (axis, count) in reversed(list(enumerate(chunks.items()))):
            own = cpp.infix(index, "%", count, cpp.PRODUCT) if place else index
            name, ctype, held = readable(axis.name), "int" if axis.static else "long long", self.places[axis]
            first = cpp.times(own, cpp.integer(held.vector))
            if held.lanes > 1 and held.steps > 1:
                own = self.let(f"{name}_thread", own, "unsigned" if axis.static else ctype)
                text = f"{own} / {held.lanes} * {held.span} + {own} % {held.lanes}"
                first = Expr(text + f" * {held.vector}" * (held.vector > 1), ctype)
            self._start_at(axis, self.let(name, first, ctype))
            index = cpp.infix(index, "/", count, cpp.PRODUCT)

    def begin(self, block: Expr, *, communicates: bool) -> None:
        """Finds the thread's row and its first element along each axis of the tile."""
        p, roles = self.placement, self.roles
        within = self.tile_number()
        if p.stage:
            self.stages = self.namer("stages")
            self.scopes[0].body.append(Shared("Stage<{}, {}>".format(*p.stage), self.stages, p.block // p.stage.lanes))
        if roles.parts:
            parts = self.parameters.size(roles.parts)
            self.firsts[roles.parts] = self.let("part", Expr(f"{block} % {parts}" if roles.rows else block.text, "int"))
            block, within = Expr(f"{block} / {parts}", "long long", cpp.PRODUCT), self.lane(p.rows_per_block, 0)
        chunks, total = self.measure(roles.rows)
        if roles.rows or (not roles.parts and p.rows_per_block > 1):
            item = (
                cpp.plus(cpp.times(block, Expr(f"{p.rows_per_block}LL", "long long")), within)
                if p.rows_per_block > 1
                else block
            )
            exact = p.rows_per_block == 1 or (total.text.isdigit() and int(total.text) % p.rows_per_block == 0)
            plain = len(chunks) == 1 and self.places[roles.rows[0]].span == 1 and (exact or not communicates)
            item = self.let(readable(roles.rows[0].name) if plain else "item", item, "long long")
            if not exact and not communicates:
                self.add(If(f"{item} >= {total}", [Do("return")]))
            elif not exact:  # a thread past the end still joins in every shuffle
                self.live.append(self.let("live", Expr(f"{item} < {total}", "bool")).text)
                item = Expr(f"{self.live[0]} ? {item} : {self._place_in_run(roles.rows)}", "long long", cpp.CHOICE)
            if plain:
                self.firsts[roles.rows[0]] = item
            else:
                self.unflatten(item, chunks)
        for axis in roles.tile:
            if self.places[axis].threads > 1 and not self.places[axis].looped:
                self.firsts[axis] = self.let(readable(axis.name), cpp.plus(*self._own_start(axis)))
        self.end_phase(
            "This thread's row, and its first element along each axis" if p.tile_bits else "This thread's place"
        )

    def _own_start(self, axis: Axis) -> tuple[Expr, Expr]:
        """Of the thread's warp, if the steps of each warp lie together, and from there of the thread."""
        place = self.places[axis]
        together = place.neighbours if place.steps > 1 else place.threads
        warp = self.lane(place.threads // together, int(math.log2(together)))
        bounded = axis.static and not place.looped and self.overhangs(axis)  # so only the last step keeps its tests
        within = cpp.times(self.lane(together, place.shift, bounded=bounded), cpp.integer(place.vector))
        return cpp.times(warp, cpp.integer(together * place.registers)), within

    def _place_in_run(self, axes: Axes) -> Expr:
        """Threads with no row of their own repeat one, and still lie side by side in it."""
        return self.lane(math.prod(self.places[axis].lanes for axis in axes), 0)

    @contextlib.contextmanager
    def passing(self, axis: Axis) -> Iterator[None]:
        """A loop over a looped axis, or over the block's share of the spread rows."""
        if axis in self.roles.spread:
            with self._spreading():
                yield
            return
        if not any(scope.loop in self.placement.loops for scope in self.scopes):
            self.do("next_pass()")
        ctype = "int" if volume([axis], run_time=2**31) <= 2**30 else "long long"
        name, size = readable(axis.name), self.parameters.size(axis)
        span, start = (
            self.places[axis].span,
            Expr(self.namer(f"{name}_{'done' if self.roles.backwards else 'start'}"), ctype),
        )
        begin, own = self._own_start(axis)
        # A warp stops where its own part of the row ends, unless the loop may have a barrier for another axis.
        if self.roles.backwards or self.places[axis].mask != self.placement.tile_mask:
            begin, own = cpp.integer(0), cpp.plus(begin, own)
        with self.looping(axis, Loop(ctype, start.text, begin.text, size.text, str(span))):
            if self.roles.backwards:
                start = self.let(f"{name}_start", Expr(f"({size} - 1) / {span} * {span} - {start}", ctype))
            self._start_at(axis, start if own.text == "0" else self.let(name, cpp.plus(start, own)))
            yield

    @contextlib.contextmanager
    def _spreading(self) -> Iterator[None]:
        p, parts = self.placement, self.roles.parts
        assert parts
        share = p.tiles_per_block // p.rows_per_block
        within = self.tile_number() if p.rows_per_block == 1 else self.lane(share, int(math.log2(p.block // share)))
        chunks, total = self.measure(self.roles.spread)
        masked = share > 1 and not p.group  # a thread with no row left goes on, for the others' shuffles and barriers
        plain = len(chunks) == 1 and self.places[self.roles.spread[0]].span == 1 and not masked
        first = Expr(self.namer(readable(self.roles.spread[0].name) if plain else "first"), "long long")
        own = within if p.group else cpp.integer(0)
        start, step = (
            cpp.times(x, cpp.integer(share * p.turns)) for x in (self.firsts[parts], self.parameters.size(parts))
        )
        loop = outer = Loop("long long", first.text, cpp.plus(start, own).text, total.text, step.text)
        if p.turns > 1:  # which part a row joins then depends on its index alone, and not on the padding after it
            run = Expr(self.namer("run"), "long long")
            stop = cpp.smaller(cpp.plus(run, cpp.integer(share * p.turns)), total)
            loop = Loop("long long", first.text, cpp.plus(run, own).text, stop.text, str(share))
            outer = Loop("long long", run.text, start.text, total.text, step.text, body=[loop])
        with self.looping(self.roles.spread[0], loop, outer):
            index, live = first, list(self.live)
            if masked:
                index = self.let("turn", cpp.plus(first, within))
                self.live.append(self.let("present", Expr(f"{index} < {total}", "bool")).text)
                again = cpp.plus(first, self._place_in_run(self.roles.spread))
                index = Expr(f"{self.live[-1]} ? {index} : {again}", "long long", cpp.CHOICE)
            if plain:
                self.firsts[self.roles.spread[0]] = first
            else:
                self.unflatten(index, chunks)
            yield
            self.live = live
