"""An op at one signature, to read and to measure. None of it needs a GPU."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opgen.errors import ArgumentError, suggest
from opgen.inspection import samples, signatures
from opgen.interop.numpy import NumPyAdapter
from opgen.ir import dtypes
from opgen.ir.naming import readable
from opgen.ir.plan import Program
from opgen.ops import Op
from opgen.runtime import backends
from opgen.runtime.arrays import Device, Shape
from opgen.runtime.cuda import nvrtc
from opgen.runtime.runner import Runner
from opgen.runtime.simulator import Traffic

if TYPE_CHECKING:
    from opgen.autodiff.formulas import Formulas
    from opgen.compiler import State
    from opgen.inspection.cost import Cost
    from opgen.lower.statements import KernelCode

_ROWS, _OTHER_SIZES = 4096, 8


@dataclass(frozen=True)
class CompiledKernel:
    """What one kernel takes of a GPU. The kernels of a specialization share one `cubin`."""

    name: str
    backward: bool
    registers: int  # per thread
    spill_bytes: int
    shared_bytes: int  # per block, static and dynamic
    cubin: bytes = field(repr=False)


@dataclass(frozen=True)
class ProfiledLaunch:
    """The global memory that one launch moves in the simulator."""

    name: str
    backward: bool
    threads: int  # of all its blocks
    bytes_moved: int
    bytes_ideal: int  # each of the op's own inputs and outputs that the launch touches, once
    traffic: Traffic = field(repr=False)


@dataclass(frozen=True, repr=False)
class _ReadablePlan(Program):
    """Shows at a prompt what `print` shows."""

    def __repr__(self) -> str:
        return str(self)


class Specialization:
    """What `op.specialize(...)` gives. Each view is made when it is first read."""

    def __init__(self, bound: signatures.Bound) -> None:
        self._bound, self._function = bound, bound.match.function
        self._variant = self._function.variant()

    def __repr__(self) -> str:
        return f"<{self._function.graph.name} at {self._bound}>"

    def _repr_markdown_(self) -> str:
        fence = "`" * 4  # longer than any that a comment holds
        return f"`{repr(self)[1:-1]}`\n\n{self.formulas._repr_latex_()}\n\n{fence}cuda\n{self.source}\n{fence}\n"

    def _repr_html_(self) -> str:
        from opgen.inspection import page

        return page.framed(self.html(), repr(self)[1:-1])

    def html(self, /, rows: int | None = None, **sizes: int) -> str:
        """A page that shows the spec beside its formulas, its plan and its CUDA. Sizes are given as for `cost`."""
        from opgen.inspection import page

        cost = self.cost(rows, backward=True, **sizes)
        return page.render(self._bound, self.formulas, self.plan, self._sizes(rows, sizes), cost)

    @property
    def source(self) -> str:
        """One self-contained .cu text, with the forward and the backward kernels."""
        return self.plan.source

    @functools.cached_property
    def plan(self) -> Program:
        """Prints the launches, each one's placement, and what is saved for the backward."""
        named = {label.rpartition(".")[2]: size for label, size in self._bound.sizes.items() if label[0] != "."}
        notes = (
            f"{axis}={size} stays a run-time size. To make it comptime, "
            + (
                "remove it from `dynamic`."
                if axis in self._bound.arguments.spec.dynamic
                else f'write "{axis}={size}" in an annotation, or use @og.op(static=["{axis}"]).'
            )
            for axis, size in named.items()
        )
        program = self._function.program(self._variant)
        return dataclasses.replace(_ReadablePlan(**vars(program)), notes=(*program.notes, *notes))

    def ir(self, after: str = "differentiate") -> "State":
        """What the compiler has after one of its passes. It prints as graphs, schedules, the kernel IR or CUDA."""
        from opgen import compiler

        if after not in compiler.NAMES:
            raise ArgumentError(f"There is no pass {after!r}. The passes are, in order: {', '.join(compiler.NAMES)}.")
        return compiler.state_after(after, self._function.graph, self._variant)

    @functools.cached_property
    def formulas(self) -> "Formulas":
        """Each float tensor's gradient, as a SymPy expression. `.definitions` has the values that these name."""
        from opgen.autodiff.formulas import write

        graphs, backward = self.ir().graphs, self._variant.backward
        return write(graphs["forward"], graphs.get("backward"), backward.wrt if backward else ())

    def compile(self, arch: str = "sm_90") -> list[CompiledKernel]:
        """Compiles the source with NVRTC, and gives each kernel's resources, forward kernels first."""
        binary = nvrtc.compile_source(self.source, arch, self._function.filename)
        kernels: dict[str, CompiledKernel] = {}
        for title, plan in self.plan.plans().items():
            backward = title.startswith("backward")
            launches = plan.launches()
            for launch in launches + [other for each in launches for _, other in each.instead]:
                used = binary.kernels[launch.kernel]
                resources = (used.registers, used.spill_bytes, used.shared_bytes + launch.shared)
                kernels.setdefault(used.name, CompiledKernel(used.name, backward, *resources, binary.cubin))
        return list(kernels.values())

    def cost(self, /, rows: int | None = None, *, backward: bool = True, **sizes: int) -> "Cost":
        """What the forward and the default backward cost, or without `backward` a call that needs no gradient.

        Sizes are given as for `profile`. It runs and allocates nothing.
        """
        from opgen.inspection.cost import cost_of

        program, kernels = self._compiled
        backward = backward and program.backward is not None
        return cost_of(program, kernels, self._sizes(rows, sizes), samples.scalars(self._bound), backward=backward)

    @functools.cached_property
    def _compiled(self) -> tuple[Program, Sequence["KernelCode"]]:
        from opgen import compiler

        state = self.ir("load_ahead")
        return compiler.program_of(state), state.kernels

    def plan_with_cost(self) -> str:
        """What `opgen show --plan` prints."""
        sizes = ", ".join(
            f"{readable(name.rpartition('.')[2] or name, 'rows')}={n}" for name, n in self._sizes(None, {}).items()
        )
        return f"{self.plan}\n\n{f'At {sizes}:' if sizes else 'Cost:'}\n{self.cost().in_detail()}"

    def profile(self, /, rows: int | None = None, **sizes: int) -> list[ProfiledLaunch]:
        """Runs the forward and the backward on random data in the simulator, and counts each launch's bytes.

        `rows` sizes `...`, or else the first run-time axis, and `sizes` any by name. The rest have the sizes that the
        signature gives them; failing that, 4,096 rows and 8 for any other axis.
        """
        function, rng = self._function, np.random.default_rng(0)
        chosen, scalars = self._sizes(rows, sizes), samples.scalars(self._bound)
        given = samples.arrays(function.graph, chosen, rng)
        launches, saved = self._measure("forward", given, [], scalars)
        if self.plan.backward:
            given += [samples.floats(function.outputs[number], chosen, rng) for number in function.floats]
            launches += self._measure("backward", given, saved, scalars)[0]
        return launches

    def _sizes(self, rows: int | None, named: Mapping[str, int]) -> dict[str, int]:
        """Every run-time size, by its name in the ports."""
        op, labels = self._function.graph.name, samples.run_time_sizes(self._function.inputs)
        axes = {label: label.rpartition(".")[2] or label for label in labels}
        for name, size in {"rows": _ROWS if rows is None else rows, **named}.items():
            if name != "rows" and name not in axes.values():
                known = ["rows", *(axis for axis in axes.values() if axis.isidentifier())]
                raise ArgumentError(f"{op} has no run-time axis {name!r}. {suggest(name, known, 'sizes')}")
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
                raise ArgumentError(f"{op}: {name} must be a number of elements, not {size!r}.")
        sizes = {label: self._bound.sizes.get(label, _OTHER_SIZES if n else _ROWS) for n, label in enumerate(labels)}
        sizes |= {} if rows is None else dict.fromkeys(labels[:1], rows)
        return {label: int(named.get(axes[label], size)) for label, size in sizes.items()}

    def _measure(
        self, role: str, given: Sequence[np.ndarray], saved: Sequence[np.ndarray], scalars: Mapping[str, float]
    ) -> tuple[list[ProfiledLaunch], list[np.ndarray]]:
        log: list[Any] = []
        runner = Runner(self.plan, role, backends.Simulated(self.source, self._function.filename, True, log))
        adapter = SectorAligned()
        given = [adapter.copy(array) for array in given]
        results = runner.run(adapter, None, [*given, *saved], scalars)
        outputs, saves = results[: len(runner.whole.outputs)], results[len(runner.whole.outputs) :]
        launches = []
        for step, grid, buffers, traffic in log:
            ideal = sum(buffer.nbytes for buffer in buffers if _within(buffer.address, (*given, *outputs)))
            backward = role == "backward"
            launches.append(
                ProfiledLaunch(step.kernel, backward, grid * step.block, traffic.bytes_moved, ideal, traffic)
            )
        return launches, saves


class SectorAligned(NumPyAdapter):
    """Allocates as a device does, so that the count of sectors does not depend on where an array happens to lie."""

    def empty(self, shape: Shape, dtype: str, device: Device) -> np.ndarray:
        size = math.prod(shape) * dtypes.itemsize(dtype)
        room = np.empty(size + 32, np.uint8)
        return room[-room.ctypes.data % 32 :][:size].view(dtypes.to_numpy(dtype)).reshape(shape)


def _within(address: int, arrays: Iterable[np.ndarray]) -> bool:
    return any(0 <= address - array.ctypes.data < array.nbytes for array in arrays)


def specialize(op: Op[Any], signature: Mapping[str, Any]) -> Specialization:
    return Specialization(signatures.bind(op, signature))
