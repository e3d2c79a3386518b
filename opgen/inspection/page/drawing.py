"""Lays out a plan. Each step has a band for each buffer that it reads or writes, as wide as its bytes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgen.inspection.cost import Cost, Step, in_time
from opgen.inspection.page.links import NONE, Links
from opgen.inspection.page.listing import Statements
from opgen.ir import dtypes
from opgen.ir.naming import readable
from opgen.ir.plan import Buffer, Chunks, Dot, Launch, Loop, Plan, Program, Sort, resolve
from opgen.runtime.arrays import Adapter
from opgen.runtime.backends import Backend
from opgen.runtime.runner import Runner, in_units

# In the drawing's own units, of which it is 400 across
_PITCH, _WIDEST, _EDGE, _HUB = 30, 16, 148, 194
_LONGEST_LABEL = 21


class Band(NamedTuple):
    name: str
    kind: str  # argument, saved or temporary
    size: str
    details: str
    origin: Statements
    written: bool
    y: float
    width: float
    path: str

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _LONGEST_LABEL else f"{self.name[: _LONGEST_LABEL - 1]}…"


class Box(NamedTuple):
    """A step. One that runs other steps has a `body` and no bands."""

    title: str
    kernel: str
    notes: Sequence[str]
    origin: Statements
    bands: Sequence[Band] = ()
    height: float = 0
    hub: float = 0  # the height of the bar in which the bands meet
    time: str = ""
    body: Sequence["Box"] = ()


def totals(cost: Cost, sizes: Mapping[str, int]) -> dict[str, str]:
    return {
        **{readable(name, "rows"): f"{size:,}" for name, size in sizes.items()},
        "launches": f"{cost.launches:,}",
        "peak memory": in_units(cost.peak_bytes),
        "saved": in_units(cost.saved_bytes),
        "H100, estimated": _time(cost.seconds),
    }


def _time(seconds: float) -> str:
    return f"≈ {in_time(seconds)}".replace("us", "µs")


def draw(
    program: Program, sizes: Mapping[str, int], cost: Cost, linker: Links, kernels: Mapping[str, Statements]
) -> dict[str, list[Box]]:
    """The steps of the forward and of any backward, in the plans that a call of these sizes takes."""
    roles = {"forward": "forward", "backward": "backward"} if program.backward else {"forward": "plain"}
    plans = {title: Runner(program, role, Backend()).bind(Adapter(), None, sizes) for title, role in roles.items()}
    largest = max((plan.bytes(name) for plan in plans.values() for name in plan.buffers), default=0)
    saved = {buffer.name for buffer in plans["forward"].plan.saved}
    drawer = _Drawer(linker, kernels, saved, max(largest, 1), list(cost.steps))
    return {title: list(drawer.boxes(bound.plan, bound.sizes, set())) for title, bound in plans.items()}


@dataclass
class _Drawer:
    linker: Links
    kernels: Mapping[str, Statements]
    saved: set[str]
    largest: int  # bytes
    costs: list[Step]  # those that no box has taken yet

    def _cost(self, step: Launch | Dot | Sort, sizes: Mapping[str, int]) -> Step | None:
        """In a loop over chunks, that of a whole chunk. A step that has nothing to do has none."""
        name = step.kernel if isinstance(step, Launch) else "sort"
        if isinstance(step, Dot):
            (batch, rows, columns), (_, _, inner) = (
                [math.prod(resolve(matrices.shape[place], sizes) for place in group) for group in matrices.groups]
                for matrices in (step.result, step.left)
            )
            name = f"product {f'{batch} x ' * (batch > 1)}{rows} x {inner} x {columns}"
        return next((self.costs.pop(number) for number, cost in enumerate(self.costs) if cost.name == name), None)

    def boxes(self, plan: Plan, sizes: Mapping[str, int], temporaries: set[str]) -> Iterator[Box]:
        sizes, temporaries = plan.all_sizes(sizes), temporaries | {buffer.name for buffer in plan.temporaries}
        buffers = {b.name: b for b in (*plan.inputs, *plan.outputs, *plan.saved, *plan.temporaries)}
        for step in plan.steps:
            if isinstance(step, Loop | Chunks):
                body = list(self.boxes(step.body, sizes, temporaries))
                yield Box(_repeats(step, sizes), "", (), NONE, body=body)
                continue
            if isinstance(step, Launch):
                title, writes, notes = step.kernel, step.writes, step.placement
            elif isinstance(step, Dot):
                title, writes, notes = "cuBLAS product", (step.result.buffer,), (str(step).removeprefix("dot "),)
            else:
                assert isinstance(step, Sort), step
                title, writes, notes = "sort", step.buffers[1:], ()
            sides = ([buffers[n] for n in dict.fromkeys(step.buffers) if (n in writes) == out] for out in (False, True))
            reads, written = sides
            height = _PITCH * max(len(reads), len(written))
            bands = [*self._bands(reads, False, sizes, temporaries, height)]
            bands += self._bands(written, True, sizes, temporaries, height)
            hub = max(sum(band.width for band in bands if band.written == out) for out in (False, True))
            kernel = step.kernel if isinstance(step, Launch) else ""
            origin = self.kernels.get(kernel) or NONE.union(*map(self.linker.of_buffer, writes))
            cost, lines = self._cost(step, sizes), list(map(readable, notes))
            lines += [f"moves {in_units(cost.bytes_moved)}, bound by {cost.limit}"] if cost else []
            title = f"cuBLAS {cost.name}" if cost and isinstance(step, Dot) else title
            yield Box(title, kernel, lines, origin, bands, height, hub + 6, _time(cost.seconds) if cost else "")

    def _bands(
        self, buffers: Sequence[Buffer], written: bool, sizes: Mapping[str, int], temporaries: set[str], height: float
    ) -> Iterator[Band]:
        shapes = [[resolve(size, sizes) for size in buffer.shape] for buffer in buffers]
        counts = [math.prod(shape) * dtypes.itemsize(buffer.dtype) for buffer, shape in zip(buffers, shapes)]
        widths = [round(min(max(_WIDEST * count / self.largest, 1), _WIDEST), 1) for count in counts]
        edge, hub = (400 - _EDGE, 400 - _HUB) if written else (_EDGE, _HUB)
        for number, (buffer, shape, count, width) in enumerate(zip(buffers, shapes, counts, widths)):
            y = (height + _PITCH * (2 * number + 1 - len(buffers))) / 2
            end = round((height - sum(widths) + width) / 2 + sum(widths[:number]), 1)
            path = f"M{edge} {y}C{(edge + hub) / 2} {y} {(edge + hub) / 2} {end} {hub} {end}"
            name = buffer.name
            kind = "saved" if name in self.saved else "temporary" if name in temporaries else "argument"
            size, details = f"{buffer.dtype} · {in_units(count)}", f"{name}: {buffer.dtype}{shape}, {kind}"
            yield Band(name, kind, size, details, self.linker.of_buffer(name), written, y, width, path)


def _repeats(step: Loop | Chunks, sizes: Mapping[str, int]) -> str:
    if isinstance(step, Loop):
        return f"At each of {resolve(step.steps, sizes):,} steps"
    count = math.prod(-(-resolve(cut.size, sizes) // sizes[cut.length]) for cut in step.cuts)
    return f"For each of {count:,} chunks of {' and '.join(readable(cut.size, 'rows') for cut in step.cuts)}"
