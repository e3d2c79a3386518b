"""The CUDA side of the PyTorch adapter.

A CPU build of PyTorch can run the first tests, where a "device tensor" is a host tensor on the stand-in's memory, and
two of PyTorch's CUDA calls are replaced. The rest need a CUDA build, on a GPU or on the stand-in: see `make compat`.
"""

import ctypes
import math
from unittest import mock

import cupy
import numpy as np
import pytest
import standin
import torch
from standin import machine
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import opgen as og
from opgen.interop.torch.memory import DTYPES, MEMORY, TensorMemory
from opgen.specs.attention import attention
from opgen.specs.dense import dense
from opgen.specs.dropout import dropout
from opgen.specs.experts import moe
from opgen.specs.norms import rms_norm

DEVICE = 1


class PhiloxGenerator:
    offset = 0

    def initial_seed(self):
        return 7

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self.offset = offset


class FakeCuda:
    """Each tensor made here is on device 1."""

    def __init__(self):
        with cupy.cuda.Device(DEVICE):
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self.generator, self.arrays = PhiloxGenerator(), []

    def empty(self, shape, dtype):
        size = max(math.prod(shape), 1) * dtype.itemsize
        with cupy.cuda.Device(DEVICE):
            self.arrays.append(memory := cupy.cuda.alloc(size))
        return torch.frombuffer((ctypes.c_char * size).from_address(memory.ptr), dtype=dtype).view(shape).detach()

    def put(self, tensor):
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - memory.ptr < memory.mem.size for memory in self.arrays)


@pytest.fixture
def cuda(monkeypatch):
    if torch.cuda.is_available() or not standin.active():
        pytest.skip("for a CPU build of PyTorch on the stand-in")
    fake, describe, empty = FakeCuda(), TensorMemory.describe, TensorMemory.empty

    def allocate(self, shape, dtype, device):
        return empty(self, shape, dtype, None) if device is None else fake.empty(shape, DTYPES[dtype])

    monkeypatch.setattr(TensorMemory, "describe", lambda s, x: (*describe(s, x)[:2], DEVICE if fake.holds(x) else None))
    monkeypatch.setattr(TensorMemory, "empty", allocate)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {DEVICE: fake.stream.ptr}.get, raising=False)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, fake.generator))
    return fake


def test_launches_use_the_tensors_memory_device_and_stream(cuda, launches):
    host = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (4,), (2, 3, 4))]
    x, weight, cotangent = map(cuda.put, host)
    y = rms_norm(x, weight)
    gradients = torch.autograd.grad(y, (x, weight), cotangent)
    expected = rms_norm(*host[:2])
    assert_close((y, gradients), (expected, torch.autograd.grad(expected, host[:2], host[2])))
    assert {(launch.device, launch.stream) for launch in launches} == {(DEVICE, cuda.stream.ptr)}
    pointers = {int.from_bytes(argument, "little") for launch in launches for argument in launch.args}
    assert {tensor.data_ptr() for tensor in (x, weight, cotangent, y, *gradients)} <= pointers
    assert cupy.cuda.runtime.getDevice() == 0


def test_a_draw_follows_the_devices_generator(cuda):
    ones, before = cuda.put(torch.ones(256, dtype=torch.float64)), torch.get_rng_state()
    first, second = dropout(ones), dropout(ones)
    cuda.generator.set_offset(0)
    assert torch.equal(dropout(ones), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dot_ignores_autocast(cuda):
    x, weight = torch.randn(3, 4, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert_close(dense(cuda.put(x), cuda.put(weight)), x @ weight.T)


def test_sort():
    order, begin, end = (torch.empty(size, dtype=torch.int64) for size in (5, 3, 3))
    MEMORY.sort(torch.tensor([2, 0, 3, 2, 0]), order, begin, end)
    assert [order.tolist(), begin.tolist(), end.tolist()] == [[1, 4, 0, 3, 2], [0, 2, 2], [2, 2, 4]]


def test_a_traced_graph_keeps_its_key_on_the_device():
    with FakeTensorMode():
        x = torch.empty(8, device="cuda:1")
        graph = make_fx(lambda x: dropout(x))(x).graph
    (key,), (run,) = (
        graph.find_nodes(op="call_function", target=op.default) for op in (torch.ops.opgen.key, torch.ops.opgen.run)
    )
    assert key.meta["val"].device == run.meta["val"][0].device == x.device
    assert key in run.args[1] and not any(run.args[3])  # an input of the kernel, and nothing for the host to read


def test_a_traced_graph_keeps_changing_scalars_on_the_device():
    with FakeTensorMode():
        x, eps = torch.empty(2, 8, device="cuda:1"), torch.empty(())
        graph = make_fx(lambda x, eps: rms_norm(x, None, eps))(x, eps).graph
    (scalar,), (run,) = (
        graph.find_nodes(op="call_function", target=op.default) for op in (torch.ops.opgen.scalar, torch.ops.opgen.run)
    )
    assert scalar.meta["val"].device == x.device and scalar in run.args[1] and not any(run.args[3])


def rms(x, eps=1e-6):
    return torch.nn.functional.rms_norm(x.cpu(), x.shape[-1:], eps=float(eps))


def queue_a_sort(_, *tensors):
    """In place of PyTorch's kernels, which the stand-in cannot run."""
    keys, order, begin, end = (machine.view(x.data_ptr(), np.int64, (x.numel(),), (1,)) for x in tensors)

    def work():
        order[:] = np.argsort(keys, kind="stable")
        begin[:], end[:] = (np.searchsorted(keys[order], np.arange(begin.size), side) for side in ("left", "right"))

    machine.submit(torch.cuda.current_stream().cuda_stream, work)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")
class TestWithACudaBuild:
    """Arithmetic that is not opgen's stays on the host, since the stand-in cannot run PyTorch's kernels."""

    LAST = f"cuda:{torch.cuda.device_count() - 1}"

    def test_the_replaced_calls_behave_as_the_real_ones(self):
        stream = torch.cuda.Stream(self.LAST)
        with torch.cuda.stream(stream):
            assert torch._C._cuda_getCurrentRawStream(stream.device_index) == stream.cuda_stream
        for generator in (torch.cuda.default_generators[0], PhiloxGenerator()):
            generator.set_offset(8)
            assert (generator.get_offset(), type(generator.initial_seed())) == (8, int)
            with pytest.raises(RuntimeError, match="multiple of 4"):
                generator.set_offset(6)

    def test_launches_follow_the_tensors_device_and_its_current_stream(self, launches):
        x, stream = torch.randn(64, 256), torch.cuda.Stream(self.LAST)
        with torch.cuda.stream(stream), torch.cuda.device(0):
            assert_close(rms_norm(x.to(self.LAST)).cpu(), rms(x))
        assert [(launch.device, launch.stream) for launch in launches] == [(stream.device_index, stream.cuda_stream)]

    @pytest.mark.parametrize("way", ["backward", "func", "compiled"])
    def test_a_host_scalar_gets_its_gradient_on_the_host(self, way):
        def slope(f, x, cotangent):
            eps = torch.tensor(0.5, requires_grad=way != "func")
            if way == "func":
                return torch.func.vjp(lambda eps: f(x, eps), eps)[1](cotangent)
            f = torch.compile(f, backend="aot_eager", fullgraph=True) if way == "compiled" else f
            return torch.autograd.grad(f(x, eps), eps, cotangent)

        x, cotangent = torch.randn(3, 8), torch.randn(3, 8)
        wanted = slope(lambda x, eps: x * (x.square().mean(1, keepdim=True) + eps).rsqrt(), x, cotangent)
        assert_close(slope(lambda x, eps: rms_norm(x, None, eps), x.cuda(), cotangent.cuda()), wanted)

    def test_a_half_precision_dense(self):
        x, weight = (torch.randn(64, 256, dtype=torch.bfloat16) for _ in range(2))
        assert_close(dense(x.cuda(), weight.cuda()).cpu(), (x.double() @ weight.double().T).bfloat16())

    @pytest.mark.parametrize("op", [attention, moe], ids=["attention", "moe"])
    def test_a_graph_replays_products_on_tensor_cores(self, op, monkeypatch):
        if standin.active():
            monkeypatch.setattr(TensorMemory, "sort", queue_a_sort)

        def draw():
            if op is attention:
                return list(torch.randn(3, 1, 2, 70, 64).bfloat16())
            x, stacks = torch.randn(70, 32).bfloat16(), (torch.randn(3, 4, 32, 32) / 6).bfloat16()
            return [x, torch.randint(4, (70, 2)), torch.rand(70, 2), *stacks]

        def both_ways(arrays):
            floats = [x.requires_grad_() for x in arrays if x.is_floating_point()]
            y = op(*arrays)
            return [y.detach(), *torch.autograd.grad(y, floats, floats[0].detach())]

        torch.manual_seed(0)
        arrays, graph, others = [x.cuda() for x in draw()], torch.cuda.CUDAGraph(), draw()
        with torch.cuda.graph(graph):
            results = both_ways(arrays)
        for array, values in zip(arrays, others):
            array.detach().copy_(values)
        graph.replay()
        with og.config(backend="reference"):
            wanted = both_ways([x.double() if x.is_floating_point() else x for x in others])
        for ours, exact in zip(results, wanted, strict=True):
            assert_close(ours.cpu().double(), exact, rtol=0, atol=2**-6 * exact.abs().max().item())

    def test_a_dot_neither_follows_nor_flips_the_tf32_switch(self, request):
        torch.set_float32_matmul_precision("high")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        x, weight = torch.randn(2, 256, 256)
        exact, x, weight = x.double() @ weight.double().T, x.cuda(), weight.cuda()
        assert ((x @ weight.T).cpu() - exact).abs().max() > 1e-3
        with mock.patch.object(type(torch.backends.cuda.matmul), "__setattr__", side_effect=AssertionError):
            assert (dense(x, weight).cpu() - exact).abs().max() < 1e-4

    @pytest.mark.parametrize("key", [None, og.Generator(0)], ids=["pytorch", "generator"])
    def test_each_replay_has_a_new_mask_that_its_backward_shares(self, key):
        ones, graph, masks = torch.ones(256, device=self.LAST, requires_grad=True), torch.cuda.CUDAGraph(), []
        with torch.cuda.device(self.LAST), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            y = dropout(ones, 0.5, key)
            (gradient,) = torch.autograd.grad(y, ones, ones.detach())
        for _ in range(2):
            graph.replay()
            masks.append(y.detach().cpu())
            assert torch.equal(gradient.cpu(), masks[-1])
        assert not torch.equal(*masks) and masks[0].unique().tolist() == [0, 2]

    # Graph inputs of one dtype would be copied by a kernel that the stand-in cannot run.
    @pytest.mark.parametrize("wrap", [float, lambda x: torch.tensor(x, dtype=torch.float64)], ids=["float", "tensor"])
    def test_reduce_overhead_follows_a_changing_scalar(self, wrap, launches):
        x = torch.randn(3, 8).cuda()
        model = torch.compile(lambda x, eps: rms_norm(x, None, eps), mode="reduce-overhead", fullgraph=True)
        for eps in (1.0, 2.0, 3.0, 4.0, 5.0):
            launches.clear()
            assert_close(model(x, wrap(eps)).cpu(), rms(x, eps))
        assert launches == []  # the last call was a replay

    def test_reduce_overhead_follows_a_changing_key(self):
        ones = torch.ones(256)
        x = torch.nn.Parameter(ones.cuda(), requires_grad=False)  # which a graph reads in place, with no copy
        model = torch.compile(lambda x, key: dropout(x, 0.5, key), mode="reduce-overhead", fullgraph=True)
        for seed in (0, 1, 2, 2, 2, 3):
            assert torch.equal(model(x, og.key(seed)).cpu(), dropout(ones, 0.5, og.key(seed)))
