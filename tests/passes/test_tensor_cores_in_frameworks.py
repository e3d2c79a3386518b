"""`attention` and `moe` on a device, in CUDA graphs and under compilers, against PyTorch in float64."""

import cupy
import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import integers, normal
from passes.test_groups import their_experts
from torch_twin import assert_close, to_torch

import opgen as og
from opgen.specs.attention import attention
from opgen.specs.experts import moe


def attention_case(seed):
    shapes = {"q": (1, 4, 70, 64), "k": (1, 2, 70, 64), "v": (1, 2, 70, 64)}
    return {name: normal(shape, "bfloat16", seed=seed + n) for n, (name, shape) in enumerate(shapes.items())}


def moe_case(seed):
    shapes = {"gate": (4, 64, 32), "up": (4, 64, 32), "down": (4, 32, 64)}
    return {
        "x": normal((70, 32), "bfloat16", seed=seed),
        "ids": (integers((70, 2), 3) + seed) % 4,  # which leaves another expert idle for each seed
        "weights": normal((70, 2), "float32", seed=seed),
        **{name: normal(shape, "bfloat16", 0.2, seed=n) for n, (name, shape) in enumerate(shapes.items())},
    }


def their_attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


CASES = {
    "attention": (attention, their_attention, attention_case, {"causal": True}),
    "moe": (moe, their_experts, moe_case, {}),
}
pytestmark = pytest.mark.parametrize(("op", "twin", "make", "options"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def assert_right(found, twin, given, options):
    """`found` is the output and the floats' gradients, where the first argument is also the cotangent."""
    exact = list(to_torch(given).values())
    y = twin(*exact, **options)
    gradients = torch.autograd.grad(y, [x for x in exact if x.requires_grad], exact[0].detach())
    for ours, theirs in zip(found, (y, *gradients), strict=True):
        assert_close(ours, theirs, 2**-6)


def both_ways(op, arrays, options):
    y, pullback = op.vjp(*arrays, **options)
    return [y, *(gradient for gradient in pullback(arrays[0]).values() if gradient is not None)]


def test_on_a_device_and_in_a_graph_that_replays_on_other_arrays(op, twin, make, options):
    """A capture fails if a step waits on the host."""
    first, second = make(0), make(1)
    assert "multiply_tiles" in op.specialize(**first, **options).source
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.asarray(x) for x in first.values()]
        assert_right([x.get() for x in both_ways(op, arrays, options)], twin, first, options)
        stream.begin_capture()
        try:
            results = both_ways(op, arrays, options)
        finally:
            graph = stream.end_capture()
        for array, values in zip(arrays, second.values()):
            array.set(values)
        graph.launch()
        assert_right([x.get() for x in results], twin, second, options)


def test_torch_compile(op, twin, make, options):
    given = make(0)
    tensors = [x.detach().to(getattr(torch, a.dtype.name)) for x, a in zip(to_torch(given).values(), given.values())]
    floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    y = torch.compile(lambda *arrays: op(*arrays, **options), backend="aot_eager", fullgraph=True)(*tensors)
    assert_right([x.double() for x in (y, *torch.autograd.grad(y, floats, floats[0]))], twin, given, options)


def test_jax_jit(op, twin, make, options):
    def forward_and_backward(*arrays):
        y, pullback = jax.vjp(lambda *arrays: op(*arrays, **options), *arrays)
        return [y, *(gradient for gradient in pullback(arrays[0]) if gradient.dtype != jax.dtypes.float0)]

    given = make(0)
    with jax.enable_x64():
        assert_right(map(np.asarray, jax.jit(forward_and_backward)(*given.values())), twin, given, options)
