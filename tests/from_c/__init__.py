"""Builds the launchers of a generated package, and runs their launches in the sanitizing simulator.

With OPGEN_TEST_NVCC set to an nvcc, that builds them, kernels and all: `make nvcc-check`. Otherwise the host's compiler
builds the launchers against kernels that have the same parameters and no body.
"""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from opgen.inspection.specialization import SectorAligned
from opgen.runtime import simulator
from opgen.runtime.arrays import Region

NVCC = os.environ.get("OPGEN_TEST_NVCC")
_HERE = Path(__file__).parent
_STRICT = ("-Wall", "-Werror")
_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\([^)]*\) (\w+)\(([^)]*)\) \{')
_TYPES = {"int64_t": ctypes.c_int64, "uint64_t": ctypes.c_uint64, "double": ctypes.c_double, "size_t": ctypes.c_size_t}
_Launch = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_void_p),
)
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _without_bodies(package, copy):
    shutil.copytree(package / "c", copy / "c")
    for source in package.glob("*.cu"):
        kernels = _KERNEL.findall(re.sub(r"//.*", "", source.read_text()))
        stubs = (f'extern "C" void {name}({re.sub(r"[0-9a-z_ ]+[*]", "void*", own)}) {{}}\n' for name, own in kernels)
        (copy / source.name).write_text("".join(stubs))
    return copy


class Library:
    """A package's launchers, with any C files of a program. `launches` has the kernel and the stream of each launch."""

    def __init__(self, package, *program):
        self.package, build = Path(package), Path(package).absolute().parent / "build"
        self.header = re.sub(r"/\*.*?\*/", "", (self.package / "c/launchers.h").read_text(), flags=re.DOTALL)
        self.launches, self.memory, self.fault = [], [], None
        build.mkdir()
        objects = [build / f"{number}.o" for number in range(2 + len(program))]
        if NVCC:
            headers = ("-isystem", Path(NVCC).parents[1] / "include")
            flags = ("-std=c++17", "--fmad=false", "-arch=sm_80", "-Werror=all-warnings", "-Xcompiler=-fPIC,-Wall")
            run(NVCC, *flags, "-c", self.package / "c/launchers.cu", "-o", objects[0])
        else:
            headers, source = ("-I", _HERE / "include"), _without_bodies(self.package, build) / "c/launchers.cu"
            run("c++", "-std=c++17", *_STRICT, *headers, "-fPIC", "-c", "-xc++", source, "-o", objects[0])
        run("cc", "-fPIC", "-c", _HERE / "runtime.c", "-o", objects[1])
        plain = ("cc", "-std=c99", "-pedantic", *_STRICT, *headers, "-I", self.package / "c")
        run(*plain, "-fsyntax-only", "-xc", self.package / "c/launchers.h")
        for source, target in zip(program, objects[2:]):
            run(*plain, "-fPIC", "-c", source, "-o", target)
        run("c++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", build / "library.so")  # not the stand-in's runtime
        self.native = ctypes.CDLL(str(build / "library.so"), os.RTLD_LAZY)
        self.native.opgen_last_error.restype = ctypes.c_char_p
        self._callbacks = {
            "on_launch": _Launch(self._launch),
            "on_allocate": _Allocate(lambda size: self.empty((size,), "uint8").ctypes.data),
        }
        for name, callback in self._callbacks.items():
            ctypes.c_void_p.in_dll(self.native, name).value = ctypes.cast(callback, ctypes.c_void_p).value

    def empty(self, shape, dtype):
        """Memory of the device: a kernel may touch no other."""
        self.memory.append(array := SectorAligned().empty(tuple(shape), str(dtype), None))
        array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    def put(self, array):
        (copy := self.empty(array.shape, array.dtype))[...] = array
        return copy

    def parameters(self, function):
        """The C type of each parameter, by its name, as the header has them."""
        declared = re.search(rf"\b{function}\(([^)]*)\);", self.header)[1].split(",")
        return dict(text.split()[:-3:-1] for text in declared if text != "void")

    def call(self, function, **arguments):
        """Arguments that the function does not take are left out. An array gives its address."""
        kinds, native = self.parameters(function), self.native[function]
        native.argtypes = [_TYPES.get(kind, ctypes.c_void_p) for kind in kinds.values()]
        native.restype = ctypes.c_size_t if function.endswith("_bytes") else ctypes.c_int
        given = (arguments[name] for name in kinds)
        result = native(*(value.ctypes.data if isinstance(value, np.ndarray) else value for value in given))
        if self.fault:
            raise self.fault
        return result

    @property
    def error(self):
        return self.native.opgen_last_error().decode()

    def _kernel(self, symbol):
        text = (self.package / "c/launchers.cu").read_text()
        name, file = re.search(rf'#define (\w+) {symbol}\n(?:#define .*\n)*#include "\.\./(.*)"', text).groups()
        source = (self.package / file).read_text()
        source = source.replace('#include "opgen.cuh"', (self.package / "opgen.cuh").read_text())
        return simulator.load(source, checked=True, filename=file).kernel(name)

    def _launch(self, symbol, grid, block, arguments, shared, stream):
        try:
            kernel = self._kernel(symbol.decode())
            self.launches.append((kernel.name, stream))
            packed = [ctypes.string_at(arguments[number], size) for number, size in enumerate(kernel.sizes)]
            regions = [Region(f"array {n}", a.ctypes.data, a.nbytes, True) for n, a in enumerate(self.memory) if a.size]
            kernel.launch_packed(grid, block, packed, regions, shared)
        except BaseException as error:  # it cannot cross the C frames
            self.fault = error
            return 719
        return 0
