"""The simulator's conversions, approximate instructions, math functions and intrinsics."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from opgen.runtime import simulator

UNARY = "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf erfc sin cos sinpi cospi fabs floor ceil rint trunc"
BINARY = "fmod pow fmax fmin copysign"
FOLDED = " + ".join(
    f"({name}({x}) != {name}({x} + a))" for name in ("tanh", "erf", "expm1", "log1p") for x in (0.2, 0.3, 0.7, 0.8)
)
EXPRESSIONS = [
    FOLDED,
    *(f"{name}{suffix}(a)" for name in UNARY.split() for suffix in ("", "f")),
    *(f"{name}{suffix}(a, b)" for name in BINARY.split() for suffix in ("", "f")),
    *(
        f"{name}(a)"
        for name in ("ex2", "lg2", "rcp", "rsq", "__saturatef", "unpack_f16", "double_to_f16", "double_to_bf16")
    ),
    *(f"{name}(a, b)" for name in ("max_nan", "min_nan", "pack_f16", "pack_bf16", "__umulhi", "__fmul_rd")),
    *(f"{name}(a)" for name in ("__float2ll_rz", "__double2ll_rz", "__popc", "__ffs", "__clz")),
    "fmaf(a, a, b)",
    "float(a) * float(a) + float(b)",
    "__byte_perm(0x33221100, 0x77665544, a)",
    "min(int(a), int(b)) + 10 * max((long long)a, (long long)b) + 100 * abs(int(a))",
]
ARITHMETIC = f"""
extern "C" __global__ void evaluate(int which, const double* as, const double* bs, double* y, int count) {{
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const double a = as[i], b = bs[i];
    switch (which) {{ {" ".join(f"case {n}: y[i] = {text}; break;" for n, text in enumerate(EXPRESSIONS))} }}
}}"""


def evaluate(expression: str, a: Any, b: Any = 0) -> np.ndarray:
    a, b = (np.array(side, np.float64) for side in np.broadcast_arrays(a, b))
    y = np.zeros_like(a)
    args = [EXPRESSIONS.index(expression), a.ctypes.data, b.ctypes.data, y.ctypes.data, y.size]
    simulator.load(ARITHMETIC).kernel("evaluate").launch(y.size // 256 + 1, 256, args)
    return y


def assert_same(found: Any, expected: Any) -> None:
    """Equal, in the sign of zero too. Any NaN matches any other."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[found == 0].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_conversions(name: str, dtype: Any) -> None:
    every = np.arange(2**16, dtype=np.uint16)
    assert_same(evaluate("unpack_f16(a)", every), every.view(np.float16))
    values = every.view(dtype).astype(np.float64)
    top = int(np.argmax(np.isinf(values)))
    ties = (values[:top] + np.append(values[1:top], 2 * values[top - 1] - values[top - 2])) / 2
    anything = np.random.default_rng(0).integers(0, 2**32, 10**5, np.uint32).view(np.float32)
    x = np.concatenate([values, ties, -ties, anything]).astype(np.float32)
    packed = evaluate(f"pack_{name}(a, b)", x, x[::-1]).astype(np.uint32).view(dtype)
    assert_same(packed[::2], x.astype(dtype))
    assert_same(packed[1::2], x[::-1].astype(dtype))
    assert_same(evaluate(f"double_to_{name}(a)", x).astype(np.uint16).view(dtype), x.astype(dtype))
    # Rounding through float32 would turn each of these into a tie.
    assert_same(evaluate(f"double_to_{name}(a)", np.nextafter(ties, 0)), every[:top])
    assert_same(evaluate(f"double_to_{name}(a)", np.nextafter(ties, np.inf)), every[1 : top + 1])
    assert_same(evaluate(f"double_to_{name}(a)", [5e-324, -1e-300, 1e300]), [0, 0x8000, top])


@pytest.mark.parametrize(("name", "ulps"), [("ex2", 2), ("rcp", 1), ("rsq", 2), ("rsqrtf", 2), ("lg2", 2)])
def test_approximate_instructions_err_as_documented(name: str, ulps: int) -> None:
    x = np.random.default_rng(0).uniform(2, 120, 50_000).astype(np.float32).astype(np.float64)
    exact = {"ex2": np.exp2(x), "rcp": 1 / x, "rsq": x**-0.5, "rsqrtf": x**-0.5, "lg2": np.log2(x)}[name]
    error = (evaluate(f"{name}(a)", x) - exact) / np.spacing(exact.astype(np.float32))
    assert 0.9 * ulps < np.abs(error).max() <= ulps
    assert abs(error.mean()) < 0.05


def test_rsqrtf_takes_denormals() -> None:
    x = np.arange(1, 2**23, 997, dtype=np.uint32).view(np.float32).astype(np.float64)
    error = (evaluate("rsqrtf(a)", x) - x**-0.5) / np.spacing((x**-0.5).astype(np.float32))
    assert 1.8 < np.abs(error).max() <= 2
    special = [0, -0.0, 2.0**-148, -(2.0**-148), 4, np.inf, np.nan]
    assert_same(evaluate("rsqrtf(a)", special), [np.inf, -np.inf, 2.0**74, np.nan, 0.5, 0, np.nan])


def test_ex2_keeps_its_bound_and_its_binade_near_whole_and_half_powers() -> None:
    halves = np.arange(-251, 256, dtype=np.float32)[:, None] / 2
    offsets = np.logspace(-9, -0.7, 100, dtype=np.float32)
    edges = np.float32([-126, np.nextafter(np.float32(128), np.float32(0))])
    x = np.concatenate([halves + offsets, halves - offsets, edges], axis=None).astype(np.float64)
    result, binade = evaluate("ex2(a)", x), np.exp2(np.floor(x))
    assert np.all((binade <= result) & (result <= 2 * binade))
    assert 1.8 < (np.abs(result - np.exp2(x)) / (binade * 2.0**-23)).max() <= 2


def test_approximate_instructions_at_special_values() -> None:
    whole, inf, nan, denormal = np.arange(-126, 127), np.inf, np.nan, 1e-39
    assert_same(evaluate("ex2(a)", whole), 2.0**whole)
    assert_same(evaluate("rcp(a)", 2.0**whole), 2.0**-whole)
    assert_same(evaluate("lg2(a)", 2.0**whole), whole)
    assert_same(evaluate("ex2(a)", [-inf, inf, nan, -126.5, 128, denormal]), [0, inf, nan, 0, inf, 1])
    assert_same(evaluate("rcp(a)", [0, -denormal, -inf, 2e38, nan]), [inf, -inf, -0.0, 0, nan])
    assert_same(evaluate("rsq(a)", [0, -0.0, denormal, inf, -1, 4]), [inf, -inf, inf, 0, nan, 0.5])
    assert_same(evaluate("lg2(a)", [0, -denormal, inf, -1, -3, nan]), [-inf, -inf, inf, nan, nan, nan])
    assert evaluate("ex2(a)", -np.logspace(-10, -5, 1000)).max() == 1
    near_one = 1 + np.arange(-999, 999) * 2.0**-23
    assert 2**-23 < np.abs(evaluate("lg2(a)", near_one) - np.log2(near_one)).max() <= 2**-22


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_math_functions(name: str) -> None:
    own = {
        "rsqrt": lambda x: x**-0.5,
        "erf": np.vectorize(math.erf),
        "erfc": np.vectorize(math.erfc),
        "sinpi": lambda x: np.sin(np.pi * x),
        "cospi": lambda x: np.cos(np.pi * x),
    }
    operands = [np.arange(-40, 41) / 8, np.arange(81) % 5 - 2.0][: 2 if name in BINARY.split() else 1]
    with np.errstate(all="ignore"):
        expected = (own.get(name) or getattr(np, name))(*operands)
    call = "(a, b)" if len(operands) == 2 else "(a)"
    np.testing.assert_allclose(evaluate(name + call, *operands), expected, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(evaluate(f"{name}f{call}", *operands), expected, rtol=3e-7, atol=1e-14)


def test_extremes_and_fused_multiply_add() -> None:
    a, b = [0.0, -0.0, np.nan, 1, 2], [-0.0, 0.0, 1, np.nan, 3]
    assert_same(evaluate("max_nan(a, b)", a, b), [0.0, 0.0, np.nan, np.nan, 3])
    assert_same(evaluate("min_nan(a, b)", a, b), [-0.0, -0.0, np.nan, np.nan, 2])
    assert_same(evaluate("fmaxf(a, b)", a, b), [0.0, 0.0, 1, 1, 3])
    assert_same(evaluate("fminf(a, b)", a, b), [-0.0, -0.0, 1, 1, 2])
    outside = [np.nan, -np.inf, -2, -0.0, 0.25, 1, 1.5, np.inf]
    assert_same(evaluate("__saturatef(a)", outside), [0.0, 0.0, 0.0, 0.0, 0.25, 1, 1, 1])
    assert_same(evaluate("fmaf(a, a, b)", [1 + 2**-12], -1), [2**-11 + 2**-24])
    assert_same(evaluate("float(a) * float(a) + float(b)", [1 + 2**-12], -1), [2**-11])


def test_a_product_rounded_down() -> None:
    a, b = [1 + 2**-23, -1 - 2**-23, 3, 2.0**127, -(2.0**127), -(2.0**-149)], [1 + 2**-23, 1 + 2**-23, 5, 4, 4, 0.25]
    largest = np.finfo(np.float32).max
    assert_same(evaluate("__fmul_rd(a, b)", a, b), [1 + 2**-22, -1 - 3 * 2**-23, 15, largest, -np.inf, -(2.0**-149)])


def test_integer_intrinsics() -> None:
    for name in ("__float2ll_rz(a)", "__double2ll_rz(a)"):
        assert_same(evaluate(name, [-1.9, 2**40, 1e30, -np.inf, np.nan]), [-1, 2**40, 2.0**63, -(2.0**63), -(2.0**63)])
    assert_same(evaluate("__popc(a)", [0, 12, 2**32 - 1]), [0, 2, 32])
    assert_same(evaluate("__ffs(a)", [0, 12, -(2**31)]), [0, 3, 32])
    assert_same(evaluate("__clz(a)", [0, 12, -1]), [32, 28, 0])
    assert_same(evaluate("__umulhi(a, b)", [2**32 - 1], 2**32 - 1), [2**32 - 2])
    assert_same(evaluate("__byte_perm(0x33221100, 0x77665544, a)", [0x7610, 0x0347]), [0x77661100, 0x00334477])
    assert_same(evaluate(EXPRESSIONS[-1], [-3], 2), [317])


def test_a_constant_argument_gives_the_same_bits_as_a_variable() -> None:
    assert_same(evaluate(FOLDED, [0.0]), [0])
