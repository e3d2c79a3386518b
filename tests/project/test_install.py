"""The installed product: a wheel built from a folder or a git URL, in a new environment outside the checkout.

The environments get their dependencies by links to this one's, as the wheel's metadata lists them, so no test needs
a network and a dependency that is not declared is missing.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import opgen as og
from opgen.runtime import store

ROOT = Path(__file__).parents[2]
FOLDERS = {"opgen": "opgen", "generated": "opgen/generated", "specs": "opgen/specs", "templates": "opgen/templates"}
JOB = """
import numpy as np
from opgen.generated import router_weights
from moved import scaled
x = np.ones((3, 8), np.float32)
print(scaled(x)[0, 0], scaled.vjp(x)[1](x)["x"][0, 0], round(float(router_weights(x, np.int32([[1]] * 3))[0, 0]), 4))
"""


def run(*words, status=0):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def build_wheel(scratch, from_git):
    """From a copy, since a build leaves files in its source."""
    source = scratch / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    if from_git:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "test", "--no-gpg-sign", "--no-verify")):
            run(*git, *command)
    files = {
        f"{to}/{p.relative_to(source / name)}" for name, to in FOLDERS.items() for p in (source / name).rglob("*.*")
    }
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "wheel", *offline, f"git+{source.as_uri()}" if from_git else source)
    (wheel,) = scratch.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files
    return wheel


def link_requirements(distribution, extras, packages):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        needed = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(needed.version)
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(needed.locate_file(top))
        link_requirements(needed, requirement.extras, packages)


@pytest.mark.parametrize(("from_git", "extras"), [(False, ()), (True, ("nvrtc",))], ids=["wheel", "git-with-cupy"])
def test_the_main_job_runs_from_an_installed_package(scratch, write, monkeypatch, from_git, extras):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    wheel = build_wheel(scratch, from_git)
    venv.create("env", symlinks=True)
    python, opgen = scratch / "env/bin/python", scratch / "env/bin/opgen"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": scratch / "env"}))
    link_requirements(next(metadata.distributions(name="opgen", path=[str(packages)])), extras, packages)

    write()
    run(opgen, "generate", "spec.py", "-o", "out", "center=true")
    os.rename("out", "moved")
    assert run(python, "-c", JOB).stdout == "15.375 -15.375 0.125\n"
    if extras:
        assert "EXIT" in run(opgen, "show", "spec.py", "--sass").stdout
    else:
        assert "needs CuPy" in run(opgen, "show", "spec.py", "--sass", status=2).stderr
        assert "1 of 1 passed" in run(opgen, "check", "spec.py").stdout


def requirements_of(extra):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    return {requirement.name: requirement for requirement in map(Requirement, lines)}


def test_development_installs_what_the_nvrtc_extra_does():
    assert requirements_of("nvrtc").keys() < requirements_of("dev").keys()


# What these releases of PyTorch pin. `make compat` makes the same check with pip.
PINS = {
    "2.10.0": {
        "nvidia-cuda-nvrtc-cu12": "12.8.93",
        "nvidia-cuda-runtime-cu12": "12.8.90",
        "nvidia-cublas-cu12": "12.8.4.1",
    },
    "2.11.0": {"nvidia-cuda-nvrtc": "13.0.88", "nvidia-cuda-runtime": "13.0.96", "nvidia-cublas": "13.1.0.3"},
    "2.16.0": {"nvidia-cuda-nvrtc": "13.2.86", "nvidia-cuda-runtime": "13.2.86", "nvidia-cublas": "13.4.3.11"},
}


@pytest.mark.parametrize(("extra", "torch"), [("cuda12", "2.10.0"), ("cuda13", "2.11.0"), ("cuda13", "2.16.0")])
def test_an_extra_brings_nvrtc_the_runtime_and_cublas_and_keeps_pytorchs(extra, torch):
    wanted = requirements_of(extra)
    assert all(wanted[name].specifier.contains(version) for name, version in PINS[torch].items())


@pytest.mark.parametrize("extra", ["cuda12", "cuda13", "nvrtc"])
def test_no_extra_takes_the_toolkits_pins(extra):
    wanted = requirements_of(extra)
    assert "cuda-toolkit" not in wanted and not any(requirement.extras for requirement in wanted.values())


@pytest.mark.parametrize(
    ("base", "folder"), [(None, "/home/a/.cache"), ("", "/home/a/.cache"), ("relative", "/home/a/.cache"), ("/b", "/b")]
)
def test_the_default_cache_folder(base, folder, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    if base is not None:
        monkeypatch.setenv("XDG_CACHE_HOME", base)
    with og.config(cache_dir=None):
        assert store.usage().folder == Path(folder, "opgen")


def test_importing_opgen_takes_under_twice_as_long_as_numpy(python, scratch):
    script = """
import sys, time
start = time.thread_time()
import numpy
middle = time.thread_time()
import opgen
print((time.thread_time() - start) / (middle - start))
assert not {"sympy", "networkx", "jinja2", "typer", "rich", "cupy", "torch", "jax"} & set(sys.modules)
"""
    cached = {"PYTHONPYCACHEPREFIX": scratch, "PYTHONDONTWRITEBYTECODE": ""}
    python("-c", script, **cached)
    assert min(float(python("-c", script, **cached).stdout) for _ in range(5)) < 2


def test_the_demo_prints_the_formula_the_error_the_registers_and_the_file(python, scratch):
    text = python(ROOT / "examples/demo.py", "router").stdout
    errors = [float(line.split(" by ")[1].split()[0]) for line in text.splitlines() if "float64 reference" in line]
    assert 0 < errors[0] < 1e-5 and 0 < errors[1] < 2**-8
    assert "dlogits = " in text and "registers, 0 bytes spilled" in text
    assert Path(text.split()[-1]).read_text().count("__global__") == 2


def test_make_demo_goes_on_where_cupy_cannot_be_installed(scratch):
    """The venv's Python has no CuPy, and its pip refuses every extra."""
    python = scratch / "venv/bin/python"
    python.parent.mkdir(parents=True)
    (scratch / "cupy.py").write_text("raise ImportError")
    python.write_text(f"""#!/bin/sh
        case "$*" in *pip*]*) exit 1;; *pip*) exit 0;; esac
        cd "{scratch}" && PYTHONPATH=. exec "{sys.executable}" "{ROOT}/$1"
    """)
    python.chmod(0o755)
    text = run("make", "-C", ROOT, "demo", f"VENV={scratch}/venv").stdout
    assert "\nGoing on without CuPy" in text and "in the simulator" in text and text.count("float64 reference") == 2
