"""`rms_norm`, `layer_norm` and `add_rms_norm`."""

from typing import Annotated

import numpy as np
import pytest
import torch
from library.against_torch import assert_close, assert_matches, normal, rows_for, run, to_torch, widths_and_dtypes

import opgen as og
from opgen.specs.norms import add_rms_norm, layer_norm, rms_norm


def rms_oracle(x, weight=None, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def layer_oracle(x, weight=None, bias=None, eps=1e-5):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_oracle(x, residual, weight, eps=1e-6):
    return rms_oracle(x + residual, weight, eps), x + residual


def draw(names, leading, width, dtype="float32"):
    shapes = {"x": (*leading, width), "residual": (*leading, width), "weight": width, "bias": width}
    return {name: normal(shapes[name], dtype, seed=seed) for seed, name in enumerate(names.split())}


# At width 1 the gradient of x is a difference of terms near 1 / sqrt(eps), so these tests keep eps large.


@pytest.mark.parametrize("width, dtype", widths_and_dtypes(0))
def test_rms_norm(width, dtype):
    assert_matches(rms_norm, rms_oracle, **draw("x weight", [rows_for(width)], width, dtype), eps=0.1, terms=1)


@pytest.mark.parametrize("width, dtype", widths_and_dtypes(1))
def test_layer_norm(width, dtype):
    assert_matches(layer_norm, layer_oracle, **draw("x weight bias", [rows_for(width)], width, dtype), eps=0.1, terms=1)


@pytest.mark.parametrize("width, dtype", widths_and_dtypes(2))
def test_add_rms_norm(width, dtype):
    arguments = draw("x residual weight", [rows_for(width)], width, dtype)
    assert_matches(add_rms_norm, add_oracle, **arguments, eps=0.1, terms=1)


@pytest.mark.parametrize("names", ["x", "x weight", "x bias"])
def test_layer_norms_optional_parameters_and_default_eps(names):
    arguments = draw(names, (2, 5), 3)
    arguments["x"] *= 0.003  # a variance near eps
    assert_matches(layer_norm, layer_oracle, **arguments, terms=1 / 0.003)


def test_rms_norm_without_a_weight_and_its_default_eps():
    assert_matches(rms_norm, rms_oracle, x=normal((2, 5, 8), scale=0.001))


@pytest.mark.parametrize("leading", [(), (0,), (4099,), (3, 0, 2), (7, 11)])
def test_parameter_gradients_sum_over_any_rows(leading):
    assert_matches(layer_norm, layer_oracle, **draw("x weight bias", leading, 31))


def test_mixed_dtypes():
    arguments = draw("x residual weight", [5], 768)
    arguments["x"] = arguments["x"].astype("bfloat16")
    (normed, hidden), _ = assert_matches(add_rms_norm, add_oracle, **arguments)
    assert (normed.dtype, hidden.dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_output_unused(used):
    arguments, cotangent = draw("x residual weight", [5], 768), normal((5, 768), seed=9)
    _, pullback = add_rms_norm.vjp(**arguments)
    grads = pullback(tuple(cotangent if number == used else None for number in range(2)))
    tensors = {name: to_torch(value) for name, value in arguments.items()}
    add_oracle(**tensors)[used].backward(to_torch(cotangent))
    assert_close(grads["x"], tensors["x"].grad)
    assert_close(grads["residual"], tensors["residual"].grad)
    if used == 0:
        assert_close(grads["weight"], tensors["weight"].grad)
    else:
        assert grads["weight"] is None or not grads["weight"].any()


def test_idle_lanes_stay_out_of_the_variance():
    assert_close(run(layer_norm, np.float32([1, 2, 3]))[0], [-1.224736, 0, 1.224736])


def test_a_large_mean_does_not_cancel_the_variance():
    y, _ = run(layer_norm, np.float32([10001, 10002, 10003]))
    assert_close(y, [-1.224736, 0, 1.224736], terms=10002 / 32)  # one rounding of the mean


def test_a_constant_row_normalises_to_zero():
    y, grads = run(layer_norm, np.float32([4, 4, 4]), cotangent=[1, 0, 0])
    assert_close(y, [0, 0, 0], terms=4 / np.sqrt(1e-5) / 32)  # one rounding of the mean
    assert_close(grads["x"], np.array([2, -1, -1]) / 3 / np.sqrt(1e-5))


@pytest.mark.parametrize("width", [64, 1024, 4096, 16384])
def test_a_constant_row_whose_multiples_round_is_still_zero(width):
    levels = 1000 * np.random.default_rng(0).standard_normal((16, 1), np.float32)
    assert not layer_norm(np.repeat(levels, width, 1)).any()


def test_half_precision_squares_do_not_overflow():
    assert run(rms_norm, np.float16([300, -300, 300, -300]))[0].tolist() == [1, -1, 1, -1]


def test_a_misaligned_slice():
    assert_close(run(rms_norm, np.arange(9, dtype=np.float32)[1:])[0], 0.1980295 * np.arange(1, 9))


def test_a_shared_cotangent_is_not_overwritten():
    @og.op
    def block(x: Annotated[og.Float, "... feature"]) -> Annotated[og.Float, "... feature"]:
        return x + rms_norm(x, eps=0.0)

    x, cotangent = np.float32([3, 4]), np.float32([1, 0])
    fused = block.vjp(x)[1](cotangent)["x"]
    apart = rms_norm.vjp(x, eps=0.0)[1](cotangent)["x"] + cotangent
    assert_close(fused, [1.181019, -0.135765])
    assert_close(apart, [1.181019, -0.135765])
    assert cotangent.tolist() == [1, 0]


def test_a_weight_of_size_one_does_not_broadcast():
    with pytest.raises(og.ArgumentError, match=r"'feature'.*weight"):
        rms_norm(normal((2, 8)), normal(1))


@pytest.mark.parametrize("width, dtype", [(16384, "float32"), (12288, "bfloat16"), (14335, "float16")])
@pytest.mark.parametrize(
    "op, oracle, names",
    [
        (rms_norm, rms_oracle, "x weight"),
        (layer_norm, layer_oracle, "x weight bias"),
        (add_rms_norm, add_oracle, "x residual weight"),
    ],
)
def test_the_widest_rows_are_read_once_for_all_gradients(op, oracle, names, width, dtype):
    arguments = draw(names, [3], width, dtype)
    assert "dx" in op.specialize(**arguments).plan.backward.launches()[0].writes
    assert len(op.specialize(**arguments).plan.backward.launches()) == 2
    assert_matches(op, oracle, **arguments, eps=0.1, terms=1)


def test_sums_in_shared_memory_add_up_over_a_blocks_rows():
    arguments = draw("x weight bias", [131], 16384)
    assert layer_norm.specialize(**arguments).plan.backward.launches()[0].shared > 48 * 1024
    assert_matches(layer_norm, layer_oracle, **arguments, terms=1)


@pytest.mark.parametrize("width", [768, 2048, 4096])
def test_a_blocks_rows_may_end_at_different_turns(width):
    rows = 128 * 8192 // width + 129  # more than all blocks take in one turn, and odd
    assert_matches(layer_norm, layer_oracle, **draw("x weight bias", [rows], width), terms=1)
