"""Evaluates the part of a plan that is made of scalars and sizes alone, in float64."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgen.ir import pointwise
from opgen.ir.nodes import Op
from opgen.ir.plan import HostValue, resolve


def evaluate(program: Sequence[HostValue], scalars: Mapping[str, float], sizes: Mapping[str, int]) -> list[Any]:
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
