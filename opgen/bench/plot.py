"""One picture of a report: the share of copy bandwidth if it was timed, and else warp-instructions per byte.

Each op has a bar for each contender, at the median of its cases, with a line across their range.
"""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen.bench import records
from opgen.errors import BackendError

_DIRECTIONS = ("forward", "backward")
_COLORS = ("#1f6fd0", "#b9c0cb", "#e39a3b", "#62b08a", "#b48ad0", "#d97a7a")  # opgen's, then its peers'
_TIMED_TARGET = 0.9
_GAP = 0.6  # between ops, in bars

Values = dict[tuple[str, str], dict[str, list[float]]]  # by op and contender, then by direction


def draw(report: Mapping[str, Any], path: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError as error:
        raise BackendError("The plot needs Matplotlib: `pip install matplotlib`.") from error
    bandwidth, values = report["copy_bytes_per_second"], _grouped(report)
    ops = list(dict.fromkeys(op for op, _ in values))
    places = {key: number + _GAP * ops.index(key[0]) for number, key in enumerate(values)}
    names = sorted(dict.fromkeys(name for _, name in values), key=lambda name: (name != "opgen", name))
    colors = {name: _COLORS[number % len(_COLORS)] for number, name in enumerate(names)}
    limit, meaning = (
        (_TIMED_TARGET, "target") if bandwidth else (records.ISSUE_BUDGET, "the most that an H100 can issue")
    )
    own = [value for (_, name), of in values.items() if name == "opgen" for each in of.values() for value in each]
    end, last = 1.25 * max([limit, *own]), max(places.values(), default=0)  # a peer beyond the end is cut off

    figure = Figure(figsize=(9, 2.1 + 0.17 * last), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharex=True, sharey=True), _DIRECTIONS):
        for key, of in values.items():
            if direction in of:
                _bar(axes, places[key], of[direction], colors[key[1]], end)
        line = axes.axvline(limit, color="#c0392b", linestyle="--", linewidth=1, label=meaning, zorder=0)
        axes.set(title=direction, xlabel="share of copy bandwidth" if bandwidth else "warp-instructions per byte")
        axes.set_yticks([statistics.mean(at for key, at in places.items() if key[0] == op) for op in ops], ops)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlim=(0, end), ylim=(last + 1, -1))
    handles = [*(Patch(color=color, label=name) for name, color in colors.items()), line]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    counted = f"Counted in the {report['static_arch']} machine code, with no GPU: shorter is better"
    title = f"Timed on {report['device']}: longer is better" if bandwidth else counted
    figure.suptitle(f"{title}\nBar and number: the median of an op's shapes and dtypes. Line: their range", size=11)
    with rc_context({"svg.hashsalt": "opgen", "svg.fonttype": "none"}):  # the same figures give the same file
        try:
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
        except ValueError as error:
            raise BackendError(f"{path}: {error}") from None


def _bar(axes: Any, place: float, values: Sequence[float], color: str, end: float) -> None:
    median, high = statistics.median(values), max(values)
    axes.barh(place, min(median, end), height=0.9, color=color)
    if high > 0.9 * end:
        text = f"{median:.2f}" + f", up to {high:.2f}" * (len(values) > 1)
        axes.text(0.99 * end, place, text, ha="right", va="center", size=8, bbox={"color": "white", "pad": 0.5})
    else:
        axes.text(high + 0.012 * end, place, f"{median:.2f}", va="center", size=8)
    axes.plot([min(values), min(high, end)], [place, place], color="#222", linewidth=0.8)


def _grouped(report: Mapping[str, Any]) -> Values:
    by_op: dict[str, Values] = {}
    for record in report["records"]:
        for name, value in _values(record, report["copy_bytes_per_second"]).items():
            of = by_op.setdefault(record["op"], {}).setdefault((record["op"], name), {})
            of.setdefault(record["direction"], []).append(value)
    return {key: of for values in by_op.values() for key, of in values.items()}


def _values(record: records.Record, bandwidth: float | None) -> dict[str, float]:
    if record["library_calls"] or not record["bytes_ideal"]:
        return {}
    if bandwidth:
        return {name: records.share_of_copy(record, name, bandwidth) for name in record["seconds"]}
    counts = {"opgen": record, **record.get("peers", {})}
    scale = record["rows"] / record["bytes_ideal"]
    return {name: of["instructions_per_row"] * scale for name, of in counts.items() if of["instructions_per_row"]}
