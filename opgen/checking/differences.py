"""Tests a gradient against central differences of the forward, in float64, along random directions.

The displaced runs repeat every choice of the first: the branch of a `where`, the ids of a top-k, the winners of a
maximum, the value under `stop_gradient`. So they see the smooth piece that the gradient belongs to, even at a kink.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opgen.ir import activity, build, dtypes
from opgen.ir.evaluate import Evaluator, Value
from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op, walk
from opgen.runtime import reference

_DIRECTIONS = 2
_STEPS = (1e-6, 1e-9, 1e-3)  # relative to each element; later ones are for near a pole, and for a faint gradient
_BLURRED = 1e-3  # a step whose tolerance is more than this share of the gradient's terms shows nothing
_RELATIVE = 1e-5  # of the size of the terms of a directional derivative
_ROUNDING = 64 * 2.0**-52

_FLAT = (Op.STOP, Op.SIGN, Op.FLOOR, Op.CEIL, Op.ROUND, Op.FLOORDIV)


def surrogates(graph: Graph) -> set[int]:
    """The inputs behind a custom gradient that stands in where there is no derivative, such as a rounding's."""
    found = set()
    for node in graph.nodes():
        if node.op is Op.CUSTOM:
            reached = activity.sources([node.args[0]])
            found |= set(activity.sources(arg for arg, _ in activity.custom_arguments(node) if arg not in reached))
    return {number for number, port in enumerate(graph.inputs) if graph.read(port) in found}


def has_custom_gradient(graph: Graph) -> bool:
    return any(node.op is Op.CUSTOM for node in walk(graph.values))


def _chooses(node: Node) -> bool:
    if not any(dtypes.is_float(arg.dtype) for arg in node.args):
        return False
    kinked = node.op in (Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.MOD, Op.NARROW)
    extreme = node.op in (Op.REDUCE, Op.SCATTER) and node.attr in ("max", "min")
    return kinked or extreme or node.op in _FLAT or not dtypes.is_float(node.dtype)


def _continued(node: Node, first: Value, before: list[Value], now: list[Value]) -> Value:
    """The value of a node that chooses, had it chosen as in the first run. Tied winners share evenly."""
    if node.op in _FLAT or not dtypes.is_float(node.dtype):
        return first
    if node.op is Op.SCATTER:
        return _scattered(node, first, before, now)
    over = tuple(axis for axis in node.over if axis in before[0].axes)
    axes = first.axes + over
    old, moves = [x.along(axes) for x in before], [b.along(axes) - a.along(axes) for a, b in zip(before, now)]
    moves = [np.where(np.isfinite(x), move, 0) for x, move in zip(old, moves)]
    if node.op is Op.REDUCE:
        wins, last = old[0] == first.along(axes), tuple(range(len(first.axes), len(axes)))
        change = np.where(wins, moves[0], 0).sum(last) / np.maximum(wins.sum(last), 1)
    elif node.op in (Op.MAXIMUM, Op.MINIMUM):
        change = np.where(old[0] == old[1], (moves[0] + moves[1]) / 2, np.where(old[0] == first.array, *moves))
    elif node.op is Op.MOD:
        change = moves[0] - old[0] // old[1] * moves[1]
    else:
        change = moves[0] * (np.sign(old[0]) if node.op is Op.ABS else 1)
    return Value(np.asarray(first.array + change), first.axes)


def _scattered(node: Node, first: Value, before: list[Value], now: list[Value]) -> Value:
    """The same for a scattered maximum."""
    given = {"first": first, "old": before[0], "ids": before[1], "new": now[0]}
    dtype = dict.fromkeys(given, "float64") | {"ids": "int64"}
    top, old, ids, new = (build.tensor(name, dtype[name], x.axes, "float64") for name, x in given.items())
    finite = build.less(build.apply(Op.ABS, old), np.inf)
    wins = build.all_of([build.equal(old, build.gather(top, node.into, ids)), finite])
    moved, ties = (
        build.scatter(build.where(wins, x, 0, "float64"), ids, node.over, node.into) for x in (build.sub(new, old), 1)
    )
    sizes = {str(axis.size): n for x in given.values() for axis, n in zip(x.axes, x.array.shape)}
    return Evaluator(given, {}, sizes)([build.add(top, build.div(moved, build.apply(Op.MAXIMUM, ties, 1)))])[0]


class Differences:
    """The forward around one point. `outputs` are its values there."""

    def __init__(self, graph: Graph, arrays: Sequence[np.ndarray], scalars: Mapping[str, float]) -> None:
        self.graph, self.arrays, self.scalars = graph, arrays, scalars
        self._choices: list[tuple[Value, list[Value]]] = []

        def record(node: Node, value: Value, args: list[Value]) -> Value:
            if _chooses(node):
                self._choices.append((value, args))
            return value

        self.outputs = reference.evaluate(graph, arrays, scalars, adjust=record)

    def _displaced(self, number: int, array: np.ndarray) -> list[np.ndarray]:
        choices = iter(self._choices)

        def repeat(node: Node, value: Value, args: list[Value]) -> Value:
            return _continued(node, *next(choices), args) if _chooses(node) else value

        arrays = [*self.arrays[:number], array, *self.arrays[number + 1 :]]
        return reference.evaluate(self.graph, arrays, self.scalars, adjust=repeat)

    def _slope(self, number: int, move: np.ndarray, weights: Mapping[int, np.ndarray]) -> float:
        """Half of what the weighted sum of the outputs gains from `-move` to `move`."""
        x = self.arrays[number].astype(np.float64)
        up, down = self._displaced(number, np.asarray(x + move)), self._displaced(number, np.asarray(x - move))
        return sum(float(np.sum(w * (up[n] - down[n]), where=w != 0)) for n, w in weights.items()) / 2

    def compare(
        self, number: int, gradient: np.ndarray, weights: Mapping[int, np.ndarray], rng: np.random.Generator
    ) -> Iterator[tuple[float, float, float, float]]:
        """Along each direction of one input: the slopes by `gradient` and by differences, a tolerance, and a scale.

        `weights` are the cotangents behind the gradient, by output, and are 0 where an output is not finite.
        """
        x = self.arrays[number].astype(np.float64)
        usable = np.isfinite(x) & np.isfinite(gradient)
        with np.errstate(all="ignore"):
            size = sum(_norm(np.where(w != 0, w * self.outputs[n], 0)) for n, w in weights.items())
        for _ in range(_DIRECTIONS):
            direction = np.where(usable, np.where(x == 0, 1, x), 0) * rng.normal(size=x.shape)
            terms = np.where(usable, gradient, 0) * direction
            scale = _norm(terms)
            for step in _STEPS:
                with np.errstate(all="ignore"):
                    near, far = (self._slope(number, h * direction, weights) / h for h in (step, 2 * step))
                tolerance = _RELATIVE * scale + 4 * abs(near - far) + _ROUNDING * size / step
                if np.isfinite(tolerance) and (tolerance <= _BLURRED * max(scale, abs(near)) or scale == near == 0):
                    yield float(terms.sum()), near, tolerance, scale
                    break


def _norm(array: np.ndarray) -> float:
    return float(np.hypot.reduce(np.ravel(array), initial=0.0))
