"""`opgen generate --c`: the launchers, called through their header, give the bits of the Python call."""

import math
import re
import shutil
from pathlib import Path

import from_c
import numpy as np
import pytest
from commands import HEADER
from typer.testing import CliRunner

import opgen as og
from opgen.cli import app

EXAMPLE = Path(__file__).parents[2] / "examples/c"
INVALID_VALUE = 1
SPECS = '''
@og.op(examples=[{"feature": 2048}])
def gated(x: Row, stream: Annotated[og.Float, "feature"], call: float = 0.5, double: int = 3) -> tuple[Row, Row]:
    """Ends a comment */ opens one /* and continues a line \\\\"""
    og.require(call > 0)
    length = og.sqrt(og.sum(x * x, "feature") + call / 7)
    return x / length * stream, og.tanh(x * (double // 2) / og.sqrt(call))


@og.op(examples=[{"x": "float16"}])
def noisy(x: Row, p: float = 0.25, key: og.Key | None = None) -> Row:
    return og.where(og.uniform(key, x.axes) < p, 0, x * x / (1 - p))


@og.op(examples=[{}])
def total(x: Annotated[og.Float, "..."]) -> Annotated[og.Float, ""]:
    return og.log(og.sum(og.exp(x), ...) + 1)


@og.op(examples=[{}, {"x": "float16"}])
def ramp(x: Row) -> Row:
    return x * og.arange("feature")


@og.op(dynamic=["feature"])
def squares(x: Row) -> Annotated[og.Float, "..."]:
    return og.sum(x * x, "feature")
'''
GATED, NOISY, TOTAL = "gated_float32_feature2048", "noisy_float16", "total_float32"


def generate(folder, *words):
    result = CliRunner().invoke(app, ["generate", *map(str, words), "-o", str(folder / "kernels"), "--c"])
    assert result.exit_code == 0, result.output
    return folder / "kernels"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
    (folder / "spec.py").write_text(HEADER + SPECS)
    return from_c.Library(generate(folder, folder / "spec.py"))


@pytest.fixture
def library(built):
    built.launches.clear()
    built.memory.clear()
    built.fault = None
    return built


def normal(*shape, dtype="float32"):
    return np.random.default_rng(math.prod(shape)).normal(size=shape).astype(dtype)


def with_memory(library, name, **arguments):
    for pool in ("saved", "workspace"):
        size = library.call(f"{name}_{pool}_bytes", **arguments)
        arguments |= {pool: library.empty((size,), "uint8"), f"{pool}_bytes": size}
    return {**arguments, "stream": 7}


def assert_same_bits(library, name, op, arrays, scalars, **in_c):
    """The header lists arrays first: inputs, then outputs, or else cotangents and gradients."""
    outputs, pullback = op.vjp(*arrays, **scalars)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = tuple(normal(*output.shape, dtype=output.dtype) for output in outputs)
    gradients = pullback(cotangents if len(outputs) > 1 else cotangents[0]).values()
    shared = with_memory(library, name, **in_c)
    runs = [("forward", arrays, outputs, {"saved": None}), ("forward", arrays, outputs, {})]
    for role, inputs, expected, changes in [*runs, ("backward", (*arrays, *cotangents), gradients, {})]:
        results = [library.empty(array.shape, array.dtype) for array in expected]
        pointers = [array if array.size else None for array in (*map(library.put, inputs), *results)]
        given = dict(zip(library.parameters(f"{name}_{role}"), pointers))
        assert library.call(f"{name}_{role}", **shared | given | changes) == 0, library.error
        assert [array.tobytes() for array in results] == [array.tobytes() for array in expected]
    assert {stream for _, stream in library.launches} <= {7}


@pytest.mark.parametrize("rows", [0, 1, 301])
def test_rows_with_sums_scalars_and_awkward_names(library, load, rows):
    arrays, scalars = (normal(rows, 2048), normal(2048)), {"call": 0.3, "double": -5}
    op = load(library.package).gated
    assert_same_bits(library, GATED, op, arrays, scalars, n_rows=rows, call_2=0.3, double_2=-5)


@pytest.mark.parametrize("shape", [(3, 0), (5, 7), (8, 1031)])
def test_random_draws_over_rows_that_join(library, load, shape):
    key, op = og.key(2), load(library.package).noisy
    in_c = {"n_rows": shape[0], "n_feature": shape[1], "p": 0.1, "key": key.bits, "draw_offset": 0}
    assert_same_bits(library, NOISY, op, [normal(*shape, dtype="float16")], {"p": 0.1, "key": key}, **in_c)


@pytest.mark.parametrize("rows", [0, 20011])
def test_a_sum_in_two_launches(library, load, rows):
    assert_same_bits(library, TOTAL, load(library.package).total, [normal(rows)], {}, n_rows=rows)


@pytest.mark.parametrize(("width", "flat"), [(3, True), (63, True), (64, False), (0, False)])
def test_the_sizes_choose_between_two_kernels_as_in_python(library, load, width, flat):
    arrays, op = [normal(50, width)], load(library.package).ramp
    assert_same_bits(library, "ramp_float32", op, arrays, {}, n_rows=50, n_feature=width)
    assert any(kernel.endswith("_flat") for kernel, _ in library.launches) == flat


@pytest.mark.parametrize(("width", "suffix"), [(32, "_short"), (33, "_one_warp"), (129, "")])
def test_an_op_with_no_example_gets_launchers_for_all_three_of_its_kernels(library, load, width, suffix):
    op = load(library.package).squares
    assert_same_bits(library, "squares_float32", op, [normal(5, width)], {}, n_rows=5, n_feature=width)
    assert library.launches[0][0].endswith(f"forward{suffix}")


def gated_backward(library):
    names = list(library.parameters(f"{GATED}_backward"))
    shapes = [(4, 2048), (2048,), (4, 2048), (4, 2048), (4, 2048), (2048,)]
    arrays = {name: library.put(normal(*shape)) for name, shape in zip(names, shapes)}
    return with_memory(library, GATED, **arrays, n_rows=4, call_2=0.5, double_2=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": None}, "x is null"),
        (lambda a: {"x": a["x"].ctypes.data + 4}, "x is not aligned"),
        (lambda a: {"n_rows": -1}, "n_rows is negative"),
        (lambda a: {"n_rows": 2**62}, "x is too large"),
        (lambda a: {"n_rows": 2**40}, "workspace is too small|saved is too small|blocks"),
        (lambda a: {"call_2": math.nan}, "the spec requires .*call"),
        (lambda a: {"workspace_bytes": a["workspace_bytes"] - 1}, "workspace is too small"),
        (lambda a: {"workspace": a["workspace"][4:]}, "workspace is not aligned"),
        (lambda a: {"workspace": None}, "workspace is null"),
        (lambda a: {"saved": None}, "saved is null"),
        (lambda a: {"saved_bytes": 8}, "saved is too small"),
        (lambda a: {"workspace": a["saved"]}, "workspace shares memory with saved"),
        (lambda a: {"dx": a["x"][1:]}, "dx shares memory with"),
    ],
)
def test_a_wrong_argument_launches_nothing_and_says_why(library, change, message):
    arguments = gated_backward(library)
    assert library.call(f"{GATED}_backward", **arguments | change(arguments)) == INVALID_VALUE
    assert re.search(message, library.error)
    assert not library.launches


def test_sizes_that_no_call_accepts_have_no_workspace(library):
    assert {library.call(f"{GATED}_workspace_bytes", n_rows=rows) for rows in (-1, 2**62)} == {2**64 - 1}


def test_a_result_may_be_the_input_that_the_header_names(library, load):
    x, key = normal(5, 16, dtype="float16"), og.key(0)
    assert "may be x" in (library.package / "c/launchers.h").read_text().partition(f"{NOISY}_forward")[2][:400]
    both = library.put(x)
    arguments = with_memory(library, NOISY, n_rows=5, n_feature=16, p=0.25, key=key.bits, draw_offset=0)
    assert library.call(f"{NOISY}_forward", x=both, out=both, **arguments) == 0
    assert both.tobytes() == load(library.package).noisy(x, key=key).tobytes()
    assert library.error == ""


@pytest.fixture(scope="module")
def example_package(tmp_path_factory):
    command = re.search(r"opgen generate (\w+) -o \S+ --c (.*)", (EXAMPLE / "CMakeLists.txt").read_text())
    return generate(tmp_path_factory.mktemp("example"), command[1], *command[2].split())


def test_the_c_program_prints_the_bits_of_the_python_call(example_package, load, capfd):
    library = from_c.Library(example_package, EXAMPLE / "main.c")
    assert library.native.main() == 0
    printed = {name: np.array(rest, np.float32) for name, *rest in map(str.split, capfd.readouterr().out.splitlines())}
    steps = np.arange(24, dtype=np.float32).reshape(3, 8)
    y, pullback = load(example_package).rms_norm.vjp(steps / 4 - 2, steps[0] / 8 + 1, eps=1e-6)
    expected = {"y": y, **{f"d{name}": value for name, value in pullback(1 - steps / 2).items()}}
    assert {name: a.tobytes() for name, a in printed.items()} == {name: a.tobytes() for name, a in expected.items()}


@pytest.mark.skipif(not (from_c.NVCC and shutil.which("cmake")), reason="needs nvcc and CMake: `make nvcc-check`")
def test_cmake_builds_the_example(example_package, tmp_path):
    from_c.run(
        "cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DKERNELS={example_package}", f"-DCMAKE_CUDA_COMPILER={from_c.NVCC}"
    )
    from_c.run("cmake", "--build", tmp_path)
    assert (tmp_path / "normalize").exists()


def test_a_plan_that_does_more_than_launch_is_refused_by_name(opgen, write, scratch):
    body = """
    @og.op(examples=[{"feature": 8}])
    def special(x: Row, a: float = 1.0) -> Row:
        return x * og.digamma(a)
    """
    output = opgen("generate", "dense", "glu", write(body=body), "-o", "kernels", "--c", status=2).output
    assert re.search(r"dense-\S+ needs a matrix product", output)
    assert re.search(r"special-\S+ needs digamma of a scalar", output)
    assert "glu" not in output
    assert not (scratch / "kernels").exists()


def test_grouped_products_are_refused_for_their_sort(opgen):
    assert re.search(r"moe-\S+ needs a sort", opgen("generate", "moe", "-o", "kernels", "--c", status=2).output)


def test_fused_attention_opts_in_to_its_shared_memory(tmp_path, load):
    library = from_c.Library(generate(tmp_path, "attention"))
    op, name = load(library.package).attention, re.search(r"(\w+)_forward\(", library.header)[1]
    assert min(launch.shared for launch in op.specialize(**op.examples[0]).plan.forward.launches()) > 48 * 1024
    arrays = [normal(1, heads, length, 64, dtype="bfloat16") for heads, length in ((4, 9), (2, 70), (2, 70))]
    with og.config(sanitize=True):
        assert_same_bits(
            library, name, op, arrays, {"offset": 61, "causal": True}, n_batch=1, n_time=9, n_source=70, offset=61
        )


def test_the_launchers_are_part_of_the_package(opgen, write, scratch):
    opgen("generate", write(), "-o", "kernels", "--c")
    opgen("generate", "spec.py", "-o", "kernels", "--c", "--check")
    assert (
        "left over: kernels/c/launchers.h" in opgen("generate", "spec.py", "-o", "kernels", "--check", status=1).output
    )
