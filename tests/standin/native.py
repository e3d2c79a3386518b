"""Builds the stand-in's C libraries from Python handlers, and puts them in the place of NVIDIA's.

The driver and cuBLAS are loaded under the real libraries' names. The runtime's functions are global symbols, which
PyTorch binds ahead of its own libcudart. CuPy links the runtime statically, so there the first instructions of each
function are overwritten with a jump.
"""

import atexit
import ctypes
import inspect
import mmap
import os
import platform
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from standin.machine import StandinError

Handler = Callable[..., Any]

HANDLERS: dict[str, Handler] = {}

_INVALID_VALUE, _INVALID_CONTEXT, _NOT_SUPPORTED, _CUBLAS_NOT_SUPPORTED = 1, 201, 801, 15

# Every parameter is an integer or a pointer, so each can be passed on as one word.
_FORWARDER = """
int (*handler_{name})({parameters});
int {name}({parameters}) {{ return {skipped} ? 0 : handler_{name}({arguments}); }}
"""
_IDLING = ("cublasGemm", "cublasSgemm", "cublasSetStream", "cublasSetWorkspace")  # they return at once, like launches
_JUMPS = {"x86_64": b"\xff\x25\0\0\0\0", "aarch64": struct.pack("<2I", 0x58000050, 0xD61F0200)}  # to the next 8 bytes

folder = tempfile.TemporaryDirectory(prefix="standin-")
_callbacks: list[object] = []

core: ctypes.CDLL  # libcuda.so.1, with the runtime in it


def serves(*names: str, context: bool = True) -> Callable[[Handler], Handler]:
    """Makes a function the body of these C functions. Its annotations are ctypes; it fails by raising.

    If it needs a `context`, a function of the runtime creates one, and one of the driver fails without.
    """

    def register(handler: Handler) -> Handler:
        handler.needs_context = context
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def symbols(path: Path | str, *options: str) -> dict[str, int]:
    """A library's symbols, without their versions, and the offset of each that is defined."""
    lines = subprocess.run(["nm", "-P", *options, path], capture_output=True, text=True, check=True).stdout.splitlines()
    return {name.partition("@")[0]: int(rest[0], 16) if rest else 0 for name, _, *rest in map(str.split, lines)}


def load_driver(others: Iterable[str]) -> None:
    """`others` are the functions that a library may link against. Those that the stand-in lacks refuse by name."""
    global core
    handlers = {name: handler for name, handler in HANDLERS.items() if not name.startswith("cublas")}
    source = Path(__file__).parent / "core.c"
    text = _refusing(set(others) - {*handlers, *re.findall(r"(\w+)\(", source.read_text())}, _NOT_SUPPORTED)
    core = _load("libcuda.so.1", handlers, text, [str(source)], ctypes.RTLD_GLOBAL)
    core.standin_kernel_name.restype = ctypes.c_char_p
    atexit.register(setattr, ctypes.c_int.in_dll(core, "standin_closed"), "value", 1)


def load_cublas(major: int, others: Iterable[str]) -> None:
    handlers = {name: handler for name, handler in HANDLERS.items() if name.startswith("cublas")}
    text = _refusing(set(others) - {"cublasGetStatusString", *handlers}, _CUBLAS_NOT_SUPPORTED)
    text += "const char* cudaGetErrorString(int);\n"
    text += "const char* cublasGetStatusString(int status) { return cudaGetErrorString(status); }\n"
    _load(f"libcublas.so.{major}", handlers, text, ["-Wl,--default-symver"])


def _refusing(names: Iterable[str], status: int) -> str:
    bodies = (f'int {name}() {{ return standin_fail({status}, "the stand-in has no {name}", 0); }}\n' for name in names)
    return "int standin_fail(int, const char*, int);\n" + "".join(bodies)


def load_empty(soname: str) -> None:
    _load(soname, {}, "", [])


def _load(soname: str, handlers: Mapping[str, Handler], text: str, flags: list[str], mode: int = 0) -> ctypes.CDLL:
    types = {name: [p.annotation for p in inspect.signature(f).parameters.values()] for name, f in handlers.items()}
    for name in handlers:
        words = [f"a{number}" for number in range(len(types[name]))]
        parameters = ", ".join(f"long {word}" for word in words) or "void"
        skipped = "standin_closed" + " || standin_idle" * name.startswith(_IDLING)
        text += _FORWARDER.format(name=name, skipped=skipped, parameters=parameters, arguments=", ".join(words))
    path = Path(folder.name, soname)
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-Wl,-soname,{soname}", *flags, "-xc", "-", "-o", path]
    subprocess.run(command, input=f"extern int standin_closed, standin_idle;\n{text}", text=True, check=True)
    library = ctypes.CDLL(str(path), mode)
    for name, handler in handlers.items():
        _callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int, *types[name])(_guarded(name, handler)))
        ctypes.c_void_p.in_dll(library, f"handler_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
    return library


def _guarded(name: str, handler: Handler) -> Handler:
    """No exception can cross the C frames, so each becomes a status and the library's error string."""
    of_runtime = name.lstrip("_").startswith("cuda")

    def call(*args: Any) -> int:
        try:
            if handler.needs_context and of_runtime:
                core.standin_ensure_context()
            elif handler.needs_context and not core.standin_has_context():
                raise StandinError("this thread has no current context", status=_INVALID_CONTEXT)
            handler(*args)
        except BaseException as error:
            text = f"{type(error).__name__}: {error}".encode()[:8000].decode(errors="ignore").encode()
            return core.standin_fail(getattr(error, "status", _INVALID_VALUE), text, of_runtime)
        return 0

    return call


def redirect(path: Path) -> None:
    """Makes each function that is linked into this library, and that the stand-in has too, jump to the stand-in."""
    offsets, library = symbols(path, "--defined-only"), ctypes.CDLL(str(path))
    anchor = next(name for name in offsets if name.startswith("PyInit_"))
    base = ctypes.cast(library[anchor], ctypes.c_void_p).value - offsets[anchor]
    protect = ctypes.CDLL(None).mprotect
    for name in offsets.keys() & symbols(core._name, "-D", "--defined-only").keys():
        if name.startswith(("cuda", "__cuda", "_Z")):
            address = base + offsets[name]
            jump = _JUMPS[platform.machine()] + bytes(ctypes.cast(core[name], ctypes.c_void_p))
            start = address // mmap.PAGESIZE * mmap.PAGESIZE
            pages = ctypes.c_void_p(start), ctypes.c_size_t(address + len(jump) - start)
            assert protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
            ctypes.memmove(address, jump, len(jump))
            assert protect(*pages, mmap.PROT_READ | mmap.PROT_EXEC) == 0


def redirect_table(functions: Mapping[str, object], renamed: Mapping[str, str]) -> None:
    """The same for the C functions that a Cython module hands to others."""
    point = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name in functions.keys() & symbols(core._name, "-D", "--defined-only").keys():
        point(functions[name], ctypes.cast(core[renamed.get(name, name)], ctypes.c_void_p))
