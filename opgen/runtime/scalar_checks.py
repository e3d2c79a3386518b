"""Checks, before any launch, the requirements of a spec that depend on scalars and sizes alone."""

import operator
from collections.abc import Sequence
from typing import Any

from opgen.errors import ArgumentError
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import Node, Op, walk
from opgen.runtime.reference import sizes_of


def _read(condition: Node) -> list[str]:
    return [node.attr for node in walk([condition]) if node.op is Op.SCALAR]


class ScalarChecks:
    """`numbers` are the places, among `scalars`, of those that some condition reads."""

    def __init__(self, graph: Graph, reasons: Sequence[str], inputs: Sequence[Port], scalars: Sequence[str]) -> None:
        self.inputs, self.scalars = inputs, scalars
        pairs = zip(graph.requires, reasons)
        self.conditions = [(ok, reason) for ok, reason in pairs if ok.on_host and set(_read(ok)) <= set(scalars)]
        read = {name for condition, _ in self.conditions for name in _read(condition)}
        self.numbers = [number for number, name in enumerate(scalars) if name in read]
        self._accepted: tuple[Any, list[float]] = (None, [])

    def __call__(self, shapes: Sequence[Sequence[int]], scalars: Sequence[float]) -> None:
        given, (last_shapes, last) = [scalars[number] for number in self.numbers], self._accepted
        same = all(map(operator.is_, given, last)) or repr(given) == repr(last)  # by repr, -0.0 is not 0.0
        if not self.conditions or (shapes == last_shapes and same):
            return
        run = Evaluator({}, dict(zip(self.scalars, scalars)), sizes_of(self.inputs, shapes))
        for (condition, reason), holds in zip(self.conditions, run(condition for condition, _ in self.conditions)):
            if not holds.array:
                values = ", ".join(f"{name}={run.scalars[name]!r}" for name in _read(condition))
                raise ArgumentError(reason + (f"\nThe call has {values}." if values else ""))
        self._accepted = shapes, given
