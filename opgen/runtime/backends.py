"""Where a plan's steps run: on a CUDA device, or in the simulator with NumPy beside it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opgen import options
from opgen.errors import ArgumentError
from opgen.ir.plan import Launch
from opgen.runtime.arrays import Adapter, Device, Region, host_view

if TYPE_CHECKING:  # each back end is imported when it is first used, which keeps `import opgen` quick
    from opgen.runtime import simulator
    from opgen.runtime.cuda import driver

Buffers = Callable[[], list[Region]]
Namer = Callable[[Any], str]  # gives a variable that holds the value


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


class Cuda:
    checked = False

    def __init__(self, source: str, filename: str) -> None:
        self.source, self.filename = source, filename
        self._kernels: dict[str, driver.Kernel] = {}

    def launch(
        self, adapter: Adapter, device: Any, step: Launch, grid: int, args: Sequence[Any], buffers: Buffers
    ) -> None:
        self._kernel(step).launch(device, adapter.stream(device), grid, step.block, args)

    def lines(self, adapter: Adapter, device: Any, step: Launch, grid: int, args: str, name: Namer) -> list[str]:
        """Python that launches the step with these arguments, on the stream that is current then."""
        stream = f"stream = {name(adapter.stream)}({name(device)})"
        return [stream, *self._kernel(step).lines(device, grid, step.block, args, name)]

    def _kernel(self, step: Launch) -> "driver.Kernel":
        if step.kernel not in self._kernels:
            from opgen.runtime.cuda import driver

            formats = "".join(argument.format for argument in step.arguments)
            self._kernels[step.kernel] = driver.Kernel(self.source, step.kernel, formats, self.filename, step.shared)
        return self._kernels[step.kernel]

    def matmul(self, adapter: Adapter, left: Any, right: Any, out: Any) -> None:
        from opgen.runtime.cuda import cublas

        cublas.matmul(adapter, left, right, out)

    def sort(self, adapter: Adapter, keys: Any, order: Any, begin: Any, end: Any) -> None:
        adapter.sort(keys, order, begin, end)


class Simulated:
    """With `checked`, every launch is sanitized. With a `log` too, it is profiled, and appended there."""

    def __init__(self, source: str, filename: str, checked: bool, log: list[Any] | None = None) -> None:
        self.source, self.filename, self.checked, self.log = source, filename, checked, log

    @functools.cached_property
    def _module(self) -> "simulator.Module":
        from opgen.runtime import simulator

        return simulator.load(self.source, checked=self.checked, filename=self.filename)

    def launch(
        self, adapter: Adapter, device: Any, step: Launch, grid: int, args: Sequence[Any], buffers: Buffers
    ) -> None:
        kernel = self._module.kernel(step.kernel)
        if not self.checked:
            kernel.launch(grid, step.block, args, step.shared)
            return
        known = buffers()
        traffic = kernel.launch_checked(grid, step.block, args, known, step.shared, profile=self.log is not None)
        if self.log is not None:
            self.log.append((step, grid, known, traffic))

    def lines(self, adapter: Adapter, device: Any, step: Launch, grid: int, args: str, name: Namer) -> list[str]:
        """Python that launches the step with these arguments, unchecked."""
        kernel = name(self._module.kernel(step.kernel))
        return [f"{kernel}.launch({name(grid)}, {name(step.block)}, [{args}], {name(step.shared)})"]

    def matmul(self, adapter: Adapter, left: Any, right: Any, out: Any) -> None:
        result = host_view(adapter, out)
        left, right = (host_view(adapter, x).astype(result.dtype, copy=False) for x in (left, right))
        with np.errstate(all="ignore"):
            np.matmul(left, right, out=result)

    def sort(self, adapter: Adapter, keys: Any, order: Any, begin: Any, end: Any) -> None:
        keys, order, begin, end = (host_view(adapter, array) for array in (keys, order, begin, end))
        order[:] = np.argsort(keys, kind="stable")
        counts = np.bincount(keys, minlength=end.size)[: end.size]
        end[:] = np.cumsum(counts)
        begin[:] = end - counts


Backend = Cuda | Simulated


def make(name: str, source: str, filename: str, sanitize: bool) -> Backend:
    return Cuda(source, filename) if name == "cuda" else Simulated(source, filename, sanitize)
