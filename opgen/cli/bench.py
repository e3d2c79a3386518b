"""`opgen bench`: each op's registers, instructions and bytes, and on a GPU its time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from opgen.bench import contenders, instructions, plot, records, timing
from opgen.bench.cases import Case
from opgen.cli import terminal, words
from opgen.inspection.cost import in_time
from opgen.runtime import simulator


def bench(
    arguments: words.Words,
    rows: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The size of `...` or the first run-time axis. [default: 2^26 elements]"),
    ] = None,
    json: Annotated[Path | None, typer.Option("--json", metavar="F", help="Also write every figure there.")] = None,
    picture: Annotated[Path | None, typer.Option("--plot", metavar="F", help="Also draw a .svg or .png.")] = None,
    max_variants: words.MostVariants = words.MOST_VARIANTS,
) -> None:
    """Time ops on a GPU. With none, count their registers, instructions and bytes, and estimate their time."""
    wanted = words.cases(arguments, max_variants)
    device, simulated = timing.device_name(), simulator.available()
    stopwatch = timing.Stopwatch() if device else None
    bandwidth = stopwatch.copy_bandwidth() if stopwatch else None
    measured: list[records.Record] = []
    for found, signature in terminal.progress(wanted, "measuring", lambda pair: pair[0].name):
        case = Case(found.op, signature, rows)
        if stopwatch or simulated:
            contenders.check(case, stopwatch.device if stopwatch else None)
        directions = records.describe(case, case.bound.summary(), traffic=simulated)
        if stopwatch:
            seconds = contenders.own(case, *case.arrays(), stopwatch.device).seconds(stopwatch)
            records.add_times(directions, "opgen", seconds)
        measured += directions
    terminal.console().print(_table(measured, bandwidth))
    print(f"\nInstructions are warp-instructions for {instructions.ARCH}. Traffic is simulated bytes over ideal.")
    if any(record["library_calls"] for record in measured):
        print("Matrix products and sorts are library calls, whose instructions and traffic are not counted.")
    print("\nEstimates for an H100, from a model. Trust them to a factor of 2:", *_estimates(measured), "", sep="\n")
    if bandwidth:
        print(f"The table's times are from {device}, with a cold L2. It copies {bandwidth / 1e9:,.0f} GB/s.")
    else:
        print("There is no GPU here, so nothing is timed.")
    report = records.report(measured, device, bandwidth)
    if json:
        records.save(report, json)
    if picture:
        plot.draw(report, picture)


def _estimates(measured: Sequence[records.Record]) -> Iterator[str]:
    for record in measured:
        yield f"{record['op']} {record['shape']} {record['direction']}: about {in_time(record['estimated_seconds'])}"
        for step in record["estimated_steps"]:
            times = f"{step['times']} x " * (step["times"] > 1)
            yield f"    {times}{step['name']}: about {in_time(step['seconds'])}, bound by {step['limit']}"


def _table(measured: Sequence[records.Record], bandwidth: float | None) -> Table:
    table = Table("op", "signature", "", box=None, pad_edge=False)
    titles = ["rows", "launches", "registers", "spills", "instr/row", "instr/byte", "traffic"]
    for title in titles + ["µs", "of copy"] * bool(bandwidth):
        table.add_column(title, justify="right")
    for column in table.columns:
        column.overflow = "fold"
    for record in measured:
        cells = [record[key] for key in ("op", "shape", "direction")]
        cells += [f"{record[key]:,}" for key in ("rows", "launches", "registers", "spill_bytes")]
        cells += [records.number(record["instructions_per_row"])]
        cells += [records.number(record[key], ".3f") for key in ("instructions_per_byte", "bytes_over_ideal")]
        if bandwidth:
            share = records.share_of_copy(record, "opgen", bandwidth)
            cells += [records.number(1e6 * record["seconds"]["opgen"]), f"{share:.0%}"]
        table.add_row(*cells)
    return table
