"""A fault in a helper's device half fails the check as PTX, and passes it in the simulator, which runs the twin."""

import importlib.resources
import re
from typing import Annotated

import pytest
from runtime.simulator import tile_kernels

import opgen as og
import ptx
from opgen import generated
from opgen.runtime import backends, simulator
from opgen.runtime.cuda import nvrtc


@og.op
def mixed(
    x: Annotated[og.Float, "row n"], y: Annotated[og.Float, "row n"]
) -> tuple[Annotated[og.Float, "row n"], Annotated[og.Float, "row n", og.like("y")]]:
    return og.maximum(x, y) - 3 * og.minimum(x, y), og.sigmoid(x)


@og.op
def shifted(x: Annotated[og.Float, "row n"], bias: Annotated[og.Float, "n"]) -> Annotated[og.Float, "row n"]:
    return x + bias


@og.op
def narrowed(
    x: Annotated[og.Float, "row n"],
) -> tuple[Annotated[og.Float8E4M3, "row n"], Annotated[og.Float8E5M2, "row n"]]:
    return x, x


FLOAT8 = narrowed, {"n": 16}
HALVES = mixed, {"x": "bfloat16", "y": "float16"}
DOUBLES = mixed, {"x": "float64", "y": "float16"}
RAGGED = shifted, {"x": "float32", "bias": "float32", "row": 3, "n": 2050}
GROUPS = generated.rms_norm, generated.rms_norm.examples[0]
PARKED = generated.layer_norm, {"x": "float32", "weight": "float32", "bias": "float32", "feature": 16384}
WRONG = "differs from the reference"

# The case, the text to find, what replaces it, and the complaint.
FAULTS = [
    (HALVES, "cvt.rn.bf16x2.f32 %0, %1, %2;", "cvt.rn.bf16x2.f32 %0, %2, %1;", WRONG),
    (HALVES, "cvt.rn.f16x2.f32 %0, %1, %2;", "cvt.rz.f16x2.f32 %0, %1, %2;", WRONG),
    (HALVES, "cvt.f32.f16 %0, %1;", "cvt.f32.bf16 %0, %1;", WRONG),
    (HALVES, "ex2.approx.ftz.f32 %0, %0;", "lg2.approx.ftz.f32 %0, %0;", WRONG),
    (HALVES, "rcp.approx.ftz.f32 %0, %0;", "rsqrt.approx.ftz.f32 %0, %0;", WRONG),
    (HALVES, "max.NaN.f32 %0, %0, %1;", "max.NaN.f32 %0, %0, %0;", WRONG),
    (HALVES, "min.NaN.f32 %0, %0, %1;", "min.NaN.f32 %0, %1, %1;", WRONG),
    (FLOAT8, "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;", "cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;", WRONG),
    (FLOAT8, "cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;", "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;", WRONG),
    (RAGGED, "(p) & (bytes - 1)", "(p) & (bytes / 2 - 1)", "misaligned"),
    (DOUBLES, "cvt.rn.f16.f64 %0, %1;", "cvt.rz.f16.f64 %0, %1;", WRONG),
    ((mixed, {"x": "float64", "y": "bfloat16"}), "(nearer_zero != x)), 0.0f)", "0x8000), 0.0f)", WRONG),
    (GROUPS, "bar.sync %0, %1;", "bar.sync 1, %1;", "two groups of threads name the same barrier"),
    (PARKED, "<T*>(launch_bytes)", "<T*>(launch_bytes + 16)", "out-of-bounds .* `dynamic shared memory`"),
]


@pytest.mark.parametrize(("case", "old", "new", "complaint"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_planted_fault_is_caught(case, old, new, complaint, monkeypatch):
    (op, signature), compile_source = case, nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda text, *more: compile_source(text.replace(old, new), *more))
    with ptx.executing(), pytest.raises(og.CheckError, match=complaint):
        og.check(op, wrt=[], **signature)


MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 "
    "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
)
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
COPY = "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }"

# The piece of assembly, a change to it, and the check that then fails.
TILE_FAULTS = [
    (MMA.format("bf16"), ("%5, %6", "%6, %5"), lambda module: tile_kernels.check_mma(module, "bf16")),
    (MMA.format("f16"), (".f16", ".bf16"), lambda module: tile_kernels.check_mma(module, "f16")),
    (LDMATRIX.format(""), ("%1, %2", "%2, %1"), lambda module: tile_kernels.check_ldmatrix(module, False)),
    (LDMATRIX.format(".trans"), (".trans", ""), lambda module: tile_kernels.check_ldmatrix(module, True)),
    (COPY, ("setp.eq", "setp.ne"), lambda module: tile_kernels.check_ldmatrix(module, False)),
    ("cp.async.wait_all;", ("cp.async.wait_all;", ""), tile_kernels.check_pipeline),
]


@pytest.mark.parametrize(("piece", "change", "check"), TILE_FAULTS, ids=[fault[0] for fault in TILE_FAULTS])
def test_a_planted_fault_on_tensor_cores_is_caught(piece, change, check):
    faulty = tile_kernels.as_ptx(tile_kernels.SOURCE.replace(piece, piece.replace(*change)))
    with pytest.raises((AssertionError, og.CheckError), match=r"Arrays are not equal|is in flight"):
        check(faulty)


@pytest.mark.parametrize("y", ["float16", "bfloat16"])
@pytest.mark.parametrize("x", ["bfloat16", "float64"])
def test_without_a_fault_the_check_passes(x, y):
    with ptx.executing():
        og.check(mixed, wrt=[], x=x, y=y)


def test_nor_does_it_fail_for_float8():
    with ptx.executing():
        og.check(narrowed, wrt=[], n=16)


def test_the_simulator_misses_such_a_fault(monkeypatch):
    (_, signature), old, new, _ = FAULTS[0]
    op = og.op(mixed.__wrapped__)  # a new one, which has bound no plan to a back end
    texts = []

    def faulty_module(backend):
        texts.append(backend.source.replace(old, new))
        return simulator.load(texts[-1], checked=True)

    monkeypatch.setattr(backends.Simulated, "_module", property(faulty_module))
    with og.config(backend="sim"):
        og.check(op, wrt=[], **signature)
    assert any(new in text for text in texts)


def test_each_piece_of_inline_assembly_has_a_planted_fault():
    """So each is known to run in these tests."""
    files = (importlib.resources.files("opgen.templates") / "cuda").iterdir()
    pieces = {piece for file in files for piece in re.findall(r'\basm(?: volatile)?\(\s*"([^"]+)"', file.read_text())}
    assert pieces and pieces <= {old for _, old, _, _ in FAULTS} | {piece for piece, _, _ in TILE_FAULTS}
