"""Planted faults, each of which the stand-in must expose. On a real GPU they would corrupt the context."""

import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cupy.cuda.runtime import CUDARuntimeError

import standin
from opgen.errors import BackendError
from opgen.runtime.cuda import nvrtc
from opgen.runtime.cuda.driver import Kernel
from standin import record
from standin.kernels import AFFINE_FORMATS, REVERSE_FORMATS, SOURCE

X = np.arange(10, dtype=np.float32)


def run(formats=AFFINE_FORMATS, arrange=lambda x, y: [x, y, 1.5, 2.0, 10], stream=0):
    x, y = cupy.asarray(X), cupy.empty(10, np.float32)
    Kernel(SOURCE, "affine", formats).launch(0, stream, 1, 32, arrange(x.data.ptr, y.data.ptr))
    return y.get()


def test_the_launch_that_the_others_spoil_is_right():
    np.testing.assert_array_equal(run(), X * 1.5 + 2)


def test_a_type_of_the_wrong_width_is_refused():
    with pytest.raises(BackendError, match=r"got 40 bytes of arguments, but .* \[8, 8, 4, 4, 8\] take 32"):
        run("PPddq")


def test_a_wrong_type_of_the_right_width_gives_the_wrong_result():
    np.testing.assert_array_equal(run("PPfiq", lambda x, y: [x, y, 1.5, 2, 10])[1:], X[1:] * 1.5)


def test_a_number_in_a_pointers_place_is_refused():
    with pytest.raises(BackendError, match="argument 0, 0xa, points to no live memory of device 0"):
        run("qPffP", lambda x, y: [10, y, 1.5, 2.0, x])


def test_swapped_pointers_leave_the_output_as_nan():
    assert np.isnan(run(arrange=lambda x, y: [y, x, 1.5, 2.0, 10])).all()


@pytest.mark.parametrize(("formats", "rest"), [("PPff", [1.5, 2.0]), ("PPffqi", [1.5, 2.0, 10, 0])])
def test_a_wrong_count_is_refused(formats, rest):
    with pytest.raises(BackendError, match="bytes of arguments"):
        run(formats, lambda x, y: [x, y, *rest])


def test_one_element_past_an_array_is_caught():
    with pytest.raises(BackendError, match=r"CheckError.*bounds"):
        run(arrange=lambda x, y: [x, y, 1.5, 2.0, 11])


def test_a_freed_array_is_caught():
    y = cupy.empty(10, np.float32)
    freed = cupy.asarray(X).data.ptr
    with pytest.raises(BackendError, match=r"argument 0, .* no live memory"):
        Kernel(SOURCE, "affine", AFFINE_FORMATS).launch(0, 0, 1, 32, [freed, y.data.ptr, 1.5, 2.0, 10])


def test_another_devices_memory_or_stream_is_refused():
    with cupy.cuda.Device(1):
        foreign, stream = cupy.asarray(X), cupy.cuda.Stream()
    with pytest.raises(BackendError, match="no live memory of device 0"):
        run(arrange=lambda x, y: [foreign.data.ptr, y, 1.5, 2.0, 10])
    with pytest.raises(BackendError, match="stream belongs to device 1"):
        run(stream=stream.ptr)


def test_code_runs_only_on_its_own_device_and_in_a_context():
    module, cubin = cupy.cuda.Module(), nvrtc.compile_source(SOURCE, "sm_90").cubin
    module.load(cubin)
    launch = (module.get_function("nothing").ptr, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    api = cupy.cuda.driver
    with cupy.cuda.Device(1):
        with pytest.raises(api.CUDADriverError, match="is sm_80, not sm_90"):
            cupy.cuda.Module().load(cubin)
        with pytest.raises(api.CUDADriverError, match="was loaded on device 0"):
            api.launchKernel(*launch)
    with ThreadPoolExecutor(1) as pool, pytest.raises(api.CUDADriverError, match="INVALID_CONTEXT"):
        pool.submit(api.launchKernel, *launch).result()


@pytest.mark.parametrize("device", [0, 1])
def test_shared_memory_past_48_kb_needs_the_opt_in(device):
    api, attribute = cupy.cuda.driver, cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with cupy.cuda.Device(device) as current:
        kernel, x = cupy.RawKernel(SOURCE, "reverse"), cupy.asarray(X)
        launch = ((1,), (32,), (x, x, np.int32(10)))
        kernel(*launch, shared_mem=47 * 1024)
        with pytest.raises(api.CUDADriverError, match="may have 48128 bytes of dynamic shared memory, not 48129"):
            kernel(*launch, shared_mem=47 * 1024 + 1)
        with pytest.raises(api.CUDADriverError, match="cannot give"):
            api.funcSetAttribute(kernel.kernel.ptr, attribute, current.attributes["MaxSharedMemoryPerBlockOptin"])
        api.funcSetAttribute(kernel.kernel.ptr, attribute, 64 * 1024)
        kernel(*launch, shared_mem=64 * 1024)
        np.testing.assert_array_equal(x.get(), X)


def test_the_simulator_gets_the_shared_memory_that_was_passed():
    x = cupy.asarray(X)
    with pytest.raises(BackendError, match=r"out-of-bounds .* of shared `dynamic_shared` \(36 bytes\)"):
        Kernel(SOURCE, "reverse", REVERSE_FORMATS, shared=36).launch(0, 0, 1, 32, [x.data.ptr, x.data.ptr, 10])


@pytest.mark.parametrize("operation", [lambda x: cupy.random.default_rng().random(4).get(), cupy.sort])
def test_machine_code_that_cannot_be_simulated_fails_loudly(operation):
    with pytest.raises(RuntimeError, match="compiled into its library"):
        operation(cupy.asarray(X)).get()


def test_no_python_function_of_cupy_is_replaced():
    modules = [module for name, module in sys.modules.items() if name.startswith("cupy") and module]
    origins = {getattr(value, "__module__", None) for module in modules for value in list(vars(module).values())}
    assert len(modules) > 100 and not {origin for origin in origins if str(origin).startswith("standin")}


def test_a_copy_past_an_array_is_caught():
    with pytest.raises(CUDARuntimeError, match=r"44 bytes .* not within one live allocation"):
        cupy.asarray(X).data.copy_from_device(cupy.empty(11, np.float32).data, 44)


def test_waiting_inside_a_capture_is_caught():
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        try:
            with pytest.raises(CUDARuntimeError, match="capturing"):
                cupy.cuda.Device().synchronize()
        finally:
            stream.end_capture()


def test_allocating_inside_a_global_capture_is_caught():
    with cupy.cuda.Stream() as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            with pytest.raises(CUDARuntimeError, match="allocating is not permitted"):
                cupy.empty(4)
        finally:
            stream.end_capture()


def test_a_replay_on_freed_memory_is_caught():
    x = cupy.asarray(X)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        Kernel(SOURCE, "affine", AFFINE_FORMATS).launch(0, stream.ptr, 1, 32, [x.data.ptr, x.data.ptr, 1.5, 2.0, 10])
        graph = stream.end_capture()
        del x
        with pytest.raises(CUDARuntimeError, match="no live memory"):
            graph.launch()


def test_timing_an_unrecorded_event_is_caught():
    with pytest.raises(CUDARuntimeError, match="two timing events"):
        cupy.cuda.get_elapsed_time(cupy.cuda.Event(), cupy.cuda.Event())


def test_the_recorder_for_real_gpus_agrees_with_the_standins(launches):
    with record.from_binding() as seen:
        run()
    assert seen == launches and len(seen) == 1


def test_an_idle_standin_runs_nothing(launches):
    with standin.idle():
        assert np.isnan(run()).all()
    assert launches == []
    assert not np.isnan(run()).any()
