"""Gives each axis of a kernel its place: `index = (step * threads + thread) * vector + v`.

A thread's number is `[high | tile | low]`. The tile's bits tell apart the threads that share a row; the others
count rows. Axes that meet in a value take disjoint bits, and axes that never meet reuse them.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from opgen.ir.nodes import Axes, Axis, Kind, Node, Op
from opgen.passes import tuning
from opgen.passes.tile_shapes import Shape
from opgen.schedule.roles import Roles


@dataclass(frozen=True)
class Place:
    vector: int = 1
    threads: int = 1
    shift: int = 0  # of its bits in the thread's number
    steps: int = 1  # unrolled
    looped: bool = False  # the steps repeat until the axis ends
    lanes: int = 1  # of a row axis: how many neighbouring threads share a span, and interleave their steps
    in_warps: bool = False  # of a tile's axis: the steps of each warp lie together
    warps: int = 1  # of the rows of a product: the warps of a block that take such a span each

    @property
    def neighbours(self) -> int:
        """The threads whose vectors lie between one of a thread's steps and the next."""
        return min(self.threads, tuning.WARP) if self.in_warps else self.threads * self.lanes

    @property
    def registers(self) -> int:
        return self.vector * self.steps

    @property
    def span(self) -> int:
        return self.registers * self.threads * self.lanes * self.warps

    @property
    def mask(self) -> int:
        return (self.threads - 1) << self.shift


class Stage(NamedTuple):
    """Shared memory through which neighbouring lanes move a misaligned row of run-time width."""

    lanes: int
    bytes: int  # for each thread


class Tiles(NamedTuple):
    """How a kernel on tensor cores cuts its pairs. `online` and `staged` are as `fragments` finds them."""

    row: Axis
    column: Axis
    shape: Shape
    dtype: str
    online: Mapping[Node, Node]
    staged: tuple[Node, ...]

    def describe(self, loops: Axes) -> tuple[str, ...]:
        warps, rows, columns = self.shape
        return (
            f"{self.row.name}: {warps} warp{'s' * (warps > 1)} x {rows} per warp, on tensor cores",
            *(f"{axis.name}: in order, in one loop" for axis in loops if axis != self.column),
            f"{self.column.name}: tiles of {columns}{', looped' * (self.column in loops)}",
        )


@dataclass(frozen=True)
class Placement:
    roles: Roles
    places: Mapping[Axis, Place]
    loops: Axes  # the tile's looped axes, outermost first
    wide: Axis | None  # the row axis that is contiguous in memory, if one is
    low_bits: int
    tile_bits: int
    block: int
    most_parts: int
    stage: Stage | None = None
    pressure: int = 0  # the registers that arrays hold at most
    lean: bool = False  # what all spread rows share is read again for each, from a cache, and not held
    parked: Mapping[Node, int] = dataclasses.field(default_factory=dict)  # registers of sums, moved to shared memory
    cached: tuple[Node, ...] = ()  # the loads that a first pass keeps in shared memory for the later ones
    tiles: Tiles | None = None
    pairwise: bool = False  # a thread adds the terms of each turn of a loop as the lanes of a warp would
    in_order: bool = False  # the threads that share a sum across rows add as they would if each had a warp

    @property
    def tile_mask(self) -> int:
        return ((1 << self.tile_bits) - 1) << self.low_bits

    @property
    def tiles_per_block(self) -> int:
        return self.block >> self.tile_bits

    @property
    def rows_per_block(self) -> int:
        """The other tiles of a block work on spread rows."""
        if not self.roles.spread:
            return 1 if self.tiles else self.tiles_per_block
        return 1 << self.low_bits if self.wide in self.roles.rows else 1

    @property
    def summed_mask(self) -> int:
        """The bits that tell apart the threads of a block whose rows add into the same partial sums."""
        return self.block - self.rows_per_block

    def mask(self, axes: Iterable[Axis]) -> int:
        return sum({bit for axis in axes for bit in _bits(self.places[axis].mask)})

    def registers(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.places[axis].registers for axis in axes)

    def through_shared(self, node: Node) -> bool:
        return node.op is Op.SCATTER or self.mask(node.over) != 0

    @property
    def resident(self) -> bool:
        """Whether a block is meant to have a multiprocessor to itself, and so all of its registers."""
        return self.most_parts == tuning.MULTIPROCESSORS or bool(
            self.roles.serial and self.tile_bits and self.tiles_per_block == 1
        )

    @property
    def group(self) -> int:
        """The threads that take a spread row together, if each such group can loop at its own pace; else 0.

        Barriers for groups are scarce enough to limit the blocks on a multiprocessor, so only a resident one has any.
        """
        threads = self.rows_per_block << self.tile_bits
        apart = tuning.WARP <= threads == 1 << self.low_bits + self.tile_bits < self.block
        return threads if self.roles.spread and apart and (self.tile_mask < tuning.WARP or self.resident) else 0

    @property
    def run_length(self) -> int:
        """How many iterations a block spends on consecutive rows, before it skips the other blocks' rows."""
        return tuning.SHORTEST_RUN if self.roles.rows and not self.loops else 1

    def describe(self) -> tuple[str, ...]:
        if self.tiles:
            return self.tiles.describe(self.roles.serial)
        lines = []
        for axis in self.roles.tile + self.roles.spread + self.roles.rows:
            place = self.places[axis]
            if axis in self.roles.tile or place.registers > 1:
                threads = f"{place.threads} thread{'s' * (place.threads > 1)} x " * (axis in self.roles.tile)
                vector = f", in vectors of {place.vector}" * (place.vector > 1)
                looped = ", looped" * place.looped
                lines.append(f"{axis.name}: {threads}{place.registers} per thread{vector}{looped}")
        lines += [f"{axis.name}: in order, in one loop" for axis in self.roles.serial]
        return (
            *lines,
            *[f"each block sums its share of {', '.join(map(str, self.roles.spread))}"] * bool(self.roles.spread),
        )


def grid_order(rows: Axes, wide: Axis | None) -> Axes:
    """Row axes as the grid counts them, outermost first. Beside a wide axis, neighbouring threads share a piece."""
    return tuple(sorted(rows, key=lambda axis: (axis == wide, not wide or axis.kind is not Kind.PIECES)))


def _bits(mask: int) -> list[int]:
    return [1 << bit for bit in range(mask.bit_length()) if mask >> bit & 1]
