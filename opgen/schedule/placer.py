"""Chooses a kernel's placement: its threads, vectors and loops, within the budgets of registers and shared memory."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from opgen.ir import dtypes
from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, Scan, volume
from opgen.passes import tuning
from opgen.passes.order import AxisOrder
from opgen.schedule.kernel import Kernel
from opgen.schedule.memory import Access
from opgen.schedule.placement import Place, Placement, Stage, grid_order
from opgen.schedule.roles import Roles, assign
from opgen.schedule.sides import find_sides

_MOST_BITS = tuning.LARGEST_BLOCK.bit_length() - 1


def _log2(count: int) -> int:
    """Rounded up."""
    return max(count - 1, 0).bit_length()


def place(kernel: Kernel, order: AxisOrder, *, alone: bool = False, whole_blocks: bool = False) -> Placement | None:
    """The placement with the fewest loops that fits the budgets. A kernel that is `alone` cannot be split further.

    With `whole_blocks`, all the threads of a block share a sequence's scan.
    """
    roles = assign(kernel, order, alone=alone)
    if roles is None:
        return None
    placer = _Placer(kernel, roles, order, whole_blocks)
    looped = {axis for axis in roles.tile if not axis.static}.union(*(node.over for node in kernel.prefixes))
    looped |= {axis for axis in roles.loopable if kernel.stepped and volume([axis]) > 2 * tuning.WARP}
    looped |= roles.loopable if placer.sides else set()
    while True:
        loops = placer.loop_order(looped)
        if loops is None:
            return None
        tried = []
        for placement in placer.options(loops):
            tried.append(placement)
            if placer.fits(placement):
                alone_in_block = dataclasses.replace(placement, block=max(1 << placement.tile_bits, tuning.WARP))
                placement = alone_in_block if not placement.low_bits and placer.cached(alone_in_block) else placement
                return dataclasses.replace(
                    placement, pressure=placer.pressure(placement), cached=placer.cached(placement)
                )
        if placement.resident and roles.spread and not loops and placer.fits(lean := placer.leaner(placement)):
            return lean
        candidates = order(roles.loopable - looped)
        if not candidates or kernel.scans or kernel.prefixes:
            possible = (each for each in tried if placer.shared_bytes(each) <= tuning.SHARED_BYTES)
            least = min(possible, key=placer.widest, default=None) if alone and not kernel.scans else None
            return least if least and placer.widest(least) <= tuning.MOST_ELEMENTS_ALONE else None
        looped.add(max(candidates, key=lambda axis: axis.length))


class _Placer:
    def __init__(self, kernel: Kernel, roles: Roles, order: AxisOrder, whole_blocks: bool) -> None:
        self.kernel, self.roles, self.order, self.whole_blocks = kernel, roles, order, whole_blocks
        self.tile = frozenset(roles.tile)
        self.meetings = kernel.meetings()
        self.accesses = kernel.accesses()
        self.words = 2 if any(node.dtype == "float64" and node.axes for node in kernel.nodes) else 1
        self.carried = {axis for loop in kernel.scans for hole in Scan.of(loop).holes for axis in hole.axes}
        self._staged = [n for n in kernel.exchanges if n.op is Op.SCATTER or not roles.unthreaded.issuperset(n.over)]
        inner = next(filter(None, map(self._innermost, self.accesses)), None)
        self.wide = inner[0] if inner and inner[0] in roles.rows + roles.spread else None
        only_summed = kernel.heavy and set(kernel.heavy[0].over) == {*roles.tile, *roles.spread}
        self.sides = find_sides(kernel, kernel.heavy, roles.rows) if only_summed else None
        self.wide = self.sides[0] if self.sides else self.wide
        self.wide_vector, self.most_steps = 1, tuning.MOST_ELEMENTS
        # Whether several sequences can share a warp: they have one length, and only shuffles pass values
        self.in_step = not (kernel.exchanges or any(Scan.of(loop).lengths.axes for loop in kernel.scans))
        self.time = kernel.prefixes[0].over[0] if kernel.prefixes else None
        self.outer = self._has_outer_carry()
        self.crosswise = self._crosswise()
        self.paired = self.sides[1] if self.sides else self._paired()
        self.paired_rows = (
            (tuning.CARRIED_ROWS if self.outer or kernel.stepped or self.wide else tuning.PAIRED_ROWS)
            if self.paired
            else 1
        )
        if self.sides:
            each = sum(node.axes.issuperset(self.sides) for node in kernel.nodes)
            self.paired_rows = tuning.product_rows(each * len(kernel.heavy) * self.words)
        self._most_threads = max(volume((meeting & self.tile) - roles.unthreaded) for meeting in self.meetings)

    def _dominant(self) -> list[Access]:
        """The arrays that all rows share and of which each reads far more than of its own, such as centres."""
        own = [volume(a.axes & self.tile) for a in self.accesses if not a.axes.isdisjoint(self.roles.rows)]
        least = max(tuning.SHORTEST_PAIRED, *(4 * count for count in own), 0)
        return [a for a in self.accesses if own and not self.kernel.scans and volume(a.axes & self.tile) > least]

    def _crosswise(self) -> Axis | None:
        """Another row axis that is contiguous in a large array of an elementwise kernel, as in a transpose.

        A thread then takes a square of elements, and reaches each array in vectors along that array's own last axis.
        """
        if self.kernel.heavy or self.kernel.lookups or self.tile or self.wide is None:
            return None
        large = (a for a in self.accesses if self.wide in a.axes and 4 * a.bytes >= self.accesses[0].bytes)
        inner = (found[0] for a in large if (found := a.along(len(a.indices) - 1)))
        return next((axis for axis in inner if axis != self.wide and self._vector(axis) > 1), None)

    def _has_outer_carry(self) -> bool:
        """Whether a scan's carry is a matrix that only vectors update, so that a square of it shares their loads."""
        carried = self.carried.difference(self.roles.serial)
        if not self.kernel.scans:
            return False
        timed = [a.axes for a in self.kernel.loads.values() if not a.axes.isdisjoint(self.roles.serial)]
        matrix = bool(timed) and not any(carried <= axes for axes in timed)
        return matrix and volume(carried, run_time=1) >= tuning.SMALLEST_SQUARED_CARRY

    def _paired(self) -> Axis | None:
        """A row axis whose rows are each paired with every element of a long array that they all share.

        A thread then takes several rows, and uses what it loads of that array for all of them.
        """
        kernel, rows = self.kernel, [axis for axis in self.roles.rows if axis.kind is Kind.PLAIN]
        if self.outer and not self._staged:
            along = self.tile.difference(self.roles.unthreaded) or {self.wide}
            with_it = [a.axes for a in kernel.loads.values() if a.axes & along and a.axes & set(self.roles.serial)]
            lacking = (axis for axis in reversed(rows) if not any(axis in axes for axes in with_it))
            (loop,) = kernel.scans
            return next((axis for axis in lacking if axis not in Scan.of(loop).lengths.axes), None)
        if self.wide and not (kernel.heavy or self.tile or self._staged or self.crosswise):
            return self._sharing_columns(self.wide, [axis for axis in reversed(rows) if volume([axis]) > 1])
        if self.wide and not kernel.heavy and not self._staged and not self.crosswise:  # a few weights for each column
            weights = [a.axes for a in kernel.loads.values() if self.wide in a.axes and a.axes & self.tile]
            stored = frozenset().union(*(store.memory.axes for store in kernel.stores))
            shared = (axis for axis in reversed(rows) if not axis.static and not any(axis in axes for axes in weights))
            return next(shared, None) if weights and stored.isdisjoint(self.tile) else None
        if self.wide or self.roles.spread or self._staged or any(node.op is not Op.REDUCE for node in kernel.heavy):
            return None
        if kernel.stepped:
            along = {axis for axis in self.roles.loopable if volume([axis]) > 2 * tuning.WARP}
            with_it = [a.axes for a in kernel.loads.values() if a.axes & along and a.axes.issuperset(kernel.stepped)]
            return next(
                (axis for axis in reversed(rows) if with_it and not any(axis in axes for axes in with_it)), None
            )
        long = {axis for node in kernel.heavy for axis in node.over if volume([axis]) >= tuning.SHORTEST_PAIRED}
        read = self._dominant() or [access for access in self.accesses if access.axes & long]
        touched = frozenset().union(*(access.axes for access in read))
        shared = (axis for axis in reversed(rows) if axis not in touched and volume([axis]) >= tuning.ENOUGH_ROWS)
        return next(shared, None) if touched else None

    def _sharing_columns(self, wide: Axis, rows: list[Axis]) -> Axis | None:
        """For elementwise work: the first of `rows` along which each column's statistics would be read again."""
        largest = self.accesses[0]
        if volume([wide]) < tuning.SHORT_AXIS and any(
            len(dim) > 1 for dim in largest.memory.dims[-1:]
        ):  # a narrow group of channels
            small = {axis for access in self.accesses if access.axes < largest.axes for axis in access.axes}
            return next((axis for axis in rows if small and axis not in small), None)
        if wide.static and self._vector(wide) == 1:
            return None
        uncached = (a for a in self.accesses if wide in a.axes and (a.bytes > tuning.CACHED_BYTES or not wide.static))
        sizes = [(access.axes, dtypes.itemsize(access.memory.dtype)) for access in uncached]
        return next((axis for axis in rows if sum(-n if axis in axes else n for axes, n in sizes) > 0), None)

    def cached(self, placement: Placement) -> tuple[Node, ...]:
        """The loads of a looped row that more than one pass needs, as far as shared memory goes."""
        kernel, loops = self.kernel, set(placement.loops)
        if (
            not loops
            or placement.tiles_per_block > 1
            or placement.tile_mask < tuning.WARP
            or kernel.prefixes
            or not all(axis.static for axis in self.tile)
        ):
            return ()
        # A later pass may read a neighbour's elements, which is safe once a reduction's barrier has come between.
        if not all(placement.mask(node.over) >= tuning.WARP for node in kernel.heavy if loops & set(node.over)):
            return ()
        room, chosen = tuning.OPT_IN_SHARED_BYTES - self.shared_bytes(placement), []
        for node, passes in kernel.passes_over(loops).items():
            size = volume(node.axes & self.tile) * dtypes.itemsize(kernel.loads[node].memory.dtype)
            own = (
                node.axes.issuperset(self.roles.rows + self.roles.spread)
                and placement.mask(node.axes) == placement.tile_mask
            )
            if (
                passes > 1
                and own
                and placement.registers(node.axes - self.tile) == 1
                and size <= room
                and dtypes.is_float(node.dtype)
            ):
                chosen.append(node)
                room -= size
        return tuple(chosen)

    def options(self, loops: Axes) -> Iterator[Placement]:
        """The table's choice, then ones that leave each thread less to hold."""
        self.wide_vector = self._wide_vector(self.wide) if self.wide else 1
        bits = self.first_guess(set(loops))
        while True:
            placement = self.lay_out(loops, bits)
            yield placement
            if self.roles.spread and placement.block == tuning.LARGEST_BLOCK > 1 << placement.low_bits + bits:
                yield dataclasses.replace(placement, block=placement.block // 2)  # each has twice the registers
            if placement.low_bits + bits < _MOST_BITS and 1 << bits < self._most_threads:
                bits += 1
            elif self.wide and placement.places[self.wide].steps > 1:
                self.most_steps = placement.places[self.wide].steps // 2
            elif self.wide_vector > 1:
                self.wide_vector //= 2
            else:
                return

    def leaner(self, placement: Placement) -> Placement:
        """Frees registers that a loop over rows would hold, which costs less than reading the rows again."""
        placement = dataclasses.replace(placement, lean=True)
        room = (tuning.OPT_IN_SHARED_BYTES - self.shared_bytes(placement)) // (4 * placement.block)
        excess = self.pressure(placement) - tuning.LEAN_REGISTERS
        words, parked = min(max(excess, tuning.FEWEST_PARKED) if excess > 0 else 0, room), {}
        for node in self.kernel.heavy:
            if node.op is Op.PARTIAL and node.dtype == "float32":
                count = min(words, placement.registers(node.axes)) // 4 * 4
                if count > 0:
                    parked[node], words = count, words - count
        return dataclasses.replace(placement, parked=parked)

    def _innermost(self, access: Access) -> tuple[Axis, int] | None:
        """The axis along which neighbouring threads should lie, and how many bytes one step along it moves."""
        size = dtypes.itemsize(access.memory.dtype)
        for place in reversed(range(len(access.indices))):
            along = access.along(place)
            if along and along[0] not in self.roles.unthreaded:
                return along[0], size
            if not along and access.indices[place].axes:
                moving = self.order(access.indices[place].axes & (self.tile | access.axes) - set(self.roles.serial))
                return (moving[-1], 16) if len(moving) == 1 else None
            size *= volume([access.memory.axes[place]])
        return None

    def _vector(self, axis: Axis) -> int:
        """16 bytes of whatever moves the most along `axis`, or as much of that as divides its size."""
        moved: Counter[int] = Counter()
        for access in self.accesses:
            if (inner := self._innermost(access)) and inner[0] == axis and self.roles.parts not in access.axes:
                moved[inner[1]] += min(access.bytes, Access.at(access.memory).bytes)
        size = max(sorted(moved), key=moved.__getitem__, default=16)
        if any(node.op is Op.SEGMENT_SUM for node in self.kernel.heavy):  # its pieces are far fewer than its entries
            size = min(moved, default=16)
        vector = 1 << _log2(min(max(16 // size, 1), tuning.WIDEST_VECTOR))
        return math.gcd(vector, axis.length) if axis.static else vector

    def _wide_vector(self, axis: Axis) -> int:
        uneven = [node.args[1].axes for node in self.kernel.heavy if node.op is Op.SEGMENT_SUM]
        # Where the rows themselves are all that is contiguous, one to a thread keeps more threads busy.
        if not axis.static and sum(axis in access.axes for access in self.accesses) > tuning.MOST_RAGGED:
            return 1
        if self.sides:
            return math.gcd(volume([axis]), tuning.CARRIED_ROWS)
        if self.kernel.stepped:
            return min(self._vector(axis), tuning.CARRIED_ROWS)
        if self.kernel.scans or self.time or self.kernel.sorts or self._staged or any(axis in axes for axes in uneven):
            return 1
        return self._vector(axis)

    def loop_order(self, looped: set[Axis]) -> Axes | None:
        """An order in which no reduction is repeated by a loop that its result does not vary along."""
        if looped and (self.roles.serial or not looped <= self.roles.loopable):
            return None
        if any(looped != set(node.over) for node in self.kernel.prefixes):
            return None
        inside = [(node.axes & looped, node) for node in self.kernel.heavy if node.op is not Op.PREFIX]
        loops = tuple(sorted(self.order(looped), key=lambda axis: -sum(axis in kept for kept, _ in inside)))
        busy = self.roles.spread or not all(axis.static for axis in self.roles.rows)
        for kept, node in inside:
            if kept and (kept != set(loops[: len(kept)]) or node.op is Op.PARTIAL or not busy):
                return None
        return loops

    def _wide_place(self, axis: Axis, *, threaded: bool) -> Place:
        """Where no thread waits for another, each takes several vectors, which share the work of finding its row."""
        vector, roles = self.wide_vector, self.roles
        others = set(roles.spread if axis in roles.spread else roles.rows) - {axis}
        if vector == 1 and not axis.static:
            moved = (
                access for access in self.kernel.loads.values() if access.indices and axis in access.indices[-1].axes
            )
            shifted = self._vector(axis) == 1 and any(not access.along(len(access.indices) - 1) for access in moved)
            shifted = shifted and all(node.op is Op.PARTIAL for node in self.kernel.heavy)
            steps = min(tuning.SINGLE_STEPS, self.most_steps)
            return Place(steps=steps, lanes=tuning.WARP) if shifted and others and not threaded else Place()
        each = sum(axis in node.axes for node in self.kernel.nodes)
        if threaded or self.crosswise or self.kernel.heavy or self.paired or each > tuning.LONGEST_STEPPED:
            return Place(vector, lanes=1 if axis.static else tuning.neighbours(threaded or bool(others)))
        beside = max(volume(meeting & self.tile) for meeting in self.meetings) * self.words
        vectors = axis.length // vector if axis.static else None
        lanes, steps = tuning.elementwise(vectors, vector * beside, bool(others), self.kernel.is_repeated())
        steps = min(steps, self.most_steps)
        return Place(vector, steps=steps, lanes=lanes if steps > 1 or not axis.static else 1)

    def _low_bits(self, tile_bits: int) -> int:
        if self.wide is None or not (tile_bits or self.roles.spread) or self.kernel.scans:
            return 0
        if self.wide in self.roles.spread and not tile_bits:
            return 0
        chunks = volume(self._contiguous_rows() if tile_bits else self.roles.rows) // self.wide_vector
        bits = min(_log2(chunks), _log2(tuning.neighbours(self.wide_vector > 1 and tile_bits > 0)))
        if self.time:  # a sector's worth, which leaves the most threads to time
            bits = min(bits, _log2(32 // dtypes.itemsize(self.accesses[0].memory.dtype)))
        bits = min(bits, max(_MOST_BITS - _log2(self._sorting_threads()), 0))
        staged = 8 * sum(volume((node.axes | node.args[0].axes) & self.tile) for node in self._staged)
        return min(bits, max((tuning.SHARED_BYTES // staged).bit_length() - 1, 0)) if staged else bits

    def _contiguous_rows(self) -> list[Axis]:
        """The wide axis, with the row axes that lie just outside it both in the largest array and in the grid."""
        assert self.wide
        found, access = [self.wide], self.accesses[0]
        stored = [along and along[0] for along in map(access.along, reversed(range(len(access.indices))))]
        others = (axis for axis in reversed(grid_order(self.roles.rows, self.wide)) if axis != self.wide)
        for axis, neighbour in zip(others, stored[1:] if stored[:1] == found else ()):
            if axis != neighbour:
                break
            found.append(axis)
        return found

    def _sorting_threads(self) -> int:
        return max((-(-volume(node.axes & self.tile) // tuning.SORTED_KEYS) for node in self.kernel.sorts), default=1)

    def first_guess(self, looped: set[Axis]) -> int:
        elements = max(volume((meeting & self.tile) - looped) for meeting in self.meetings) * self.words
        if self.kernel.scans:
            carried = volume((self.carried & self.tile) - self.roles.unthreaded)
            threads = tuning.scan_threads(elements, carried, self.in_step and elements == carried * self.words)
            threads = -(-carried // tuning.WIDEST_VECTOR) if self.outer else threads
        elif self.time:
            timed = [*self.kernel.prefixes * 2, *(a for a in self.kernel.loads.values() if self.time in a.axes)]
            threads = (
                tuning.sequence_threads(len(timed) + bool(self.kernel.guards))
                if self.whole_blocks
                else 1
                if self.wide
                else tuning.WARP
            )
        elif self.kernel.stepped:  # each thread's share of the sums across threads is then small
            threads = (
                tuning.WARP if looped else -(-elements * self.wide_vector // (tuning.CARRIED_ROWS * tuning.BLOCK_STEPS))
            )
        elif self.sides:
            threads = tuning.product_threads(volume(self.tile, run_time=2**31))
        elif looped:
            threads = tuning.looped_threads(all(axis.static for axis in looped), self.wide is not None)
        else:
            rounds = any(node.op is Op.TOP_K and node.into[0].length > 2 for node in self.kernel.heavy)
            threads = max(tuning.row_threads(elements * self.wide_vector, rounds), self._sorting_threads())
            few = self.wide_vector > 1 and not (rounds or self.kernel.sorts or self.roles.spread)
            threads = 1 if few and elements * self.wide_vector <= tuning.MOST_ELEMENTS else threads
        bits = min(_log2(threads), _log2(self._most_threads))
        return min(bits, (_log2(threads) if self.whole_blocks else _MOST_BITS) - self._low_bits(bits))

    def _visits(self) -> list[tuple[Axis, int]]:
        """The tile's axes in the order in which they choose bits, each with the elements of the value that asks."""
        visits = [(axis, 0) for axis in reversed(self.order(self.carried))]
        for access in (*self._dominant(), *self.accesses):
            inward = [axis for index in access.indices for axis in self.order(index.axes)]
            visits += [(axis, volume(access.axes & self.tile)) for axis in reversed(inward)]
        for meeting in sorted(self.meetings, key=lambda meeting: -volume(meeting & self.tile)):
            visits += [(axis, volume(meeting & self.tile)) for axis in reversed(self.order(meeting))]
        first: dict[Axis, int] = {}
        return [(a, first.setdefault(a, n)) for a, n in visits if a in self.tile and a not in first]

    def lay_out(self, loops: Axes, tile_bits: int) -> Placement:
        roles, low = self.roles, self._low_bits(tile_bits)
        tile_bits = min(tile_bits, _MOST_BITS - low)
        places = {axis: Place() for meeting in self.meetings for axis in meeting}
        places |= {axis: Place() for axis in (*roles.serial, *roles.spread)}
        if self.wide:
            places[self.wide] = self._wide_place(self.wide, threaded=tile_bits > 0)
        if self.crosswise:
            places[self.crosswise] = Place(min(self._vector(self.crosswise), tuning.LARGEST_SQUARE // self.wide_vector))
        if self.paired:
            length = volume([self.paired])  # of a long axis, the last thread's idle rows are a small share
            plain = not self.kernel.heavy and length >= tuning.SHORT_AXIS
            places[self.paired] = Place(self.paired_rows if plain else math.gcd(length, self.paired_rows))
        visits = self._visits()
        # A loop can do without threads, so it chooses last, unless it runs along memory.
        for axis, elements in visits[:1] + sorted(visits[1:], key=lambda visit: visit[0] in loops):
            taken = 0
            for other in {other for meeting in self.meetings if axis in meeting for other in meeting}:
                taken |= places[other].mask
            free = [bit for bit in range(low, low + tile_bits) if not taken >> bit & 1 and axis not in roles.unthreaded]
            if axis == self.time and not self.whole_blocks:  # shuffles alone carry it along
                free = [bit for bit in free if 1 << bit < tuning.WARP and not self.wide]
            free = [bit for count, bit in enumerate(free) if bit == free[0] + count]
            places[axis] = self._place(axis, free, elements >> tile_bits, axis in loops, innermost=axis in loops[-1:])
        shares = tile_bits or any(node.op is Op.SCATTER for node in self.kernel.exchanges)
        partials = [volume(node.axes & self.tile) for node in self.kernel.heavy if node.op is Op.PARTIAL]
        block, most_parts = tuning.geometry(low + tile_bits, partials, bool(roles.rows))
        if (
            self.kernel.scans and shares and not (self.in_step and 1 << tile_bits < tuning.WARP)
        ):  # a block to a sequence, so that every thread takes the same steps
            tile_bits = max(tile_bits, 5)
            block = 1 << tile_bits
        placement = Placement(roles, places, loops, self.wide, low, tile_bits, block, most_parts, self._stage(places))
        while self.shared_bytes(placement) > tuning.SHARED_BYTES and placement.block > max(32, 1 << low + tile_bits):
            placement = dataclasses.replace(placement, block=placement.block // 2)
        return placement

    def _stage(self, places: Mapping[Axis, Place]) -> Stage | None:
        stages = []
        for access in self.accesses:
            memory = access.memory
            along = access.along(len(memory.axes) - 1) if memory.axes and not memory.axes[-1].static else None
            if along and (place := places[along[0]]).vector > 1:
                stages.append(Stage(place.neighbours, place.vector * dtypes.itemsize(memory.dtype)))
        return Stage(max(s.lanes for s in stages), max(s.bytes for s in stages)) if stages else None

    def _place(self, axis: Axis, free: list[int], share: int, looped: bool, *, innermost: bool) -> Place:
        if axis == self.time and (self.wide or free[:1] != [0]):  # each thread takes neighbouring steps
            return Place(tuning.STEPS_AHEAD, 1 << len(free), free[0] if free else 0, looped=True)
        if axis in self.carried:  # the highest bits: what a step contracts then gets lanes, and needs only shuffles
            free = free[max(len(free) - _log2(axis.length), 0) :]
            vector = 1 if free and not self.outer else math.gcd(axis.length, 4)
        elif self.kernel.scans:
            vector = math.gcd(axis.length, 4, 1 << max(_log2(axis.length) - len(free), 0))
        else:
            within_share = 1 << max(share.bit_length() - 1, 0)  # a longer vector would leave threads idle
            vector = self._vector(axis) if looped or not free else min(self._vector(axis), within_share)
        if self.sides:
            vector = min(vector, tuning.CARRIED_ROWS)
        if looped and self.kernel.stepped:  # the steps and the rows fill its registers already
            vector = 1
        if axis in self.roles.unthreaded:
            vector = math.gcd(axis.length, tuning.WIDEST_VECTOR)
        if not axis.static and not (free[:1] == [0] and 1 << len(free) >= tuning.WARP):  # as a stage needs
            vector = 1
        chunks = -(-volume([axis], run_time=2**31) // vector)
        threads = 1 << min(len(free), _log2(chunks))
        steps = -(-chunks // threads)
        if looped:
            beside = (
                max(volume(m & self.tile - {axis}, run_time=1) for m in self.meetings if axis in m) * self.wide_vector
            )
            beside *= self.paired_rows
            elements = tuning.looped_elements(axis.static, self.wide is not None)
            steps = min(steps, max(elements // vector // beside, 1) if innermost else 1)
        shift = free[0] if threads > 1 else 0
        return Place(
            vector, threads, shift, steps, looped, in_warps=(vector > 1 and not axis.static) or axis == self.time
        )

    def widest(self, placement: Placement) -> int:
        return max(map(placement.registers, self.meetings))

    def shared_bytes(self, placement: Placement) -> int:
        staged = [node for node in self.kernel.exchanges if placement.through_shared(node)]
        sources = {node.args[0] for node in staged if node.op is Op.LOOKUP}
        buffers = [*sources, *(node for node in staged if node.op is Op.SCATTER)]
        per_tile = sum(volume(x.axes & self.tile) * dtypes.itemsize(x.dtype) + 16 for x in buffers)
        stage = placement.stage.bytes if placement.stage else 0
        return per_tile * placement.tiles_per_block + stage * placement.block

    def pressure(self, placement: Placement) -> int:
        """The most registers that arrays hold while a row's threads communicate or, unless lean, loads arrive."""
        kernel, roles = self.kernel, self.roles
        repeated = frozenset(roles.spread + roles.serial)
        last = {operand: number for number, node in enumerate(kernel.nodes) for operand in kernel.operands(node)}
        last |= {store.value: len(kernel.nodes) for store in kernel.stores}
        # What a loop over rows or steps accumulates, or reads but does not change, is held throughout.
        held = {
            arg
            for node in kernel.nodes
            if node.axes & repeated
            for arg in kernel.operands(node)
            if not arg.axes & repeated and not placement.lean
        }
        held |= {node for node in kernel.heavy if node.op is Op.PARTIAL}

        def weight(node: Node) -> int:
            if not node.axes.isdisjoint(placement.loops):  # read or computed again in each pass
                return 0
            count = 0 if node.op in (Op.SCAN, Op.IOTA) and node not in kernel.loads else placement.registers(node.axes)
            return count * (2 if node.dtype == "float64" else 1) if count > 1 and node.dtype != "bool" else 0

        live = most = sum(map(weight, held)) - sum(placement.parked.values())
        heavy = set(kernel.heavy)
        for number, node in enumerate(kernel.nodes):
            live -= sum(weight(arg) for arg in set(kernel.operands(node)) if last[arg] == number and arg not in held)
            live += 0 if node in held else weight(node)
            streams = placement.lean and (node in kernel.loads or node.op is Op.PARTIAL)
            most = max(most, live) if (node in heavy or node in kernel.loads) and not streams else most
        return most

    def fits(self, placement: Placement) -> bool:
        if self.shared_bytes(placement) > tuning.SHARED_BYTES:
            return False
        budget = tuning.registers(placement.block, resident=placement.resident and not self.kernel.scans)
        half_block = self.kernel.scans and 2 * placement.block == tuning.LARGEST_BLOCK  # more warps would repeat a step
        budget = tuning.BLOCKED_REGISTERS if self.kernel.stepped or half_block else budget
        small = self.widest(placement) * self.words <= tuning.MOST_ELEMENTS * (
            2 if self.kernel.scans or self.crosswise else 1
        )
        small |= bool(self.sides) and self.widest(placement) * self.words <= tuning.MOST_PRODUCT_TERMS
        small |= bool(self.kernel.scans and self.kernel.stepped)  # only the last step's values are kept
        arrays = (placement.registers(node.axes) for node in self.kernel.nodes if node.op is not Op.SCAN)
        small = small and sum(count for count in arrays if count > 1) <= tuning.MOST_UNROLLED
        return (self._most_threads == 1 == self.wide_vector) or (small and self.pressure(placement) <= budget)
