"""The emitted text: nothing dead, names that stay text, and faults that the sanitizer finds in it."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from graphs import Rows, program_of

import opgen as og
from opgen import generated
from opgen.emit import helpers, identifiers
from opgen.emit.expressions import ExpressionPrinter
from opgen.interop.numpy import ADAPTER
from opgen.lower.expressions import Const, Var
from opgen.lower.statements import Declare, KernelCode
from opgen.runtime import backends
from opgen.runtime.cuda import nvrtc
from opgen.runtime.runner import Runner
from opgen.specs.norms import layer_norm
from opgen.specs.router import router_weights

LOGITS, IDS = np.zeros((5, 128), np.float32), np.zeros((5, 8), np.int32)


def code(source):
    return re.sub(r"//.*", "", source)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("renormalize", [True, False])
def test_every_variable_parameter_and_helper_is_used(softmax, renormalize):
    text = code(program_of(router_weights, LOGITS, IDS, softmax=softmax, renormalize=renormalize).source)
    for kernel in re.findall(r'^extern "C".*?^}', text, re.MULTILINE | re.DOTALL):
        declared = re.findall(r"(?:float|int|bool|long|__restrict__|\*) (\w+)(?=[\[,;)]| =)", kernel)
        assert declared and [name for name in declared if len(re.findall(rf"\b{name}\b", kernel)) < 2] == []
    defined = re.findall(r"DEVICE \w+ (\w+)\(.*\{", text)
    assert defined and [name for name in defined if len(re.findall(rf"\b{name}\b", text)) < 2] == []


def test_the_kernels_come_first_and_nothing_of_the_simulator_shows():
    source = layer_norm.specialize(feature=4096, x="bfloat16").source
    assert source.index("__global__") < source.index("asm(") and source.partition("__global__")[0].count("\n") < 40
    assert not re.search(r"OPGEN_SIM|CALLER|\bline\b|next_pass|[Ss]imulat", source)


def test_no_kernel_or_value_of_the_library_is_numbered():
    files = list(Path(generated.__file__).parent.glob("*.cu"))
    words = {word for file in files for word in re.findall(r"\b[a-z_]+\d+\b", code(file.read_text()))}
    assert len(files) > 20 and words <= {"bf16", "f16", "ex2", "sech2", "e4m3", "e5m2", "h0", "c0"}


def test_a_gradient_of_unstack_names_its_registers():
    assert "dgates[3] = " in (source := generated.lstm.specialize(**generated.lstm.examples[0]).source)
    assert not re.search(r"bool (?!present)\w+\[", source)  # `present` guards the rows that are loaded ahead


def compiled_alone(parameters, statement):
    kernel = f'extern "C" __global__ void alone({parameters}) {{ {statement}; }}'
    text = helpers.joined(helper.text for helper in helpers.needed(helpers.words(kernel)))
    return list(nvrtc.compile_source(f"{text}\n{kernel}", "sm_80").kernels)


@pytest.mark.parametrize("ctype", ["float", "double", "int", "long long"])
@pytest.mark.parametrize(
    "call",
    [
        "x[0] = warp_reduce<Sum, 0x1f>(x[0])",
        "x[0] = block_reduce<Greatest, 0x3f>(x[0], x + 16)",
        "x[0] = block_reduce<Sum, 0x1ff>(x[0], x + 16)",
        "x[0] = block_reduce_strided<Product, 0xa4>(x[0], x + 16)",
        "block_reduce_each<6, Sum, 0xe0>(x, x + 16)",
        "block_reduce_pair<Sum, 0x7f, 128>(x[0], x[1], x + 16)",
    ],
)
def test_a_collective_brings_all_that_it_needs(call, ctype):
    """The simulator has every twin at hand, so only NVRTC notices a helper that is left out."""
    assert compiled_alone(f"{ctype}* x", call) == ["alone"]


@pytest.mark.parametrize("stored", ["bf16", "f16", "float"])
@pytest.mark.parametrize("call", ["load_vector<2>(x, p)", "load_vector<16>(x, p)", "store_vector<16>(p, x)"])
def test_an_access_brings_all_that_it_needs(call, stored):
    assert compiled_alone(f"{stored}* p, float* x", call) == ["alone"]


def test_the_text_has_the_specs_names_its_geometry_and_a_comment_for_each_phase():
    source = program_of(router_weights, LOGITS, IDS).source
    assert "// Launch ceil(rows / 16) blocks of 128 threads." in source.partition("router_weights_forward")[0]
    for line in ("// peak = max(logits, expert)", "// total = sum(e, expert)", "float logits[16];", "// dlogits = "):
        assert line in source


@pytest.mark.parametrize(
    ("value", "text"),
    [(123, "123.0f"), (0.1, "0.1f"), (1e-6, "1e-06f"), (-0.0, "-0.0f"), (1e300, "INF"), (1 / 4096, "1.0f / 4096")],
)
def test_a_constant_is_its_shortest_decimal(value, text):
    assert ExpressionPrinter({})(Const(value, "float32")) == text


def test_any_name_becomes_a_fresh_identifier():
    hints = ["int", "load", "i", "NAN", "threadIdx", "x", "x", "x2", "__x", "größe", "α", "3d", "", "a['*/']", "expf"]
    variables = [Var((hint,), "float32") for hint in hints]
    kernel = KernelCode("k", 32, False, [], [], [], [Declare(var) for var in variables])
    names = list(map(identifiers.name_variables(kernel, {"load", "expf"}).get, variables))
    assert len(set(names)) == len(hints) and all(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in names)
    assert not set(names) & (identifiers.RESERVED | {"load", "expf", "NAN"})


def test_hostile_names_compile_and_run():
    @og.op
    def template(
        double: Annotated[og.Float, "... switch"], weights: dict[str, Annotated[og.Float, "switch"]], store: float = 2
    ) -> Annotated[og.Float, "... switch"]:
        threadIdx = og.sum(double * weights["*/ \\\n??/"], "switch")
        i = INF = threadIdx * store
        return double + i * INF

    x, weights = np.ones((2, 40)), {"*/ \\\n??/": np.full(40, 0.025)}
    np.testing.assert_allclose(template(x, weights), 5)
    assert template.specialize(double=x, weights=weights).compile(arch="sm_80")


def run_edited(program, role, old, new, arrays, scalars):
    assert old in program.source
    edited = dataclasses.replace(program, source=program.source.replace(old, new))
    Runner(edited, role, backends.Simulated(edited.source, "edited.cu", True)).run(ADAPTER, None, arrays, scalars)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("live ? item : 0", "item", "out-of-bounds"),
        ("if (live) store(out_ptr", "if (live && slot) store(out_ptr", "unwritten"),
    ],
)
def test_a_planted_fault_in_the_router_is_caught(old, new, fault):
    program = program_of(router_weights, LOGITS, IDS)
    with pytest.raises(og.CheckError, match=fault):
        run_edited(program, "forward", old, new, [LOGITS, IDS], {"scale": 1.0})


def test_a_missing_warp_sync_is_caught():
    program = program_of(router_weights, LOGITS, IDS)
    arrays = [LOGITS, IDS, LOGITS[:, :8].copy(), *(np.ones(5, buffer.dtype) for buffer in program.forward.saved)]
    with pytest.raises(og.CheckError, match=r"edited\.cu:\d+: .*(racing|uninitialized)"):
        run_edited(program, "backward", "__syncwarp();", "", arrays, {"scale": 1.0})


def test_a_missing_barrier_is_caught():
    x = np.ones((2, 4096), np.float32)
    program = program_of(layer_norm, x)
    with pytest.raises(og.CheckError, match=r"racing|uninitialized"):
        run_edited(program, "forward", "sync_group<GROUP>();", "", [x], {"eps": 1e-5})


def test_a_product_that_has_two_uses_is_not_fused_into_one_of_them():
    @og.op
    def below_best(x: Rows, s: float) -> Rows:
        return x * s - og.max(x * s, "n")

    x = np.random.default_rng(0).standard_normal((100, 33)).astype(np.float32)
    assert (below_best(x, 1 / 3).max(1) == 0).all()
