"""Where a plan's steps run: on a CUDA device, in the simulator with NumPy beside it, or nowhere."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opgen import options
from opgen.errors import ArgumentError
from opgen.ir.plan import Launch
from opgen.runtime.arrays import Adapter, Device, Region, host_view, view_at

if TYPE_CHECKING:  # each back end is imported when it is first used, which keeps `import opgen` quick
    from opgen.runtime import simulator
    from opgen.runtime.cuda import driver

Regions = Callable[[Sequence[Any]], list[Region]]  # the memory that a launch may touch, from its arguments
Launcher = Callable[[int, Sequence[Any], Regions], None]  # takes the grid and the arguments
Multiplier = Callable[[int, int, int, int], None]  # takes the addresses of the operands, the result and the workspace


class Operand(NamedTuple):
    """A batch of matrices whose rows, or if `transposed` whose columns, are contiguous and `leading` elements apart."""

    dtype: str
    transposed: bool
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    batch: int
    rows: int
    columns: int
    inner: int
    left: Operand
    right: Operand
    result: Operand
    accumulate: bool


def choose(device: Device) -> str:
    """The back end for arrays on `device`, under the current options."""
    backend = options.current().backend
    if backend is None:
        return "cuda" if device is not None else _host_backend()
    if (backend == "cuda") != (device is not None):
        place = "the host" if device is None else f"device {device}"
        raise ArgumentError(
            f"backend={backend!r} cannot run on arrays that are on {place}, and opgen never moves data unasked. "
            "Move the arrays, or leave the back end out."
        )
    return backend


@functools.cache
def _host_backend() -> str:
    from opgen.runtime import simulator

    if simulator.available():
        return "sim"
    warnings.warn(
        "opgen found no C++ compiler, so host arrays run on the reference back end and not on the emitted kernels. "
        "Install g++ or clang, or set OPGEN_BACKEND=reference.",
        stacklevel=2,
    )
    return "reference"


class Backend:
    """This one runs nothing. A plan is bound to it to find what the plan would do."""

    def launcher(self, adapter: Adapter, device: Any, step: Launch) -> Launcher:
        return lambda *_: None

    def multiplier(self, adapter: Adapter, device: Any, gemm: Gemm) -> Multiplier:
        return lambda *_: None

    def sort(self, adapter: Adapter, keys: Any, order: Any, begin: Any, end: Any) -> None:
        pass

    def workspace_bytes(self, device: Any) -> int:
        """What the matrix library wants for its own use."""
        return 0

    def capacity(self, device: Any) -> float:
        """All the memory there is, in bytes."""
        return float("inf")


class Cuda(Backend):
    def __init__(self, source: str, filename: str) -> None:
        self.source, self.filename = source, filename
        self._kernels: dict[str, driver.Kernel] = {}

    def launcher(self, adapter: Adapter, device: Any, step: Launch) -> Launcher:
        if step.kernel not in self._kernels:
            from opgen.runtime.cuda import driver

            formats = "".join(argument.format for argument in step.arguments)
            self._kernels[step.kernel] = driver.Kernel(self.source, step.kernel, formats, self.filename, step.shared)
        launch, stream, block = self._kernels[step.kernel].launch, adapter.stream, step.block
        return lambda grid, args, _: launch(device, stream(device), grid, block, args)

    def multiplier(self, adapter: Adapter, device: Any, gemm: Gemm) -> Multiplier:
        from opgen.runtime.cuda import cublas

        return cublas.multiplier(gemm, device, adapter.stream)

    def sort(self, adapter: Adapter, keys: Any, order: Any, begin: Any, end: Any) -> None:
        adapter.sort(keys, order, begin, end)

    def workspace_bytes(self, device: Any) -> int:
        from opgen.runtime.cuda import cublas

        return cublas.workspace_bytes(device)

    def capacity(self, device: Any) -> float:
        from opgen.runtime.cuda import devices

        return devices.memory_bytes(device)


class Simulated(Backend):
    """With `checked`, every launch is sanitized. With a `log` too, it is profiled, and appended there."""

    def __init__(self, source: str, filename: str, checked: bool, log: list[Any] | None = None) -> None:
        self.source, self.filename, self.checked, self.log = source, filename, checked, log

    @functools.cached_property
    def _module(self) -> "simulator.Module":
        from opgen.runtime import simulator

        return simulator.load(self.source, checked=self.checked, filename=self.filename)

    def launcher(self, adapter: Adapter, device: Any, step: Launch) -> Launcher:
        def launch(grid: int, args: Sequence[Any], regions: Regions) -> None:
            kernel = self._module.kernel(step.kernel)
            if not self.checked:
                return kernel.launch(grid, step.block, args, step.shared)
            known = regions(args)
            traffic = kernel.launch_checked(grid, step.block, args, known, step.shared, profile=self.log is not None)
            if self.log is not None:
                self.log.append((step, grid, known, traffic))

        return launch

    def multiplier(self, adapter: Adapter, device: Any, gemm: Gemm) -> Multiplier:
        batch, rows, columns, inner = gemm[:4]
        compute = np.float64 if gemm.result.dtype == "float64" else np.float32

        def matrices(address: int, operand: Operand, *shape: int) -> np.ndarray:
            strides = (1, operand.leading) if operand.transposed else (operand.leading, 1)
            return view_at(address, operand.dtype, (batch, *shape), (operand.batch_stride, *strides))

        def multiply(left: int, right: int, result: int, _: int) -> None:
            a = matrices(left, gemm.left, rows, inner).astype(compute, copy=False)
            b = matrices(right, gemm.right, inner, columns).astype(compute, copy=False)
            out = matrices(result, gemm.result, rows, columns)
            with np.errstate(all="ignore"):
                if out.dtype == compute and not gemm.accumulate:
                    np.matmul(a, b, out=out)
                else:
                    np.add(np.matmul(a, b), out if gemm.accumulate else compute(-0.0), out=out, casting="unsafe")

        return multiply

    def sort(self, adapter: Adapter, keys: Any, order: Any, begin: Any, end: Any) -> None:
        keys, order, begin, end = (host_view(adapter, array) for array in (keys, order, begin, end))
        order[:] = np.argsort(keys, kind="stable")
        in_order, wanted = keys[order], np.arange(end.size)
        begin[:], end[:] = np.searchsorted(in_order, wanted, "left"), np.searchsorted(in_order, wanted, "right")

    def capacity(self, device: Any) -> float:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def make(name: str, source: str, filename: str, sanitize: bool) -> Backend:
    return Cuda(source, filename) if name == "cuda" else Simulated(source, filename, sanitize)
