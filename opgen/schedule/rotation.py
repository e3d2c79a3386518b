"""Reorders a step that ends in a dot, so that a plan which loops over it needs one kernel for each step, not two."""

from collections.abc import Sequence

from opgen.ir import build
from opgen.ir.graph import Names, substitute
from opgen.ir.nodes import Node, Op, Scan


def as_dot(node: Node) -> Node | None:
    """A sum of products as a product of matrices, if it is one."""
    if node.op is not Op.REDUCE or node.attr != "sum" or node.args[0].op is not Op.MUL:
        return None
    product = build.dot(node.args[0].args[0], node.args[0].args[1], node.over)
    return product if product.op is Op.DOT else None


def rotate(loop: Node, results: Sequence[Node], names: Names) -> dict[Node, Node]:
    """The results in terms of a scan that carries its dots, and does the work after them at the next step's start.

    That scan runs every step and masks for itself. Nothing changes if a step records something that follows a dot.
    """
    scan = Scan.of(loop)
    recorded = [result.args[1] for result in results if result.op is Op.TRACE]
    step = scan.step(recorded)
    dots, after = [node for node in step if as_dot(node)], set[Node]()
    for node in step:
        if any(arg in after or arg in dots for arg in node.args):
            after.add(node)
    late = after.union(dots)
    if not dots or after.intersection(dots) or late.intersection(recorded):
        return {}
    read = [arg for node in step if node in after for arg in node.args if arg not in late and scan.time in arg.axes]
    held = {
        node: build.hole((scan.holes[0].attr, number), node.dtype, node.axes | scan.lengths.axes)
        for number, node in enumerate(dict.fromkeys(dots + read))
    }
    names.update({hole: f"last_{names.get(node, 'dot')}" for node, hole in held.items()})

    def carries(previous: Node, values: dict[Node, Node], before: Sequence[Node]) -> list[Node]:
        """Each carry after step `previous`, from what that step left."""
        ran = build.all_of([build.apply(Op.LE, 0, previous), build.less(previous, scan.lengths)])
        pairs = zip(scan.following, before)
        return [build.where(ran, substitute([new], values)[0], old) if new in late else old for new, old in pairs]

    now = carries(build.add(build.iota(scan.time), 1 if scan.reverse else -1), held, scan.holes)
    early = [node for node in (*scan.following, *held, *recorded) if node in held or node not in late]
    moved = dict(zip(early, substitute(early, dict(zip(scan.holes, now)), names)))
    active, steps = build.active(loop), build.size((scan.time,))
    following = [old if new in late else build.where(active, moved[new], old) for new, old in zip(scan.following, now)]
    rotated = build.scan(
        scan._replace(
            lengths=steps,
            holes=(*scan.holes, *held.values()),
            initial=(*scan.initial, *(build.const(0, node.dtype) for node in held)),
            following=(*following, *(moved[node] for node in held)),
        )
    )
    ends = [build.final(rotated, number) for number in range(len(scan.holes) + len(held))]
    last = build.const(0, "int64") if scan.reverse else build.sub(steps, 1)
    finals = carries(last, dict(zip(held, ends[len(scan.holes) :])), ends)
    steps_of = {node: build.trace(rotated, build.where(active, moved[node], 0)) for node in recorded}
    return {result: steps_of[result.args[1]] if result.op is Op.TRACE else finals[result.attr] for result in results}
