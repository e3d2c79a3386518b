"""Dynamic shared memory: in the simulator, and along each way that a plan's launch takes to a back end."""

import cupy
import numpy as np
import pytest
from standin.kernels import SOURCE

from opgen.errors import ArgumentError, CheckError
from opgen.ir.plan import Argument, Buffer, Count, Launch, Plan, Program
from opgen.runtime import arrays, backends, simulator
from opgen.runtime.runner import Runner

PLANTED = """
template <class T, int N> struct alignas(sizeof(T) * N) Vec { T v[N]; };
extern "C" __global__ void planted(float* y, int bug) {
    float* tile = dynamic_shared<float>();
    if (bug != 1 || blockIdx.x == 0) store(tile + threadIdx.x + (bug == 2) - (bug == 3), 1.0f * threadIdx.x);
    __syncthreads();
    store(y + blockIdx.x * 64 + threadIdx.x, load(dynamic_shared<Vec<float, 4>>() + 15).v[3]);
    if (bug != 4) __syncthreads();
    store(tile + threadIdx.x, 0.0f);
    if (bug == 5) load<8>(tile);
    if (bug == 6) { __shared__ char more[4096]; }
}"""


def planted(bug: int, shared: int = 256) -> tuple[np.ndarray, simulator.Traffic | None]:
    y = np.zeros(128, np.float32)
    buffers = [simulator.Buffer("y", y.ctypes.data, y.nbytes, writable=True, must_write=True)]
    kernel = simulator.load(PLANTED, checked=True).kernel("planted")
    return y, kernel.launch_checked(2, 64, [y.ctypes.data, bug], buffers, shared, profile=True)


def test_it_is_one_array_and_no_global_traffic() -> None:
    y, traffic = planted(0)
    assert (y == 63).all()
    assert traffic and (traffic.bytes_read, traffic.requests, traffic.bytes_by_width) == (0, 4, {4: 512})


@pytest.mark.parametrize(
    ("bug", "shared", "words"),
    [
        (0, 0, r"thread 0: out-of-bounds 4-byte store at byte 0 of shared `dynamic_shared` \(0 bytes"),
        (1, 256, "block 1, thread 0: uninitialized 16-byte load at byte 240 of shared `dynamic_shared`"),
        (2, 256, "thread 63: out-of-bounds 4-byte store at byte 256 of shared `dynamic_shared`"),
        (3, 256, "thread 0: out-of-bounds 4-byte store at byte -4 of shared `dynamic_shared`"),
        (4, 256, "racing .* of shared `dynamic_shared`"),
        (5, 256, "misaligned 32-byte load at byte 0 of shared `dynamic_shared`"),
        (6, 96 * 1024, "with `more` a block has 4096 static and 98304 dynamic bytes"),
    ],
)
def test_a_planted_bug_is_caught(bug: int, shared: int, words: str) -> None:
    with pytest.raises(CheckError, match=words):
        planted(bug, shared)


@pytest.mark.parametrize("shared", [-1, 99 * 1024 + 1])
def test_a_size_that_some_gpu_lacks_is_refused(shared: int) -> None:
    with pytest.raises(ArgumentError, match=f"0 to 101376 bytes of dynamic shared memory, not {shared}"):
        planted(0, shared)


@pytest.mark.parametrize(("backend", "sanitize"), [("sim", False), ("sim", True), ("cuda", False)])
def test_a_plan_gives_its_launch_the_memory(backend: str, sanitize: bool) -> None:
    values = np.arange(24 * 1024, dtype=np.float32)
    x, y = (Buffer(name, "float32", ("n",), alignment=4) for name in "xy")
    arguments = (Argument("pointer", "x", 0, "P"), Argument("pointer", "y", 0, "P"), Argument("size", "n", 0, "i"))
    step = Launch("reverse", (Count(()),), 256, arguments, ("y",), (), shared=values.nbytes)
    program = Program("reverse", SOURCE, Plan((x,), (y,), (), (), (), (), (step,), ()), None)
    runner = Runner(program, "plain", backends.make(backend, SOURCE, "k.cu", sanitize))
    given, device = (cupy.asarray(values), 0) if backend == "cuda" else (values, None)
    (result,) = runner.run(arrays.adapter_of(given), device, [given], {})
    np.testing.assert_array_equal(cupy.asnumpy(result), values[::-1])
