"""The first things to run on a GPU: its tests, compute-sanitizer on a sample, and a short benchmark."""

import shutil
import subprocess
import sys
from pathlib import Path

from opgen.bench import timing

ROOT = Path(__file__).parent.parent
_SAMPLE = ["-m", "opgen", "check", "--backend", "cuda", "--no-differences", "route", "layer_norm", "cross_entropy"]
_CASES = ["^router_weights (8|128) bf", "^rms_norm 4096 bf", "^glu 4096 bf"]


def steps(sanitizer: str | None) -> dict[str, tuple[list[str], int]]:
    """Each command, and its limit in seconds. The limits add up to under 8 minutes."""
    tests = ["tests/device", "tests/interop/test_torch_cuda.py", "tests/library/test_row_layouts.py"]
    found = {"tests": ([sys.executable, "-m", "pytest", "--quiet", "--numprocesses", "4", *tests], 150)}
    for tool in ("memcheck", "racecheck") if sanitizer else ():
        found[tool] = ([str(sanitizer), "--tool", tool, "--error-exitcode", "1", sys.executable, *_SAMPLE], 60)
    return found | {"benchmark": ([sys.executable, "benchmarks/run.py", "--quick", *_CASES], 200)}


def main() -> None:
    if not timing.device_name():
        sys.exit("There is no GPU here. `make test` and `make bench` need none.")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    results = {}
    for name, (command, limit) in steps(sanitizer).items():
        try:
            results[name] = "FAILED" if subprocess.run(command, cwd=ROOT, timeout=limit).returncode else "ok"
        except subprocess.TimeoutExpired:
            results[name] = f"FAILED: over {limit} s"
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    if not sanitizer:
        print("compute-sanitizer: skipped, since it is not on PATH")
    sys.exit(set(results.values()) != {"ok"})


if __name__ == "__main__":
    main()
