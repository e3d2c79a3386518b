"""PTX text in, a module of the simulator out."""

import ctypes
import functools
from pathlib import Path

from opgen.runtime import simulator
from opgen.runtime.simulator import host_compiler, translation
from ptx.parse import parse
from ptx.translate import translate

# Unoptimized code builds soonest, and rounds in the mode that is set at run time.
_FLAGS = ("-O0", "-fwrapv", "-frounding-math", "-w")


@functools.lru_cache(maxsize=1024)
def load(text: str, checked: bool = True, filename: str = "kernel.ptx") -> simulator.Module:
    """Raises `UnsupportedError` for PTX that it does not know. The sanitizer's reports cite lines of `text`."""
    return _Module(host_compiler.require(), text, checked, filename)


class _Module(simulator.Module):
    whole_warps = False  # CuPy launches as many threads as a small array has elements

    def _build(self, compiler: host_compiler.Compiler) -> tuple[dict[str, simulator.Definition], ctypes.CDLL]:
        program = parse(self.source)
        kernels = {
            function.name: simulator.Definition(function.line, function.most_threads or translation.MOST_THREADS)
            for function in program.functions.values()
            if function.is_kernel
        }
        return kernels, simulator.build(compiler, translate(program), _FLAGS, "the translated PTX", _headers())


@functools.cache
def _headers() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.h"))}
