"""Intermediates above the workspace: the same results in chunks, within the memory that a real model has."""

import pytest
import torch
from passes import workloads
from passes.workloads import CASES, arguments, results, widened

import opgen as og

GIB = 2**30


def frozen(name):
    return (3, 4) if name == "distillation" else ()


@pytest.mark.parametrize("name", CASES)
def test_any_workspace_gives_pytorchs_results_and_compiles_nothing(name):
    (op, twin, _), given = CASES[name], arguments(name, torch.float32)
    wanted = results(twin, widened(given), frozen(name))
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
    assert launches[0] < launches[2] or name in ("kernel_sum", "nearest")


def unfused_attention(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("name", ["gated_mlp", "mean_loss", "token_logprobs", "distillation", "causal"])
def test_bfloat16_is_as_accurate_as_eager_autocast(name):
    """With 16 times the tokens, a result's error varies by a few percent from draw to draw."""
    op, twin = CASES[name][0], unfused_attention if name == "causal" else CASES[name][1]
    draws = [arguments(name, torch.bfloat16, seed) for seed in range(16)]
    with_tokens = [name == "causal" or x.shape[0] == draws[0][0].shape[0] for x in draws[0]]
    given = [torch.cat(parts) if joined else parts[0] for parts, joined in zip(zip(*draws), with_tokens)]
    wanted = results(twin, widened(given), frozen(name))
    with torch.autocast("cpu", torch.bfloat16):
        eager = results(twin, given, frozen(name))
    for workspace in (1 << 20, 20000):
        with og.config(workspace=workspace):
            for ours, theirs, exact in zip(results(op, given, frozen(name)), eager, wanted, strict=True):
                assert (ours - exact).norm() <= (theirs - exact).norm()


def test_a_short_last_stretch_takes_the_final_carrys_cotangent():
    """67 steps, and a loss of the final carry alone."""
    (op, twin, _), given = CASES["matrix_state"], arguments("matrix_state", torch.float32)
    given[3] += 4  # a slow decay, so that the first step still counts

    def final(function):
        return lambda q, *rest: function(q, *rest)[1] + 0 * q.sum()

    with og.config(workspace=3000, sanitize=True):
        found = results(final(op), given)
    for ours, theirs in zip(found, results(final(twin), widened(given)), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=2e-5 * theirs.abs().max().item())
    assert found[-1].all() and found[-2].all()


@pytest.mark.parametrize("s", [10.0, 1e4, 1e8, 1e16])
@pytest.mark.parametrize("workspace", [3000, 1 << 20])
def test_a_sharp_soft_minimum_has_weights_that_sum_to_1(s, workspace):
    given = arguments("soft_minimum", torch.float32)
    wanted = results(lambda x, y: (-s * (x[:, None] - y).square().sum(-1)).logsumexp(-1), widened(given))
    with og.config(workspace=workspace):
        found = results(lambda x, y: workloads.soft_minimum(x, y, s), given)
    for ours, theirs in zip(found, wanted, strict=True):  # at s = 10 a score of 400 is rounded by 3e-5
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=2e-4 * theirs.abs().max().item())


@pytest.mark.parametrize("workspace", [3000, 1 << 20])
def test_a_float16_operand_with_no_bound_keeps_its_loss_scale(workspace):
    """The z-loss scales each probability by a logsumexp. Those of half of the words are about 1e-7."""
    x, weight, _ = arguments("mean_loss", torch.float16)
    x[:, 0], weight[25:, 0] = 2, -6
    found = []
    with og.config(workspace=workspace):
        for function, given in ((workloads.z_loss, (x, weight)), (CASES["z_loss"][1], widened((x, weight)))):
            head = given[1].clone().requires_grad_()
            (2**14 * function(given[0], head)).backward()
            found.append(head.grad.double())
    assert ((found[0] - found[1]).norm(dim=1) <= 2**-9 * found[1].norm(dim=1)).all()


BF16 = "bf16[{}]".format
HEAD = 2 * 8192 * 4096 * 128256
REAL = {
    "gated_mlp": ({"x": BF16("8192,4096"), "inner": 14336}, 1.25, 9 * 2 * 8192 * 4096 * 14336),
    "mean_loss": ({"x": BF16("8192,4096"), "vocab": 128256}, 3, 3 * 2 * 8192 * 4096 * 128256),
    "token_logprobs": ({"x": BF16("8,2048,3584"), "vocab": 152064}, 3, 4 * 2 * 16384 * 3584 * 152064),
    "distillation": ({"x": BF16("8192,2048"), "vocab": 128256, "wide": 2048}, 3, 4 * 2 * 8192 * 2048 * 128256),
    "contrastive": ({"a": BF16("65536,512"), "b": BF16("65536,512")}, 1.25, 4 * 2 * 65536**2 * 512),
    "matrix_state": ({"q": BF16("8,2048,256"), "v": BF16("8,2048,512")}, 1, 0),
    "z_loss": ({"x": BF16("8192,4096"), "vocab": 128256}, 3, 3 * HEAD),
    "preference": ({"x": BF16("2,2,2048,4096"), "vocab": 128256}, 3, 4 * HEAD),
    "after_a_scan": ({"x": BF16("2,4096,4096"), "vocab": 128256}, 3.25, 3 * HEAD),
    "next_token": ({"x": BF16("1,4097,4096"), "vocab": 128256}, 3, 4 * 2 * 4097 * 4096 * 128256),
    "dropped_mlp": ({"x": BF16("65536,4096"), "inner": 16384}, 2, 7 * 2 * 65536 * 4096 * 16384),
    "nearest": ({"x": "f32[120000,3]", "y": "f32[120000,3]"}, 0.1, 0),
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
