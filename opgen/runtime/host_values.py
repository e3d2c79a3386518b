"""Evaluates the part of a plan that is made of scalars and sizes alone, in float64."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opgen.ir import pointwise
from opgen.ir.nodes import Op
from opgen.ir.plan import HostValue, resolve
from opgen.runtime.memo import kept


class HostValues:
    """A program's values at fixed sizes, as a function of the scalars.

    Evaluating takes as long as ten launches. So a scalar that is only passed on, such as a key or a rate, is converted
    at each call: `passed` has its name and conversion, by number. The rest is remembered under its `operands`.
    """

    def __init__(self, program: Sequence[HostValue], sizes: Mapping[str, int]) -> None:
        self._program, self._sizes = program, sizes
        passed: dict[int, tuple[str, Callable[[Any], Any]]] = {}
        operands: set[str] = set()
        for number, value in enumerate(program):
            op, sources = Op(value.op), [passed[arg] for arg in value.args if arg in passed]
            if op is Op.SCALAR and value.dtype in ("float64", "int64"):
                passed[number] = value.attr, float if value.dtype == "float64" else int
            elif op is Op.CAST and value.dtype == "float32" and sources and sources[0][1] is float:
                passed[number] = sources[0][0], _float32
            else:
                operands.update([value.attr] if op is Op.SCALAR else [name for name, _ in sources])
        self.passed, self.operands = passed, sorted(operands)
        self._known: dict[str, list[Any]] = {}

    def computed(self, scalars: Mapping[str, float]) -> list[Any]:
        """The values, of which those in `passed` may be another call's. The list must not be changed."""
        key = repr([scalars[name] for name in self.operands])  # by repr, -0.0 is not 0.0
        known = self._known.get(key)
        return kept(self._known, key, _evaluate(self._program, scalars, self._sizes), 256) if known is None else known

    def __call__(self, scalars: Mapping[str, float]) -> list[Any]:
        values = self.computed(scalars).copy()
        for number, (name, convert) in self.passed.items():
            values[number] = convert(scalars[name])
        return values


def _float32(number: float) -> float:
    """A number that `struct` packs as the nearest float32. By itself, that may refuse to overflow to infinity."""
    return number if -3e38 < number < 3e38 else ctypes.c_float(number).value


def _evaluate(program: Sequence[HostValue], scalars: Mapping[str, float], sizes: Mapping[str, int]) -> list[Any]:
    """Each value as the Python number that a kernel is passed."""
    values: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for value in program:
            op = Op(value.op)
            if op is Op.SIZE:
                given: Any = math.prod(resolve(size, sizes) for size in value.attr)
            elif op in (Op.SCALAR, Op.CONST):
                given = scalars[value.attr] if op is Op.SCALAR else value.attr
            else:
                args = [values[number] for number in value.args]
                if value.dtype == "bool" and program[value.args[0]].dtype == "float32":
                    args = [arg.astype(np.float32) for arg in args]
                given = pointwise.apply(op, args, value.dtype, value.attr)
            values.append(pointwise.widen(given, value.dtype))
        return [array.astype(value.dtype).item() for array, value in zip(values, program)]
