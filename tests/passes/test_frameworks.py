"""Chunks and half-precision products under compilers, autocast, CUDA graphs and second derivatives."""

import cupy
import jax
import numpy as np
import pytest
import torch
from passes.workloads import CASES, arguments, results, widened
from torch.testing import assert_close

import opgen as og

SMALL = 3000  # bytes: 15 rows of logits


def assert_like_the_twin(name, function, given):
    for ours, theirs in zip(results(function, given), results(CASES[name][1], widened(given)), strict=True):
        assert_close(ours.double(), theirs, rtol=1e-4, atol=2e-5 * theirs.abs().max().item())


@pytest.mark.parametrize(("name", "backend"), [("mean_loss", "inductor"), ("matrix_state", "aot_eager")])
def test_compiled_with_sizes_on_both_sides_of_the_workspace(name, backend):
    torch.compiler.reset()
    graphs, given = [], arguments(name, torch.float32)

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(lambda *arrays: CASES[name][0](*arrays), backend=counting, fullgraph=True, dynamic=True)
    with og.config(workspace=SMALL):
        for n in (4, 37, 6, 35):
            if name == "mean_loss":
                part = [given[0][:n].clone(), given[1], given[2][:n].clone()]
            else:
                part = [*(x[:, :n].clone() for x in given[:3]), *given[3:5], given[5].clamp(max=n)]
            assert_like_the_twin(name, compiled, part)
    assert len(graphs) == 2


@pytest.mark.parametrize("workspace", [SMALL, 1 << 20])
def test_autocast_rounds_the_operands_of_float32_products(workspace):
    """A call under autocast is the call on its rounded operands, but for the dtype of the gradients."""
    op, halves = CASES["mean_loss"][0], arguments("mean_loss", torch.bfloat16)
    given = [x.float() * (1 + 2**-12) if x.is_floating_point() else x for x in halves]
    compiled = torch.compile(lambda *arrays: op(*arrays), backend="aot_eager", fullgraph=True)
    with og.config(workspace=workspace):
        wanted, plain = results(op, halves), [op(*given) for _ in range(3)]
        for function in (op, op, compiled):
            leaves = [x.clone().requires_grad_() for x in given[:2]]
            with torch.autocast("cpu", torch.bfloat16):
                loss, warm = function(*leaves, given[2]), op(*given)
            gradients = torch.autograd.grad(loss, leaves, torch.tensor(1.0).cos().bfloat16().float())
            assert loss == warm == wanted[0] != plain[0] == op(*given)
            assert all(x.dtype == torch.float32 and torch.equal(x.bfloat16(), y) for x, y in zip(gradients, wanted[1:]))
        assert compiled(*given) == plain[0]


def test_into_follows_autocast_on_every_call():
    op, given = CASES["mean_loss"][0], arguments("mean_loss", torch.float32)
    target, plain = torch.zeros(()), op(*given)
    for _ in range(3):
        assert op.into(target)(*given) == plain
    with torch.autocast("cpu", torch.bfloat16):
        op.into(target)(*given)
        assert target == op(*given) != plain


def test_a_backward_inside_autocast_follows_its_forward():
    op, given = CASES["mean_loss"][0], arguments("mean_loss", torch.float32)
    for create_graph in (False, True):
        x = given[0].clone().requires_grad_()
        loss = op(x, *given[1:])
        (wanted,) = torch.autograd.grad(loss, x, create_graph=create_graph, retain_graph=True)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(torch.autograd.grad(loss, x, create_graph=create_graph)[0], wanted)


@pytest.mark.parametrize("name", ["mean_loss", "matrix_state"])
def test_jit(name):
    op, given = CASES[name][0], arguments(name, torch.float32)
    floats, wanted = [x.numpy() for x in given[:-1]], results(CASES[name][1], widened(given))

    def both(*floats):
        outputs, pullback = jax.vjp(lambda *floats: op(*floats, jax.numpy.asarray(given[-1].numpy())), *floats)
        seeds = jax.tree.map(
            lambda y: jax.numpy.cos(1.0 + np.arange(y.size)).astype("bfloat16").reshape(y.shape), outputs
        )
        return jax.tree.leaves((outputs, pullback(jax.tree.map(lambda x: x.astype("float32"), seeds))))

    jitted = jax.jit(both)
    for workspace in (SMALL, 1 << 20):
        with og.config(workspace=workspace):
            for ours, theirs in zip(jitted(*floats), wanted, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * theirs.abs().max().item())


def test_a_cuda_graph_replays_the_chunks_on_new_labels():
    """A capture fails if a step waits on the host, as counting the labels there would."""
    (op, twin, _), given = CASES["mean_loss"], arguments("mean_loss", torch.bfloat16)
    host = [x.float().numpy().astype("bfloat16") if x.is_floating_point() else x.numpy() for x in given]
    with cupy.cuda.Stream(non_blocking=True) as stream, og.config(workspace=SMALL):
        arrays, seed = [cupy.asarray(x) for x in host], cupy.asarray(np.ones((), np.float32))
        stream.begin_capture()
        try:
            loss, pullback = op.vjp(*arrays)
            gradients = pullback(seed)
        finally:
            graph = stream.end_capture()
        given[2][:20] = -100
        arrays[2].set(given[2].numpy())
        graph.launch()
        found = [x.get().astype(np.float64) for x in (loss, *gradients.values())]
    leaves = [x.requires_grad_() for x in widened(given[:2])]
    exact = twin(*leaves, given[2])
    for ours, theirs in zip(found, (exact.detach(), *torch.autograd.grad(exact, leaves)), strict=True):
        assert np.linalg.norm(ours - theirs.numpy()) < 2**-7 * theirs.norm().item()  # two roundings to bfloat16


@pytest.mark.parametrize("name", ["mean_loss", "matrix_state", "kernel_sum"])
def test_second_derivatives(name):
    def hessian_products(function, given):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        floats = [x for x in leaves if x.requires_grad]
        total = sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(*leaves)))
        slopes = torch.autograd.grad(total, floats, create_graph=True)
        return torch.autograd.grad(sum((slope * x.detach().cos()).sum() for slope, x in zip(slopes, floats)), floats)

    (op, twin, _), given = CASES[name], arguments(name, torch.float64)
    with og.config(workspace=SMALL):
        assert_close(hessian_products(op, given), hessian_products(twin, given))


@pytest.mark.parametrize("name", ["mean_loss", "contrastive", "matrix_state", "kernel_sum"])
def test_results_repeat_bit_for_bit(name):
    op, given = CASES[name][0], arguments(name, torch.float32)
    with og.config(workspace=SMALL):
        first = results(op, given)
        for _ in range(2):
            assert all(map(torch.equal, results(op, [x.clone() for x in given]), first))


def test_strided_inputs_and_a_target_that_is_an_input():
    (op, twin, _), given = CASES["gated_mlp"], arguments("gated_mlp", torch.float32)
    with og.config(workspace=SMALL):
        for moved in (lambda x: x.T.contiguous().T, lambda x: torch.stack([x, x], 1)[:, 1]):
            assert_like_the_twin("gated_mlp", op, list(map(moved, given)))
        wanted = twin(*given)
        op.into(given[0])(*given)
    assert_close(given[0], wanted)
