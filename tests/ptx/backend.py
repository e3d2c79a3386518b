"""Makes the `sim` back end run NVRTC's PTX of each text, in place of the host compiler's build of it."""

import contextlib
import ctypes
import struct
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import opgen as og
from opgen.ir.plan import Launch
from opgen.options import Options
from opgen.runtime import backends
from opgen.runtime.cuda import nvrtc
from ptx.module import load


class Executed(NamedTuple):
    source: str  # the .cu text
    step: Launch


@contextlib.contextmanager
def executing(arch: str = "sm_90") -> Iterator[list[Executed]]:
    """Inside the block, ops on host arrays run as PTX, under the sanitizer. Gives the launches that did."""
    executed = []

    def launcher(backend: backends.Simulated, _: Any, __: Any, step: Launch) -> backends.Launcher:
        def launch(grid: int, args: Any, regions: Any) -> None:
            text = nvrtc.compile_source(backend.source, arch, backend.filename).ptx
            kernel = load(text, filename=f"PTX of {backend.filename}").kernel(step.kernel)
            packed = [_pack(argument.format, value) for argument, value in zip(step.arguments, args, strict=True)]
            kernel.launch_packed(grid, step.block, packed, regions(args) if backend.checked else None, step.shared)
            executed.append(Executed(backend.source, step))

        return launch

    # An op keeps its launchers by this key, and must share none with calls outside the block.
    usual, own = Options.key.func, uuid.uuid4()
    with (
        mock.patch.object(Options, "key", property(lambda options: f"{usual(options)} {own}")),
        mock.patch.object(backends.Simulated, "launcher", launcher),
        og.config(backend="sim", sanitize=True),
    ):
        yield executed


def _pack(code: str, value: Any) -> bytes:
    return bytes(ctypes.c_float(value)) if code == "f" else struct.pack(code, value)  # too large a float is infinite
