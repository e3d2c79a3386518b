"""One kernel before it is placed: its stores, the nodes that it computes for them, and its loads."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from opgen.ir import build, dtypes
from opgen.ir.nodes import SWEEPS, Axis, Node, Op, walk
from opgen.passes import tile_shapes, tuning
from opgen.passes.arithmetic import is_softmax_total
from opgen.schedule.memory import Access, Memory, Store
from opgen.schedule.operands import access_of

# The nodes in which elements meet. No two kernels compute the same one.
HEAVY = (
    frozenset({Op.REDUCE, Op.PARTIAL, Op.PREFIX, Op.TOP_K, Op.ARGSORT, Op.SCATTER, Op.SEGMENT_SUM, Op.SCAN}) | SWEEPS
)


class Kernel:
    """`source` gives the buffer of a value that the kernel reads, and None for one that it computes."""

    def __init__(self, stores: Sequence[Store], source: Callable[[Node], Memory | None]) -> None:
        self.stores = tuple(stores)
        self.loads: dict[Node, Access] = {}
        self.tiles: dict[Node, Access | None] = {}  # the operands of tensor cores; None for one that is not in memory
        self._operands: dict[Node, tuple[Node, ...]] = {}

        @functools.cache
        def sums_segments() -> bool:
            """A thread then has one target, and may not hold a whole axis."""
            computed = walk((store.value for store in stores), lambda node: () if source(node) else node.args)
            return any(node.op is Op.SEGMENT_SUM and not source(node) for node in computed)

        def visit(node: Node) -> tuple[Node, ...]:
            memory = source(node.args[0] if node.op is Op.LOOKUP and not source(node) else node)
            if memory and (source(node) or not _loaded_whole(node, memory) or sums_segments()):
                access = Access.at(memory, {} if source(node) else dict(zip(node.over, node.args[1:])))
                self.loads[node] = access
                operands = computed_indices(access)
            elif read := [operand for operand, _ in tile_shapes.operands([node])]:
                operands = (*node.args[:2], node.args[3]) if node.op is Op.PAIR_PRODUCT else ()
                for operand in read:
                    memory = source(operand.args[0] if operand.op is Op.LOOKUP else operand)
                    self.tiles[operand] = tile = memory and access_of(operand, memory)
                    operands += computed_indices(tile) if tile else ()
            else:
                operands = () if node.on_host else node.args
            self._operands[node] = operands
            return operands

        found = walk((store.value for store in stores), visit)
        self.heavy = [node for node in found if node.op in HEAVY and node not in self.loads]
        self.lookups = [node for node in found if node.op is Op.LOOKUP and node not in self.loads]
        self.exchanges = self.lookups + [node for node in self.heavy if node.op is Op.SCATTER]
        self.prefixes = [node for node in self.heavy if node.op is Op.PREFIX]
        self.sorts = [node for node in self.heavy if node.op is Op.ARGSORT]
        self.stepped = tuple(dict.fromkeys(node.over[0] for node in found if node.op is Op.STEPS))
        self.scans = [node for node in self.heavy if node.op is Op.SCAN]
        # The online softmax: each total of exp(x - peak) that can be summed in the same pass as its peak
        totals = filter(is_softmax_total, self.heavy)
        self.online = {total: peak for total in totals if (peak := total.args[0].args[0].args[1]) in self.heavy}
        self.guards = self._find_guards()
        self._operands |= {node: (*self._operands[node], guard) for node, guard in self.guards.items()}
        self.uses = Counter([*(s.value for s in stores), *(arg for node in found for arg in self._operands[node])])
        self.nodes = self._loads_first(found)

    def _find_guards(self) -> dict[Node, Node]:
        """The loads that a shared scan needs only before a sequence's end, each with the test for that."""
        term = self.prefixes[0].args[0] if self.prefixes else None
        if term is None or term.op is not Op.WHERE or term in self.loads:
            return {}
        active = term.args[0]
        if active.op is not Op.LT or active.args[0] is not build.iota(*self.prefixes[0].over):
            return {}

        def unmasked(node: Node) -> tuple[Node, ...]:
            masks = node.op is Op.WHERE and node.args[0] is active and node not in self.loads
            return node.args[::2] if masks else self._operands[node]

        mixed = (arg for node in self.heavy + self.lookups for arg in self._operands[node])
        needed = set(walk([*(store.value for store in self.stores), *mixed], unmasked))
        floats = (node for node in self.loads if dtypes.is_float(node.dtype))
        return {node: active for node in floats if node not in needed and node.axes >= active.axes}

    def operands(self, node: Node) -> tuple[Node, ...]:
        return self._operands[node]

    @property
    def reads(self) -> list[Memory]:
        return [access.memory for access in (*self.tiles.values(), *self.loads.values()) if access]

    def _loads_first(self, found: list[Node]) -> list[Node]:
        """A load waits longest, and cannot move above a barrier. One that every row shares comes from a cache."""
        late: set[Node] = set()
        for node in found:
            if (node.op in HEAVY and node not in self.loads) or node.holes or not late.isdisjoint(self.operands(node)):
                late.add(node)
        early = [node for node in self.loads if node not in late and not all(axis.static for axis in node.axes)]
        early.sort(key=lambda node: bool(self.operands(node)))
        del early[tuning.MOST_EARLY_LOADS :]
        # A sum over rows that waits for no reduction goes next, which frees the registers of its terms.
        early += [node for node in self.heavy if node.op is Op.PARTIAL and node.args[0] not in late]
        return walk([*early, *found], self.operands)

    def accesses(self) -> list[Access]:
        """Every load and store, the most bytes first."""
        return sorted([*self.loads.values(), *(Access.at(s.memory) for s in self.stores)], key=lambda a: -a.bytes)

    def passes_over(self, looped: set[Axis]) -> dict[Node, int]:
        """For each load along some looped axes, how many passes over them read it."""
        reductions = [node for node in self.heavy if looped.intersection(node.over)]
        levels: dict[Node, int] = {}
        for node in self.nodes:
            before = max((levels[arg] for arg in self.operands(node)), default=0)
            levels[node] = levels[self.online[node]] if node in self.online else before + (node in reductions)
        roots = [(levels[node] - 1, node.args[0]) for node in reductions]
        roots += [(levels[s.value], s.value) for s in self.stores if looped.intersection(s.memory.axes)]
        readers: dict[Node, set[int]] = {}
        for level, root in roots:
            for node in walk([root], lambda node: () if node in reductions else self.operands(node)):
                if node in self.loads and looped <= node.axes:
                    readers.setdefault(node, set()).add(level)
        return {node: len(found) for node, found in readers.items()}

    def meetings(self) -> list[frozenset[Axis]]:
        """The sets of axes that some value, or the work on one, has together."""
        sets = [node.axes for node in self.nodes if node.op is not Op.SCAN or node in self.loads]
        sets += [frozenset(store.memory.axes) for store in self.stores]
        sets += [frozenset(n.over).union(*(a.axes for a in n.args)) for n in self.heavy if n.op is not Op.SCAN]
        return list(dict.fromkeys(sets))

    def ignores_positions(self) -> bool:
        """Whether it does the same to every element of arrays that have the same dimensions."""
        shapes = {access.memory.dims for access in self.accesses()} - {()}
        direct = all(access == Access.at(access.memory) for access in self.loads.values())
        computed = (node for node in self.nodes if node not in self.loads)
        counts = any(node.op in (Op.IOTA, Op.SIZE, Op.UNIFORM) for node in computed)
        return len(shapes) == 1 and direct and not (self.heavy or self.lookups or counts)

    def is_repeated(self) -> bool:
        """Whether it is so short that finding a thread's place and bounds would be a quarter of the work.

        It then has a copy with no bounds, for arrays that lie with no gaps.
        """
        return self.ignores_positions() and len(self.nodes) <= tuning.LONGEST_REPEATED

    def constant_axes(self) -> list[Axis]:
        """The axes whose positions constants pick, as `unstack` and `stack` do."""
        picked = [a for node in self.lookups for a, index in zip(node.over, node.args[1:]) if index.op is Op.CONST]
        compared = [n.args[0] for n in self.nodes if n.op is Op.EQ and n not in self.loads and n.args[1].op is Op.CONST]
        return list(dict.fromkeys([*self.stepped, *picked, *filter(None, map(build.direct_axis, compared))]))


def computed_indices(access: Access) -> tuple[Node, ...]:
    indices = ((access.along(place) or (None, index))[1] for place, index in enumerate(access.indices))
    return tuple(index for index in indices if index.op is not Op.CONST)


def _loaded_whole(node: Node, memory: Memory) -> bool:
    """Whether a constant picks from an innermost axis that one vector holds."""
    (last,) = memory.axes[-1:]
    return node.over == (last,) and node.args[1].op is Op.CONST and last.static and last.length <= tuning.WIDEST_VECTOR
