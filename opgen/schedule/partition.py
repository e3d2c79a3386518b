"""Groups a graph's work into kernels.

A *task* is a store, or an *anchor*: a node that is computed once, and that others read from memory unless they share
its kernel. Every other node is copied into each task that uses it.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import networkx as nx

from opgen.ir.graph import count_uses, in_tiles
from opgen.ir.nodes import GROUPED, SWEEPS, Node, Op, volume, walk
from opgen.passes import tuning
from opgen.passes.pairs import Sizes
from opgen.schedule.kernel import HEAVY
from opgen.schedule.memory import Store

Task = Node | Store
Group = frozenset[Task]

_STORED = HEAVY | GROUPED | {Op.TRACE, Op.FINAL, Op.DOT, Op.SORT, Op.RUN}


def producer(value: Node) -> Node:
    """The anchor that makes a value: its scan, its sort, or itself."""
    return value.args[0] if value.op in (Op.TRACE, Op.FINAL, Op.RUN) else value


def find_anchors(roots: Sequence[Node], sizes: Sizes) -> set[Node]:
    """The values, scans' results among them, that no task computes for itself."""
    anchors, uses = set[Node](), count_uses(roots)
    lengths, tiled = dict[Node, int](), in_tiles(walk(roots))
    for node in walk(roots):
        if node.op is Op.LOOKUP and not node.args[0].holes:
            anchors.add(node.args[0])
        lengths[node] = 1 + max((lengths[arg] for arg in node.args if arg not in anchors), default=0)
        shared = lengths[node] > tuning.LONGEST_COPIED and uses[node] > 1 and not node.on_host
        shared = shared and not sizes.outgrows_ports(node.axes) and node not in tiled
        if not node.holes and (node.op in _STORED or shared):
            anchors.add(node)
    return {node for node in anchors if node.op is not Op.INPUT}


def partition(
    needs: Mapping[Task, Sequence[Task]],
    reads: Mapping[Task, Sequence[Node]],
    is_kernel: Callable[[Task], bool],
    shape: Callable[[Group], Hashable],
) -> list[Group]:
    """The groups, in an order in which they can run. `needs` lists the tasks so, each with those that it waits for.

    `shape` is None for a group that no kernel can hold, and equal for kernels that are laid out alike.
    """
    numbers = {task: number for number, task in enumerate(needs)}
    groups = {number: frozenset([task]) for task, number in numbers.items()}
    graph = nx.DiGraph()
    graph.add_nodes_from(groups)
    graph.add_edges_from((numbers[earlier], numbers[task]) for task in needs for earlier in needs[task])
    home = dict(numbers)

    def merge(members: Sequence[int]) -> None:
        keep = min(members)
        for other in members:
            if other != keep:
                graph.add_edges_from([(before, keep) for before in graph.pred[other] if before != keep])
                graph.add_edges_from([(keep, after) for after in graph.succ[other] if after != keep])
                graph.remove_node(other)
                home.update(dict.fromkeys(groups[other], keep))
                groups[keep] |= groups.pop(other)

    # Most graphs merge in a few large steps, and a long chain in halves, which keeps the time near linear.
    batches = _batches(needs, is_kernel)
    for batch in batches:
        if len(batch) > 1 and shape(frozenset(batch)):
            merge([numbers[task] for task in batch])
        elif len(batch) > tuning.MOST_PAIRED:
            batches += batch[: len(batch) // 2], batch[len(batch) // 2 :]

    def detour(a: int, b: int) -> bool:
        return any(nx.has_path(graph, after, b) for after in graph.succ[a] if after != b)

    refused: set[Group] = set()
    while True:
        alike: dict[Hashable, list[int]] = {}
        for number, group in groups.items():
            if is_kernel(next(iter(group))):
                alike.setdefault(shape(group), []).append(number)
        saves_a_launch = [pair for members in alike.values() for pair in itertools.pairwise(members)]
        for a, b in _candidates(reads, home, is_kernel) + saves_a_launch:
            joined = groups[a] | groups[b]
            if joined not in refused and not detour(a, b) and not detour(b, a):
                if shape(joined):
                    merge([a, b])
                    break
                refused.add(joined)
        else:
            return [groups[number] for number in nx.lexicographical_topological_sort(graph)]


def _batches(needs: Mapping[Task, Sequence[Task]], is_kernel: Callable[[Task], bool]) -> list[list[Task]]:
    """Tasks with the same run-time axes that nothing else has to come between."""

    def kind(task: Task) -> object:
        if not is_kernel(task) or (isinstance(task, Node) and task.op in (Op.SCAN, Op.SEGMENT_SUM)):
            return task
        if isinstance(task, Node) and task.op in SWEEPS:
            return task.axes.difference(task.into), task.over
        axes = (
            task.memory.axes if isinstance(task, Store) else task.args[0].axes if task.op is Op.PARTIAL else task.axes
        )
        return frozenset(axis for axis in axes if not axis.static)

    stages: dict[Task, int] = {}
    batches: dict[tuple[int, object], list[Task]] = {}
    for task, earlier in needs.items():
        apart = [kind(t) != kind(task) or (isinstance(t, Node) and t.op is Op.PARTIAL) for t in earlier]
        stages[task] = max((stages[t] + gap for t, gap in zip(earlier, apart)), default=0)
        batches.setdefault((stages[task], kind(task)), []).append(task)
    return list(batches.values())


def _candidates(
    reads: Mapping[Task, Sequence[Node]], home: Mapping[Task, int], is_kernel: Callable[[Task], bool]
) -> list[tuple[int, int]]:
    """Pairs of groups that share data, those that share the most first."""
    readers: dict[Node, set[int]] = {}
    for task, values in reads.items():
        for value in values if is_kernel(task) else ():
            readers.setdefault(value, set()).add(home[task])
    shared: dict[tuple[int, int], int] = {}
    for value, groups in readers.items():
        pairs = list(itertools.pairwise(sorted(groups))) if value.axes else []
        if value.op is not Op.INPUT and is_kernel(producer(value)):
            pairs += [(home[producer(value)], group) for group in groups] * 2  # saves a write and a read
        for a, b in pairs:
            if a != b:
                shared[min(a, b), max(a, b)] = shared.get((min(a, b), max(a, b)), 0) + volume(value.axes)
    return sorted(shared, key=lambda pair: (-shared[pair], pair))
