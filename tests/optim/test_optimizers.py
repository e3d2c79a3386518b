"""`og.optim`: its steps against `torch.optim`, and what it refuses."""

import dataclasses
import gc
import math
import weakref

import cupy
import jax
import numpy as np
import pytest
import torch
from libraries import BFLOAT16, assert_same, every_library, floats, host, mutable_libraries

import opgen as og
from opgen.specs.dense import LowRank, SumMatrix, dense

SHAPES = [(3, 5), (), (1030,), (0, 2), (4,)]
METHODS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "betas": (0.0, 0.5), "weight_decay": 0.3}),
]


def follow_pytorch(method, settings, convert, steps):
    """The gradients depend on the parameters, one is often None, and the learning rate falls."""
    numbers = np.random.default_rng(0)
    start = [numbers.standard_normal(shape) for shape in SHAPES]
    params, twins = list(map(convert, start)), [torch.tensor(x) for x in start]
    ours, theirs = getattr(og.optim, method)(params, **settings), getattr(torch.optim, method)(twins, **settings)
    for step in range(steps):
        noise = [numbers.standard_normal(shape) for shape in SHAPES]
        grads = [convert(np.asarray(np.sin(host(p)) + n)) for p, n in zip(params, noise)]
        for twin, n in zip(twins, noise):
            twin.grad = twin.sin() + torch.tensor(n)
        if step % 3 == 0:
            grads[-1] = twins[-1].grad = None
        params = ours.step(params, grads)
        theirs.step()
        ours.lr *= 0.98
        theirs.param_groups[0]["lr"] *= 0.98
    for found, wanted in zip(params, twins):
        np.testing.assert_allclose(host(found), wanted.numpy(), rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("method, settings", METHODS, ids=str)
def test_50_steps_follow_pytorch(method, settings):
    follow_pytorch(method, settings, np.array, 50)


@every_library
@pytest.mark.parametrize("method, settings", [METHODS[1], METHODS[3], METHODS[5]], ids=str)
def test_every_library_follows_pytorch(method, settings, convert):
    with jax.enable_x64():
        follow_pytorch(method, settings, convert, 5)


@every_library
def test_adam_leaves_float16_alone_when_the_gradient_is_zero(convert):
    start = floats(1, -2, 0.5, dtype=np.float16)
    params = [convert(start)]
    assert_same(og.optim.Adam(params).step(params, [convert(np.zeros(3, np.float16))])[0], start)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_has_float32_state_and_is_rounded_once(dtype):
    params, grads = [floats(1, -2, dtype=dtype)], [floats(1e-4, 300, dtype=dtype)]  # their squares do not fit float16
    opt = og.optim.Adam(params, lr=0.25)
    assert_same(opt.step(params, grads)[0], floats(0.75, -2.25, dtype=dtype))
    mean_square = opt.state_dict()["state"]["params[0]"]["mean_square"]
    np.testing.assert_allclose(mean_square, np.float32(1e-3) * grads[0].astype(np.float32) ** 2, rtol=1e-6, strict=True)


def test_leaves_of_different_libraries_devices_and_dtypes_train_together():
    def tree(value):
        with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
            far = cupy.asarray(floats(value))
        halves = floats(value, dtype=np.float16)
        return [
            floats(value),
            halves,
            torch.tensor([value]),
            jax.numpy.array([value]),
            cupy.asarray(floats(value)),
            far,
        ]

    params, grads = tree(1.0), tree(2.0)
    grads[1] = floats(2)  # a gradient may be wider than its parameter
    stepped = og.optim.SGD(params, lr=0.25).step(params, grads)
    for found, wanted in zip(stepped, tree(0.5)):
        assert_same(found, wanted)
    assert [new is old for new, old in zip(stepped, params)] == [True, True, True, False, True, True]


@mutable_libraries
def test_views_are_updated_in_place_and_their_neighbours_are_not(convert):
    start = np.arange(48, dtype=np.float32).reshape(6, 8)
    slope = -np.arange(48, dtype=np.float32).reshape(6, 8) - 1

    def views(x):
        return [x[:2].T, x[2:4, :3], x[2:4, 3:6], x[4, 1:], x[5, ::2]]

    whole, wanted = convert(start), start.copy()
    params = views(whole)
    assert og.optim.SGD(params, lr=1.0, momentum=0.5).step(params, views(convert(slope))) is params
    for view, gradient in zip(views(wanted), views(slope)):
        view -= gradient
    assert_same(whole, wanted)


def test_immutable_numpy_leaves_are_replaced():
    params = {"scalar": np.float32(1), "locked": np.frombuffer(floats(1).tobytes(), np.float32)}
    opt, grads = og.optim.SGD(params, lr=0.25), {"scalar": np.float32(1), "locked": floats(1)}
    stepped = opt.step(opt.step(params, grads), grads)
    assert_same(og.tree.flatten(stepped)[0], floats(0.5, 0.5))
    assert_same(og.tree.flatten(params)[0], floats(1, 1))


def test_gradients_are_freed_without_waiting_for_a_collection():
    params = [floats(1)]
    opt = og.optim.Adam(params)
    opt.step(params, [floats(1)])
    gc.disable()
    try:
        grads = [floats(1)]
        alive = weakref.ref(grads[0])
        opt.step(params, grads)
        del grads
        assert alive() is None
    finally:
        gc.enable()


def test_a_gradient_may_be_a_parameter():
    params = [floats(4), floats(8)]
    og.optim.SGD(params, lr=0.5).step(params, params[::-1])
    assert_same(og.tree.flatten(params)[0], floats(0, 6))


@pytest.mark.parametrize("method", ["SGD", "Adam"])
def test_an_infinite_parameter_stays_infinite(method):
    params = [floats(-math.inf)]
    assert getattr(og.optim, method)(params).step(params, [floats(0)])[0] == -math.inf


@every_library
def test_a_tied_array_takes_one_step_with_the_sum_of_its_gradients(convert):
    w, g = convert(floats(1, 2)), convert(floats(1, -1))
    params = {"embed": w, "head": w, "spare": w, "unused": w}
    opt = og.optim.SGD(params, lr=0.5, weight_decay=1.0)
    params = opt.step(params, {"embed": g, "head": g, "spare": convert(floats(0, 4)), "unused": None})
    assert params["embed"] is params["head"] is params["unused"]
    assert_same(params["embed"], floats(-0.5, 0))
    assert_same(g, floats(1, -1))


def test_pytorchs_grad_of_a_tied_parameter_counts_once():
    w = torch.ones(2, requires_grad=True)
    params = {"embed": w, "head": w}
    (params["embed"] + 2 * params["head"]).sum().backward()
    opt, grads = og.optim.SGD(params, lr=0.25), og.tree.map(lambda p: p.grad, params)
    assert og.tree.flatten(grads, tied_as=params)[0].tolist() == [3, 3]
    with pytest.raises(og.ArgumentError, match="total already"):
        opt.step(params, og.tree.scale(grads, 0.5))
    assert opt.step(params, grads)["head"].tolist() == [0.25, 0.25]


def test_custom_matrices_train_from_an_ops_gradients():
    numbers = np.random.default_rng(0)
    x, target = numbers.standard_normal((32, 4)), numbers.standard_normal((3, 4))
    base = numbers.standard_normal((3, 4))
    matrices = [SumMatrix(*numbers.standard_normal((2, 3, 4))), LowRank(base.copy(), np.eye(4), np.zeros((3, 4)))]
    for weight in matrices:
        opt = og.optim.Adam(weight, lr=0.1, betas=(0.8, 0.999))
        for _ in range(150):
            y, pullback = dense.vjp(x, weight, wrt=["weight"])
            weight = opt.step(weight, pullback(y - x @ target.T)["weight"])
        np.testing.assert_allclose(dense(x, weight), x @ target.T, atol=1e-2)
    assert_same(weight.base, base)


def test_a_pytorch_module_trains_and_autograd_notices():
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    layer.bias.requires_grad_(False)
    params, before = dict(layer.named_parameters()), layer.weight.detach().clone()
    layer(x).sum().backward()
    stale = layer(x).sum()
    og.optim.SGD(params, lr=0.5).step(params, og.tree.map(lambda p: p.grad, params))
    assert layer.weight.is_leaf and torch.equal(layer.weight, before - 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_1000_leaves_take_at_most_10_launches_and_later_steps_compile_nothing(launches):
    numbers = np.random.default_rng(0)
    slopes = [numbers.choice(floats(-2, 3), size) for size in numbers.integers(1, 40, 1000)]
    params, grads = [cupy.zeros(len(g), np.float32) for g in slopes], list(map(cupy.asarray, slopes))
    opt = og.optim.Adam(params, lr=0.5)
    opt.step(params, grads)
    assert 1 <= len(launches) <= 10
    np.testing.assert_allclose(host(og.tree.flatten(params)[0]), -0.5 * np.sign(np.concatenate(slopes)), rtol=1e-6)

    compiles = og.cache_info().compiles
    opt.lr, opt.betas, opt.eps, opt.weight_decay = 0.1, (0.5, 0.6), 1e-3, 0.1
    opt.step(params, grads[:3] + [None] * 997)
    assert og.cache_info().compiles == compiles


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    bias: np.ndarray | None = None


def model(**changes):
    return {"a": floats(1, 2), "z": [Layer(floats(3)), Layer(floats(4), floats(5))], **changes}


def last(layer):
    return model(z=[Layer(floats(3)), layer])


def cyclic():
    tree = model()
    tree["z"][1] = tree["z"]
    return tree


def assert_refused(message, params, grads, made_for=None):
    opt = og.optim.Adam(made_for or params)
    with pytest.raises(og.ArgumentError, match=message):
        opt.step(params, grads)
    assert_same(params["a"], floats(1, 2))
    assert all(entry == {"step": 0} for entry in opt.state_dict()["state"].values())


@pytest.mark.parametrize(
    "grads, message",
    [
        (last(Layer(floats(4), floats(5, 6))), r"grads\['z'\]\[1\]\.bias has shape \(2,\), but params.* shape \(1,\)"),
        (last(Layer(floats(4), np.arange(1))), r"grads\['z'\]\[1\]\.bias has dtype int64"),
        (last(Layer(floats(4), 5.0)), r"grads\['z'\]\[1\]\.bias is a float"),
        (last(Layer(floats(4), [floats(5)])), r"grads\['z'\]\[1\]\.bias is a list"),
        (last(Layer(floats(4), torch.ones(1))), r"grads\['z'\]\[1\]\.bias is a PyTorch array"),
        (last(Layer(floats(4), cupy.ndarray(1))), r"grads\['z'\]\[1\]\.bias is a CuPy array on device 0"),
        (last(SumMatrix(floats(4), floats(5))), r"grads\['z'\]\[1\] is a SumMatrix, but params.* is a Layer"),
        (last(floats(4)), r"grads\['z'\]\[1\] is an array"),
        (model(z=[Layer(floats(3))]), r"grads\['z'\]\[1\] is missing"),
        (model(z=[Layer(floats(3), floats(0)), None]), r"grads\['z'\]\[0\]\.bias is an array, but params.* is None"),
        (model(zz=floats(0)), r"grads\['zz'\] exists, but params\['zz'\] does not"),
        ({"a": floats(1, 2)}, r"grads\['z'\] is missing"),
        (cyclic(), r"grads\['z'\]\[1\] contains itself"),
    ],
)
def test_gradients_that_do_not_match_are_refused_before_anything_changes(grads, message):
    assert_refused(message, model(), grads)


@pytest.mark.parametrize(
    "params, message",
    [
        (last(Layer(floats(4), floats(5, 6))), r"params\['z'\]\[1\]\.bias is .* \(2,\), but when the optimizer"),
        (last(Layer(tied := floats(4), tied)), r"params\['z'\]\[1\]\.bias is absent, frozen or tied"),
        (model(zz=floats(0)), r"params\['zz'\] is a NumPy array"),
        (cyclic(), r"params\['z'\]\[1\] contains itself"),
    ],
)
def test_other_parameters_are_refused(params, message):
    assert_refused(message, params, model(), made_for=model())


def test_parameters_that_share_memory_are_refused():
    square = np.ones((2, 2), np.float32)
    assert_refused(r"params\['y'\] and params\['z'\] .* share memory", *[model(y=square, z=square.T)] * 2)
    assert_refused(r"params\['z'\] is broadcast", *[model(z=torch.ones(1).expand(3))] * 2)


def test_a_step_under_jit_is_refused():
    params = [jax.numpy.ones(2)]
    opt = og.optim.Adam(params)
    with pytest.raises(og.ArgumentError, match="call step outside"):
        jax.jit(lambda grads: opt.step(params, grads))(params)


@pytest.mark.parametrize(
    "method, name, value",
    [
        ("SGD", "lr", -1),
        ("SGD", "momentum", math.nan),
        ("SGD", "nesterov", "yes"),
        ("Adam", "lr", "1e-3"),
        ("Adam", "betas", (0.9, 1.0)),
        ("Adam", "betas", 0.9),
        ("Adam", "eps", floats(1, 2)),
        ("AdamW", "weight_decay", math.inf),
    ],
)
def test_a_bad_setting_is_refused_at_the_start_and_later(method, name, value):
    params = [floats(1)]
    with pytest.raises(og.ArgumentError, match=name):
        getattr(og.optim, method)(params, **{name: value})
    opt = getattr(og.optim, method)(params)
    setattr(opt, name, value)
    with pytest.raises(og.ArgumentError, match=name):
        opt.step(params, [floats(1)])
    assert params[0] == 1


@pytest.mark.parametrize("params", [{}, [np.arange(3), 1.0]], ids=type)
def test_nothing_to_train_is_refused(params):
    with pytest.raises(og.ArgumentError, match="no float array to train"):
        og.optim.SGD(params)


def test_an_iterator_of_parameters_is_refused():
    with pytest.raises(og.ArgumentError, match=r"params is a generator.*pass list\("):
        og.optim.SGD(torch.nn.Linear(1, 1).parameters())


def test_a_step_and_tree_arithmetic_run_inside_a_compiled_function():
    params = [torch.zeros(4)]
    optimizer = og.optim.SGD(params, lr=0.25)

    @torch.compile(backend="aot_eager")
    def step(grads):
        vector, unflatten = og.tree.flatten(og.tree.scale(grads, 2.0))
        optimizer.step(params, unflatten(vector))

    for _ in range(3):
        step([torch.ones(4)])
    assert params[0].tolist() == [-1.5] * 4
