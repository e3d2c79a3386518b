"""One picture of a report: the share of copy bandwidth if it was timed, and else warp-instructions per byte."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opgen.bench import records
from opgen.errors import BackendError

_MARKERS = "osD^vP"


def draw(report: Mapping[str, Any], path: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BackendError("The plot needs Matplotlib: `pip install matplotlib`.") from error
    bandwidth = report["copy_bytes_per_second"]
    shown = [(f"{r['op']} {r['shape']}", r["direction"], _values(r, bandwidth)) for r in report["records"]]
    labels = list(dict.fromkeys(label for label, _, values in shown if values))
    names = list(dict.fromkeys(name for _, _, values in shown for name in values))
    figure = Figure(figsize=(10, 1.6 + 0.2 * len(labels)), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("forward", "backward")):
        for number, name in enumerate(names):
            points = {labels.index(label): of[name] for label, way, of in shown if way == direction and name in of}
            style = {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "zorder": 9 - number}
            axes.plot(list(points.values()), list(points), linestyle="", label=name, markersize=5, **style)
        limit, meaning = (0.9, "target") if bandwidth else (records.ISSUE_BUDGET, "most that an H100 can issue")
        axes.axvline(limit, color="grey", linestyle="--", label=meaning)
        axes.set(title=direction, xlabel="share of copy bandwidth" if bandwidth else "warp-instructions per byte")
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.grid(axis="y", alpha=0.3)
    axes.set(xlim=(0, None), ylim=(max(len(labels), 1) - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names) + 1)
    counted = f"Counted in the {report['static_arch']} machine code, with no GPU; fewer is better"
    figure.suptitle(f"Timed on {report['device']}; more is better" if bandwidth else counted)
    with rc_context({"svg.hashsalt": "opgen", "svg.fonttype": "none"}):  # the same figures give the same file
        try:
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
        except ValueError as error:
            raise BackendError(f"{path}: {error}") from None


def _values(record: records.Record, bandwidth: float | None) -> dict[str, float]:
    if record["library_calls"] or not record["bytes_ideal"]:
        return {}
    if bandwidth:
        return {name: records.share_of_copy(record, name, bandwidth) for name in record["seconds"]}
    counts = {"opgen": record, **record.get("peers", {})}
    scale = record["rows"] / record["bytes_ideal"]
    return {name: of["instructions_per_row"] * scale for name, of in counts.items() if of["instructions_per_row"]}
