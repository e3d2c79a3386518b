"""The CUDA side of the PyTorch adapter, with PyTorch's own CUDA calls replaced, so that a CPU build can run it.

A "device tensor" here is a host tensor on the stand-in driver's memory. The last tests need a real CUDA build.
"""

import ctypes
import math

import cupy
import pytest
import standin
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import opgen as og
from opgen.interop import torch_keys, torch_memory
from opgen.interop.torch_memory import DTYPES, MEMORY, TensorMemory
from opgen.specs.dense import dense
from opgen.specs.dropout import dropout
from opgen.specs.norms import rms_norm

DEVICE = 1


class PhiloxGenerator:
    offset = 0

    def initial_seed(self):
        return 7

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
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
    if not standin.active():
        pytest.skip("a real GPU's memory cannot back a host tensor")
    fake, describe, empty = FakeCuda(), TensorMemory.describe, TensorMemory.empty

    def allocate(self, shape, dtype, device):
        return empty(self, shape, dtype, None) if device is None else fake.empty(shape, DTYPES[dtype])

    monkeypatch.setattr(TensorMemory, "describe", lambda s, x: (*describe(s, x)[:2], DEVICE if fake.holds(x) else None))
    monkeypatch.setattr(TensorMemory, "empty", allocate)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {DEVICE: fake.stream.ptr}.get, raising=False)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, fake.generator))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", fake.stream.is_capturing)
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


@pytest.mark.parametrize("key", [None, og.Generator(0)], ids=["pytorch", "generator"])
def test_each_replay_of_a_captured_dropout_has_a_new_mask(cuda, monkeypatch, key):
    class CapturedDraw:
        """The `randint` and the `^` that PyTorch would capture, and run again before each replay."""

        def __xor__(self, bits):
            self.bits, self.tensor = bits, cuda.empty((), torch.int64)
            return self.tensor

    draw, random_bits = CapturedDraw(), torch_keys._random_bits
    monkeypatch.setattr(torch_keys, "_random_bits", lambda device: random_bits(None) if device is None else draw)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: not cuda.holds(tensor)))
    monkeypatch.setattr(torch_memory, "_device_of", lambda tensor: DEVICE)
    x, cotangent = (cuda.put(torch.ones(256, dtype=torch.float64)) for _ in range(2))
    with cupy.cuda.Device(DEVICE):
        cuda.stream.begin_capture()
        y = dropout(x.requires_grad_(), 0.5, key)
        (gradient,) = torch.autograd.grad(y, x, cotangent)
        graph, masks = cuda.stream.end_capture(), []
        for _ in range(2):
            draw.tensor.copy_(random_bits(None) ^ draw.bits)
            graph.launch(cuda.stream)
            masks.append(y.detach().clone())
            assert torch.equal(gradient, y)
    assert not torch.equal(*masks) and masks[0].unique().tolist() == [0, 2]


def test_dots_go_through_pytorch(cuda):
    x, weight = torch.randn(3, 4, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert_close(dense(cuda.put(x), cuda.put(weight)), x @ weight.T)


class Products(TorchDispatchMode):
    """Records each matrix product, and does not run it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is not torch.ops.aten.bmm:
            return function(*args, **kwargs)
        self.seen.append((args[0].dtype, args[1].dtype, *args[2:], torch.backends.cuda.matmul.fp32_precision))
        return kwargs["out"]


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["inherited", "own"])
def test_tf32_is_off_for_a_product_and_then_as_it_was(owner):
    x, settings = torch.ones(1, 2, 2), torch.backends.cuda.matmul
    owner.fp32_precision = "tf32"
    try:
        with Products() as products:
            MEMORY.matmul(x, x.bfloat16(), torch.empty_like(x))
        assert products.seen == [(torch.float32, torch.float32, "ieee")] and settings.fp32_precision == "tf32"
    finally:
        owner.fp32_precision = "none"
    assert settings.fp32_precision == "none"


def test_a_half_precision_product_has_a_float32_output_and_no_copies():
    x = torch.ones(1, 2, 2, dtype=torch.bfloat16)
    with Products() as products:
        MEMORY.matmul(x, x.mT, torch.empty(1, 2, 2))
    assert [seen[:3] for seen in products.seen] == [(torch.bfloat16, torch.bfloat16, torch.float32)]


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch and a GPU")
class TestOnAGpu:
    def test_a_side_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(4096, 4096, device="cuda")
            x = x @ x
            assert_close(rms_norm(x), torch.nn.functional.rms_norm(x, (4096,), eps=1e-6))

    def test_a_half_precision_dense(self):
        x, weight = (torch.randn(64, 256, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        assert_close(dense(x, weight), (x.double() @ weight.double().T).bfloat16())

    def test_a_replay_has_a_new_mask(self):
        ones, graph, masks = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph(), []
        dropout(ones)
        with torch.cuda.graph(graph):
            y = dropout(ones)
        for _ in range(2):
            graph.replay()
            masks.append(y.clone())
        assert not torch.equal(*masks)
