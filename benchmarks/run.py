"""Measures the library beside its peers: static figures always, and times where there is a GPU."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import liger_sass
import peers
import plain_router
import suite
import tables

from opgen.bench import contenders, plot, records, timing
from opgen.bench.cases import Case
from opgen.runtime import simulator
from opgen.runtime.cuda import nvrtc

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")
FEW_TOKENS = (1, 256, 4096)  # at which a router is timed too


def measure(
    entry: suite.Entry, stopwatch: timing.Stopwatch | None, skipped: set[str], rows: int | None = None
) -> list[records.Record]:
    """A record for each direction. Each peer that cannot run is added to `skipped`, with the reason."""
    case = entry.case(rows)
    contenders.check(case, stopwatch.device if stopwatch else None)
    shape = f"{entry.shape} {entry.dtype}" + (f", {rows:,} rows" if rows else "")
    directions, counted = records.describe(case, shape, simulator.available()), {}
    if entry.name == "router_weights":
        counted["plain"] = plain_router.figures(case)
    if entry.name in liger_sass.OPS:
        if all(map(importlib.util.find_spec, ("torch", "triton", "liger_kernel"))):
            counted["Liger"] = liger_sass.figures(case)
        else:
            skipped.add("Liger: it needs torch, triton and liger-kernel")
    for record in directions:
        record["peers"] = {name: figures[record["direction"]] for name, figures in counted.items()}
    if stopwatch:
        _time(case, directions, stopwatch, skipped)
    return directions


def _time(case: Case, directions: Sequence[records.Record], stopwatch: timing.Stopwatch, skipped: set[str]) -> None:
    arrays = case.arrays()
    own = contenders.own(case, *arrays, stopwatch.device)
    expected = own.results()
    records.add_times(directions, "opgen", own.seconds(stopwatch))
    for name, build in peers.of(case.op.__name__).items():
        try:
            peer = build(case, *arrays, stopwatch.device)
            peers.compare(case, peer.results(), expected)
            records.add_times(directions, name, peer.seconds(stopwatch))
        except Exception as error:  # a peer fails in ways of its own, and the others are still wanted
            skipped.add(f"{name} on {case.op.__name__}: {str(error).strip().partition(chr(10))[0]}")
    nvrtc.import_cupy().get_default_memory_pool().free_all_blocks()


def add_spills(entry: suite.Entry, directions: Sequence[records.Record]) -> None:
    source = entry.case().program.source
    for record in directions:
        record["spills"] = {
            arch: sum(nvrtc.compile_source(source, arch).kernels[k["name"]].spill_bytes for k in record["kernels"])
            for arch in ARCHITECTURES
            if arch in nvrtc.architectures()
        }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help='regular expressions to find in "op shape dtype"')
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the JSON and the plot")
    parser.add_argument("--rows", type=int, help="in place of each case's own")
    parser.add_argument("--repeats", type=int, default=timing.REPEATS)
    parser.add_argument("--quick", action="store_true", help="no other architectures, and one batch size")
    parser.add_argument("--host", action="store_true", help="also measure the host's side, and accuracy")
    parser.add_argument("--layers", action="store_true", help="also count whole layers' memory and arithmetic")
    parser.add_argument("--docs", type=Path, help="a page whose tables and plot are rewritten")
    options = parser.parse_args(arguments)
    entries = suite.select(options.patterns)
    if not entries:
        parser.error(f"no case matches. They are: {', '.join(map(str, suite.select()))}")
    device = timing.device_name()
    stopwatch = timing.Stopwatch(options.repeats) if device else None
    measured, skipped = [], set()
    for entry in entries:
        print(f"measuring {entry}", flush=True)
        directions = measure(entry, stopwatch, skipped, options.rows)
        if not options.quick:
            add_spills(entry, directions)
        measured += directions
        if stopwatch and entry.name == "router_weights" and not (options.quick or options.rows):
            measured += [record for rows in FEW_TOKENS for record in measure(entry, stopwatch, skipped, rows)]
    report = records.report(measured, device, stopwatch.copy_bandwidth() if stopwatch else None)
    if not (options.patterns or options.quick):
        report["run_time_widths"] = [r for e in suite.run_time_widths() for r in measure(e, stopwatch, skipped)]
    report["skipped"] = sorted(skipped)
    options.out.mkdir(parents=True, exist_ok=True)
    records.save(report, options.out / "bench.json")
    plot.draw(report, options.out / "bench.svg")
    _publish(tables.of_kernels(report), options.docs)
    if options.docs:
        plot.draw(report, options.docs.with_suffix(".svg"))
    if options.layers:
        import memory

        report["layers"] = memory.measure_all()
        records.save(report, options.out / "bench.json")
        _publish(memory.section(report["layers"]), options.docs)
    if options.host:
        import host

        report["host_side"] = host.measure()
        records.save(report, options.out / "bench.json")
        _publish(tables.of_host(report["host_side"]), options.docs)


def _publish(sections: dict[str, str], page: Path | None) -> None:
    print("", *sections.values(), sep="\n\n", flush=True)
    if page:
        tables.rewrite(page, sections)


if __name__ == "__main__":
    main()
