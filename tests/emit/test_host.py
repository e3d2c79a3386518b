"""Arithmetic on scalars in a C launcher gives what it gives in Python, on ordinary and extreme operands."""

import ctypes
import itertools
import math
from pathlib import Path

import from_c
import numpy as np

import opgen.templates
from opgen.emit import host
from opgen.ir import dtypes
from opgen.ir.nodes import COMPARISONS, Op
from opgen.ir.plan import HostValue
from opgen.runtime.host_values import HostValues

OPERANDS = {
    "float64": [0.0, -0.0, 0.1, 0.5, -2.5, 3.0, 1 + 2**-8 + 2**-30, 3e-8, 65520.0, -1e30, 3.4e38, math.inf, math.nan],
    "int64": [0, 1, -1, 2, -7, 300, 2**62 + 1, -(2**63)],
}
OPERANDS["float64"] += np.random.default_rng(0).uniform(-1, 3, 40).tolist()  # enough to meet a last bit that differs
OPERANDS["float32"] = [*OPERANDS["float64"], float(np.float32(0.1))]
OPERANDS["bool"] = [0, 1]
BINARY = "add sub mul div floordiv mod pow atan2 hypot maximum minimum or_else lt le eq and or xor"


def cases():
    """Each as the dtypes of its operands, and the value."""
    for dtype, kind in (("float64", "double"), ("int64", "int64_t"), ("bool", "bool")):
        for op in host._PATTERNS[kind]:
            logical = op in (Op.AND, Op.OR, Op.XOR, Op.NOT)
            if op is Op.WHERE:
                yield ("bool", dtype, dtype), HostValue(op.value, (0, 1, 2), dtype)
            elif (logical and dtype != "float64") or (not logical and dtype != "bool"):
                count, result = 1 + (op.value in BINARY.split()), "bool" if op in COMPARISONS else dtype
                yield (dtype,) * count, HostValue(op.value, tuple(range(count)), result)
    yield ("float32", "float32"), HostValue("le", (0, 1), "bool")
    for source, target in itertools.permutations(("float64", "int64", "bool"), 2):
        yield (source,), HostValue("cast", (0,), target)
    for stored in host._NARROWED:
        dtype = dtypes.widened(stored, "float64")
        yield (dtype,), HostValue("narrow", (0,), dtype, stored)


def program(operands, value):
    return [*(HostValue("scalar", (), dtype, "abc"[number]) for number, dtype in enumerate(operands)), value]


def test_every_operation_agrees(tmp_path):
    functions = ['#include "host.h"']
    for number, (operands, value) in enumerate(cases()):
        lines, names = host.print_values(program(operands, value), dict(zip("abc", "abc")), str, str)
        parameters = ", ".join(f"{host._TYPES[dtype]} {name}" for dtype, name in zip(operands, "abc"))
        body = f"{' '.join(lines)} return {names[-1]};"
        functions.append(f'extern "C" {host._TYPES[value.dtype]} f{number}({parameters}) {{ {body} }}')
    (tmp_path / "values.cpp").write_text("\n".join(functions))
    folders = (Path(opgen.templates.__file__).parent / "c", Path(from_c.__file__).parent / "include")
    flags = ("-std=c++17", "-O1", "-shared", "-fPIC", *(f"-I{folder}" for folder in folders))
    from_c.run("c++", *flags, tmp_path / "values.cpp", "-o", tmp_path / "values.so")
    library = ctypes.CDLL(str(tmp_path / "values.so"))
    types = {"float64": ctypes.c_double, "float32": ctypes.c_double, "int64": ctypes.c_int64, "bool": ctypes.c_bool}
    for number, (operands, value) in enumerate(cases()):
        function, python = library[f"f{number}"], HostValues(program(operands, value), {})
        function.argtypes, function.restype = [types[dtype] for dtype in operands], types[value.dtype]
        for given in itertools.product(*map(OPERANDS.get, operands)):
            if value.op == "pow" and value.dtype == "int64" and given[1] < 0:
                continue  # NumPy refuses it
            found, expected = function(*given), python(dict(zip("abc", given)))[-1]
            assert repr(found) == repr(expected), (value, given)
