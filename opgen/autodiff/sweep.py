"""The reverse sweep. It knows no primitive but the scan, whose backward is a scan of its step's backward."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic

from opgen.autodiff.cotangents import Algebra, C, Masked, anywhere
from opgen.autodiff.rules import Edge, Rules, through_custom
from opgen.ir import activity, build, dtypes
from opgen.ir.graph import Names, outside, substitute
from opgen.ir.nodes import Axis, Node, Op, Scan, walk
from opgen.ir.positions import positional, settle

Seed = tuple[Node, Node, frozenset[Axis]]  # a value, its cotangent, and all the axes that the value is given


class Sweep(Generic[C]):
    def __init__(
        self, algebra: Algebra[C], seeds: Sequence[Seed], leaves: Sequence[Node], names: Names, last_hole: int = 0
    ) -> None:
        """The holes that it makes are numbered after `last_hole`, and after those of the seeds' values."""
        self.algebra, self.names = algebra, names
        roots = [value for value, _, _ in seeds]
        self.active = activity.between(roots, leaves)
        order = walk(roots)
        self.rules = Rules(algebra, self._new_hole, order)
        self.last_hole = max([last_hole, *(node.attr for node in order if node.op is Op.HOLE)])
        self.cotangents: dict[Node, C] = {}
        self.results: dict[Node, list[tuple[Node, C]]] = {}  # of each scan, with their cotangents
        for value, cotangent, axes in seeds:
            self._add(value, self.rules.narrow(algebra.of(Masked(cotangent)), axes - value.axes))
        order = _with_steps_first(order)
        helpers = _helper_outputs([node for node in order if node not in leaves])
        for node in reversed(order):
            if node in self.results:
                self._scan(node)
            elif node.op is Op.CUSTOM:
                for target, share, axes in self._custom(helpers.get(node, []), {}):
                    self._add(target, self.rules.narrow(share, axes - target.axes))
            elif node in self.cotangents and node.args:
                self._visit(node, self.cotangents.pop(node))

    def gradient(self, leaf: Node) -> Node:
        if leaf not in self.cotangents:
            return build.const(0, leaf.dtype)
        return self.algebra.freeze(self.cotangents[leaf]).value

    def _new_hole(self, dtype: str, axes: Iterable[Axis]) -> Node:
        self.last_hole += 1
        return build.hole(self.last_hole, dtype, axes)

    def _add(self, node: Node, cotangent: C) -> None:
        if node in self.active:
            earlier = self.cotangents.get(node)
            self.cotangents[node] = cotangent if earlier is None else self.algebra.add(earlier, cotangent)

    def _operands(self, node: Node) -> Iterator[int]:
        return (number for number, arg in enumerate(node.args) if arg in self.active)

    def _custom(self, outputs: list[Node], recorded: dict[Node, Node]) -> Iterator[tuple[Node, C, frozenset[Axis]]]:
        """Each argument of a helper, with its gradient and that one's axes. The pullback gets all its cotangents."""
        given = {n.args[1]: self.algebra.freeze(self.cotangents.pop(n)) for n in outputs if n in self.cotangents}
        for target, gradient in activity.custom_arguments(outputs[0]) if given else ():
            if target in self.active:
                share = through_custom(target, substitute([gradient], recorded)[0], outputs[0].attr, given)
                yield target, self.algebra.of(share), share.value.axes

    def _visit(self, node: Node, cotangent: C) -> None:
        if node.op in (Op.TRACE, Op.FINAL):
            self.results.setdefault(node.args[0], []).append((node, cotangent))
            return
        if node.op is Op.DOT and (whole := self.algebra.freeze(cotangent).value).args:
            self.names.setdefault(whole, f"d{self.names.get(node) or self._named_user(node)}")
        for operand in self._operands(node):
            self._add(node.args[operand], self.rules.pull(Edge(node, operand, node.args, node), cotangent))

    def _named_user(self, node: Node) -> str:
        """The name of the first value that is made from an unnamed one."""
        return next((name for user, name in self.names.items() if node in user.args), "product")

    def _anywhere(self, cotangent: C | None, loop: Node, mixed: frozenset[Axis]) -> Node:
        """Where a cotangent in a scan is not masked, at any position of the axes `mixed`."""
        guards = (build.FALSE,) if cotangent is None else self.algebra.freeze(cotangent).guards
        return build.all_of(map(settle, anywhere((g for g in guards if g is not build.active(loop)), mixed)))

    def _scan(self, loop: Node) -> None:
        """Only what feeds a carry's cotangent stays in the backward's loop. The rest is work on whole sequences."""
        scan, results = Scan.of(loop), self.results.pop(loop)
        carried = [n for n, hole in enumerate(scan.holes) if dtypes.is_float(hole.dtype) and hole in self.active]
        holes = [self._new_hole(scan.holes[n].dtype, scan.holes[n].axes) for n in carried]
        named = ((hole, scan.holes[number]) for hole, number in zip(holes, carried))
        self.names.update({hole: f"d{self.names[old]}" for hole, old in named if old in self.names})
        step = scan.step(result.args[1] for result, _ in results if result.op is Op.TRACE)
        recorded = {node: build.trace(loop, node) for node in step}
        for node in step:  # the slope of these needs their operand, from which they are cheaper to compute than to load
            if node.op in (Op.SIGMOID, Op.TANH):
                recorded[node] = build.rebuild(node, [recorded[node.args[0]]])
        self.names.update({recorded[node]: self.names[node] for node in step if node in self.names})
        leaving: list[tuple[Node, Masked, Callable[[C], C]]] = []

        def send(target: Node, cotangent: C, pull: Callable[[C], C]) -> None:
            if target in recorded:
                self._add(target, pull(cotangent))
            elif target in self.active:
                leaving.append((target, self.algebra.freeze(cotangent), pull))

        def seed(value: Node, cotangent: C, axes: frozenset[Axis]) -> None:
            send(value, cotangent, functools.partial(self.rules.narrow, axes=axes - value.axes))

        # A mask in one step must shield the step before it. So each carry's cotangent has a flag, which is carried too.
        # It varies along the axes that no step mixes. If nothing masks, every flag would be true, and there are none.
        rows = frozenset.intersection(*(hole.axes for hole in scan.holes)).difference(*(node.over for node in step))
        unmasked = (self._anywhere(cotangent, loop, result.axes - rows) is build.TRUE for result, cotangent in results)
        flagged = any(map(_masks, step)) or not any(unmasked)
        flags = [self._new_hole("bool", rows) for _ in carried] if flagged else []
        self.names.update(dict.fromkeys(flags, "unmasked"))
        for place, (number, hole) in enumerate(zip(carried, holes)):
            seed(scan.following[number], self.algebra.of(Masked(hole, tuple(flags[place : place + 1]))), hole.axes)
        for result, cotangent in results:
            if result.op is Op.TRACE:
                seed(result.args[1], cotangent, result.axes)
        helpers = _helper_outputs(step)
        for node in reversed(step):
            if node.op is Op.CUSTOM:
                for share in self._custom(helpers.get(node, []), recorded):
                    seed(*share)
            elif node in self.cotangents and node.args:
                cotangent, args = self.cotangents.pop(node), substitute(node.args, recorded)
                if node in self.names and (whole := self.algebra.freeze(cotangent).value).args:
                    self.names.setdefault(whole, f"d{self.names[node]}")
                for operand in self._operands(node):
                    edge = Edge(node, operand, args, recorded[node])
                    send(node.args[operand], cotangent, functools.partial(self.rules.pull, edge))

        ends = {result.attr: cotangent for result, cotangent in results if result.op is Op.FINAL}
        initial = [
            self.algebra.freeze(ends[number]).value if number in ends else build.const(0, hole.dtype)
            for number, hole in zip(carried, holes)
        ]
        following = [self.gradient(scan.holes[number]) for number in carried]
        for number, flag in zip(carried, flags):
            carry = scan.holes[number]
            holes.append(flag)
            initial.append(self._anywhere(ends.get(number), loop, carry.axes - rows))
            following.append(self._anywhere(self.cotangents.get(carry), loop, carry.axes - rows))
        backward = build.scan(Scan(scan.time, not scan.reverse, scan.lengths, *map(tuple, (holes, initial, following))))
        for place, number in enumerate(carried):
            self.cotangents.pop(scan.holes[number], None)
            start, end = scan.initial[number], build.final(backward, place)
            ever = build.final(backward, len(carried) + place) if flags else build.TRUE
            self._add(start, self.rules.narrow(self.algebra.of(Masked(end, (ever,))), end.axes - start.axes))
        for target, (value, guards), pull in leaving:
            moved = outside(backward, (value, *guards), self.names)
            value, guards = moved[0], moved[1:]
            if value.op is Op.TRACE and value.args[0] is backward:  # 0 past each length already
                cotangent = self.algebra.of(Masked(value, (*guards, build.active(loop))))
            else:
                cotangent = self.algebra.guard(self.algebra.of(Masked(value, guards)), build.active(loop))
            self._add(target, pull(cotangent))


def _masks(node: Node) -> bool:
    """Whether data decides which operand of a node gets a gradient."""
    return node.op in (Op.MAXIMUM, Op.MINIMUM) or (node.op is Op.WHERE and not positional(node.args[0]))


def _helper_outputs(order: list[Node]) -> dict[Node, list[Node]]:
    """All the outputs of each call of a custom gradient's helper, under the one that a sweep comes to last."""
    calls: dict[object, list[Node]] = {}
    for node in order:
        if node.op is Op.CUSTOM:
            calls.setdefault((node.attr, node.args[2:]), []).append(node)
    return {outputs[0]: outputs for outputs in calls.values()}


def _with_steps_first(order: list[Node]) -> list[Node]:
    """The same nodes, with each scan after all that its recorded values read."""
    traced: dict[Node, list[Node]] = {}
    for node in order:
        if node.op is Op.TRACE:
            traced.setdefault(node.args[0], []).append(node.args[1])
    return walk(order, lambda node: (*traced.get(node, ()), *node.args)) if traced else order
