"""Decides to which dtype each product of matrices rounds its operands."""

from collections.abc import Callable

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, Precision, Scan, make, walk

HALVES = ("float16", "bfloat16")


def mark_products(graph: Graph) -> Graph:
    """A product takes the half-precision dtype of the arrays that feed it, if they all have that one."""
    nodes = graph.nodes()
    if graph.compute != "float32" or not any(node.op is Op.DOT for node in nodes):
        return graph
    scans = [Scan.of(node) for node in nodes if node.op is Op.SCAN]
    carried = {hole: feeds for scan in scans for hole, *feeds in zip(scan.holes, scan.initial, scan.following)}

    def feeds(node: Node) -> list[Node]:
        if node.op is Op.INPUT or (node.op is Op.NARROW and node.attr in HALVES):
            return []
        if node.op in (Op.TRACE, Op.FINAL):
            return [node.args[1] if node.op is Op.TRACE else Scan.of(node.args[0]).holes[node.attr]]
        if node.op is Op.EXP and (scores := _softmax_scores(node)):
            return scores
        args = carried.get(node, node.args[:1] if node.op is Op.CUSTOM else node.args)
        return [arg for arg in args if arg.axes and dtypes.is_float(arg.dtype)]

    def precision(product: Node) -> Precision | None:
        sources = (node for node in walk([product], feeds) if node.op in (Op.INPUT, Op.NARROW) and not feeds(node))
        found = {node.attr[1] if node.op is Op.INPUT else node.attr for node in sources}
        wider = {dtype for dtype in found if dtypes.itemsize(dtype) > 1} or {"bfloat16" for _ in found}
        return Precision(*wider) if len(wider) == 1 and wider <= set(HALVES) else None

    done: dict[Node, Node] = {}
    for node in nodes:
        args = tuple(done[arg] for arg in node.args)
        product = node.op is Op.DOT
        done[node] = (
            make(Op.DOT, args, node.dtype, precision(node), node.over) if product else build.rebuild(node, args)
        )
    return graph.mapped(done)


def _softmax_scores(exponential: Node) -> list[Node]:
    """The products behind a maximum that an exponent subtracts. A bias of any dtype leaves their precision as it is."""

    def short_of(*ops: Op) -> Callable[[Node], tuple[Node, ...]]:
        return lambda node: node.args if node.op in POINTWISE or node.op in ops else ()

    parts = walk([exponential], short_of(Op.REDUCE))
    peaks = [node.args[0] for node in parts if node.op is Op.REDUCE and node.attr in ("max", "peak")]
    return [node for node in walk(peaks, short_of(Op.WINDOW)) if node.op is Op.DOT]


def tensor_core_axes(graph: Graph) -> set[Axis]:
    """The axes that no product contracts, and whose sizes one on tensor cores must know all the same."""
    found = set[Axis]()
    for product in (node for node in graph.nodes() if node.op is Op.DOT and node.attr):
        for x, other in (product.args, product.args[::-1]):
            parts = walk([x], lambda node: node.args if node.op in POINTWISE else ())
            batched = not (x.axes & other.axes) <= set(product.over)
            if gather := build.gathered_matrix(other, x, frozenset(product.over)):
                found |= other.axes - x.axes - gather.args[1].axes
            elif batched and any(node.op is Op.DOT and node.axes.issuperset(product.over) for node in parts):
                found |= other.axes - x.axes
    return found


def autocast(graph: Graph, dtype: str | None) -> Graph:
    """Gives `dtype` to the float32 products that have none."""

    def mark(node: Node) -> Node | None:
        unmarked = node.op is Op.DOT and node.attr is None and node.dtype == "float32"
        return build.dot(*node.args, node.over, Precision(dtype)) if dtype and unmarked else None  # type: ignore[call-arg,arg-type]

    return graph.rewrite(mark) if dtype else graph
