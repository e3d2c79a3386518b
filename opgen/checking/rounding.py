"""How far rounding may move a kernel's results from the reference's.

The reference runs again with an error of several units in the last place at every operation. What that does to each
element is its tolerance. So a tolerance follows the dtype, grows where large terms cancel, and covers both sides of a
choice that rounding could tip.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opgen.ir import activity, build, dtypes
from opgen.ir.evaluate import Evaluator, Value
from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import COMPARISONS, Axes, Node, Op, ordered, volume, walk
from opgen.runtime import reference

PAIRS = 4  # of runs with opposite errors, so that a near tie tips in one of the two
_ERROR = 16  # in epsilons of the compute dtype; the GPU's approximate instructions err by 2
_FLUSHED = 2**10  # in smallest normal numbers: those instructions flush denormals, which later factors scale up

_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MOD})
_LINEAR = {Op.SUB: Op.ADD, Op.DIV: Op.MUL, Op.NEG: Op.ABS}  # each with what does the same to magnitudes
_LINEAR |= {op: op for op in (Op.ADD, Op.MUL, Op.WHERE, Op.GATHER, Op.RESHAPE, Op.WINDOW, Op.REDUCE)}
_FUNCTIONS = frozenset(
    Op(name)
    for names in (
        "pow exp exp2 expm1 log log2 log1p sqrt rsqrt tanh sech2 sigmoid softplus erf erfc sin cos",
        "tan asin acos atan atan2 hypot sinh cosh lgamma digamma polygamma",
    )
    for name in names.split()
)


def _accumulates(node: Node) -> bool:
    return node.op is Op.DOT or (node.op in (Op.REDUCE, Op.SCATTER) and node.attr in ("sum", "prod"))


def _hashed(values: np.ndarray, seed: int, places: Any = 0) -> np.ndarray:
    """A number in [-1, 1) for each value. As in real rounding, equal values get equal errors, so ties stay ties."""
    bits = np.abs(np.array(values, np.float64, ndmin=1)).view(np.uint64) + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    bits += np.array(places, np.uint64, ndmin=1) * np.uint64(0xD1342543DE82EF95)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    return (bits.view(np.int64) * 2.0**-63).reshape(values.shape)


class _Rounded(Evaluator):
    """Errs by up to `error`, relatively, in each result that a kernel rounds and in each term of a sum."""

    def __init__(self, exact: Evaluator, error: float, seed: int) -> None:
        super().__init__(exact.arrays, exact.scalars, exact.sizes)
        self.error, self.seed = error, seed
        self._overflowed = False  # a NaN stands for a value that may have left its range

    def _off(self, value: Value, salt: int = 0, summed: Axes = ()) -> Value:
        """A term's error depends on its place along the `summed` axes: the same terms in another order do not tie."""
        if value.array.dtype.kind != "f" or not self.error:
            return value
        shape = [size if axis in summed else 1 for axis, size in zip(value.axes, value.array.shape)]
        noise = _hashed(value.array, self.seed + salt, np.arange(math.prod(shape)).reshape(shape))
        return Value(np.asarray(value.array * (1 + self.error * noise)), value.axes)

    def _node(self, node: Node, args: list[Value]) -> Value:
        sums = _accumulates(node) and not (node.op is Op.REDUCE and volume(node.over) == 1)
        if node.on_host or not dtypes.is_float(node.dtype) or not (sums or node.op in _ARITHMETIC | _FUNCTIONS):
            return super()._node(node, args)
        # Arithmetic takes its operands as they are, but for a constant or a scalar, which is rounded on the way in.
        inexact = [node.op not in _ARITHMETIC or arg.on_host for arg in node.args]
        if node.op is Op.POW:
            inexact[1] = False  # a negative number has only whole powers
        if node.op is Op.POLYGAMMA:
            inexact[0] = False  # its order
        args = [self._off(arg, PAIRS, node.over) if off else arg for arg, off in zip(args, inexact)]
        if node.op is not Op.DOT or not node.attr:
            return self._off(super()._node(node, args))
        half = node.attr.operands
        result = self._off(super()._node(node, [self._halved(arg, half) for arg in args]))
        return self._halved(result, half) if half == "bfloat16" else result

    def _halved(self, value: Value, dtype: str) -> Value:
        """With the error of rounding to half precision, as a product's operands have it, and its result may."""
        limits, array = ml_dtypes.finfo(dtypes.to_numpy(dtype)), value.array
        spacing = np.maximum(np.abs(array) * float(limits.eps), float(limits.smallest_subnormal) * (array != 0))
        moved = array + np.sign(self.error) * np.where(np.isfinite(array), spacing, 0) * _hashed(array, self.seed + 1)
        beyond = (np.abs(array) > float(limits.max)) & np.isfinite(array)
        self._overflowed |= bool(beyond.any())
        return Value(np.where(beyond, np.nan, moved), value.axes)


class _AsWritten(_Rounded):
    """Also rounds each step to the compute dtype, so that it overflows and underflows where the formula does.

    A sum or a product that may leave the range in some order of its terms is NaN. A mean of equal elements is exact.
    The nodes of the `chain` rule are one sum of products, whose terms and factors a kernel takes in any order.
    """

    def __init__(self, exact: Evaluator, error: float, seed: int, chain: Collection[Node] = ()) -> None:
        super().__init__(exact, error, seed)
        self._chain = chain
        self._terms: dict[Node, Value] = {}  # the sum of the magnitudes of a cotangent's terms
        self._reach: dict[Node, Value] = {}  # the same, without the factors that are under 1
        self._common: dict[Node, np.ndarray] = {}  # of each sum's terms where they are equal, and else NaN
        self._means: set[Node] = set()
        self.rankings: list[bytes] = []  # the ids that each top-k or sort chose
        self.guessed = False  # it compared a sum that may or may not have left the range

    def _node(self, node: Node, args: list[Value]) -> Value:
        if node.on_host:
            return super()._node(node, args)
        args = [_stored(value, arg.dtype) for arg, value in zip(node.args, args)]
        if node.op is Op.DOT and node.attr and node.attr.operands == "float16":
            args = list(map(self._unscaled, node.args, args))
        value = _stored(super()._node(node, args), node.dtype)
        if not dtypes.is_float(node.dtype):
            self.rankings += [value.array.tobytes()] * (node.op in (Op.TOP_K, Op.ARGSORT))
            if self._overflowed and node.op in (Op.TOP_K, Op.ARGSORT, *COMPARISONS):
                self.guessed |= any(np.isnan(arg.array).any() for arg in args)
            return value
        array, limits = value.array, np.finfo(node.dtype)
        if _accumulates(node):
            sizes = [np.where(x == -np.inf, 0, np.abs(x)) if x.dtype.kind == "f" else x for x, _ in args]
            if node.attr == "prod":
                sizes = [np.maximum(sizes[0], 1 / np.maximum(sizes[0], limits.smallest_subnormal))]
            reach = self._compute(node, [Value(x, arg.axes) for x, arg in zip(sizes, args)], value.axes)
            self._overflowed |= bool((reach.array >= limits.max).any())
            array = np.where(reach.along(value.axes) < limits.max, array, np.nan)
        if node in self._chain and self.error and node.op in _LINEAR:
            terms = self._bound(self._terms, node, args, 0).along(value.axes)
            if node.op in (Op.ADD, Op.SUB):
                array = array + self.error * terms * _hashed(terms, self.seed)
            array = np.where(self._bound(self._reach, node, args, 1).along(value.axes) < limits.max, array, np.nan)
        if node.op is Op.REDUCE and node.attr == "sum":
            terms = self._flattened(args[0], value.axes, node.over)
            highest = terms.max(-1, initial=-np.inf)
            self._common[node] = np.where(highest == terms.min(-1, initial=np.inf), highest, np.nan)
        elif node.op is Op.DIV and node.args[0] in self._common and _counts(node.args[1], node.args[0]):
            common = self._common[node.args[0]]
            array = np.where(np.isnan(common) | np.isnan(array), array, common)
            self._means.add(node)
        elif node.op is Op.SUB and node.args[1] in self._means:
            # The bare chain rule cancels a mean's rounding error out of a gradient. No kernel, or PyTorch, does.
            array = array + (array != 0) * self.error * args[1].along(value.axes) * _hashed(array, self.seed)
        if self.error and node.dtype == "float64" and node.op in (Op.MUL, Op.DIV):
            # The reference has no more range than the formula here, so past that range nothing is known.
            a, b = (np.abs(arg.along(value.axes)) for arg in args)
            left = (np.minimum(a, b) > 0) & (np.maximum(a, b) < np.inf) & ~(np.abs(array) >= limits.tiny)
            array = np.where(left | (np.isinf(array) & (np.maximum(a, b) < np.inf)), np.nan, array)
        elif self.error > 0:  # a kernel's functions may flush a denormal, and its gradients underflow elsewhere
            array = np.where(np.abs(array) < limits.tiny, array * 0, array)
        return Value(np.asarray(array), value.axes)

    def _unscaled(self, operand: Node, value: Value) -> Value:
        """A small factor is applied after a product, so its float16 operand may overflow without it."""
        reach = self._reach.get(operand)
        if reach is None or reach.axes != value.axes:
            return value
        return Value(np.where(reach.array < float(np.finfo(np.float16).max), value.array, np.nan), value.axes)

    def _bound(self, bounds: dict[Node, Value], node: Node, args: list[Value], least: float) -> Value:
        """A cotangent as it would be with no signs, and with no factor under `least`."""
        axes, sizes = ordered(node.axes.difference(self.step)), []
        for place, (arg, value) in enumerate(zip(node.args, args)):
            if arg in bounds and bounds[arg].axes == value.axes:
                value = bounds[arg]
            elif dtypes.is_float(arg.dtype):
                size = np.abs(value.array) ** (-1.0 if node.op is Op.DIV and place else 1.0)
                value = Value(np.asarray(np.fmax(size, least)), value.axes)
            sizes.append(value)
        unsigned = dataclasses.replace(node, op=_LINEAR[node.op])
        bounds[node] = self._compute(unsigned, sizes, axes)
        return bounds[node]


def _counts(divisor: Node, total: Node) -> bool:
    return divisor is build.cast(build.size(total.over), total.dtype)


def _stored(value: Value, dtype: str) -> Value:
    return Value(value.array.astype(np.float32).astype(np.float64), value.axes) if dtype == "float32" else value


def exact_outputs(graph: Graph, arrays: Sequence[np.ndarray], scalars: Mapping[str, float]) -> list[np.ndarray | None]:
    """The very values that a kernel must store in each output that has only correctly rounded steps; else None."""

    def inexact(node: Node) -> bool:
        adds = node.op is Op.SCAN or _accumulates(node)
        return adds or (node.op in _FUNCTIONS - {Op.SQRT} and not node.on_host)

    exact = [not any(map(inexact, walk([value]))) for value in graph.values]
    if not any(exact):
        return [None] * len(exact)
    values = reference.outputs(graph, _AsWritten(reference.evaluator(graph, arrays, scalars), 0, 0))
    computed = (dtypes.rounded(value, node.dtype) for value, node in zip(values, graph.values))
    return [dtypes.rounded(x, port.dtype) if ok else None for x, port, ok in zip(computed, graph.outputs, exact)]


def expect(
    graph: Graph,
    arrays: Sequence[np.ndarray],
    scalars: Mapping[str, float],
    *,
    extreme: bool = False,
    pairs: int = PAIRS,
    cotangents: Sequence[Port] = (),
) -> list[tuple[Any, Any]]:
    """For each output, the reference's values and how far each may be from what a correct kernel stores.

    On `extreme` inputs a kernel need only be as good as the formula as written, and only where that is finite.
    Fewer `pairs` of runs give tolerances sooner, and tighter ones. A backward lists its `cotangents`.
    """
    run = reference.evaluator(graph, arrays, scalars)
    exact, compute = reference.outputs(graph, run), np.finfo(graph.compute)
    spreads = [np.zeros(value.shape) for value in exact]
    with np.errstate(all="ignore"):
        errors = [(sign * _ERROR * float(compute.eps), seed) for seed in range(pairs) for sign in (1, -1)]
        chain = activity.between(graph.values, [graph.read(port) for port in cotangents])
        model = functools.partial(_AsWritten, chain=chain) if extreme else _Rounded
        trials = [model(run, *how) for how in [(0.0, 0)] * extreme + errors]
        for trial in trials:
            moved = reference.outputs(graph, trial)
            spreads = [np.maximum(old, distance(a, b)) for old, a, b in zip(spreads, moved, exact)]
        written = [trial for trial in trials if isinstance(trial, _AsWritten)]
        if len({tuple(trial.rankings) for trial in written}) > 1 or any(trial.guessed for trial in written):
            spreads = [spread + np.inf for spread in spreads]  # rounding decides a choice: no result is the right one
        tolerances = []
        for port, value, spread in zip(graph.outputs, exact, spreads):
            if not dtypes.holds_floats(port.dtype):
                tolerances.append(np.where(spread > 0, np.inf, 0))
                continue
            spread = np.where(np.isfinite(value), spread, np.inf) if extreme else spread
            stored, moving = ml_dtypes.finfo(dtypes.to_numpy(port.dtype)), spread[(spread > 0) & (spread < np.inf)]
            typical = np.median(moving) if moving.size else 0.0  # a few runs may all happen to leave an element alone
            computed = np.maximum(2 * spread, typical) + _FLUSHED * float(compute.tiny)
            size = np.where(np.isfinite(value), np.abs(value), 0)
            size = np.where(np.abs(size - float(stored.max)) < computed, np.inf, size + computed)  # it may overflow
            tolerances.append(computed + np.maximum(size * float(stored.eps), float(stored.smallest_subnormal)) / 2)
    return list(zip(exact, tolerances))


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, where NaN is 0 from NaN and infinitely far from all else, and unequal integers are at least 1 apart."""
    with np.errstate(all="ignore"):
        gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
        gap = np.where(np.isnan(gap), np.inf, gap) if b.dtype.kind not in "iub" else np.maximum(gap, 1)
        return np.where((a == b) | ((a != a) & (b != b)), 0.0, gap)
