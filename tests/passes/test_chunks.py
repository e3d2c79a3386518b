"""Intermediates above the workspace: the same results in chunks, within the memory that a real model has."""

import pytest
import torch
from passes import workloads
from passes.workloads import CASES, arguments, results

import opgen as og

GIB = 2**30


def frozen(name):
    return (3, 4) if name == "distillation" else ()


@pytest.mark.parametrize("name", CASES)
def test_any_workspace_gives_pytorchs_results_and_compiles_nothing(name):
    (op, twin, _), given = CASES[name], arguments(name, torch.float32)
    wanted = results(twin, [x.double() if x.is_floating_point() else x for x in given], frozen(name))
    launches, compiled = [], None
    for workspace in (1 << 20, 3000, 0):
        with og.config(workspace=workspace, sanitize=True):
            for ours, theirs in zip(results(op, given, frozen(name)), wanted, strict=True):
                torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=2e-5 * theirs.abs().max().item())
            plain = op(*given)
            torch.testing.assert_close(
                (plain[0] if name == "matrix_state" else plain).double(), wanted[0], rtol=1e-4, atol=1e-4
            )
            launches.append(op.specialize(**dict(zip(op._spec.parameters, given))).cost().launches)
        compiled = compiled or og.cache_info().compiles
    assert og.cache_info().compiles == compiled
    assert launches[0] < launches[2] or name == "kernel_sum"


@pytest.mark.parametrize("name", ["gated_mlp", "mean_loss", "token_logprobs", "distillation", "causal"])
def test_bfloat16_is_as_accurate_as_eager_autocast(name):
    (op, twin, _), given = CASES[name], arguments(name, torch.bfloat16)
    wanted = results(twin, [x.double() if x.is_floating_point() else x for x in given], frozen(name))
    with torch.autocast("cpu", torch.bfloat16):
        eager = results(twin, given, frozen(name))
    for workspace in (1 << 20, 3000):
        with og.config(workspace=workspace):
            for ours, theirs, exact in zip(results(op, given, frozen(name)), eager, wanted, strict=True):
                assert (ours - exact).norm() <= 1.25 * max((theirs - exact).norm(), 2**-9 * exact.norm() / 3**0.5)


BF16 = "bf16[{}]".format
REAL = {
    "gated_mlp": ({"x": BF16("8192,4096"), "inner": 14336}, 1.25, 9 * 2 * 8192 * 4096 * 14336),
    "mean_loss": ({"x": BF16("8192,4096"), "vocab": 128256}, 3, 3 * 2 * 8192 * 4096 * 128256),
    "token_logprobs": ({"x": BF16("8,2048,3584"), "vocab": 152064}, 3, 4 * 2 * 16384 * 3584 * 152064),
    "distillation": ({"x": BF16("8192,2048"), "vocab": 128256, "wide": 2048}, 3, 4 * 2 * 8192 * 2048 * 128256),
    "contrastive": ({"a": BF16("65536,512"), "b": BF16("65536,512")}, 1.25, 4 * 2 * 65536**2 * 512),
    "matrix_state": ({"q": BF16("8,2048,256"), "v": BF16("8,2048,512")}, 1, 0),
    "kernel_sum": ({"x": "f32[120000,3]", "y": "f32[120000,3]"}, 0.1, 0),
    "soft_minimum": ({"x": "f32[120000,147]", "y": "f32[120000,147]"}, 2, 0),
}


@pytest.mark.parametrize("name", REAL)
def test_real_sizes_fit_in_memory_with_the_fewest_products(name):
    signature, gibibytes, flops = REAL[name]
    op = getattr(workloads, name)
    weights = dict.fromkeys({"gate", "up", "down", "weight", "teacher", "head"} & op._spec.parameters.keys(), "bf16")
    cost = op.specialize(**signature, **weights).cost()
    assert cost.peak_bytes <= gibibytes * GIB
    assert cost.product_flops == ({"bfloat16": flops} if flops else {})
