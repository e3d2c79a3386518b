"""The examples that train a model reach their accuracy."""

import runpy
from pathlib import Path

import cupy
import numpy as np
import pytest
import standin
from threadpoolctl import threadpool_limits
from torch_twin import assert_close, leaves

import opgen as og

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def one_blas_thread():
    """Between small products, BLAS's idle threads spin and take the cores from the simulator."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def digits():
    return runpy.run_path(str(EXAMPLES / "digits_mlp.py"))


def test_the_digits_mlp_passes_95_percent_and_trains_all_but_the_frozen_base(digits, capsys):
    model, accuracy = digits["main"]([])
    assert accuracy > 0.95
    assert "100%" in capsys.readouterr().out
    start = leaves(digits["new_model"](np))
    assert [path for path, leaf in leaves(model).items() if np.array_equal(leaf, start[path])] == ["[1].weight.base"]


def test_the_digits_mlp_takes_the_same_steps_on_cupy_arrays(digits, launches):
    on_device, _ = digits["main"](["--cupy", "--epochs", "1"])
    on_host, _ = digits["main"](["--epochs", "1"])
    assert launches
    for found, expected in zip(og.tree.trainables(on_device), og.tree.trainables(on_host), strict=True):
        assert isinstance(found, cupy.ndarray)
        assert_close(standin.to_host(found), expected, 1e-3)


def test_the_character_bilstm_learns_and_scores_a_word_the_same_in_any_batch():
    accuracy, alone, together = runpy.run_path(str(EXAMPLES / "character_bilstm.py"))["main"]()
    assert accuracy > 0.8
    assert alone.tobytes() == together.tobytes() and len(np.unique(alone)) > 200
