import sys

import cupy
import pytest

import opgen.options
from opgen.errors import BackendError
from opgen.runtime.cuda import nvrtc, sass

SOURCE = """
extern "C" __global__ void multiply_add(float* x) { x[0] = x[1] * x[2] + x[3]; }

extern "C" __global__ void reverse(float* x) {
    __shared__ float tile[96];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[95 - threadIdx.x];
}

// 64 live values in the 32 registers that these bounds leave.
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
    float values[64];
    #pragma unroll
    for (int j = 0; j < 64; ++j) values[j] = x[j];
    #pragma unroll
    for (int j = 0; j < 64; ++j) x[j] = values[63 - j];
}
"""


def test_resources_are_read_for_each_kernel():
    kernels = nvrtc.compile_source(SOURCE, "sm_90").kernels
    assert list(kernels) == ["crowded", "multiply_add", "reverse"]
    figures = {name: (k.spill_bytes, k.stack_bytes, k.shared_bytes) for name, k in kernels.items() if name != "crowded"}
    assert figures == {"multiply_add": (0, 0, 0), "reverse": (0, 0, 384)}
    assert 4 <= kernels["multiply_add"].registers <= 16
    assert kernels["crowded"].registers == 32
    assert kernels["crowded"].spill_bytes >= 2 * 4 * 32  # at least 32 values are stored and loaded again
    assert 4 * 32 <= kernels["crowded"].stack_bytes <= 4 * 64


def test_nothing_is_fused_or_flushed():
    text = sass.disassemble(nvrtc.compile_source(SOURCE, "sm_90").cubin, "multiply_add")
    assert "FMUL " in text and "FADD " in text
    assert "FFMA" not in text and "FTZ" not in text


def test_the_ptx_is_whole_and_has_the_target():
    ptx = nvrtc.compile_source(SOURCE, "sm_80").ptx
    assert ".target sm_80" in ptx and ptx.count(".entry ") == 3
    assert ptx.rstrip().endswith("}") and "\0" not in ptx


def test_the_disk_cache_is_keyed_by_text_target_flags_and_version(tmp_path, monkeypatch):
    binding, compiles = cupy.cuda.nvrtc, []
    compile_program, (major, minor) = binding.compileProgram, binding.getVersion()
    monkeypatch.setattr(binding, "compileProgram", lambda *args: compiles.append(args) or compile_program(*args))
    source = f'extern "C" __global__ void empty() {{}}  // {tmp_path}'
    with opgen.options.config(cache_dir=tmp_path):
        first = nvrtc.compile_source(source, "sm_90")
        assert nvrtc.compile_source(source, "sm_90") is first
        from_disk = nvrtc.compile_source(source, "sm_90", "a new name misses the memo.cu")
        assert from_disk is not first and from_disk == first
        assert len(compiles) == 1
        assert nvrtc.compile_source(source, "sm_80").cubin != first.cubin
        nvrtc.compile_source(source + " ", "sm_90")
        monkeypatch.setattr(nvrtc, "FLAGS", (*nvrtc.FLAGS, "-DFLAG"))
        nvrtc.compile_source(source, "sm_90", "flags.cu")
        monkeypatch.setattr(binding, "getVersion", lambda: (major, minor - 1))
        nvrtc.compile_source(source, "sm_90", "version.cu")
    assert len(compiles) == 5


def test_a_compile_error_carries_the_log():
    with pytest.raises(BackendError, match=r'(?s)could not compile mine\.cu.*mine\.cu\(2\).*"missing" is undefined'):
        nvrtc.compile_source("__global__ void broken(int* x) {\n *x = missing; }", "sm_90", "mine.cu")


@pytest.mark.parametrize(
    ("arch", "cause"),
    [("sm_75", "need sm_80 or later"), ("sm_99", "no target 'sm_99'"), ("90", "no target '90'"), (90, "no target 90")],
)
def test_a_bad_target_gets_the_list_of_valid_ones(arch, cause):
    with pytest.raises(BackendError, match=f"{cause}.* sm_80, sm_86, .*sm_90"):
        nvrtc.compile_source(SOURCE, arch)


def test_without_cupy_the_error_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"needs CuPy.*\[cuda13\].*\[cuda12\]"):
        nvrtc.compile_source("// no CuPy", "sm_90")


def test_without_nvrtc_the_error_names_the_extras(monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def no_library():
        raise DynamicLibNotFoundError('Failure finding "libnvrtc.so.13"')

    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", no_library)
    with pytest.raises(BackendError, match=r"(?s)needs NVRTC.*\[cuda13\].*libnvrtc"):
        nvrtc.compile_source("// no NVRTC", "sm_90")
