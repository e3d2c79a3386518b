"""The main job, as a user runs it: install a wheel, generate kernels, and train with them on a device."""

import os
import sys

import pytest
import standin
import torch
from project.test_install import ROOT, build_wheel, run

LOSS = """
from typing import Annotated

import opgen as og


@og.op(examples=[{"y": "float32"}])
def squared_error(y: Annotated[og.Float, "..."], target: Annotated[og.Float, "..."]) -> Annotated[og.Float, ""]:
    return og.mean((y - target) ** 2, ...)
"""

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")


@pytest.mark.parametrize(
    ("library", "ways"), [("cupy", "eager graph"), pytest.param("torch", "eager compiled graph", marks=needs_cuda)]
)
def test_training_from_a_wheel(library, ways, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        site,
        build_wheel(tmp_path, False),
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(tmp_path), str(ROOT / "tests")]))
    (tmp_path / "loss.py").write_text(LOSS)
    for words in (
        ["-o", "routers", "router_weights", "logits=f32[10,8]", "ids=i32[10,2]"],
        ["-o", "layers", "dense", "x=f32[10,12]", "weight=f32[16,12]", "activation=silu"],
        ["-o", "losses", "loss.py"],
    ):
        run(sys.executable, "-m", "opgen", "generate", *words)
    printed = run(*standin.python(), ROOT / "tests/runtime/cuda/main_job.py", library).stdout
    assert printed == f"{ways} {site / 'opgen/__init__.py'}\n"
