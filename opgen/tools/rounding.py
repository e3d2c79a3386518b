"""How far rounding may move a kernel's results from the reference's.

The reference runs again with an error of several units in the last place at every operation. What that does to each
element is its tolerance. So a tolerance follows the dtype, grows where large terms cancel, and covers both sides of a
choice that rounding could tip.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opgen.ir import dtypes
from opgen.ir.evaluate import Evaluator, Value
from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op
from opgen.runtime import reference

_PAIRS = 4  # of runs with opposite errors, so that a near tie tips in one of the two
_ERROR = 16  # in epsilons of the compute dtype; the GPU's approximate instructions err by 2
_FLUSHED = 2**10  # in smallest normal numbers: those instructions flush denormals, which later factors scale up

_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MOD})
_FUNCTIONS = frozenset(
    Op(name)
    for name in "pow exp exp2 expm1 log log2 log1p sqrt rsqrt tanh sigmoid softplus erf sin cos".split()  # noqa: SIM905
)


def _hashed(values: np.ndarray, seed: int) -> np.ndarray:
    """A number in [-1, 1) for each value. As in real rounding, equal values get equal errors, so ties stay ties."""
    bits = np.abs(np.array(values, np.float64, ndmin=1)).view(np.uint64) + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    return (bits.view(np.int64) * 2.0**-63).reshape(values.shape)


class _Rounded(Evaluator):
    """Errs by up to `error`, relatively, in each result that a kernel rounds and in each term of a sum."""

    def __init__(self, exact: Evaluator, error: float, seed: int) -> None:
        super().__init__(exact.arrays, exact.scalars, exact.sizes)
        self.error, self.seed = error, seed

    def _off(self, value: Value, salt: int = 0) -> Value:
        if value.array.dtype.kind != "f":
            return value
        return Value(np.asarray(value.array * (1 + self.error * _hashed(value.array, self.seed + salt))), value.axes)

    def _node(self, node: Node, args: list[Value]) -> Value:
        sums = node.op in (Op.DOT, Op.SCATTER) or (node.op is Op.REDUCE and node.attr in ("sum", "prod"))
        if node.on_host or not dtypes.is_float(node.dtype) or not (sums or node.op in _ARITHMETIC | _FUNCTIONS):
            return super()._node(node, args)
        # Arithmetic takes its operands as they are, but for a constant or a scalar, which is rounded on the way in.
        inexact = [node.op not in _ARITHMETIC or arg.on_host for arg in node.args]
        if node.op is Op.POW:
            inexact[1] = False  # a negative number has only whole powers
        args = [self._off(arg, _PAIRS) if off else arg for arg, off in zip(args, inexact)]
        return self._off(super()._node(node, args))


def expect(graph: Graph, arrays: Sequence[np.ndarray], scalars: Mapping[str, float]) -> list[tuple[Any, Any]]:
    """For each output, the reference's values and how far each may be from what a correct kernel stores."""
    run = reference.evaluator(graph, arrays, scalars)
    exact, compute = reference.outputs(graph, run), np.finfo(graph.compute)
    spreads = [np.zeros(value.shape) for value in exact]
    with np.errstate(all="ignore"):
        for seed in range(_PAIRS):
            for sign in (1, -1):
                moved = reference.outputs(graph, _Rounded(run, sign * _ERROR * float(compute.eps), seed))
                spreads = [np.maximum(old, distance(a, b)) for old, a, b in zip(spreads, moved, exact)]
        tolerances = []
        for port, value, spread in zip(graph.outputs, exact, spreads):
            if not dtypes.is_float(port.dtype):
                tolerances.append(np.where(spread > 0, np.inf, 0))
                continue
            stored, moving = ml_dtypes.finfo(dtypes.to_numpy(port.dtype)), spread[(spread > 0) & (spread < np.inf)]
            typical = np.median(moving) if moving.size else 0.0  # a few runs may all happen to leave an element alone
            computed = np.maximum(2 * spread, typical) + _FLUSHED * float(compute.tiny)
            size = np.where(np.isfinite(value), np.abs(value), 0) + computed
            tolerances.append(computed + np.maximum(size * float(stored.eps), float(stored.smallest_subnormal)) / 2)
    return list(zip(exact, tolerances))


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|, where NaN is 0 from NaN and infinitely far from all else, and unequal integers are at least 1 apart."""
    with np.errstate(all="ignore"):
        gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
        gap = np.where(np.isnan(gap), np.inf, gap) if b.dtype.kind not in "iub" else np.maximum(gap, 1)
        return np.where((a == b) | ((a != a) & (b != b)), 0.0, gap)
