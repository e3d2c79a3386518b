"""`sort` against PyTorch's stable sort: in one kernel, and through the library for a long or run-time axis."""

import math
from typing import Annotated

import numpy as np
import ptx
import pytest
import torch
from graphs import Rows, program_of
from torch_twin import assert_matches

import opgen as og
from opgen.ir import dtypes
from opgen.ir.plan import Launch

RNG = np.random.default_rng(0)
Ids = Annotated[og.Int, "... n"]


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def sorter(kind=og.Float, axes="... n", **options):
    @og.op(**options)
    def ordered(
        x: Annotated[kind, axes], descending: og.Comptime[bool]
    ) -> tuple[Annotated[kind, axes], Annotated[og.Int, axes]]:
        return og.sort(x, "n", descending)

    return ordered


def awkward(shape, dtype):
    """Many ties; and for floats NaN of both signs, infinities and zeros of both signs."""
    if "int" in dtype:
        low, high = dtypes.int_range(dtype)
        return RNG.choice(np.array([low, high, 0, 1, 5, high - 1], dtype), shape)
    odd = RNG.choice([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0], shape)
    return np.where(RNG.random(shape) < 0.3, odd, RNG.standard_normal(shape)).astype(dtypes.to_numpy(dtype))


def assert_sorts(op, x, descending, dim=-1):
    wide = torch.tensor(x.astype(np.int64 if x.dtype.kind in "iu" else np.float64))
    expected = wide.sort(dim=dim, descending=descending, stable=True).indices.numpy()
    values, ids = op(x, descending)
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(values.astype(float), np.take_along_axis(x, expected, dim).astype(float))


@pytest.mark.parametrize(
    ("width", "dtype", "descending"),
    [
        (1, "float32", False),
        (3, "float64", True),
        (20, "float16", False),
        (100, "int64", False),
        (257, "bfloat16", True),
        (1000, "int8", True),
        (1500, "float32", False),
        (8192, "float32", True),
        (8191, "float64", False),
    ],
)
def test_a_row_sorts_in_one_kernel(width, dtype, descending):
    op, x = sorter(og.Int if "int" in dtype else og.Float), awkward((2 if width > 300 else 37, width), dtype)
    assert_sorts(op, x, descending)
    assert [type(step) for step in program_of(op, x, descending).forward.steps] == [Launch]


@pytest.mark.parametrize(("dtype", "descending"), [("float32", True), ("float64", False), ("int64", True)])
def test_a_run_time_axis_sorts(dtype, descending):
    op = sorter(og.Int if "int" in dtype else og.Float, dynamic=["n"])
    for shape in ((3, 70), (70,), (2, 1), (0, 5), (2, 0)):
        assert_sorts(op, awkward(shape, dtype), descending)


def test_a_long_axis_sorts():
    assert_sorts(sorter(), awkward((2, 20_001), "bfloat16"), False)


@pytest.mark.parametrize("options", [{}, {"dynamic": ["n"]}])
def test_an_outer_axis_sorts(options):
    assert_sorts(sorter(axes="n ...", **options), awkward((300, 9), "float32"), True, dim=0)


def test_the_reference_sorts():
    with og.config(backend="reference"):
        for descending in (False, True):
            assert_sorts(sorter(), awkward((5, 50), "float32"), descending)


@pytest.mark.parametrize("options", [{}, {"dynamic": ["n"]}])
def test_gradients_and_undoing_a_sort(options):
    @og.op(**options)
    def ranked(x: Rows) -> tuple[Rows, Rows]:
        values, ids = og.sort(x * og.sum(x * x, "n"), "n")
        weighted = og.tanh(values / 500) * og.arange("n")
        return weighted, og.scatter_add(weighted, ids, "n", "n")

    def twin(x):
        values, ids = (x * (x * x).sum(-1, keepdim=True)).sort()
        weighted = (values / 500).tanh() * torch.arange(x.shape[-1])
        return weighted, torch.zeros_like(x).scatter_add(-1, ids, weighted)

    x = RNG.standard_normal((3, 300))
    assert_matches(ranked, twin, x)
    if not options:
        program = program_of(ranked, x)
        assert [type(step) for step in program.forward.steps + program.backward.steps] == [Launch, Launch]


def test_tangents_second_derivatives_and_a_sort_in_a_step():
    @og.op
    def slope(x: Rows) -> Rows:
        def step(h, _):
            return og.sort(og.sin(3 * h), "n")[0] * x, None

        h = og.scan(step, x, None, og.axis("step", 2))[0]
        return og.grad(lambda u: og.sort(u, "n", True)[0] ** 3 * h)(x)

    def twin(x):
        h, u = x, x + 0
        for _ in range(2):
            h = (3 * h).sin().sort().values * x
        return torch.autograd.grad((u.sort(descending=True).values ** 3 * h).sum(), u, create_graph=True)[0]

    x, tangent = RNG.standard_normal((2, 3, 12))
    assert_matches(slope, twin, x)
    expected = torch.autograd.functional.jvp(twin, torch.tensor(x), torch.tensor(tangent))[1]
    np.testing.assert_allclose(slope.jvp(x, tangents={"x": tangent})[1], expected, atol=1e-11)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_longest_row_spills_nothing(dtype):
    assert {kernel.spill_bytes for kernel in sorter().specialize(x=dtype, n=8192, descending=True).compile()} == {0}


def test_as_the_ptx_that_nvrtc_makes():
    with ptx.executing() as executed:
        assert_sorts(sorter(), awkward((2, 1500), "float32"), False)
    assert executed
