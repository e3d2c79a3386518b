"""What ships, run as the PTX that NVRTC makes of it, against the reference back end."""

import json
import random
import re
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from fuzz.trial import small_seeds, try_spec

import opgen as og
import ptx
from opgen import generated
from opgen.checking import check as checking
from opgen.packages.opening import INCLUDE
from opgen.runtime import steps

FOLDER = Path(generated.__file__).parent
OPS = json.loads((FOLDER / "opgen.json").read_text())["ops"]
FUZZED = 4
# Sizes at which a launch takes its other kernel.
OTHER_SIZES = {
    "dense": [{"fan_out": 67}],
    "rope": [{"batch": 1, "head": 3, "time": 5}],
    "linear_scan": [{"batch": 2, "time": 1027, "feature": 3}],
    **{f"sequence_{name}": [{"feature": 3}, {"feature": 67}] for name in ("mask", "reverse", "last")},
}
# A launch's first kernel may be for sizes that would take minutes here. It is right at any, so it is forced at these.
FORCED_SIZES = {
    "rope": {"batch": 2, "head": 70, "time": 1},
    **{name: {"batch": 2, "time": 2} for name in ("gru", "lstm")},
}


def check(op, arch="sm_90", **signature):
    """Compares the outputs and all gradients with the reference's. Differences involve no kernel, and are left out."""
    with ptx.executing(arch) as executed:
        og.check(op, wrt=[], **signature)
    assert executed
    return executed


@pytest.mark.parametrize("name", OPS)
def test_every_shipped_kernel_matches_the_reference(name):
    op = getattr(generated, name)
    executed = [each for example in op.examples for each in check(op, **example)]
    for sizes in OTHER_SIZES.get(name, ()):
        executed += [each for example in op.examples for each in check(op, **example | sizes)]
    if name in FORCED_SIZES:
        with mock.patch.object(steps, "_holds", lambda when, plan: False):
            executed += [each for example in op.examples for each in check(op, **example | FORCED_SIZES[name])]
    if op.specialize(**op.examples[0]).plan.chunked:
        with og.config(workspace=2**14):
            executed += check(op, **op.examples[0])
    ran = {(re.sub(r'(?s)#line 1 .*\n#line \d+ "[^"]*"\n', INCLUDE, source), step.kernel) for source, step in executed}
    texts = [(FOLDER / entry["source"]).read_text() for entry in OPS[name]["kernels"]]
    kernels = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\)\s*)?(\w+)")
    assert ran == {(text, kernel) for text in texts for kernel in kernels.findall(text)}


@pytest.mark.parametrize("name", ["glu", "dense", "dropout", "lstm", "sequence_reverse"])
def test_rows_that_move_in_whole_vectors(name, monkeypatch):
    """By default a run-time axis gets an odd size, at which most rows are misaligned and end inside a vector."""
    odd_sizes = checking._Checker._sizes

    def round_sizes(checker, given, *limits, **more):
        return {axis: -(-size // 8) * 8 for axis, size in odd_sizes(checker, given, *limits, **more).items()} | given

    monkeypatch.setattr(checking._Checker, "_sizes", round_sizes)
    op = getattr(generated, name)
    for example in op.examples:
        check(op, **example)


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("glu", {"gate": "float16", "up": "float16", "activation": "gelu"}),
        ("glu", {"gate": "float64", "up": "float64", "activation": "gelu"}),
        ("layer_norm", {"x": "float16", "weight": "float16", "bias": "float16", "feature": 1001}),
        ("rms_norm", {"x": "float64", "weight": "bfloat16", "feature": 2048}),
        ("cross_entropy", {"logits": "float16", "vocab": 1003}),
        ("route", {"logits": "float64", "expert": 40, "k": 3}),
    ],
    ids=str,
)
def test_other_dtypes_and_widths(name, signature):
    check(getattr(generated, name), **signature)


def test_attention_in_float16_with_cut_tiles_and_a_narrow_head():
    shapes = {"q": "f16[1, 2, 131, 40]", "k": "f16[1, 1, 77, 40]", "v": "f16[1, 1, 77, 40]"}
    assert "multiply_tiles" in check(generated.attention, "sm_80", **shapes)[0].source


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
@pytest.mark.parametrize("name", ["route", "add_rms_norm"])
def test_other_targets(name, arch):
    """From sm_100, NVRTC makes its PTX with a much later LLVM."""
    op = getattr(generated, name)
    check(op, arch, **op.examples[-1])


def test_dynamic_shared_memory():
    executed = check(generated.layer_norm, x="float32", weight="float32", bias="float32", feature=16384)
    assert max(step.shared for _, step in executed) > 48 * 1024


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (ml_dtypes.bfloat16, 2**-7)])
def test_the_grouped_launch_of_an_optimizer(dtype, tolerance):
    numbers = np.random.default_rng(0)
    sizes = [1, 7, 4096, 1030, 64, 9001]
    params, grads = ([numbers.standard_normal(size).astype(dtype) for size in sizes] for _ in range(2))
    twins = [torch.tensor(x.astype(np.float64)) for x in params]
    for twin, gradient in zip(twins, grads):
        twin.grad = torch.tensor(gradient.astype(np.float64))
    torch.optim.AdamW(twins, lr=0.1).step()
    with ptx.executing() as executed:
        params = og.optim.AdamW(params, lr=0.1).step(params, grads)
    assert any(step.arguments[0].kind == "table" for _, step in executed)
    for found, wanted in zip(params, twins, strict=True):
        np.testing.assert_allclose(found.astype(np.float64), wanted.numpy(), rtol=tolerance, atol=1e-7)


def test_fuzzed_specs():
    texts = set()
    for seed in small_seeds(100, FUZZED):
        print(f"python tests/fuzz {seed} 1 --ptx")
        with ptx.executing() as executed:
            try_spec(random.Random(seed))
        texts |= {source for source, _ in executed}
    assert len(texts) >= FUZZED
