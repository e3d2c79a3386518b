"""Leaves that are no float arrays: a gradient for one is used or refused, and never dropped."""

import copy
import json
import logging
import types
from typing import Annotated, NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from libraries import assert_same, every_library, floats

import opgen as og
from opgen.specs.norms import rms_norm


class Plain:
    def __init__(self, weight):
        self.weight = weight


class Slotted:
    __slots__ = ("weights",)

    def __init__(self, weight):
        self.weights = {"deep": [weight]}


def in_object_array(weight):
    holder = np.empty(1, object)
    holder[0] = weight
    return holder


HOLDERS = [Plain, Slotted, lambda weight: types.SimpleNamespace(inner=Plain(weight)), in_object_array]
OTHER_DTYPES = [np.complex64, np.longdouble, ml_dtypes.float8_e3m4, ">f4"]
LEAVES = [*HOLDERS, *(lambda x, dtype=dtype: x.astype(dtype) for dtype in OTHER_DTYPES)]


@pytest.mark.parametrize("make", LEAVES)
def test_a_leaf_that_cannot_be_trained_stays_until_it_is_given_a_gradient(make):
    params = {"odd": (leaf := make(floats(1))), "w": floats(1)}
    opt = og.optim.SGD(params, lr=0.25)
    for placeholder in (None, leaf):
        assert opt.step(params, {"odd": placeholder, "w": floats(1)})["odd"] is leaf
    grads = {"odd": make(floats(1)), "w": floats(1)}
    for call in (
        lambda: opt.step(params, grads),
        lambda: og.tree.flatten(grads, tied_as=params),
        lambda: og.tree.add(params, grads),
        lambda: og.tree.map(np.subtract, params, grads),
        lambda: og.tree.norm(grads),
        lambda: og.tree.inner(grads, grads),
    ):
        with pytest.raises(og.ArgumentError, match=r"\['odd'\]"):
            call()
    assert_same(params["w"], floats(0.5))


def test_an_object_without_arrays_or_in_a_frozen_field_is_a_leaf():
    class Model(NamedTuple):
        encoder: Annotated[Plain, og.Frozen]
        others: list

    others = [Plain(np.arange(2)), logging.getLogger(), og.Generator(0), rms_norm, np, np.tanh, Plain, object()]
    assert og.tree.trainables(Model(Plain(floats(1)), [*others, np.random.default_rng(), torch.float32])) == []


@pytest.mark.parametrize("leaf", [1, np.arange(1), "name"], ids=repr)
def test_a_float_gradient_for_an_integer_or_a_string_is_refused_unless_it_is_zero(leaf):
    params = [leaf, floats(1)]
    opt = og.optim.SGD(params)
    opt.step(params, [floats(0), floats(1)])
    for gradient in (floats(2), 2.0):
        with pytest.raises(og.ArgumentError, match=r"grads\[0\] would be ignored"):
            opt.step(params, [gradient, floats(1)])


@every_library
def test_a_python_float_is_trained_and_resumed_as_an_array_is(convert):
    params, twin = {"rate": 1.0, "w": floats(1)}, torch.tensor(1.0, dtype=torch.float64)
    ours, theirs = og.optim.AdamW(params, lr=0.1), torch.optim.AdamW([twin], lr=0.1)
    for slope in (0.5, 0.0, -2.0):
        params = ours.step(params, {"rate": convert(np.float32(slope)), "w": None})
        twin.grad = torch.tensor(slope, dtype=torch.float64)
        theirs.step()
        state, ours = ours.state_dict(), og.optim.AdamW(params)
        ours.load_state_dict(json.loads(json.dumps(state, default=np.ndarray.tolist)))
    assert type(params["rate"]) is float and params["rate"] == pytest.approx(twin.item(), rel=1e-12)
    assert state["version"] == 2


def test_a_python_float_that_the_loss_does_not_use_is_left_alone():
    params = {"setting": 0.5, "count": 3, "w": jax.numpy.ones(1)}
    opt = og.optim.AdamW(params, lr=0.1)
    for grads in (jax.grad(lambda p: p["w"].sum(), allow_int=True)(params), copy.deepcopy(og.tree.zeros_like(params))):
        assert opt.step(params, grads)["setting"] == 0.5
    assert opt.state_dict()["version"] == 1


def test_tree_arithmetic_does_not_drop_a_python_floats_gradient():
    with pytest.raises(og.ArgumentError, match=r"b\['rate'\] would be ignored, because a\['rate'\] is a float"):
        og.tree.add({"rate": 1.0}, {"rate": np.float32(2)})


def test_a_gradient_for_a_run_time_scalar_is_refused_unless_its_field_is_frozen():
    class Norm(NamedTuple):
        weight: Annotated[og.Float, "feature"]
        eps: float

    class Fixed(NamedTuple):
        weight: Annotated[og.Float, "feature"]
        eps: Annotated[float, og.Frozen]

    @og.op
    def normed(x: Annotated[og.Float, "feature"], layer: Norm | Fixed) -> Annotated[og.Float, ""]:
        return og.sum(rms_norm(x, layer.weight, layer.eps), "feature")

    ones = jax.numpy.ones(2)
    params, fixed = Norm(ones, 0.5), Fixed(ones, 0.5)
    with og.config(backend="reference"):
        grads, fixed_grads = (jax.grad(normed, 1)(ones, layer) for layer in (params, fixed))
    assert fixed_grads.eps != 0 and og.optim.SGD(fixed).step(fixed, fixed_grads).eps == 0.5
    for gradient in (grads.eps, 2.0):
        with pytest.raises(og.ArgumentError, match=r"params\.eps is a run-time scalar.*Annotated\[float, og.Frozen\]"):
            og.optim.SGD(params).step(params, Norm(ones, gradient))
    for placeholder in (None, jax.numpy.zeros(()), float("0.5")):
        assert og.optim.SGD(params).step(params, Norm(ones, placeholder)).eps == 0.5
