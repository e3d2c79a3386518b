"""What opgen relies on in CuPy. A GPU and the stand-in must both pass, which keeps the stand-in honest."""

import time

import cupy
import ml_dtypes
import numpy as np
import pytest
import standin
from standin.kernels import SOURCE

MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = {
    "rows": lambda a: a[1:3],
    "columns": lambda a: a[:, 1::2],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-2],
    "element": lambda a: a[2, 3],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, ml_dtypes.bfloat16])
def test_arrays_go_to_the_device_and_back(dtype):
    values = MATRIX.astype(dtype)
    np.testing.assert_array_equal(cupy.asarray(values).get(), values, strict=True)
    np.testing.assert_array_equal(cupy.zeros((4, 6), dtype).get(), np.zeros_like(values), strict=True)
    np.testing.assert_array_equal(standin.to_host(cupy.asarray(values).T), values.T, strict=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_read_the_right_elements(view):
    np.testing.assert_array_equal(standin.to_host(view(cupy.asarray(MATRIX))), view(MATRIX), strict=True)


def test_dlpack_shares_memory_and_keeps_the_device():
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1) as device:
        x = cupy.asarray(MATRIX)[1:, ::2]
        y = cupy.from_dlpack(x)
    assert (y.data.ptr, y.strides, y.device.id) == (x.data.ptr, x.strides, device.id)
    del x
    np.testing.assert_array_equal(standin.to_host(y), MATRIX[1:, ::2])


def test_a_raw_pointer_is_traced_to_its_device():
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1) as device:
        x = cupy.asarray(MATRIX)
    assert cupy.cuda.UnownedMemory(x.data.ptr + 8, 4, x).device_id == device.id


def test_a_raw_kernel_runs():
    x, y = cupy.asarray(MATRIX), cupy.empty_like(cupy.asarray(MATRIX))
    cupy.RawKernel(SOURCE, "affine")((1,), (32,), (x, y, np.float32(2), np.float32(1), np.int64(x.size)))
    np.testing.assert_array_equal(y.get(), MATRIX * 2 + 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cupys_own_products_are_right(dtype):
    a, b = MATRIX.astype(dtype), np.arange(36, dtype=dtype).reshape(3, 2, 6)
    product = cupy.matmul(cupy.asarray(np.stack([a, -a, a])), cupy.asarray(b.transpose(0, 2, 1).copy()))
    np.testing.assert_array_equal(product.get(), np.stack([a, -a, a]) @ b.transpose(0, 2, 1), strict=True)
    np.testing.assert_array_equal((cupy.asarray(a).T @ cupy.asarray(a[:, :5].copy())).get(), a.T @ a[:, :5])


def test_argsort_is_stable():
    keys = np.random.default_rng(0).integers(3, size=100, dtype=np.int32)
    np.testing.assert_array_equal(cupy.argsort(cupy.asarray(keys)).get(), np.argsort(keys, kind="stable"))


def test_the_devices_properties_are_laid_out_as_cupy_reads_them():
    properties, device = cupy.cuda.runtime.getDeviceProperties(0), cupy.cuda.Device(0)
    assert f"{properties['major']}{properties['minor']}" == device.compute_capability
    for field in ("multiProcessorCount", "l2CacheSize", "warpSize", "maxThreadsPerBlock"):
        assert properties[field] == device.attributes[field[0].upper() + field[1:]] > 0


def test_events_measure_milliseconds():
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    before = time.perf_counter()
    start.record()
    start.synchronize()
    time.sleep(0.02)
    end.record()
    end.synchronize()
    assert 15 < cupy.cuda.get_elapsed_time(start, end) < 1e3 * (time.perf_counter() - before) + 1


def test_a_capture_defers_copies_also_on_a_stream_that_joins_it():
    x, y, z = cupy.asarray(MATRIX), cupy.zeros(MATRIX.shape, np.float32), cupy.zeros(MATRIX.shape, np.float32)
    main, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()
    main.begin_capture()
    y.data.copy_from_device_async(x.data, x.nbytes, main)
    side.wait_event(main.record())
    z.data.copy_from_device_async(y.data, x.nbytes, side)
    main.wait_event(side.record())
    assert main.is_capturing() and side.is_capturing()
    graph = main.end_capture()
    assert not side.is_capturing() and not y.get().any() and not z.get().any()
    graph.launch(main)
    main.synchronize()
    np.testing.assert_array_equal(z.get(), MATRIX)
