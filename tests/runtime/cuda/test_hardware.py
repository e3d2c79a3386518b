"""Kernels that use what the simulator only imitates, on a real GPU where there is one and otherwise on the stand-in."""

import cupy
import numpy as np
import pytest
import torch
from graphs import running_sum
from torch_twin import assert_matches

from opgen.specs.activations import glu
from opgen.specs.norms import layer_norm
from opgen.specs.router import route


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def on_the_device(op, twin, *arrays):
    assert_matches(op, twin, *arrays, tolerance=1e-4, place=cupy.asarray)


@pytest.mark.parametrize(("rows", "width", "helper"), [(261, 4096, "<Sum, 0x7f, 128>"), (131, 16384, "dynamic_shared")])
def test_barriers_for_groups_and_sums_in_dynamic_shared_memory(rows, width, helper):
    x, weight, bias = normal((rows, width), width, width)
    assert helper in layer_norm.specialize(x=x, weight=weight, bias=bias).source

    def twin(x, weight, bias):
        return torch.nn.functional.layer_norm(x, (width,), weight, bias)

    on_the_device(layer_norm, twin, x, weight, bias)


@pytest.mark.parametrize("width", [512, 300, 301, 1001])
def test_whole_cut_and_misaligned_vectors(width):
    on_the_device(glu, lambda gate, up: torch.nn.functional.silu(gate) * up, *normal((5, width), (5, width)))
    both = normal((5, 2 * width))[0]
    halves = glu(*cupy.split(cupy.asarray(both), 2, -1))
    np.testing.assert_array_equal(halves.get(), glu(*map(cupy.asarray, map(np.copy, np.split(both, 2, -1)))).get())
    on_the_device(running_sum, lambda x: x.cumsum(-1), *normal((5, width)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_sorted_keys(dtype):
    logits = normal((37, 128))[0].astype(dtype)
    _, ids = route(cupy.asarray(logits), k=8)
    np.testing.assert_array_equal(ids.get(), np.argsort(-logits, kind="stable")[:, :8])
