"""Ops under HIPS autograd, on NumPy and CuPy arrays."""

import os
import subprocess
import sys
import textwrap
from typing import Annotated

import autograd
import autograd.numpy as anp
import cupy
import numpy as np
import pytest
import standin
from autograd.misc import optimizers
from autograd.test_util import check_grads

import opgen as og
import opgen.interop.autograd
from opgen.specs.dense import LowRank, dense
from opgen.specs.norms import add_rms_norm, rms_norm
from opgen.specs.router import route

RANDOM = np.random.default_rng(0)
X, WEIGHT = RANDOM.normal(size=(2, 3, 4)), RANDOM.normal(size=4)
Vector = Annotated[og.Float, "feature"]


def native(x, weight):
    return x / anp.sqrt(anp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


@og.op
def chain(x: Vector, layers: dict[str, list[Vector]]) -> Annotated[og.WideFloat, ""]:
    for scale, shift in layers.values():
        x = og.tanh(x * scale + shift)
    return og.sum(x, "feature")


@og.op
def cubed(x: Annotated[og.Float, "..."]) -> Annotated[og.WideFloat, ""]:
    return og.sum(x**3, ...)


def test_gradients_are_those_of_the_same_maths():
    found, expected = (
        autograd.grad(lambda x, w, f=f: anp.sum(f(x, w) ** 3), (0, 1))(X, WEIGHT) for f in (rms_norm, native)
    )
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_both_modes_to_second_order_with_several_outputs():
    with og.config(backend="reference"):
        check_grads(lambda x: rms_norm(x, WEIGHT), order=2)(X)
        check_grads(lambda args: anp.multiply(*add_rms_norm(*args)), order=2)((X, X[::-1], WEIGHT))


def test_traced_containers_are_opened():
    layers = {"b": [X[0, 0], X[0, 1]], "a": [X[1, 0], X[1, 1]]}
    found = autograd.grad(lambda layers: chain(WEIGHT, layers))(layers)
    expected = og.value_and_grad(chain)(WEIGHT, layers)[1]["layers"]
    for name in layers:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-12)


def test_a_structure_built_from_boxes_and_its_frozen_field():
    x, parts = X[0, :2, :3], (X[1, :2, :3], X[1, 1:, 1:], X[0, 1:, 2:])
    with og.config(backend="reference"):
        base, down, _ = autograd.grad(lambda parts: anp.sum(dense(x, LowRank(*parts))))(parts)
    np.testing.assert_array_equal(base, np.zeros((2, 3)))
    np.testing.assert_allclose(down, np.outer(parts[2].sum(0), x.sum(0)), rtol=1e-12)


def test_integer_outputs_are_not_traced():
    def loss(logits):
        weights, ids = route(logits, k=2)
        assert type(ids) is np.ndarray
        return anp.sum(weights * WEIGHT[ids])

    with og.config(backend="reference"):
        check_grads(loss, modes=["rev"], order=1)(X)


def test_python_floats_and_wider_cotangents():
    with og.config(backend="reference"):
        assert autograd.grad(cubed)(2.0) == 12
        found = autograd.grad(lambda x: cubed(x) * np.float64(2))(np.float32([1, 2]))
    np.testing.assert_array_equal(found, np.float32([6, 24]), strict=True)


def test_cupy_arrays_stay_on_their_device(monkeypatch):
    def loss(params):
        x, weight = params["x"], params["weight"]
        return cubed(rms_norm(rms_norm(x, weight), weight))  # the weight's two gradients are added

    host = {"x": X, "weight": WEIGHT}
    expected, params = autograd.grad(loss)(host), {name: cupy.asarray(array) for name, array in host.items()}
    with monkeypatch.context() as patch:
        patch.setattr(opgen.runtime.arrays.adapter_of(params["x"]), "to_numpy", pytest.fail)
        found = autograd.grad(loss)(params)
    for name in host:
        assert type(found[name]) is cupy.ndarray
        np.testing.assert_allclose(standin.to_host(found[name]), expected[name], rtol=1e-9)


def two_norms(params):
    x, (first, second) = params["x"], params["weights"]
    return cubed(rms_norm(rms_norm(x, first), second))


HOST = {"x": X, "weights": [WEIGHT, WEIGHT[::-1].copy()], "none": []}


def assert_on_the_device(found, expected):
    for ours, theirs in zip(og.tree.trainables(found), og.tree.trainables(expected), strict=True):
        assert type(ours) is cupy.ndarray
        np.testing.assert_allclose(ours.get(), theirs, rtol=1e-9, strict=True)


@pytest.mark.parametrize("flatten", [og.tree.flatten, autograd.misc.flatten], ids=["opgen", "autograd"])
def test_cupy_gradients_pass_through_unflatten_and_flatten(flatten):
    params, expected = og.tree.map(cupy.asarray, HOST), autograd.misc.flatten(autograd.grad(two_norms)(HOST))[0]
    vector, unflatten = flatten(params)
    assert_on_the_device(unflatten(vector), HOST)
    assert_on_the_device(autograd.grad(lambda vector: two_norms(unflatten(vector)))(vector), expected)
    cubes = autograd.grad(lambda params: cubed(flatten(params)[0]))
    assert_on_the_device(cubes(params), og.tree.map(lambda x: 3 * x**2, HOST))


def test_flatten_and_unflatten_have_every_derivative():
    vector, unflatten = og.tree.flatten(HOST)
    with og.config(backend="reference"):
        check_grads(lambda v: og.tree.flatten([unflatten(v * v)["x"], WEIGHT])[0], order=2)(vector)


@pytest.mark.parametrize("optimize", [optimizers.adam, optimizers.rmsprop, optimizers.sgd])
def test_autograds_optimizers_train_cupy_arrays(optimize):
    gradient = autograd.grad(lambda params, step: two_norms(params))
    expected = optimize(gradient, HOST, num_iters=2, step_size=0.01)
    assert type(expected["x"]) is np.ndarray and not np.allclose(expected["x"], X)
    assert_on_the_device(optimize(gradient, og.tree.map(cupy.asarray, HOST), num_iters=2, step_size=0.01), expected)


def test_no_framework_is_imported_before_its_arrays_appear():
    script = """
        import sys, numpy as np, opgen as og
        from opgen.specs.dropout import dropout

        def loaded():
            return {"torch", "jax", "autograd", "cupy"} & sys.modules.keys()

        x = np.ones(4)
        og.optim.SGD([x], lr=0.1).step([x], [dropout(x)])
        assert not loaded(), loaded()
        import autograd
        autograd.grad(lambda x: dropout(x).sum())(x)
        assert loaded() == {"autograd"}, loaded()
        import torch
        dropout(torch.ones(4))
        assert loaded() == {"autograd", "torch"} and "torch._dynamo" not in sys.modules, loaded()
        assert "opgen.interop.torch.compile" not in sys.modules
        torch.compile(lambda x: dropout(x), backend="eager", fullgraph=True)(torch.ones(4))
    """
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], env={**os.environ, "OPGEN_BACKEND": "reference"}, check=True
    )
