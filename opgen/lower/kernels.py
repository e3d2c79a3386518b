"""Lowers one placed kernel to its code and to the launch that runs it."""

from collections.abc import Collection, Mapping

from opgen.ir import build
from opgen.ir.naming import readable
from opgen.ir.nodes import Axes, Op, ordered
from opgen.ir.plan import Count, Launch
from opgen.lower import dense, grouped
from opgen.lower.builder import Builder, variable
from opgen.lower.cleanup import drop_unused
from opgen.lower.expressions import BLOCK
from opgen.lower.lowering import Lowering
from opgen.lower.parameters import HostTable, Parameters
from opgen.lower.positions import Positions
from opgen.lower.shared import SharedMemory
from opgen.lower.statements import KernelCode, variables
from opgen.lower.tiles import TileLowering
from opgen.passes import tuning
from opgen.passes.tile_shapes import PADDING
from opgen.schedule.planner import PlacedKernel


class LoweredKernel:
    """`optional` buffers may be null. `alignments` and `in_place` are as in `Lowering`."""

    def __init__(
        self,
        placed: PlacedKernel,
        host: HostTable,
        optional: Collection[str],
        overwritten: Mapping[str, str],
    ) -> None:
        """For a launch over many sets of arrays, `overwritten` maps each output to its input."""
        self.kernel, self.placement = kernel, placement = placed.kernel, placed.placement
        self.optional, self.overwritten = optional, overwritten
        tiles = placement.tiles
        order = placed.order.ending_in((tiles.row, tiles.column, *placement.roles.tile)) if tiles else placed.order
        self.builder, self.parameters = (
            Builder(placement, order, SharedMemory(declared=not tiles)),
            Parameters(host, placed.names),
        )
        self.block = variable("block", "uint32") if overwritten else BLOCK
        self.joinable = () if tiles else dense.joinable(kernel, placement)
        assert tiles or not placement.mask(placement.roles.tile) & ~placement.tile_mask, "an axis lacks its threads"
        positions, self.products = Positions(self.builder, self.parameters), None
        lowering: Lowering
        if tiles:
            lowering = TileLowering(kernel, positions, placed.names, optional)
            lowering.lower(self.block)
            self.products = tiles.dtype, lowering.flops
        elif self.joinable and kernel.is_repeated() and placement.places[self.joinable[-1]].vector > 1:
            lowering = dense.Copies(kernel, positions, self.joinable, placed.names, optional).lower()
        else:
            lowering = Lowering(kernel, positions, placed.names, optional)
            lowering.lower(self.block)
        self.alignments, self.in_place = lowering.alignments, lowering.in_place

    def _count(self, axes: Axes, per: int, most: int | None = None) -> Count:
        places = self.placement.places
        lanes = [(places[axis].lanes, 1) for axis in axes if places[axis].lanes > 1]
        return Count((*((axis.size, places[axis].span) for axis in axes), *lanes), per, most)

    def _grid(self, sizes: dict[str, Count]) -> tuple[Count, ...]:
        placement, roles = self.placement, self.placement.roles
        rows = self._count(roles.rows, placement.rows_per_block)
        if roles.parts is None:
            return (rows,)
        share = placement.tiles_per_block // placement.rows_per_block * placement.run_length
        sizes.setdefault(str(roles.parts.size), self._count(roles.spread, share, placement.most_parts))
        parts = Count(((roles.parts.size, 1),))
        return (parts, rows) if roles.rows else (parts,)

    def finish(self, name: str, aliased: Collection[str], sizes: dict[str, Count]) -> tuple[KernelCode, Launch]:
        """`aliased` buffers may share memory with another. A size that the grid decides is added to `sizes`."""
        kernel, placement, shared = self.kernel, self.placement, self.builder.shared
        body, writes = drop_unused(self.builder.body), tuple(store.memory.name for store in kernel.stores)
        parameters = self.parameters.used(set(variables(body)))
        if placement.lean:  # with __restrict__, the CUDA compiler would move these loads out of the loop again
            aliased = {*aliased, *(a.memory.name for a in kernel.loads.values() if not self.builder.loops_of(a.axes))}
        for parameter in (parameter for parameter in parameters if parameter.var.pointer):
            buffer = parameter.argument.name
            parameter.written, parameter.restrict = buffer in writes, buffer not in aliased
            parameter.meaning += f", aligned to {self.alignments[buffer]} bytes" * (self.alignments[buffer] > 8)
            parameter.meaning += ", may be null" * (buffer in self.optional)
        joins = tuple(str(axis.size) for axis in self.joinable)
        notes = (*placement.describe(), *["rows with no gaps are passed as one long row"] * bool(joins))
        arguments = tuple(parameter.argument for parameter in parameters)
        launch = Launch(
            name, self._grid(sizes), placement.block, arguments, writes, notes, shared.dynamic, joins, self._products()
        )
        grid = " * ".join(map(str, launch.grid))
        for size, count in ((size, count) for size, count in sizes.items() if size.startswith("parts(")):
            grid = grid.replace(size, f"n_parts = {count}" if len(launch.grid) == 1 else f"(n_parts = {count})")
        heading = [
            f"Launch {readable(grid, 'rows')} block{'s' * (grid != '1')} of {launch.block_text}.",
            *map(readable, notes),
            *[f"rows in shared memory end in {PADDING} spare elements, against bank conflicts"] * bool(placement.tiles),
        ]
        code = KernelCode(name, placement.block, self._needs_all_registers(), heading, parameters, shared.arrays, body)
        code.registers = min(
            (placement.pressure or 256 * placement.lean) + tuning.OTHER_REGISTERS,
            tuning.MOST_REGISTERS // placement.block,
            255,
        )
        code.shared_bytes, code.products = shared.static + shared.dynamic, self.products
        return grouped.wrap(code, self.block, self.overwritten) if self.overwritten else code, launch

    def _products(self) -> tuple[tuple[str, Count], ...]:
        sums = (node for node in self.kernel.heavy if node.op in (Op.REDUCE, Op.PARTIAL))
        terms = [node.args[0] for node in sums if node.args[0].op is Op.MUL and node.args[0].attr == "term"]
        counts = (Count(((2, 1), *((axis.size, 1) for axis in ordered(term.axes)))) for term in terms)
        return tuple((build.storage(term.args[0]), count) for term, count in zip(terms, counts))

    def _needs_all_registers(self) -> bool:
        kernel, placement = self.kernel, self.placement
        elementwise = placement.stage and not kernel.heavy
        streams = sum(placement.wide in load.axes for load in kernel.loads) if elementwise else 0
        several_warps = placement.tile_bits > 5
        sorts = several_warps and bool(kernel.sorts)  # its keys take registers that the pressure does not count
        return (
            placement.resident
            or bool(placement.tiles)
            or sorts
            or tuning.crowded(placement.pressure, several_warps, streams)
        )
