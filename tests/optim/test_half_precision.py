"""Half-precision parameters, against `torch.optim` on float64 twins."""

import numpy as np
import pytest
import torch
from libraries import BFLOAT16, assert_same, every_library, floats, host

import opgen as og

START, SLOPE = floats(1, -2, 96, 0), floats(1, -0.5, 2, 0.25)
METHODS = {
    "SGD": ("SGD", {"lr": 1e-4, "weight_decay": 0.5}),
    "momentum": ("SGD", {"lr": 5e-5, "momentum": 0.5, "nesterov": True}),
    "Adam": ("Adam", {"lr": 1e-4}),
    "AdamW": ("AdamW", {"lr": 1e-4, "weight_decay": 0.5}),
}


def assert_follows_float64(method, settings, dtype, convert, grad_dtype=None):
    params, twin = [convert(START.astype(dtype))], torch.tensor(START, dtype=torch.float64)
    ours, theirs = getattr(og.optim, method)(params, **settings), getattr(torch.optim, method)([twin], **settings)
    twin.grad = torch.tensor(SLOPE, dtype=torch.float64)
    for _ in range(60):
        params = ours.step(params, [convert(SLOPE.astype(grad_dtype or dtype))])
        theirs.step()
    master = ours.state_dict()["state"]["params[0]"]["master"]
    np.testing.assert_allclose(master, twin, rtol=5e-6)
    assert_same(params[0], master.astype(dtype))
    assert host(params[0])[0] < 1


@pytest.mark.parametrize(("method", "settings"), METHODS.values(), ids=METHODS)
def test_steps_far_below_the_last_place_add_up(method, settings):
    assert_follows_float64(method, settings, BFLOAT16, np.array)


@every_library
def test_they_add_up_in_every_library(convert):
    assert_follows_float64(*METHODS["Adam"], np.float16, convert)


@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_they_add_up_from_float64_gradients(backend):
    with og.config(backend=backend):
        assert_follows_float64(*METHODS["SGD"], BFLOAT16, np.array, np.float64)


@every_library
def test_an_overwritten_element_goes_on_from_its_new_value(convert):
    params, grads = [convert(floats(1, 1, 1, dtype=BFLOAT16))], [convert(floats(1, 1, 1))]
    opt = og.optim.SGD(params, lr=2**-10)
    opt.step(params, grads)
    opt.step([convert(floats(1, 8, -np.inf, dtype=BFLOAT16))], grads)
    assert opt.state_dict()["state"]["params[0]"]["master"].tolist() == [1 - 2**-9, 8 - 2**-10, -np.inf]
