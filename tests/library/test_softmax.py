"""`softmax`, `log_softmax` and `logsumexp`."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_close, assert_matches, normal, rows_for, run, widths_and_dtypes

import opgen as og
from opgen.specs.softmax import log_softmax, logsumexp, softmax

OPS = (softmax, log_softmax, logsumexp)
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)


def assert_matches_its_namesake(op, **arguments):
    def oracle(x, axis=-1):
        return getattr(torch, op.__name__)(x, axis)

    width = arguments["x"].shape[arguments.get("axis", -1)]
    y, _ = assert_matches(op, oracle, **arguments, terms=1 / width)  # a mean probability times a cotangent
    assert y.dtype == arguments["x"].dtype


@pytest.mark.parametrize(
    "op, width, dtype",
    [(op, *case) for start, op in enumerate(OPS) for case in widths_and_dtypes(start)],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_widths(op, width, dtype):
    assert_matches_its_namesake(op, x=normal((rows_for(width), width), dtype, scale=2))


@pytest.mark.parametrize(
    "op, shape, axis",
    [
        (softmax, (33,), 0),
        (softmax, (33, 70), 0),
        (softmax, (3, 21, 5, 8), 1),
        (softmax, (0, 33), -1),
        (log_softmax, (2, 3, 21, 9), -2),
        (logsumexp, (33,), -1),
        (logsumexp, (3, 21, 5, 8), -3),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_any_axis(op, shape, axis):
    assert_matches_its_namesake(op, x=normal(shape), axis=axis)


@pytest.mark.parametrize("axis", [2, -3])
def test_an_axis_out_of_range_is_refused(axis):
    with pytest.raises(og.ArgumentError, match=f"axis={axis} is out of range"):
        softmax(normal((2, 3)), axis=axis)


@each_op
@pytest.mark.parametrize("width", [33, 40000])
def test_masked_elements(op, width):
    x = normal((3, width))
    x[0, : width - 2] = x[1, 2:] = x[2, ::2] = -np.inf
    want = getattr(torch, op.__name__)(tensor := torch.tensor(x).double().requires_grad_(), -1)
    cotangent = np.where(torch.isfinite(want), normal(want.shape, seed=1), 0)
    y, grads = run(op, x, cotangent=cotangent)
    assert_close(y, want)
    assert_close(grads["x"], torch.autograd.grad(want, tensor, torch.tensor(cotangent))[0], terms=1 / width)
    assert not grads["x"][np.isinf(x)].any()


@pytest.mark.parametrize("value", [-1e30, -5.0, 3e38])
def test_a_constant_row_shorter_than_its_block_is_uniform(value):
    y, _ = run(softmax, np.full((2, 33), value, np.float32))
    assert_close(y, np.full((2, 33), 1 / 33))


@each_op
def test_nan_spoils_its_row_alone(op):
    x = normal((3, 33))
    x[1, 32] = np.nan
    y, grads = run(op, x)
    for result in (y, grads["x"]):
        assert np.isnan(result[1]).all()
        assert np.isfinite(result[::2]).all()


def test_logsumexp_of_a_fully_masked_row():
    y, grads = run(logsumexp, np.float32([[-np.inf, -np.inf], [-np.inf, 1]]))
    assert_close(y, [-np.inf, 1])
    assert_close(grads["x"], [[0, 0], [0, 1]])


def test_large_logits_keep_their_normaliser():
    x = np.float32([[1e8, 1e8]])
    assert_close(run(logsumexp, x)[1]["x"], [[0.5, 0.5]])
    assert_close(run(log_softmax, x)[0], np.log([[0.5, 0.5]]))
