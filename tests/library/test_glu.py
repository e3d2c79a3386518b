"""`glu` and the activations."""

from typing import Annotated

import numpy as np
import pytest
import torch.nn.functional as F
from library.against_torch import assert_close, assert_matches, normal, rows_for, run, widths_and_dtypes

import opgen as og
from opgen.specs.activations import glu

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "identity": lambda x: x,
}


def oracle(gate, up, activation="silu"):
    return ACTIVATIONS[activation](gate) * up


def assert_matches_pytorch(gate, up, **flags):
    y, _ = assert_matches(glu, oracle, gate=gate, up=up, **flags, terms=0.25)  # each derivative crosses zero
    assert y.dtype == gate.dtype


@pytest.mark.parametrize("width, dtype", widths_and_dtypes(3))
def test_widths(width, dtype):
    shape = (rows_for(width), width)
    assert_matches_pytorch(normal(shape, dtype, scale=3), normal(shape, dtype, seed=1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_activations(activation, dtype):
    gate = normal((3, 5, 100), dtype, scale=3)
    gate[..., 0] = 0
    assert_matches_pytorch(gate, normal(gate.shape, dtype, seed=1), activation=activation)


def test_the_identity_gives_a_bilinear_unit():
    assert_matches_pytorch(normal(33), normal(33, seed=1), activation="identity")


@pytest.mark.parametrize("width", [33, 768])
@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_as_parts_of_one_array(width, interleaved):
    both = normal((2, 5, 2 * width), "bfloat16")
    assert_matches_pytorch(*((both[..., ::2], both[..., 1::2]) if interleaved else np.split(both, 2, -1)))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_empty(shape):
    assert_matches_pytorch(normal(shape), normal(shape))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("size", [100, 1e4, 1e15])
def test_saturated_gates(activation, size):
    gate = np.float32([size, -size])
    y, grads = run(glu, gate, np.ones_like(gate), activation=activation)
    assert_close(y[:, None], np.maximum(gate, 0)[:, None])
    assert_close(grads["gate"], gate > 0)


def test_tanh_gelu_where_an_exponential_would_overflow():
    y, grads = run(glu, np.float32([11, -13.25]), np.float32([1, 1]), activation="gelu_tanh")
    assert_close(y, [11, 0])
    assert_close(grads["gate"], [1, 0])


def test_derivatives_where_an_exponential_would_overflow():
    @og.op
    def curves(x: Annotated[og.Float, "..."], *, smooth_relu: og.Comptime[bool]) -> Annotated[og.Float, "..."]:
        return og.softplus(x) if smooth_relu else og.sigmoid(x)

    y, grads = run(curves, np.float32([90]), smooth_relu=True)
    assert_close(y, [90])
    assert_close(grads["x"], [1])
    assert_close(run(curves, np.float32([-100]), smooth_relu=False)[1]["x"], [3.7e-44])


def test_an_unknown_activation_lists_the_known_ones():
    with pytest.raises(og.ArgumentError, match=r"activation.*gelu_tanh"):
        glu(normal(4), normal(4), activation="swish")
