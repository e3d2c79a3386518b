"""Evaluates nodes in NumPy, with every float a float64. It defines what a graph means."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import build, pointwise
from opgen.ir.nodes import COMPARISONS, POINTWISE, Axes, Axis, Node, Op, Scan, ordered, walk

_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "peak": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


class Value(NamedTuple):
    """An array with one dimension for each of its axes."""

    array: np.ndarray
    axes: Axes

    def along(self, axes: Axes) -> np.ndarray:
        """The array with its dimensions in the order of `axes`, and a 1 for each that it lacks."""
        moved = self.array.transpose([self.axes.index(axis) for axis in axes if axis in self.axes])
        return np.expand_dims(moved, [place for place, axis in enumerate(axes) if axis not in self.axes])


def _operands(node: Node) -> Sequence[Node]:
    if node.op is Op.SCAN:  # a step's own nodes are evaluated by the scan
        step = Scan.of(node).step()
        inside = set(step)
        return [arg for user in (node, *step) for arg in _operands_in_step(user) if arg not in inside]
    return node.args[:1] if node.op in (Op.CUSTOM, Op.TRACE) else node.args


def _operands_in_step(node: Node) -> Sequence[Node]:
    return node.args[:1] if node.op is Op.CUSTOM else node.args


class Evaluator:
    """Holds one call's arrays, scalars and run-time sizes.

    `adjust` may change any node's value before its users see it.
    """

    def __init__(
        self,
        arrays: Mapping[str, Value],
        scalars: Mapping[str, float],
        sizes: Mapping[str, int],
        adjust: Callable[[Node, Value, list[Value]], Value] | None = None,
    ) -> None:
        self.arrays, self.scalars, self.sizes, self.adjust = arrays, scalars, sizes, adjust
        self.step: dict[Axis, int] = {}  # inside a scan, time is one position and not a dimension

    def __call__(self, roots: Iterable[Node]) -> list[Value]:
        roots = list(roots)
        order = walk(roots, _operands)
        uses = Counter([*roots, *(arg for node in order for arg in _operands(node))])
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node in order:
                operands = _operands(node)
                if node.op is Op.SCAN:
                    traced = [n.args[1] for n in order if n.op is Op.TRACE and n.args[0] is node]
                    values[node] = self._scan(node, values, traced)
                elif node.op in (Op.TRACE, Op.FINAL):
                    values[node] = values[operands[0]][node.args[1] if node.op is Op.TRACE else node.attr]
                else:
                    values[node] = self._node(node, [values[arg] for arg in operands])
                for arg in operands:
                    uses[arg] -= 1
                    if not uses[arg]:
                        del values[arg]
        return [values[root] for root in roots]

    def shape(self, axes: Iterable[Axis]) -> tuple[int, ...]:
        return tuple(axis.size if isinstance(axis.size, int) else self.sizes[axis.size] for axis in axes)

    def spread(self, value: Value, axes: Axes) -> np.ndarray:
        return np.broadcast_to(value.along(axes), self.shape(axes))

    def _flattened(self, value: Value, kept: Axes, last: Axes) -> np.ndarray:
        return self.spread(value, kept + last).reshape(*self.shape(kept), math.prod(self.shape(last)))

    def _node(self, node: Node, args: list[Value]) -> Value:
        value = self._compute(node, args, ordered(node.axes.difference(self.step)))
        return self.adjust(node, value, args) if self.adjust else value

    def _compute(self, node: Node, args: list[Value], axes: Axes) -> Value:
        if node.op in POINTWISE:
            arrays = [arg.along(axes) for arg in args]
            if node.op in COMPARISONS and node.args[0].dtype == "float32":
                # `x > 0.1` compares with the float32 nearest 0.1, as a kernel does.
                arrays = [a.astype(np.float32) if arg.on_host else a for a, arg in zip(arrays, node.args)]
            return Value(pointwise.apply(node.op, arrays, node.dtype, node.attr), axes)
        kept = tuple(axis for axis in axes if axis not in node.into)
        match node.op:
            case Op.INPUT:
                given = self.arrays[node.attr[0]]
                return Value(pointwise.widen(given.array, node.dtype), given.axes)
            case Op.SCALAR:
                return Value(pointwise.widen(self.scalars[node.attr], node.dtype), ())
            case Op.CONST:
                return Value(pointwise.widen(node.attr, node.dtype), ())
            case Op.SIZE:
                return Value(np.asarray(math.prod(self.shape(node.over)), np.int64), ())
            case Op.IOTA:
                shape = self.shape(node.into)
                return Value(np.arange(math.prod(shape), dtype=np.int64).reshape(shape), node.into)
            case Op.CUSTOM:
                return Value(self.spread(args[0], axes), axes)
            case Op.REDUCE:
                start = build.identity(node.attr, node.dtype).attr
                rows = np.ascontiguousarray(self._flattened(args[0], axes, node.over))  # so that a sum is pairwise
                result = _REDUCERS[node.attr].reduce(rows, axis=-1, initial=start)
                if node.attr in ("max", "peak", "min") and rows.dtype.kind == "f":  # +0 is above -0
                    winner = -0.0 if node.attr == "min" else 0.0
                    present = ((rows == 0) & (np.signbit(rows) == np.signbit(winner))).any(-1)
                    result = np.where((result == 0) & present, winner, result)
                return Value(np.asarray(result), axes)
            case Op.GATHER:
                return self._gather(args[0], args[1], node.over, axes)
            case Op.SCATTER:
                entries, ids = (self._flattened(arg, kept, node.over) for arg in args)
                start = build.identity(node.attr, node.dtype).attr
                total = np.full((*self.shape(kept), math.prod(self.shape(node.into))), start, entries.dtype)
                if total.size:
                    places = (*np.indices(ids.shape, sparse=True)[:-1], ids)
                    _REDUCERS[node.attr].at(total, places, entries)
                    if node.attr == "max" and entries.dtype.kind == "f":  # +0 is above -0
                        present = np.zeros(total.shape, bool)
                        np.logical_or.at(present, places, (entries == 0) & ~np.signbit(entries))
                        total = np.where((total == 0) & present, 0.0, total)
                return Value(total.reshape(self.shape(kept + node.into)), kept + node.into)
            case Op.TOP_K:
                ranking = _order(self._flattened(args[0], kept, node.over), descending=True)
                return Value(ranking[..., : node.into[0].length], kept + node.into)
            case Op.ARGSORT:
                return Value(_order(self._flattened(args[0], kept, node.over), node.attr), kept + node.into)
            case Op.RESHAPE:
                rows = self._flattened(args[0], kept, node.over)
                return Value(rows.reshape(self.shape(kept + node.into)), kept + node.into)
            case Op.WINDOW:
                rows = self._flattened(args[0], kept, node.over)
                result = np.zeros(self.shape(kept + node.into), rows.dtype)
                source = np.arange(result.shape[-1]) + node.attr
                inside = (source >= 0) & (source < rows.shape[-1])
                result[..., inside] = rows[..., source[inside]]
                return Value(result, kept + node.into)
            case Op.DOT:
                number = {axis: place for place, axis in enumerate(axes + node.over)}
                terms = [part for arg in args for part in (arg.array, [number[axis] for axis in arg.axes])]
                return Value(np.einsum(*terms, [number[axis] for axis in axes], optimize=True), axes)
        raise AssertionError(f"{node} has no meaning outside the scheduler")

    def _gather(self, x: Value, ids: Value, over: Axes, axes: Axes) -> Value:
        kept = tuple(axis for axis in x.axes if axis not in over)
        rows = self._flattened(x, kept, over)
        if not rows.shape[-1]:
            return Value(np.zeros(self.shape(axes), rows.dtype), axes)
        places = [Value(np.arange(size), (axis,)).along(axes) for axis, size in zip(kept, self.shape(kept))]
        return Value(np.asarray(rows[(*places, ids.along(axes))]), axes)

    def _scan(self, loop: Node, outer: Mapping[Node, Value], traced: list[Node]) -> dict[Node | int, Value]:
        """The value at every step of each node in `traced`, and each final carry under its number."""
        scan = Scan.of(loop)
        time, (steps,) = scan.time, self.shape([scan.time])
        shapes = [ordered(hole.axes - {time}) for hole in scan.holes]
        carries = [Value(self.spread(outer[start], axes), axes) for start, axes in zip(scan.initial, shapes)]
        results: dict[Node | int, Value] = {}
        for node in traced:
            axes = (time, *ordered((node.axes | scan.lengths.axes) - {time}))
            results[node] = Value(pointwise.widen(np.zeros(self.shape(axes)), node.dtype), axes)
        step = walk((*scan.following, *traced), lambda node: _operands_in_step(node) if node.holes else ())
        for t in reversed(range(steps)) if scan.reverse else range(steps):
            self.step[time] = t
            now = dict(zip(scan.holes, carries))
            for node in step:
                if not node.holes:
                    now[node] = _at(outer[node], time, t)
                elif node not in now:
                    now[node] = self._node(node, [now[arg] for arg in _operands_in_step(node)])
            lengths = outer[scan.lengths]
            for node in traced:
                axes = results[node].axes[1:]
                results[node].array[t] = np.where(t < lengths.along(axes), now[node].along(axes), False)
            carries = [
                Value(np.where(t < lengths.along(axes), now[following].along(axes), carry.array), axes)
                for following, carry, axes in zip(scan.following, carries, shapes)
            ]
        self.step.pop(time, None)
        return results | dict(enumerate(carries))


def _order(rows: np.ndarray, descending: bool) -> np.ndarray:
    """Ties go to the lower index, and NaN ranks highest."""
    if not descending:
        return np.argsort(rows, axis=-1, kind="stable")
    return rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], axis=-1, kind="stable")[..., ::-1]


def _at(value: Value, axis: Axis, index: int) -> Value:
    if axis not in value.axes:
        return value
    rest = tuple(other for other in value.axes if other != axis)
    return Value(np.asarray(value.along((axis, *rest))[index]), rest)
