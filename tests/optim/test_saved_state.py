"""An optimizer's `state_dict`."""

import copy
import io
import json
import pickle
from pathlib import Path

import cupy
import numpy as np
import pytest
import torch
from libraries import BFLOAT16, assert_same, every_library, floats, host

import opgen as og

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    "Adam": {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1},
    "AdamW": {"lr": 0.1},
}


def tree(seed, convert=np.array):
    numbers = np.random.default_rng(seed)
    shapes = {"matrix": (3, 5), "number": (), "empty": (0, 2), "late": (2,)}
    arrays = {name: numbers.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    return {name: convert(array) for name, array in (arrays | {"half": arrays["matrix"].astype(BFLOAT16)}).items()}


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


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_a_resumed_run_continues_bit_for_bit(method):
    assert_resumes(method, np.array, np.array, lambda state: state)


def test_the_state_is_plain_data_that_another_library_can_take():
    assert_resumes("Adam", cupy.asarray, np.array, lambda s: json.loads(json.dumps(s, default=np.ndarray.tolist)))


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_library
def test_torch_load_opens_a_state_with_weights_only(convert):
    assert_resumes("Adam", convert, convert, through_torch)


def test_the_entries_are_numpy_arrays_also_after_a_pickle():
    opt = og.optim.Adam([torch.ones(2)], betas=(0.5, 0.5))
    opt.step([torch.ones(2)], [torch.ones(2)])
    mean = opt.state_dict()["state"]["params[0]"]["mean"]
    assert isinstance(mean, np.ndarray) and type(mean.sum()) is np.float32 and mean.sum() == 1
    assert type(pickle.loads(pickle.dumps(mean))) is np.ndarray and b"opgen" not in pickle.dumps(mean)
    assert torch.equal(through_torch(copy.deepcopy(2 * mean)[::-1]), torch.ones(2))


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


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_what_the_first_release_saved_goes_on_as_it_did_there(method):
    """format_1.pickle is from commit 6a69ebf: by method, an optimizer after three steps, its state_dict, its bfloat16
    and float32 parameters, a gradient, and the parameters after one more step with that."""
    opt, state, params, grads, wanted = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())[method]
    np.testing.assert_equal(opt.state_dict(), state)
    loaded = getattr(og.optim, method)(params)
    loaded.load_state_dict(state)
    for resumed in (opt, loaded):
        stepped = resumed.step(copy.deepcopy(params), grads)
        assert_same(stepped["half"], wanted["half"])
        np.testing.assert_allclose(stepped["single"], wanted["single"], rtol=1e-6)
        assert (state["version"], resumed.state_dict()["version"]) == (1, 2)


def test_a_master_copy_is_dropped_for_a_parameter_that_has_become_float32():
    params = [floats(1, dtype=BFLOAT16)]
    half, single = og.optim.SGD(params), og.optim.SGD([floats(1)])
    half.step(params, [floats(1)])
    single.load_state_dict(half.state_dict())
    assert single.state_dict()["state"] == {"params[0]": {"step": 1}} and single.state_dict()["version"] == 1


def with_entry(**entry):
    return ADAM_1 | {"state": ADAM_1["state"] | {"params['w'][0]": entry}}


@pytest.mark.parametrize(
    "state, message",
    [
        ({"version": 3}, "version 3.*Upgrade opgen"),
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
