"""A measured direction of a case as a dictionary: what JSON holds, and what tables and the plot are made from."""

import dataclasses
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen.bench import instructions, static
from opgen.bench.cases import Case
from opgen.inspection.cost import seconds_of

ISSUE_BUDGET = 0.30  # warp-instructions per byte: an H100 issues 132 x 4 x 1.7e9 a second, and copies 3.0e12 bytes

Record = dict[str, Any]


def describe(case: Case, shape: str, traffic: bool = True) -> list[Record]:
    """The static figures of each direction. `shape` tells the case from its op's others."""
    estimated = case.estimated()
    return [
        {
            "op": case.op.__name__,
            "shape": shape,
            "direction": direction,
            "rows": case.rows,
            "launches": found.launches,
            "library_calls": found.library_calls,
            "registers": found.registers,
            "spill_bytes": found.spill_bytes,
            "instructions_per_row": None if found.instructions is None else found.instructions / max(case.rows, 1),
            "instructions_per_byte": found.per_byte,
            "bytes_ideal": found.bytes_ideal,
            "bytes_over_ideal": found.over_ideal,
            "wide_share": found.wide_share,
            "sector_use": found.sector_use,
            "kernels": [dataclasses.asdict(kernel) for kernel in found.kernels],
            "estimated_seconds": seconds_of(estimated[direction]),  # on an H100
            "estimated_steps": [
                {"name": step.name, "times": step.times, "seconds": step.seconds, "limit": step.limit}
                for step in estimated[direction]
            ],
            "seconds": {},  # on the device, by contender
        }
        for direction, found in static.measure(case, traffic).items()
    ]


def add_times(records: Sequence[Record], contender: str, seconds: Mapping[str, float]) -> None:
    for record in records:
        record["seconds"][contender] = seconds[record["direction"]]


def share_of_copy(record: Record, contender: str, bandwidth: float) -> float:
    """The speed at which a contender moves the ideal bytes, over that of a copy."""
    return record["bytes_ideal"] / record["seconds"][contender] / bandwidth


def report(records: Sequence[Record], device: str | None, bandwidth: float | None) -> dict[str, Any]:
    """With no `device`, nothing in the report is timed."""
    return {
        "device": device,
        "copy_bytes_per_second": bandwidth,
        "static_arch": instructions.ARCH,
        "host": platform.machine(),
        "records": list(records),
    }


def save(whole: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(whole, indent=1) + "\n")


def number(value: float | None, form: str = "") -> str:
    """With no `form`, about three digits."""
    if value is None:
        return "-"
    return format(value, form or (",.0f" if value >= 100 else ".1f" if value >= 10 else ".2f"))
