"""The launch path, on a real GPU where there is one and otherwise on the stand-in."""

import os
import subprocess
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
import standin
from standin.kernels import AFFINE_FORMATS, ECHO_FORMATS, REVERSE_FORMATS, SOURCE

from opgen.errors import ArgumentError, BackendError
from opgen.runtime.cuda import devices, driver, nvrtc

affine = driver.Kernel(SOURCE, "affine", AFFINE_FORMATS)
DEVICES = range(cupy.cuda.runtime.getDeviceCount())
X = np.linspace(-3, 3, 100, dtype=np.float32)


def operands(device=0, values=X):
    with cupy.cuda.Device(device):
        x, y = cupy.asarray(values), cupy.zeros(values.shape, values.dtype)
        cupy.cuda.runtime.deviceSynchronize()
    return x, y


def arguments(x, y, scale=2.0, shift=1.0):
    return [x.data.ptr, y.data.ptr, scale, shift, x.size]


def test_a_launch_computes_and_is_recorded(launches):
    x, y = operands()
    affine.launch(0, 0, 4, 32, arguments(x, y))
    np.testing.assert_array_equal(y.get(), X * 2 + 1)
    (launch,) = launches
    assert (launch.name, launch.device, launch.stream, launch.grid, launch.block) == ("affine", 0, 0, 4, 32)
    assert list(launch.unpack(AFFINE_FORMATS)) == arguments(x, y)


def test_every_format_arrives_whole():
    integers, reals = cupy.empty(5, np.uint64), cupy.empty(2, np.float64)
    args = [-(2**31), -(2**63) + 1, 2**32 - 1, 2**64 - 2, 0.1, 0.1, integers.data.ptr, reals.data.ptr, 7]
    driver.Kernel(SOURCE, "echo", ECHO_FORMATS).launch(0, 0, 1, 32, args)
    assert integers.get().tolist() == [2**64 - 2**31, 2**63 + 1, 2**32 - 1, 2**64 - 2, 7]
    assert reals.get().tolist() == [float(np.float32(0.1)), 0.1]


def test_a_kernel_may_have_no_parameters(launches):
    driver.Kernel(SOURCE, "nothing", "").launch(0, 0, 1, 32, [])
    assert [(launch.name, launch.args) for launch in launches] == [("nothing", ())]


@pytest.mark.parametrize("current", DEVICES[:2])
@pytest.mark.parametrize("device", DEVICES[:2])
def test_the_launch_uses_the_given_device_and_stream_and_keeps_the_current_device(device, current, launches):
    kernel = driver.Kernel(SOURCE, "affine", AFFINE_FORMATS)
    x, y = operands(device)
    with cupy.cuda.Device(device):
        stream = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.Device(current):
        for _ in ("cold", "warm"):
            kernel.launch(device, stream.ptr, 1, 128, arguments(x, y))
            assert cupy.cuda.runtime.getDevice() == current
    stream.synchronize()
    np.testing.assert_array_equal(standin.to_host(y), X * 2 + 1)
    assert [(launch.device, launch.stream) for launch in launches] == [(device, stream.ptr)] * 2


def test_a_warm_kernel_launches_as_a_new_threads_first_cuda_call():
    device = DEVICES[-1]
    x, y = operands(device)
    affine.launch(device, 0, 1, 128, arguments(x, y))

    def launch():
        affine.launch(device, 0, 1, 128, arguments(x, y, scale=4.0))
        return cupy.cuda.runtime.getDevice()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == 0
    np.testing.assert_array_equal(standin.to_host(y), X * 4 + 1)


def test_threads_load_one_module_and_keep_their_arguments_apart(monkeypatch):
    source, threads, rounds = SOURCE + "// loaded by racing threads", 4, 25
    compiled, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *args: compiled.append(args) or compile_source(*args))
    shared, start = driver.Kernel(source, "affine", AFFINE_FORMATS), threading.Barrier(threads)

    def accumulate(step):
        kernel = shared if step % 2 else driver.Kernel(source, "affine", AFFINE_FORMATS)
        _, total = operands()
        start.wait(timeout=60)
        for _ in range(rounds):
            kernel.launch(0, 0, 1, 128, arguments(total, total, scale=1.0, shift=step))
        return set(total.get().tolist())

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(accumulate, range(1, threads + 1))) == [{rounds * (step + 1)} for step in range(threads)]
    assert len(compiled) == 1


def test_a_captured_launch_replays_with_its_own_arguments():
    x, y = operands()
    affine.launch(0, 0, 1, 128, arguments(x, x, scale=1.0, shift=0.0))
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()
    stream.begin_capture()
    affine.launch(0, stream.ptr, 1, 128, arguments(y, y, scale=1.0, shift=3.0))
    graph = stream.end_capture()
    assert not y.get().any()
    affine.launch(0, stream.ptr, 1, 128, arguments(x, x, scale=0.0, shift=9.0))
    graph.launch(stream)
    graph.launch(stream)
    stream.synchronize()
    assert set(y.get().tolist()) == {6.0}


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize(("shared", "opt_ins"), [(400, 0), (47 * 1024, 0), (47 * 1024 + 4, 1), (96 * 1024, 1)])
def test_dynamic_shared_memory_opts_in_once_if_it_must(device, shared, opt_ins, launches, monkeypatch):
    source, values = f"{SOURCE}// {shared}", np.arange(shared // 4, dtype=np.float32)
    calls, set_attribute = [], cupy.cuda.driver.funcSetAttribute
    monkeypatch.setattr(cupy.cuda.driver, "funcSetAttribute", lambda *args: calls.append(args) or set_attribute(*args))
    for _ in range(2):
        x, y = operands(device, values)
        kernel = driver.Kernel(source, "reverse", REVERSE_FORMATS, shared=shared)
        kernel.launch(device, 0, 1, 256, [x.data.ptr, y.data.ptr, x.size])
        np.testing.assert_array_equal(standin.to_host(y), values[::-1])
    assert ([launch.shared for launch in launches], len(calls)) == ([shared] * 2, opt_ins)


def test_the_first_launch_with_much_shared_memory_may_be_captured():
    source, (x, y) = SOURCE + "// opts in under capture", operands()
    driver.Kernel(source, "nothing", "").launch(0, 0, 1, 32, [])
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    kernel = driver.Kernel(source, "reverse", REVERSE_FORMATS, shared=96 * 1024)
    kernel.launch(0, stream.ptr, 1, 32, [x.data.ptr, y.data.ptr, x.size])
    stream.end_capture().launch(stream)
    stream.synchronize()
    np.testing.assert_array_equal(y.get(), X[::-1])


def test_more_shared_memory_than_the_device_has_is_refused(launches):
    with pytest.raises(BackendError, match=r"needs 1049600 bytes of shared memory .* device 0 has only \d+"):
        driver.Kernel(SOURCE, "reverse", REVERSE_FORMATS, shared=2**20).launch(0, 0, 1, 32, [0, 0, 0])
    with pytest.raises(ArgumentError, match="shared=-1"):
        driver.Kernel(SOURCE, "reverse", REVERSE_FORMATS, shared=-1)
    assert launches == []


def test_denormals_survive_and_products_are_rounded_before_sums():
    values = np.array([1e-40, 1 + 2**-12], np.float32)
    x, y = operands(values=values)
    affine.launch(0, 0, 1, 32, arguments(x, y, scale=1.0, shift=0.0))
    assert y.get()[0] == values[0] > 0
    affine.launch(0, 0, 1, 32, arguments(x, y, scale=1 + 2**-12, shift=-(1 + 2**-11)))
    assert y.get()[1] == 0  # a fused multiply-add gives 2^-24


def test_an_empty_grid_neither_compiles_nor_launches(launches):
    driver.Kernel("not CUDA", "absent", "P").launch(0, 0, 0, 32, [0])
    assert launches == []


@pytest.mark.parametrize(
    ("grid", "block", "args", "message"),
    [
        (2**31, 32, [0, 0, 1, 1, 0], "0 to 2147483647 blocks, not 2147483648. Split"),
        (2**32 + 5, 32, [0, 0, 1, 1, 0], "not 4294967301"),
        (-1, 32, [0, 0, 1, 1, 0], "blocks, not -1"),
        (1, 0, [0, 0, 1, 1, 0], "1 to 1024 threads, not 0"),
        (1, 1025, [0, 0, 1, 1, 0], "1 to 1024 threads, not 1025"),
        (1, 32, [0, 0, 1, 1], "takes 5 arguments, not 4"),
        (1, 32, [0, 0, 1, 1, 0, 0], "takes 5 arguments, not 6"),
        (0, 32, [0], "takes 5 arguments, not 1"),
        (1, 32, [0, 0, 1, 1, 0.5], "argument 4, 0.5, does not fit its format 'q'"),
        (1, 32, [0, 0, 1, 1, 2**63], "argument 4, 9223372036854775808, does not fit"),
        (1, 32, [None, 0, 1, 1, 0], "argument 0, None, does not fit"),
    ],
)
def test_a_bad_launch_is_refused(grid, block, args, message, launches):
    with pytest.raises(ArgumentError, match=message):
        affine.launch(0, 0, grid, block, args)
    assert launches == []


def test_bad_formats_are_refused():
    with pytest.raises(ArgumentError, match="only P q Q i I f d"):
        driver.Kernel(SOURCE, "affine", "PPe")
    with pytest.raises(ArgumentError, match="32768 bytes of parameters"):
        driver.Kernel(SOURCE, "affine", "P" * 4096)


def test_an_unknown_kernel_or_device_is_named():
    with pytest.raises(BackendError, match=r"mine\.cu has no .* 'afine'\. Did you mean 'affine'"):
        driver.Kernel(SOURCE, "afine", "", "mine.cu").launch(0, 0, 1, 32, [])
    with pytest.raises(BackendError, match=f"no CUDA device {len(DEVICES)}"):
        affine.launch(len(DEVICES), 0, 1, 32, [0, 0, 1, 1, 0])


NVRTC_12_8 = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_101", "sm_120")


@pytest.mark.parametrize(
    ("capability", "arch"), [(86, "sm_86"), (88, "sm_80"), (103, "sm_100"), (110, "sm_100"), (121, "sm_120")]
)
def test_a_device_that_nvrtc_does_not_know_gets_no_tegra_target(capability, arch, monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: capability)
    monkeypatch.setattr(nvrtc, "architectures", lambda: NVRTC_12_8)
    assert devices.architecture(0) == arch


def on_the_standin(script, architectures):
    command, environment = (
        [*standin.python(force=True), "-c", textwrap.dedent(script)],
        {"STANDIN_DEVICES": architectures},
    )
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (child.stderr, child.returncode) == ("", 0)


def test_devices_that_are_newer_than_nvrtc_run_machine_code_or_ptx():
    script = """
        import cupy, numpy as np
        from opgen.specs.softmax import softmax

        for device in (0, 1):
            with cupy.cuda.Device(device):
                np.testing.assert_allclose(softmax(cupy.asarray(np.log([1.0, 3.0]))).get(), [0.25, 0.75])
    """
    on_the_standin(script, "97,190")


def test_calls_on_one_device_create_no_context_on_another():
    script = """
        import cupy, numpy as np, standin
        from concurrent.futures import ThreadPoolExecutor
        import opgen as og
        from opgen.specs.dense import dense
        from opgen.specs.dropout import dropout

        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
        cupy.cuda.Device(1).use()
        x, weight = cupy.asarray(np.ones((4, 8))), cupy.asarray(np.ones((8, 4)))

        def train():  # in a new thread, whose device is 0
            y, pullback = dense.vjp(dropout(x), weight.T)
            og.optim.Adam([weight]).step([weight], [pullback(y)["weight"].T])
            return og.tree.flatten([x, weight], like=np.ones(1))[0]

        assert ThreadPoolExecutor(1).submit(train).result().min() < 1
        assert standin.contexts() == {1}
    """
    on_the_standin(script, "90,80")


def test_with_no_device_the_error_points_to_the_simulator(monkeypatch):
    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(BackendError, match=r"cudaErrorInsufficientDriver.*simulator"):
        driver.Kernel(SOURCE + "// never loaded", "nothing", "").launch(0, 0, 1, 32, [])


def test_a_second_process_launches_from_the_disk_cache(tmp_path):
    affine.launch(0, 0, 1, 32, [0, 0, 1, 1, 0])
    (tmp_path / "kernel.cu").write_text(SOURCE)
    (tmp_path / "script.py").write_text(
        "import pathlib, sys, cupy\n"
        "from opgen.runtime.cuda.driver import Kernel\n"
        "del cupy.cuda.nvrtc.compileProgram\n"
        "x = cupy.zeros(2, 'float32')\n"
        "kernel = Kernel(pathlib.Path(sys.argv[1]).read_text(), 'affine', 'PPffq')\n"
        "kernel.launch(0, 0, 1, 32, [x.data.ptr, x.data.ptr, 1, 5, 2])\n"
        "print(x.get())\n"
    )
    child = subprocess.run([*standin.python(), "script.py", "kernel.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert (child.stderr, child.stdout, child.returncode) == ("", "[5. 5.]\n", 0)
