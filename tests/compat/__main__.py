"""Runs the framework tests with the oldest and the newest releases: `python tests/compat FOLDER [NAME...]`.

Each environment is a venv in FOLDER, and is used again by the next run. It gets the frameworks first and opgen after
them, as a user's does. PyTorch is PyPI's build for CUDA, which runs on a GPU if there is one, and else on the stand-in.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TESTS = ["tests/runtime/cuda", "tests/interop", "tests/nn", "tests/optim", "tests/transformers", "tests/tree"]

# By name, which is also that of a requirements file here: what is installed after that file.
ENVIRONMENTS = {
    "oldest": [".[cuda13]"],
    "newest": [".[cuda13]"],
    "cuda12": [".[cuda12]", "torch==2.10.0", "cupy-cuda12x>=14.3,<15", "--upgrade"],  # ahead of CuPy for CUDA 13
}
_SHOWN = re.compile(r"torch|jax|cupy.*|autograd|numpy|nvidia-cuda-nvrtc.*")


def run(log: Path, *words: object) -> tuple[bool, str]:
    """Whether a command succeeded, and its output, which is also added to the log as it comes."""
    with log.open("a+", encoding="utf-8", errors="replace") as file:
        print("$", *words, file=file, flush=True)
        start = file.tell()
        status = subprocess.run(list(map(str, words)), cwd=ROOT, stdout=file, stderr=file).returncode
        file.seek(start)
        return status == 0, file.read()


def installed(python: Path) -> dict[str, str]:
    listing = subprocess.run([python, "-m", "pip", "list", "--format=json"], capture_output=True, check=True).stdout
    return {package["name"].lower().replace("_", "-"): package["version"] for package in json.loads(listing)}


def check(name: str, folder: Path) -> tuple[bool, list[str]]:
    """Whether all is well in an environment, and its lines of the summary."""
    python, log = folder / name / "bin/python", folder / f"{name}.log"
    print(f"{name}: installing and testing, with the output in {log}", flush=True)
    log.unlink(missing_ok=True)
    if not python.exists():
        venv.create(folder / name, symlinks=True, with_pip=True)
    pip = [python, "-m", "pip", "install", "--no-compile"]
    ok, output = run(log, *pip, "--upgrade", "--requirement", HERE / f"requirements-{name}.txt")
    if ok:
        before = installed(python)
        ok, output = run(log, *pip, "--editable", *ENVIRONMENTS[name])
    if not ok:
        return False, ["the install failed", *re.findall(r"^ERROR: (.{0,200})", output, re.MULTILINE)[-2:]]
    after = installed(python)
    lines = [", ".join(f"{package} {version}" for package, version in after.items() if _SHOWN.fullmatch(package))]
    if changed := [package for package in before if package.startswith("nvidia") and after[package] != before[package]]:
        lines.append(f"installing opgen replaced {', '.join(changed)}")
    pytest = ["pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", "--continue-on-collection-errors", *TESTS]
    passed, output = run(log, python, "-m", *pytest)
    lines += re.findall(r"^(?:FAILED|ERROR) .*", output, re.MULTILINE)[:20] + output.strip().splitlines()[-1:]
    return passed and not changed, lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ENVIRONMENTS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.names) - ENVIRONMENTS.keys():
        parser.error(f"there is no environment {min(unknown)}. Choose from {', '.join(ENVIRONMENTS)}.")
    if sys.version_info < (3, 12):
        parser.error("the newest JAX needs Python 3.12 or later. Run `make compat PYTHON=python3.12`.")
    for variable in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # pip compiles nothing, so the first imports do
        os.environ.pop(variable, None)
    options.folder.mkdir(parents=True, exist_ok=True)
    results = {name: check(name, options.folder.resolve()) for name in options.names or ENVIRONMENTS}
    for name, (ok, lines) in results.items():
        print(f"\n{name}: {'ok' if ok else 'FAILED'}", *lines, sep="\n    ")
    sys.exit(not all(ok for ok, _ in results.values()))


if __name__ == "__main__":
    main()
