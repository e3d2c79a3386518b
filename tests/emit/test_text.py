"""The emitted text: nothing dead, names that stay text, and faults that the sanitizer finds in it."""

import dataclasses
import re
from typing import Annotated

import numpy as np
import pytest
from graphs import Rows, program_of

import opgen as og
from opgen.emit import helpers, identifiers
from opgen.interop.numpy import ADAPTER
from opgen.lower import expressions, statements
from opgen.runtime import backends
from opgen.runtime.cuda import nvrtc
from opgen.runtime.execute import Runner
from opgen.specs.norms import layer_norm
from opgen.specs.router import router_weights

LOGITS, IDS = np.zeros((5, 128), np.float32), np.zeros((5, 8), np.int32)


def code(source):
    return re.sub(r"//.*", "", source)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("renormalize", [True, False])
def test_every_variable_parameter_and_helper_is_used(softmax, renormalize):
    text = code(program_of(router_weights, LOGITS, IDS, softmax=softmax, renormalize=renormalize).source)
    prelude, *kernels = text.split('extern "C"')
    for kernel in kernels:
        declared = re.findall(r"(?:float|int|bool|long|__restrict__|\*) (\w+)(?=[\[,;)]| =)", kernel)
        assert declared and [name for name in declared if len(re.findall(rf"\b{name}\b", kernel)) < 2] == []
    present = helpers.names().intersection(re.findall(r"\w+", prelude))
    assert [name for name in present if len(re.findall(rf"\b{name}\b", text)) < 2] == []


def compiled_alone(parameters, statement):
    kernel = f'extern "C" __global__ void alone({parameters}) {{ {statement}; }}'
    text = helpers.needed(statements.identifiers(kernel))
    return list(nvrtc.compile_source(f"{text}\n{kernel}", "sm_80").kernels)


@pytest.mark.parametrize("ctype", ["float", "double", "int", "long long"])
@pytest.mark.parametrize(
    "call",
    [
        "x[0] = across_lanes<Sum, 0x1f>(x[0])",
        "x[0] = across_warps<Greatest, 0x3f>(x[0])",
        "x[0] = across_warps<Sum, 0x1ff>(x[0])",
        "x[0] = across_block<Product, 0xa4>(x[0])",
        "each_across_block<6, Sum, 0xe0>(x)",
        "both_across_warps<Sum, 0x7f, 128>(x[0], x[1])",
    ],
)
def test_a_collective_brings_all_that_it_needs(call, ctype):
    """The simulator has every twin at hand, so only NVRTC notices a helper that is left out."""
    assert compiled_alone(f"{ctype}* x", call) == ["alone"]


@pytest.mark.parametrize("stored", ["bf16", "f16", "float"])
@pytest.mark.parametrize("call", ["{read}<2>(x, p)", "{read}<16>(x, p)", "write<2>(p, x)", "write<16>(p, x)"])
def test_an_access_brings_all_that_it_needs(call, stored):
    call = call.format(read="read" if stored == "float" else "read_halves")
    assert compiled_alone(f"{stored}* p, float* x", call) == ["alone"]


def test_the_text_has_the_specs_names_its_geometry_and_a_comment_for_each_phase():
    source = program_of(router_weights, LOGITS, IDS).source
    assert "router_weights_forward: ceil(rows / 16) blocks of 128 threads" in source.partition("#define")[0]
    for line in ("// peak = max(logits, expert)", "// total = sum(e, expert)", "float logits[16];", "// dlogits = "):
        assert line in source


@pytest.mark.parametrize(
    ("value", "text"), [(123, "123.0f"), (0.1, "0.1f"), (1e-6, "1e-06f"), (-0.0, "-0.0f"), (1e300, "INF")]
)
def test_a_constant_is_its_shortest_decimal(value, text):
    assert expressions.literal(value, "float").text == text


def test_any_name_becomes_a_fresh_identifier():
    namer = identifiers.Namer()
    hints = ["int", "load", "i", "NAN", "threadIdx", "x", "x", "x2", "__x", "größe", "α", "3d", "", "a['*/']", "expf"]
    names = [namer(hint) for hint in hints]
    assert len(set(names)) == len(hints) and all(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in names)
    assert not set(names) & (identifiers.RESERVED | helpers.names() | {"i", "NAN"})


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


def run_edited(program, plan, old, new, arrays, scalars):
    assert old in program.source
    edited = dataclasses.replace(program, source=program.source.replace(old, new))
    Runner(plan, backends.Simulated(edited.source, "edited.cu", True)).run(ADAPTER, None, arrays, scalars)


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
        run_edited(program, program.forward, old, new, [LOGITS, IDS], {"scale": 1.0})


def test_a_missing_warp_sync_is_caught():
    program = program_of(router_weights, LOGITS, IDS)
    arrays = [LOGITS, IDS, LOGITS[:, :8].copy(), *(np.ones(5, buffer.dtype) for buffer in program.forward.saved)]
    with pytest.raises(og.CheckError, match=r"edited\.cu:\d+: .*(racing|uninitialized)"):
        run_edited(program, program.backward, "__syncwarp();", "", arrays, {"scale": 1.0})


def test_a_missing_barrier_is_caught():
    x = np.ones((2, 4096), np.float32)
    program = program_of(layer_norm, x)
    with pytest.raises(og.CheckError, match=r"racing|uninitialized"):
        run_edited(program, program.forward, "sync_group<GROUP>();", "", [x], {"eps": 1e-5})


def test_a_product_that_has_two_uses_is_not_fused_into_one_of_them():
    @og.op
    def below_best(x: Rows, s: float) -> Rows:
        return x * s - og.max(x * s, "n")

    x = np.random.default_rng(0).standard_normal((100, 33)).astype(np.float32)
    assert (below_best(x, 1 / 3).max(1) == 0).all()
