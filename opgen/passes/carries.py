"""Takes the small carries out of a scan that also has a large one, where they do not depend on that.

A normalizer or a mask's flag then has a scan of its own, and the large carry reads it as an input. A scan with one
affine carry has a far better backward: see `blocks.py`.
"""

from opgen.ir import build
from opgen.ir.graph import Graph, substitute
from opgen.ir.nodes import Node, Op, Scan
from opgen.passes.pairs import Sizes


def separate_carries(graph: Graph) -> Graph:
    sizes, names = Sizes(graph), dict(graph.names)

    def rule(node: Node) -> Node | None:
        if node.op not in (Op.TRACE, Op.FINAL) or node.holes:
            return None
        scan, narrow = _with_narrow_flags(Scan.of(node.args[0]))
        small = _independent(scan, [n for n, hole in enumerate(scan.holes) if not sizes.unlike_any_port(hole.axes)])
        large = [number for number in range(len(scan.holes)) if number not in small]
        if not (small and large):
            return None
        first, rest = build.scan(_only(scan, small)), _only(scan, large)
        recorded = {part: build.trace(first, part) for part in Scan.of(first).step()}
        second = build.scan(rest._replace(following=substitute(rest.following, recorded, names)))
        if node.op is Op.TRACE:
            return build.trace(second, *substitute(substitute(node.args[1:], narrow, names), recorded, names))
        loop, numbers = (first, small) if node.attr in small else (second, large)
        return build.final(loop, numbers.index(node.attr))

    return graph.rewrite(rule, names)


def _with_narrow_flags(scan: Scan) -> tuple[Scan, dict[Node, Node]]:
    """With each boolean carry on only the axes that it varies along. Also gives the new carries by the old ones."""
    least = scan.lengths.axes | {scan.time}
    axes = {hole: least | start.axes for hole, start in zip(scan.holes, scan.initial) if hole.dtype == "bool"}
    while True:
        narrow = {hole: build.hole(hole.attr, "bool", own) for hole, own in axes.items()}
        holes, following = substitute(scan.holes, narrow), substitute(scan.following, narrow)
        wider = {hole: axes[hole] | after.axes for hole, after in zip(scan.holes, following) if hole in axes}
        if wider == axes:
            return scan._replace(holes=holes, following=following), narrow
        axes = wider


def _independent(scan: Scan, numbers: list[int]) -> list[int]:
    """Those of some carries that depend on no others."""
    while True:
        own = {scan.holes[number].attr for number in numbers}
        kept = [number for number in numbers if scan.following[number].holes <= own]
        if kept == numbers:
            return kept
        numbers = kept


def _only(scan: Scan, numbers: list[int]) -> Scan:
    holes, initial, following = (tuple(part[n] for n in numbers) for part in (scan.holes, scan.initial, scan.following))
    return scan._replace(holes=holes, initial=initial, following=following)
