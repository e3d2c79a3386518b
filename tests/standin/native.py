"""Builds the stand-in's C library, and redirects CuPy's calls of the CUDA runtime to Python.

CuPy links the runtime statically, and that runtime accepts only NVIDIA's own driver. But CuPy's Cython modules reach it
through a table of C function pointers, which each copies when it is imported. Before `import cupy`, that table is
pointed at trampolines that call Python. They are C, not ctypes callbacks, so that exceptions get through.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PRELUDE = """
#include "libcuda.c"
typedef struct PyObject PyObject;
typedef int cudaMemcpyKind;
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* Py_BuildValue(const char*, ...);
long long PyLong_AsLongLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_DecRef(PyObject*);
int Py_IsInitialized(void);

int direct_getDevice(int skip_dispatch) { return standin_get_device(); }
PyObject* direct__ensure_context(void) { standin_ensure_context(); return Py_BuildValue(""); }
"""

# Arrays that outlive the interpreter's modules are freed after the handlers have stopped working.
_OBJECT_TRAMPOLINE = """
PyObject* handler_{name};
PyObject* call_{name}({parameters}) {{ return Py_IsInitialized() ? {call} : Py_BuildValue(""); }}
"""

_NUMBER_TRAMPOLINE = """
PyObject* handler_{name};
{result} call_{name}({parameters}) {{
    PyObject* boxed = {call};
    if (!boxed) return {failure};
    {result} number = {unbox}(boxed);
    Py_DecRef(boxed);
    return number;
}}
"""


def load(runtime: Any, handlers: dict[str, Callable[..., Any]]) -> ctypes.CDLL:
    """Loads the library under the real driver's name, and has `handlers` serve the functions of `runtime`."""
    table = runtime.__pyx_capi__
    text = _PRELUDE + "".join(_trampoline(name, table[name]) for name in handlers)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        flags = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{path.name}", f"-I{Path(__file__).parent}"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, "-xc", "-", "-o", path], input=text.encode(), check=True)
        library = ctypes.PyDLL(str(path))
    for name, handler in handlers.items():
        ctypes.c_void_p.in_dll(library, f"handler_{name}").value = id(handler)
        setattr(runtime, name, handler)  # for Python callers; it also keeps the handler alive
        _redirect(table[name], library[f"call_{name}"])
    for name in ("getDevice", "_ensure_context"):
        _redirect(table[name], library[f"direct_{name}"])
    runtime.getDevice = library.standin_get_device
    return library


def _redirect(capsule: object, function: Any) -> None:
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), function)


def _trampoline(name: str, capsule: object) -> str:
    """A C function with the signature that names `capsule`. It passes on the integer parameters."""
    signature = re.search(r'"(.*?) ?\((.*)\)"', repr(capsule))
    assert signature, capsule
    result = signature[1]
    types = [kind.strip() for kind in signature[2].partition("int __pyx_skip_dispatch")[0].split(",") if kind.strip()]
    parameters = ", ".join(f"{kind} a{index}" for index, kind in enumerate(types)) or "void"
    arguments = "".join(f", (long long)a{index}" for index in range(len(types)))
    call = f'PyObject_CallFunction(handler_{name}, "{"L" * len(types)}"{arguments})'
    if result.endswith("*"):
        return _OBJECT_TRAMPOLINE.format(name=name, parameters=parameters, call=call)
    return _NUMBER_TRAMPOLINE.format(
        name=name,
        parameters=parameters,
        call=call,
        result=result,
        failure=-1 if result == "int" else 0,  # the values at which CuPy looks for an exception
        unbox="PyFloat_AsDouble" if result == "float" else "PyLong_AsLongLong",
    )
