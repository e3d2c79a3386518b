"""The first things to run on a GPU: tests, compute-sanitizer, and timings. It ends within 8 minutes, with one report.

It needs no network, and installs nothing: the steps run on a copy of the checkout that is laid out as the package is.
To add a case, add a row to TESTS, SANITIZED, TIMED or LAYERS.
"""

import argparse
import ctypes
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from steps import Outcome, Step, run, stop_all

ROOT = Path(__file__).resolve().parent.parent

# A name, the modules that it needs beside pytest, and pytest's arguments.
TESTS = [
    ("driver and CuPy", [], ["tests/runtime/cuda"]),
    ("PyTorch", ["torch"], ["tests/interop/torch/test_cuda.py"]),
    (
        "JAX",
        ["jax", "jax_plugins"],
        ["tests/interop/test_jax.py", "-k", "with_and_without_jit or traced_scalar or one_mask"],
    ),
    ("library", [], ["tests/library", "tests/language/test_dot.py", "tests/random", "-k", "cupy or device"]),
    ("chunks", ["torch", "jax"], ["tests/passes/test_frameworks.py", "-k", "cuda_graph"]),
    ("training", [], ["tests/optim", "tests/tree", "tests/interop/test_autograd.py", "-k", "cupy or device"]),
]
# A tool of compute-sanitizer, and the ops that `opgen check` runs under it.
SANITIZED = [
    ("memcheck", ["route", "layer_norm", "cross_entropy", "attention", "moe"]),
    ("racecheck", ["route", "layer_norm", "cross_entropy", "attention", "moe"]),
]
# Cases of suite.py. Each has the GPU to itself, so the first ones matter most.
TIMED = ["router_weights 128 bfloat16", "rms_norm 4096 bfloat16", "glu 4096 bfloat16", "router_weights 8 bfloat16"]
# Layers of layers.py. Those of one row share a process.
LAYERS = [
    ["attention 128", "attention 64"],
    ["linear_cross_entropy"],
    ["moe", "gated_mlp", "linear_token_logprobs"],
    ["gaussian_kernel_sum", "gated_linear_attention"],
]

# Seconds from the start. The timings get what the checks leave.
CHECKS_END, TIMINGS_END = 240, 450
CASE_LIMIT = 90

REQUIRED = ["cupy", "jinja2", "ml_dtypes", "networkx", "numpy", "rich", "sympy", "typer"]
_LISTED = re.compile(r"(cupy.*|torch|triton|jax|jax.cuda.*plugin|autograd|liger.kernel|numpy|nvidia.cuda.nvrtc.*)")
_SANITIZED_CHECK = "import cupy, opgen.cli; cupy.cuda.set_allocator(None); opgen.cli.main()"  # a pool hides overruns


def find_gpu() -> str | None:
    """The first device and the driver's CUDA version. The driver is asked, so that no package is needed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, version, device = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{name.value.decode()}, with a driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def lay_out(folder: Path) -> None:
    """Copies the checkout. Three of its top-level folders are parts of the package `opgen`, and go there too."""
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("opgen", "generated", "specs", "templates", "tests", "benchmarks", "examples", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("generated", "specs", "templates"):
        shutil.copytree(ROOT / name, folder / "opgen" / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):  # a test builds a wheel
        shutil.copy(ROOT / name, folder)


def _missing(modules: Sequence[str]) -> str:
    return ", ".join(module for module in modules if not importlib.util.find_spec(module))


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def test_steps() -> list[Step]:
    """Without a GPU, tests/conftest.py installs the stand-in."""
    workers = min(_cores() // 4, 4)
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "skip_missing", "--continue-on-collection-errors"]
    if workers > 1 and not _missing(["xdist"]):
        pytest += ["--numprocesses", str(workers)]
    return [
        Step(f"tests: {name}", [*pytest, *arguments], r"^\d+ (passed|skipped)", _missing(["pytest", *needs]))
        for name, needs, arguments in TESTS
    ]


def sanitizer_steps(python: Sequence[str]) -> list[Step]:
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    # The libraries probe the driver with calls that may fail, so those errors are not reported.
    options = ["--error-exitcode", "1", "--report-api-errors", "no"]
    check = [*python, "-c", _SANITIZED_CHECK, "check", "--backend", "cuda", "--no-differences"]
    return [
        Step(
            f"compute-sanitizer: {tool}",
            [str(program), "--tool", tool, *options, *check, *ops],
            r"\b(\d+) of \1 passed",  # a sanitizer that never starts the program finds no error either
            missing="" if program else "compute-sanitizer",
            refusal=r"Device not supported",
        )
        for tool, ops in SANITIZED
    ]


def timing_steps(python: Sequence[str], options: Sequence[str]) -> list[Step]:
    cases = (Step(f"timings: {c}", [*python, "benchmarks/time_case.py", c, *options], r"^TIME ") for c in TIMED)
    command, missing = [*python, "benchmarks/time_layers.py", *options], _missing(["torch"])
    layers = (
        Step(f"timings: {', '.join(names)}", [*command, *names], r"^TIME ", missing, "PyTorch has no CUDA device")
        for names in LAYERS
    )
    return [*cases, *layers]


def check(out: Path, rehearsal: bool) -> list[Outcome]:
    start = time.monotonic()
    python = [sys.executable, "tests/standin"] if rehearsal else [sys.executable]
    with tempfile.TemporaryDirectory(prefix="opgen-gpu-check-", ignore_cleanup_errors=True) as scratch:
        lay_out(folder := Path(scratch))
        paths = [scratch, str(folder / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"OPGEN_CACHE_DIR": str(folder / "cache"), **os.environ, "PYTHONPATH": os.pathsep.join(paths)}

        def perform(step: Step, deadline: float) -> Outcome:
            outcome = run(step, deadline, folder, environment, out)
            print(f"[{time.monotonic() - start:3.0f} s] {step.name}: {outcome.status}", file=sys.stderr, flush=True)
            return outcome

        with ThreadPoolExecutor(max(_cores() // 2, 2)) as pool:
            checks = [*test_steps(), *sanitizer_steps(python)]
            try:
                outcomes = list(pool.map(perform, checks, [start + CHECKS_END] * len(checks)))
            finally:
                stop_all()  # after an interrupt
        for step in timing_steps(python, ["--rehearse"] if rehearsal else []):
            outcomes.append(perform(step, min(time.monotonic() + CASE_LIMIT, start + TIMINGS_END)))
    return outcomes


def _packages() -> str:
    found = {f"{d.name} {d.version}" for d in metadata.distributions() if _LISTED.fullmatch(d.name or "")}
    return ", ".join([f"Python {sys.version.split()[0]}", *sorted(found)])


def _times(outcomes: Sequence[Outcome]) -> list[str]:
    rows: dict[str, dict[str, float]] = {}
    for outcome in outcomes:
        for line in re.findall(r"^TIME (.*)\n", outcome.output, re.MULTILINE):
            case, contender, seconds = json.loads(line)
            rows.setdefault(case, {})[contender] = seconds
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    table = [["Case", *names], ["---"] * (1 + len(names))]
    for case, row in rows.items():
        shares = {n: f" ({row['copy'] / seconds:.0%})" if "copy" in row else "" for n, seconds in row.items()}
        if "estimate" in row:
            shares["estimate"] = f" ({row['estimate'] / row['opgen'] - 1:+.0%})"
        cells = (f"{1e6 * row[n]:,.1f}{shares[n]}" if n in row else "-" for n in names)
        table.append([case, *cells])
    widths = [max(map(len, column)) for column in zip(*table)]
    title = (
        "Microseconds from a cold L2 cache, and the speed as a share of a device copy that moves the ideal bytes.\n"
        "The estimate is the time model's for an H100, with its difference from opgen's time. The goal is within 25%."
    )
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table]
    return ["", title, "", *lines] if rows else []


def report(device: str, outcomes: Sequence[Outcome], seconds: float) -> str:
    lines = [f"# opgen on {device}", "", _packages(), ""]
    for outcome in outcomes:
        lines += [f"- {outcome.name}: {outcome.status}", *(f"    - {note}" for note in outcome.notes)]
    failed, skipped = (sum(o.status.startswith(word) for o in outcomes) for word in ("FAILED", "skipped"))
    total = f"Steps: {len(outcomes) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    return "\n".join([*lines, *_times(outcomes), "", f"{total}, in {seconds:.0f} s.", ""])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="the folder for the report and logs")
    parser.add_argument("--rehearse", action="store_true", help="on a machine with no GPU, run on the stand-in driver")
    options = parser.parse_args(arguments)
    device = "the stand-in driver: a rehearsal, whose times mean nothing" if options.rehearse else find_gpu()
    if not device:
        sys.exit("There is no GPU here. `make test` and `make bench` need none.")
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"opgen needs Python 3.11 or later, and {sys.executable} is older. Choose another with PYTHON=.")
    if missing := _missing(REQUIRED):
        sys.exit(f"opgen needs {missing}, which {sys.executable} lacks. Install that, or choose another with PYTHON=.")
    options.out.mkdir(parents=True, exist_ok=True)
    start, outcomes = time.monotonic(), check(options.out, options.rehearse)
    text = report(device, outcomes, time.monotonic() - start)
    print(f"\n{text}The report and each step's log are in {options.out}.")
    (options.out / "report.md").write_text(text, "utf-8")
    sys.exit(any(outcome.status.startswith("FAILED") for outcome in outcomes))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the steps end too
    main()
