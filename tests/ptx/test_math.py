"""CUDA's math library and the helpers' conversions, compiled by NVRTC and run as PTX, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import ptx
from opgen.emit import helpers
from opgen.runtime.cuda import nvrtc

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ORDINARY, POSITIVE = np.linspace(-9, 9, 1001), np.geomspace(1e-3, 90, 1001)
HUGE = np.geomspace(1, 1e38, 1001)  # sines of these take the slow path, with its table, local array and call
# The oracle, the first operands, and the most ulps that CUDA's programming guide allows in float and in double.
FUNCTIONS = {
    "sin(a)": (np.sin, HUGE, 2, 2),
    "cos(a)": (np.cos, HUGE, 2, 2),
    "tan(a)": (np.tan, HUGE, 4, 2),
    "exp(a)": (np.exp, 9 * ORDINARY, 2, 1),
    "expm1(a)": (np.expm1, ORDINARY, 1, 1),
    "log(a)": (np.log, 1e-40 * HUGE, 1, 1),
    "log1p(a)": (np.log1p, POSITIVE, 1, 1),
    "tanh(a)": (np.tanh, ORDINARY, 2, 1),
    "erf(a)": (np.vectorize(math.erf), ORDINARY, 2, 2),
    "erfc(a)": (np.vectorize(math.erfc), ORDINARY, 4, 5),
    "lgamma(a)": (np.vectorize(lambda n: math.log(math.factorial(int(n) - 1))), np.arange(3.0, 170), 6, 4),
    "asinh(a)": (np.arcsinh, ORDINARY, 3, 3),
    "cbrt(a)": (np.cbrt, ORDINARY, 1, 1),
    "sqrt(a)": (np.sqrt, POSITIVE, 0, 0),
    "rsqrt(a)": (lambda a: a**-0.5, POSITIVE, 2, 1),
    "atan2(a, b)": (np.arctan2, ORDINARY, 3, 2),
    "pow(a, b)": (np.power, POSITIVE, 4, 2),
    "hypot(a, b)": (np.hypot, ORDINARY, 3, 2),
    "fmod(a, b)": (np.fmod, HUGE, 0, 0),
    "a / b": (np.divide, HUGE * 1e-40, 0, 0),
}
APPROXIMATE = {"ex2(a)": (np.exp2, 2), "rcp(a)": (np.reciprocal, 1), "rsqrtf(a)": (lambda a: a**-0.5, 2)}
EXPRESSIONS = [
    *((text, kind) for text in FUNCTIONS for kind in ("float", "double")),
    *((text, "float") for text in [*APPROXIMATE, "pack_f16(a, b)", "pack_bf16(a, b)", "unpack_f16(a)"]),
    *((text, "double") for text in ["double_to_f16(a)", "double_to_bf16(a)"]),
]
NAMES = ["ex2", "rcp", "pack_f16", "pack_bf16", "unpack_f16", "double_to_f16", "double_to_bf16"]
SOURCE = (
    helpers.joined(helper.text for helper in helpers.needed(NAMES))
    + "\n"
    + "".join(
        f"""
    extern "C" __global__ void k{number}(const double* as, const double* bs, double* y) {{
        const {kind} a = as[blockIdx.x], b = bs[blockIdx.x];
        y[blockIdx.x] = {text};
    }}"""
        for number, (text, kind) in enumerate(EXPRESSIONS)
    )
)


def evaluate(text, kind, a, b=0):
    a, b = (np.array(side, np.float64) for side in np.broadcast_arrays(a, b))
    y = np.zeros_like(a)
    module = ptx.load(nvrtc.compile_source(SOURCE, "sm_90").ptx)
    module.kernel(f"k{EXPRESSIONS.index((text, kind))}").launch(y.size, 1, [x.ctypes.data for x in (a, b, y)])
    return y


@pytest.mark.parametrize("text", FUNCTIONS)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_math_library_keeps_its_bounds(text, kind, dtype):
    oracle, a, *most = FUNCTIONS[text]
    operands = [x.astype(dtype) for x in (a, np.cos(np.arange(a.size)) * 7)][: 1 + text.endswith((" b", " b)"))]
    wanted = oracle(*(x.astype(np.longdouble) for x in operands))
    if most[kind == "double"] == 0:
        wanted = oracle(*operands)
    ulps = np.abs(evaluate(text, kind, *operands) - wanted.astype(dtype)) / np.spacing(np.abs(wanted).astype(dtype))
    assert ulps.max() <= most[kind == "double"]


@pytest.mark.parametrize("text", APPROXIMATE)
def test_approximate_instructions_err_as_the_hardware_may(text):
    oracle, most = APPROXIMATE[text]
    x = np.random.default_rng(0).uniform(2, 120, 20_000).astype(np.float32).astype(np.float64)
    error = (evaluate(text, "float", x) - oracle(x)) / np.spacing(oracle(x).astype(np.float32))
    assert 0.9 * most < np.abs(error).max() <= most


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_device_halves_round_once_to_nearest_even(name, dtype):
    every = np.arange(2**16, dtype=np.uint16)
    np.testing.assert_array_equal(evaluate("unpack_f16(a)", "float", every), every.view(np.float16))
    values = every.view(dtype).astype(np.float64)
    top = int(np.argmax(np.isinf(values)))
    ties = (values[:top] + np.append(values[1:top], 2 * values[top - 1] - values[top - 2])) / 2
    x = np.concatenate([values, ties, -ties]).astype(np.float32)
    packed = evaluate(f"pack_{name}(a, b)", "float", x, x[::-1]).astype(np.uint32).view(dtype).astype(np.float64)
    np.testing.assert_array_equal(packed, np.stack([x, x[::-1]], 1).astype(dtype).astype(np.float64).ravel())
    # Rounding through float32 would turn each of these into a tie.
    np.testing.assert_array_equal(evaluate(f"double_to_{name}(a)", "double", np.nextafter(ties, 0)), every[:top])
    np.testing.assert_array_equal(
        evaluate(f"double_to_{name}(a)", "double", np.nextafter(ties, np.inf)), every[:top] + 1
    )
