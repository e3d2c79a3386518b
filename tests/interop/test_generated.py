"""A generated package's op is as native as the spec's, and each framework runs the package's own kernels."""

import importlib
import subprocess
import sys

import autograd
import jax
import numpy as np
import torch

SPEC = """
from typing import Annotated
import opgen as og

@og.op(examples=[{"x": "float32"}])
def scaled_square(x: Annotated[og.Float, "..."]) -> Annotated[og.Float, "..."]:
    return 1.375 * (x * x)
"""


def test_an_edited_kernel_runs_under_every_framework(tmp_path, monkeypatch):
    (tmp_path / "spec.py").write_text(SPEC)
    command = [sys.executable, "-m", "opgen", "generate", tmp_path / "spec.py", "-o", tmp_path / "framework_ops"]
    subprocess.run(command, check=True)
    (source,) = (tmp_path / "framework_ops").rglob("*.cu")
    source.write_text(source.read_text().replace("1.375f", "3.0f").replace("2.75f", "6.0f"))
    monkeypatch.syspath_prepend(tmp_path)
    op, x = importlib.import_module("framework_ops").scaled_square, np.float32([1, 2])

    torch.compiler.reset()
    for function in (op, torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)):
        tensor = torch.tensor(x, requires_grad=True)
        y = function(tensor)
        assert y.tolist() == [3, 12] and torch.autograd.grad(y.sum(), tensor)[0].tolist() == [6, 12]
    assert autograd.grad(lambda x: op(x).sum())(x).tolist() == [6, 12]
    assert jax.jit(op)(x).tolist() == [3, 12]
    assert jax.jit(jax.grad(lambda x: op(x).sum()))(x).tolist() == [6, 12]
