"""A step like the last one reuses its table of addresses, and still notices whatever has changed since."""

import copy
import pickle

import cupy
import numpy as np
import pytest
import torch
from libraries import assert_same, host, mutable_libraries

import opgen as og
from opgen.optim import base

SHAPES = {"weight": (3, 5), "bias": (5,), "none": (0, 2), "gain": ()}


def tree(convert, seed):
    numbers = np.random.default_rng(seed)
    return {"layers": [{name: convert(numbers.standard_normal(shape, np.float32)) for name, shape in SHAPES.items()}]}


@pytest.fixture
def general(monkeypatch):
    """The trees that have been taken apart, as only the general way does."""
    seen, take_apart = [], base.take_apart
    monkeypatch.setattr(base, "take_apart", lambda tree, *a, **k: (seen.append(1), take_apart(tree, *a, **k))[1])
    return seen


def train(convert, change=None, *, repeating, method=og.optim.Adam):
    """Five steps, each with new gradients. `change` comes before the fourth, and may return another optimizer."""
    params = tree(convert, 0)
    optimizer, kept = method(params, lr=0.1), []
    for step in range(5):
        kept.append(grads := tree(convert, step + 1))
        if step == 3 and change:
            kept.append(dict(params["layers"][0]))
            optimizer = change(optimizer, params["layers"][0], grads["layers"][0]) or optimizer
        if not repeating:
            optimizer._repeat = None
        params = optimizer.step(params, grads)
    return [host(x) for x in params["layers"][0].values()], optimizer.state_dict()["state"]


def assert_as_the_general_way(*args, **kwargs):
    (found, state), (wanted, wanted_state) = (train(*args, repeating=each, **kwargs) for each in (True, False))
    for array, twin in zip(found, wanted, strict=True):
        assert_same(array, twin)
    np.testing.assert_equal(state, wanted_state)


@mutable_libraries
def test_new_gradients_need_no_new_table(convert, general):
    train(convert, repeating=True)
    assert len(general) == 2  # to make the optimizer, and for its first step
    assert_as_the_general_way(convert)


def swap_storage(optimizer, params, grads):
    params["weight"].data = params["weight"].data * 2


def swap_gradients(optimizer, params, grads):
    grads["weight"] = grads.pop("weight")


CHANGES = {
    "storage": swap_storage,
    "parameter": lambda o, p, g: p.update(bias=p["bias"] + 1),
    "transposed parameter": lambda o, p, g: p.update(weight=p["weight"].as_strided((3, 5), (1, 3))),
    "transposed gradient": lambda o, p, g: g.update(weight=g["weight"].T.contiguous().T),
    "gradient's dtype": lambda o, p, g: g.update(bias=g["bias"].half()),
    "no gradient": lambda o, p, g: g.update(bias=None),
    "gradient is the parameter": lambda o, p, g: g.update(bias=p["bias"]),
    "order of keys": swap_gradients,
    "rate": lambda o, p, g: setattr(o, "lr", 0.5),
    "loaded state": lambda o, p, g: o.load_state_dict(o.state_dict()),
    "deep copy": lambda o, p, g: copy.deepcopy(o),
    "pickle": lambda o, p, g: pickle.loads(pickle.dumps(o)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_seen(change):
    assert_as_the_general_way(torch.tensor, change)


def test_a_setting_may_need_another_kernel():
    assert_as_the_general_way(np.array, lambda o, p, g: setattr(o, "momentum", 0.9), method=og.optim.SGD)


def test_a_parameter_may_become_read_only():
    frozen = []

    def freeze(optimizer, params, grads):
        params["bias"].flags.writeable = False
        frozen.append((params["bias"], params["bias"].copy()))

    assert_as_the_general_way(np.array, freeze)
    assert_same(*frozen[0])


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda o, p, g: g.update(weight=g["weight"].reshape(5, 3)), "has shape"),
        (lambda o, p, g: g.update(weight=g["weight"].to_sparse()), "sparse"),
        (lambda o, p, g: g.update(offset=g.pop("gain")), "must match"),
        (lambda o, p, g: p["bias"].untyped_storage().resize_(0) and None, "no memory"),
        (lambda o, p, g: setattr(o, "lr", -1.0), "not negative"),
    ],
)
def test_a_mistake_is_still_refused(change, message):
    with pytest.raises(og.ArgumentError, match=message):
        train(torch.tensor, change, repeating=True)


def test_each_step_goes_to_the_current_stream(launches, general):
    params, stream = tree(cupy.asarray, 0), cupy.cuda.Stream()
    optimizer = og.optim.Adam(params)
    optimizer.step(params, tree(cupy.asarray, 1))
    with stream:
        optimizer.step(params, tree(cupy.asarray, 2))
    stream.synchronize()
    assert len(general) == 2 and [launch.stream for launch in launches] == [0, stream.ptr]


def test_a_repeated_step_counts_as_a_write():
    params = [torch.ones(3, requires_grad=True)]
    optimizer = og.optim.Adam(params)
    optimizer.step(params, [torch.ones(3)])
    loss = params[0].square().sum()
    optimizer.step(params, [torch.ones(3)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
