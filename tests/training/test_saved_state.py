"""An optimizer's `state_dict`."""

import copy
import json
import pickle

import cupy
import numpy as np
import pytest
from training.libraries import BFLOAT16, assert_same, every_library, floats, host

import opgen as og

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    "Adam": {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1},
    "AdamW": {"lr": 0.1},
}


def tree(seed, convert=np.array):
    numbers = np.random.default_rng(seed)
    shapes = {"matrix": (3, 5), "number": (), "empty": (0, 2), "late": (2,)}
    return {name: convert(numbers.standard_normal(shape).astype(np.float32)) for name, shape in shapes.items()}


def run(opt, params, steps, convert=np.array):
    for step in steps:
        params = opt.step(params, tree(step, convert) | ({"late": None} if step < 4 else {}))
    return params


def assert_resumes(method, before, after, carry):
    params = tree(99, before)
    first = getattr(og.optim, method)(params, **OPTIMIZERS[method])
    params = run(first, params, range(3), before)
    state, resumed = first.state_dict(), og.tree.map(lambda x: after(host(x)), params)
    params = run(first, params, range(3, 6), before)  # which must not change `state`

    second = getattr(og.optim, method)(resumed)
    second.load_state_dict(state := carry(state))
    unchanged = pickle.dumps(state)
    resumed = run(second, resumed, range(3, 6), after)
    assert_same(og.tree.flatten(resumed)[0], og.tree.flatten(params)[0])
    assert pickle.dumps(state) == unchanged


@every_library
@pytest.mark.parametrize("method", OPTIMIZERS)
def test_a_resumed_run_continues_bit_for_bit(method, convert):
    assert_resumes(method, convert, convert, lambda state: state)


def test_the_state_is_plain_data_that_another_library_can_take():
    assert_resumes("Adam", cupy.asarray, np.array, lambda s: json.loads(json.dumps(s, default=np.ndarray.tolist)))


def test_half_precision_resumes_with_float32_moments():
    params, grads = [floats(1, 2, dtype=BFLOAT16)], [floats(0.3, -0.7, dtype=BFLOAT16)]
    first, second = og.optim.Adam(params), og.optim.Adam(params)
    first.step(params, grads)
    second.load_state_dict(first.state_dict())
    for name in ("mean", "mean_square"):
        assert_same(*(opt.state_dict()["state"]["params[0]"][name] for opt in (first, second)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_an_optimizer_is_copied_with_its_parameters(clone):
    params = tree(99)
    opt = og.optim.Adam(params)
    run(opt, params, range(2))
    twin = clone((opt, params))
    assert_same(*(og.tree.flatten(run(*pair, range(2, 5)))[0] for pair in (twin, (opt, params))))


# As release 0.1 writes them, after one step with the gradient [2, -4]. Every later release must open them.
ADAM_1 = {
    "version": 1,
    "optimizer": "Adam",
    "settings": {"lr": 0.25, "betas": (0.5, 0.75), "eps": 0.0, "weight_decay": 0.0},
    "state": {
        "params['idle']": {"step": 0},
        "params['w'][0]": {"step": 1, "mean": floats(1, -2), "mean_square": floats(1, 4)},
    },
}
SGD_1 = {
    "version": 1,
    "optimizer": "SGD",
    "settings": {"lr": 0.25, "momentum": 0.5, "weight_decay": 0.0, "nesterov": False},
    "state": {"params['idle']": {"step": 0}, "params['w'][0]": {"step": 1, "velocity": floats(2, -4)}},
}


def small():
    return {"w": [floats(0, 0)], "idle": floats(0)}


@pytest.mark.parametrize(
    "saved, moved",
    [(ADAM_1, (-0.25, 0.25)), (ADAM_1 | {"optimizer": "AdamW"}, (-0.25, 0.25)), (SGD_1, (-0.75, 1.5))],
    ids=["Adam", "AdamW", "SGD"],
)
def test_version_1_is_written_and_opens(saved, moved):
    method, grads = getattr(og.optim, saved["optimizer"]), {"w": [floats(2, -4)], "idle": None}
    writer, reader = method(small(), **saved["settings"]), method(small())
    writer.step(small(), grads)
    np.testing.assert_equal(writer.state_dict(), saved)
    reader.load_state_dict(saved)
    np.testing.assert_allclose(reader.step(small(), grads)["w"][0], moved, rtol=1e-6)


def with_entry(**entry):
    return ADAM_1 | {"state": ADAM_1["state"] | {"params['w'][0]": entry}}


@pytest.mark.parametrize(
    "state, message",
    [
        ({"version": 2}, "version 2.*Upgrade opgen"),
        ({"state": {}, "param_groups": []}, "state_dict gave"),
        (SGD_1, "state of SGD, and the optimizer is Adam"),
        (ADAM_1 | {"settings": {"lr": 0.1}}, "settings lack betas"),
        (ADAM_1 | {"settings": ADAM_1["settings"] | {"lr": -1}}, "lr must be"),
        (ADAM_1 | {"state": None}, "must be a dict"),
        (ADAM_1 | {"state": {"params['idle']": {"step": 0}}}, r"lack params\['w'\]\[0\]"),
        (ADAM_1 | {"state": ADAM_1["state"] | {"params['more']": {"step": 0}}}, r"have params\['more'\]"),
        (with_entry(step=1, mean=floats(1, 2)), r"params\['w'\]\[0\].* lack mean_square"),
        (with_entry(step=1), r"params\['w'\]\[0\].* lack mean"),
        (with_entry(step=-1), r"params\['w'\]\[0\]: step"),
        (with_entry(step=1, mean=floats(1), mean_square=floats(1)), r"params\['w'\]\[0\]: mean has shape \(1,\)"),
        (with_entry(step=1, mean="zeros", mean_square=None), r"params\['w'\]\[0\]: mean is not an array"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(state, message):
    opt = og.optim.Adam(small())
    opt.step(small(), small())
    before = opt.state_dict()
    with pytest.raises(og.ArgumentError, match=message):
        opt.load_state_dict(state)
    np.testing.assert_equal(opt.state_dict(), before)
