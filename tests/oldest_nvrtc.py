"""Compiles the library with the oldest NVRTC that opgen supports: `python tests/oldest_nvrtc.py FOLDER`.

FOLDER is where pip put that NVRTC. It runs apart from pytest, since CuPy would take the library for its own.
"""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphs import running_sum

from opgen.ir.plan import HEADER, INCLUDE, Variant
from opgen.runtime.cuda.nvrtc import FLAGS
from opgen.specs.norms import layer_norm
from opgen.specs.optimizers import adam_update
from opgen.specs.router import route


def sources():
    """The generated package, and the helpers and launches that it has no use for."""
    folder = Path(__file__).parent.parent / "generated"
    header = (folder / HEADER).read_text()
    found = {path.name: path.read_text().replace(INCLUDE, header) for path in folder.glob("*.cu")}
    found["wide"] = layer_norm.specialize(x="float16", weight="float16", bias="float16", feature=16384).source
    found["double"] = route.specialize(logits="float64", expert=60, k=4).source
    found["running_sum"] = running_sum.specialize().source
    found["grouped"] = adam_update.specialize()._function.program(Variant(grouped=(0, 2, 3))).source
    return found


def complaint(nvrtc, name, source):
    """NVRTC's log, if the source does not compile."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    flags = [flag.encode() for flag in (*FLAGS, "--gpu-architecture=sm_80")]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None) == 0
    if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)) == 0:
        return None
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    return f"{name} does not compile:\n{log.value.decode()}"


if __name__ == "__main__":
    folder, texts = Path(sys.argv[1]).resolve() / "nvidia" / "cuda_nvrtc" / "lib", sources()
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so*"))), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        complaints = list(pool.map(lambda text: complaint(library, *text), texts.items()))
    if first := next(filter(None, complaints), None):
        sys.exit(first)
    print(f"{len(texts)} sources compile with the oldest NVRTC.")
