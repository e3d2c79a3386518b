"""A report as Markdown, and its place in a page: between `<!-- name -->` and `<!-- end -->`."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen.bench.records import ISSUE_BUDGET, Record, number, share_of_copy

_COLUMNS = {
    "Launches": lambda r: str(r["launches"]),
    "Registers": lambda r: str(r["registers"]),
    "Instructions per row": lambda r: number(r["instructions_per_row"]),
    "Peer's": lambda r: number(next((peer["instructions_per_row"] for peer in r["peers"].values()), None)),
    "Per byte": lambda r: number(r["instructions_per_byte"], ".2f"),
    "Traffic": lambda r: number(r["bytes_over_ideal"], ".2f"),
    "128-bit": lambda r: number(r["wide_share"], ".0%"),
    "Sectors": lambda r: number(r["sector_use"], ".0%"),
}


def table(titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def rewrite(page: Path, sections: Mapping[str, str]) -> None:
    text = page.read_text("utf-8")
    for name, section in sections.items():
        place = re.search(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", text)
        if not place:
            raise SystemExit(f"{page} has no place marked <!-- {name} -->.")
        text = f"{text[: place.start(1)]}{section}\n{text[place.end(1) :]}"
    page.write_text(text, "utf-8")


def _label(record: Record) -> str:
    return f"{record['op']} {record['shape']} {record['direction']}"


def _over_liger(record: Record) -> float | None:
    liger = record["peers"].get("Liger")
    return liger and record["instructions_per_row"] / liger["instructions_per_row"]


def _verdict(target: str, values: Mapping[str, float | None], most: float, form: str) -> tuple[str, str, str]:
    known = {label: value for label, value in values.items() if value is not None}
    if not known:
        return target, "unmeasured", ""
    missed = [f"{label} ({value:{form}})" for label, value in known.items() if value > most]
    rest = f"Missed: {'; '.join(missed)}" if missed else f"The worst is {max(known.values()):{form}}"
    return target, f"{len(known) - len(missed)} of {len(known)}", rest


def of_kernels(report: Mapping[str, Any]) -> dict[str, str]:
    by_label = {_label(record): record for record in report["records"]}
    spills = {label: max(r.get("spills", {}).values(), default=None) for label, r in by_label.items()}
    limits = (
        ("At most 0.8× Liger's instructions", _over_liger, 0.8, ".2f"),
        ("At most 0.30 instructions per byte", lambda r: r["instructions_per_byte"], ISSUE_BUDGET, ".2f"),
        ("Traffic within 1.05× of ideal", lambda r: r["bytes_over_ideal"], 1.05, ".2f"),
        ("No bytes spilled on sm_80, sm_90, sm_100, sm_120", lambda r: spills[_label(r)], 0, "d"),
    )
    verdicts = [_verdict(name, {k: of(r) for k, r in by_label.items()}, most, form) for name, of, most, form in limits]
    sections = {
        "kernels": _cases(report["records"], list(_COLUMNS)),
        "targets": table(["Target", "Met", ""], verdicts),
        "times": _times(report) + "".join(f"\n\nSkipped: {reason}." for reason in report["skipped"]),
    }
    if widths := report.get("run_time_widths"):
        sections["widths"] = _cases(widths, ["Registers", "Per byte", "Traffic", "128-bit", "Sectors"])
    return sections


def _cases(records: Iterable[Record], titles: Sequence[str]) -> str:
    cases: dict[str, list[Record]] = {}
    for record in records:
        cases.setdefault(f"{record['op']} {record['shape']}", []).append(record)
    rows = (
        [name, f"{both[0]['rows']:,}", *(" / ".join(map(_COLUMNS[title], both)) for title in titles)]
        for name, both in cases.items()
    )
    return table(["Case", "Rows", *titles], rows)


def _times(report: Mapping[str, Any]) -> str:
    bandwidth, timed = report["copy_bytes_per_second"], report["records"] + report.get("run_time_widths", [])
    if not bandwidth:
        return "**No figure on this page comes from a GPU.** The targets that need one are unmeasured."
    names = list(dict.fromkeys(name for record in timed for name in record["seconds"]))

    def cell(record: Record, name: str) -> str:
        if name not in record["seconds"]:
            return "-"
        return f"{number(1e6 * record['seconds'][name])} ({share_of_copy(record, name, bandwidth):.0%})"

    heading = f"Microseconds on {report['device']}, and the share of its copy bandwidth, {bandwidth / 1e9:,.0f} GB/s."
    return f"{heading}\n\n{table(['Case', *names], ([_label(r), *(cell(r, n) for n in names)] for r in timed))}"


def of_host(found: Mapping[str, Sequence[Sequence[Any]]]) -> dict[str, str]:
    """Each row of `found` is a name, opgen's figure, a peer's name, and its figure or None."""

    def rows(name: str, target: str) -> str:
        lines = (
            [what, number(own), peer, number(theirs), number(own / theirs if theirs else None, ".2f")]
            for what, own, peer, theirs in found[name]
        )
        return table([target, "opgen", "Peer", "Peer's", "Ratio"], lines)

    titles = {
        "compiles": "Spec to cubin, ms",
        "calls": "A warm call, µs",
        "steps": "A step, µs",
        "simulator": "A forward, ms",
        "accuracy": "Largest error, in units in the last place",
    }
    machine = f"Measured on {os.cpu_count()} {platform.machine()} cores, with Python {platform.python_version()}."
    return {name: rows(name, title) for name, title in titles.items() if name in found} | {"machine": machine}
