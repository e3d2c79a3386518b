"""Draws the estimated time on an H100 over its bound, for each op at many shapes. It uses `cost()`, so nothing runs."""

import argparse
import collections
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sweep_cases
import tables
from sweep_cases import Family

from opgen.inspection import h100, samples, signatures
from opgen.inspection.cost import Cost, Step, seconds_of
from opgen.inspection.specialization import Specialization
from opgen.ir import dtypes

ROWS = (1, 16, 256, 4096, 65536, 2**20)
MOST_BYTES = 40e9  # of a call's own arrays: half of the card
LARGE, TARGET = 16e6, 2.5  # a call that moves more bytes than the first should be within the second of its bound
_ISSUE_RATE = h100.MULTIPROCESSORS * h100.SCHEDULERS * h100.CLOCK


class Cell(NamedTuple):
    """One direction of one call. `longest` is the step that takes most of its time."""

    family: str
    direction: str
    rows: int
    width: int
    least_bytes: int
    instructions: int
    seconds: float
    longest: Step
    product_seconds: float
    phases: int
    least_instructions: float = 0

    @property
    def bound(self) -> float:
        memory, issue = self.least_bytes / h100.MEMORY_BYTES_PER_SECOND, self.least_instructions / _ISSUE_RATE
        return max(memory, issue, self.product_seconds) + self.phases * h100.LAUNCH

    @property
    def ratio(self) -> float:
        return self.seconds / self.bound

    @property
    def misses(self) -> bool:
        return self.least_bytes > LARGE and self.ratio > TARGET

    def __str__(self) -> str:
        return (
            f"{self.ratio:7.1f}  {self.family}, {self.direction}, {self.rows} × {self.width}: {self.longest.name} is "
            f"bound by {self.longest.limit}, and moves {self.longest.bytes_moved / self.least_bytes:.1f}× the least"
        )


def _own_bytes(bound: signatures.Bound, backward: bool) -> list[int]:
    """For each direction, the op's own arrays that it needs, once each. Saved values are not among them."""
    function = bound.match.function
    program = function.program(function.variant())

    def size(array: Any) -> int:
        return math.prod(samples.shape_of(array, bound.sizes)) * dtypes.itemsize(array.dtype)

    found = [sum(map(size, (*function.inputs, *function.outputs)))]
    if backward and program.backward:
        plan = program.backward
        read = {name for step in plan.steps for name in step.buffers}
        given = plan.inputs[: len(function.inputs) + len(function.floats)]
        found.append(sum(size(buffer) for buffer in given if buffer.name in read) + sum(map(size, plan.outputs)))
    return found


def _product_seconds(cost: Cost) -> float:
    return sum(flops / (h100.LIBRARY_SHARE * h100.PEAK_FLOPS[dtype]) for dtype, flops in cost.product_flops.items())


def _cells(family: Family, all_rows: Sequence[int]) -> Iterator[Cell]:
    compiled: dict[Any, Specialization] = {}
    for width in family.widths:
        for rows in all_rows:
            if 2 * rows * width > MOST_BYTES:
                break
            bound = signatures.bind(family.op, family.at(rows, width))
            least = _own_bytes(bound, family.backward)
            if sum(least) > MOST_BYTES:
                break
            specialization = compiled.setdefault(bound.match.function, Specialization(bound))
            sizes = {label.rpartition(".")[2] or "rows": size for label, size in bound.sizes.items()}
            cost = specialization.cost(backward=len(least) > 1, **sizes)
            products = [0.0, 0.0]
            if cost.product_flops:  # the gradients of a product are two products of its size
                forward = _product_seconds(specialization.cost(backward=False, **sizes))
                products = [forward, 2 * forward]
            directions = {"both ways": [0, 1]} if family.together else {"forward": [0], "backward": [1]}
            for direction, parts in list(directions.items())[: len(least)]:
                steps = [step for step in cost.steps if step.backward in parts]
                moved = sum(step.times * step.bytes_moved for step in steps)
                yield Cell(
                    str(family),
                    direction,
                    rows,
                    width,
                    min(sum(least[part] for part in parts), moved),  # a gather reads only a part of its array
                    sum(step.times * step.instructions for step in steps),
                    sum(seconds_of([step for step in steps if step.backward == part]) for part in parts),
                    max(steps, key=lambda step: step.times * step.seconds),
                    sum(products[part] for part in parts),
                    sum(family.phases[part] for part in parts),
                )


def measure(family: Family, rows: Sequence[int] = ROWS) -> list[Cell]:
    """The least instructions for each element are taken as the fewest that any large call of the family takes."""
    cells, fewest = list(_cells(family, rows)), dict[str, float]()
    for cell in cells:
        if cell.least_bytes > LARGE:
            each = cell.instructions / (cell.rows * cell.width)
            fewest[cell.direction] = min(each, fewest.get(cell.direction, each))
    return [cell._replace(least_instructions=fewest.get(cell.direction, 0) * cell.rows * cell.width) for cell in cells]


def _short(size: int) -> str:
    return f"{size >> 20}M" if size >= 2**20 else f"{size >> 10}K" if size % 1024 == 0 else str(size)


def draw(cells: Sequence[Cell], path: Path) -> None:
    """A panel for each family, with the worse direction of each call."""
    from matplotlib import colors, rc_context
    from matplotlib.figure import Figure

    panels: dict[str, dict[tuple[int, int], Cell]] = collections.defaultdict(dict)
    for cell in sorted(cells, key=lambda cell: (cell.least_bytes > LARGE, cell.ratio)):
        panels[cell.family][cell.rows, cell.width] = cell
    names, across = list(dict.fromkeys(cell.family for cell in cells)), 5
    down = math.ceil(len(names) / across)
    shades = colors.ListedColormap(["#cfe3f5", "#f4f1dc", "#f6c27a", "#e8834e", "#c0392b"])
    scale = colors.BoundaryNorm([0, 1.5, TARGET, 5, 20, 1e9], shades.N)
    figure = Figure(figsize=(12, 1.2 + 2.05 * down), layout="constrained")
    for number, name in enumerate(names):
        axes, panel = figure.add_subplot(down, across, number + 1), panels[name]
        rows, widths = (sorted({key[side] for key in panel}) for side in (0, 1))
        ratios = [[panel[r, w].ratio if (r, w) in panel else math.nan for w in widths] for r in rows]
        mesh = axes.pcolormesh(ratios, cmap=shades, norm=scale)
        for (r, w), cell in panel.items():
            style = {"weight": "bold"} if cell.misses else {"alpha": 1 if cell.least_bytes > LARGE else 0.45}
            text = f"{cell.ratio:.{int(cell.ratio < 9.95)}f}"
            axes.text(widths.index(w) + 0.5, rows.index(r) + 0.5, text, ha="center", va="center", size=7.5, **style)
        axes.set_xticks([n + 0.5 for n in range(len(widths))], map(_short, widths))
        axes.set_yticks([n + 0.5 for n in range(len(rows))], map(_short, rows))
        axes.set_title(name.replace(": ", "\n"), size=9)
        axes.tick_params(length=0, labelsize=7)
        axes.spines[:].set_visible(False)
    figure.colorbar(mesh, ax=figure.axes, location="top", ticks=scale.boundaries[1:-1], fraction=0.06 / down, pad=0.01)
    figure.suptitle(
        "Estimated time on an H100 over its bound, for the worse of forward and backward. From a model, with no GPU\n"
        f"Rows go up and widths across. A faint number is a call that moves under {LARGE / 1e6:.0f} MB"
    )
    with rc_context({"svg.hashsalt": "opgen", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def section(cells: Sequence[Cell]) -> dict[str, str]:
    large = [cell for cell in cells if cell.least_bytes > LARGE]
    missed = collections.defaultdict(list)
    for cell in sorted((cell for cell in large if cell.misses), key=lambda cell: -cell.ratio):
        missed[cell.family].append(cell)
    rows = (
        [name, len(each), f"{c.rows:,} × {c.width:,}, {c.direction}", f"{c.ratio:.1f}", c.longest.limit]
        for name, each in missed.items()
        for c in each[:1]
    )
    near, within = (sum(cell.ratio <= most for cell in large) for most in (1.5, TARGET))
    summary = (
        f"Of {len(large)} forwards and backwards that move over {LARGE / 1e6:.0f} MB, {near} are estimated within 1.5 "
        f"times their bound, and {within} within {TARGET}."
    )
    titles = ["Op", f"Above {TARGET}", "The worst", "Its ratio", "Its limit"]
    return {"sweep": f"{summary}\n\n{tables.table(titles, rows)}" if missed else summary}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions to find in an op's name")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the map and the misses")
    parser.add_argument("--docs", type=Path, help="a page whose table is rewritten, with sweep.svg beside it")
    options = parser.parse_args(arguments)
    families = [*sweep_cases.library(), *sweep_cases.examples()]
    chosen = [f for f in families if not options.patterns or any(re.search(p, str(f)) for p in options.patterns)]
    if not chosen:
        parser.error(f"no op matches. They are: {', '.join(family.op.__name__ for family in families)}")
    cells = []
    warnings.filterwarnings("ignore", r"\w+ has compiled \d+ sizes")
    for family in chosen:
        print(f"estimating {family}", flush=True)
        cells += measure(family)
    options.out.mkdir(parents=True, exist_ok=True)
    draw(cells, options.out / "sweep.svg")
    misses = "".join(f"{cell}\n" for cell in sorted(cells, key=lambda cell: -cell.ratio) if cell.misses)
    (options.out / "sweep.txt").write_text(misses, "utf-8")
    print(f"\n{misses}\n{section(cells)['sweep']}")
    if options.docs:
        tables.rewrite(options.docs, section(cells))
        draw(cells, options.docs.with_name("sweep.svg"))


if __name__ == "__main__":
    main()
