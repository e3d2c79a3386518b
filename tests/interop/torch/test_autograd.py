"""Ops on PyTorch tensors in eager mode: autograd, torch.func, autocast, and writes."""

import concurrent.futures
import weakref
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import opgen as og
from opgen.runtime.arrays import adapter_of
from opgen.specs.dense import LowRank, dense
from opgen.specs.dropout import dropout
from opgen.specs.norms import add_rms_norm, rms_norm
from opgen.specs.router import route


def native(x, weight, eps=1e-6):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def draw(*shape, dtype=torch.float64, seed=0, grad=False):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).requires_grad_(grad)


def cubed(norm):
    return lambda x, weight: (norm(x, weight) ** 3).sum()


X, WEIGHT = draw(2, 3, 4), draw(4, seed=1)


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2], lambda x: x[0, 0].expand(5, 4), lambda x: x[:0]],
    ids=["contiguous", "transposed", "strided", "broadcast", "empty"],
)
def test_values_and_gradients_on_any_view(view):
    results = []
    for norm in (rms_norm, native):
        x, weight = draw(2, 3, 4, grad=True), torch.nn.Parameter(WEIGHT.clone())
        y = norm(view(x), weight)
        results.append((y, torch.autograd.grad(y.sum(), (x, weight))))  # the cotangent has stride 0
    assert_close(*results)


def test_a_lazily_negated_tensor_has_its_sign():
    negated = torch.complex(X, X).conj().imag
    assert negated.is_neg()
    assert_close(rms_norm(negated, WEIGHT), native(-X, WEIGHT))


def test_an_output_may_change_in_place_and_an_input_may_not():
    x, weight = draw(2, 3, 4, grad=True), draw(4, seed=1, grad=True)
    (found,) = torch.autograd.grad(rms_norm(x, weight).mul_(2).sum(), x)
    assert_close(found, *torch.autograd.grad(2 * native(x, weight).sum(), x))
    hidden = x * 1
    y = rms_norm(hidden, weight)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_input_that_no_gradient_reads_is_not_kept():
    x = draw(64, grad=True)
    hidden = x * 1
    with og.config(backend="sim"):
        y = dropout(hidden, 0.5, og.key(0))
    hidden += y
    hidden.sum().backward()
    assert_close(x.grad, 1 + y / x)
    hidden = x * 1
    with og.config(backend="sim"):
        y, alive = dropout(hidden, 0.5, og.key(0)), weakref.ref(hidden)
    del hidden
    assert alive() is None and y.requires_grad


def test_integer_outputs_frozen_inputs_and_unused_outputs():
    weights, ids = route(draw(3, 4, grad=True), k=2)
    assert weights.requires_grad and not ids.requires_grad and ids.dtype == torch.int64
    matrix = LowRank(draw(2, 3, grad=True), draw(2, 3, seed=1, grad=True), draw(2, 2, seed=2, grad=True))
    dense(draw(2, 3), matrix).sum().backward()
    assert matrix.base.grad is None and matrix.down.grad is not None
    assert not dense(draw(2, 3), LowRank(matrix.base, matrix.down.detach(), matrix.up.detach())).requires_grad
    x, residual, weight = draw(2, 4, grad=True), draw(2, 4, seed=2, grad=True), draw(4, seed=1, grad=True)
    add_rms_norm(x, residual, weight)[1].sum().backward()
    assert weight.grad is None
    assert_close(x.grad, torch.ones_like(x))


def test_the_backward_keeps_its_forwards_options_on_another_thread():
    x, weight = draw(2, 3, 4, grad=True), draw(4, seed=1, grad=True)
    loss = rms_norm(x, weight).sum()

    def backward():
        with og.config(backend="cuda"):  # which host tensors would be refused by
            return torch.autograd.grad(loss, x)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(backward).result(), torch.autograd.grad(native(x, weight).sum(), x))


TRANSFORMS = {
    "grad": lambda norm: func.grad(cubed(norm), (0, 1))(X, WEIGHT),
    "jvp": lambda norm: func.jvp(norm, (X, WEIGHT), (X.flip(0), WEIGHT.flip(0))),
    "vmap": lambda norm: func.vmap(norm, (1, None))(X, WEIGHT),
    "per-sample gradients": lambda norm: func.vmap(func.grad(cubed(norm), (0, 1)), (0, None))(X, WEIGHT),
    "grad of vmap": lambda norm: func.grad(cubed(func.vmap(norm, (0, None))), (0, 1))(X, WEIGHT),
    "hessian": lambda norm: func.hessian(cubed(norm))(X[0], WEIGHT),
    "jvp of jvp": lambda norm: func.jvp(lambda x: func.jvp(norm, (x, WEIGHT), (X, WEIGHT))[1], (X,), (X.flip(0),)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    assert_close(TRANSFORMS[name](rms_norm), TRANSFORMS[name](native))


def test_vmap_over_a_scalar():
    eps = torch.tensor([0.1, 2.0], dtype=torch.float64)
    assert_close(*(func.vmap(norm, (None, None, 0))(X, WEIGHT, eps) for norm in (rms_norm, native)))


def test_dual_tensors():
    with forward_ad.dual_level():
        x, weight = forward_ad.make_dual(X, X.flip(0)), forward_ad.make_dual(WEIGHT, WEIGHT.flip(0))
        assert_close(*(forward_ad.unpack_dual(norm(x, weight)).tangent for norm in (rms_norm, native)))


@pytest.mark.parametrize("grad", [False, True])
def test_vjp_is_recorded_only_where_a_tensor_requires_grad(grad):
    x, cotangent = draw(2, 3, 4, grad=grad), draw(2, 3, 4, seed=3)
    y, pullback = rms_norm.vjp(x, WEIGHT)
    found = pullback(cotangent)
    assert_close((found["x"], found["weight"]), func.vjp(native, x, WEIGHT)[1](cotangent))
    assert y.requires_grad == found["x"].requires_grad == grad


def test_autocast_casts_nothing():
    x, weight = X.half(), WEIGHT.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = rms_norm(x, weight)
        y.sum().backward()
    assert y.dtype == torch.float16 and weight.grad.dtype == torch.float32
    assert torch.equal(y, rms_norm(x, weight))


def test_into_bumps_the_version_counter():
    weight, target = draw(4, grad=True), torch.zeros_like(X)
    loss = (target * weight).sum()
    assert rms_norm.into(target)(X, WEIGHT) is target
    assert_close(target, native(X, WEIGHT))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_optimizer_bumps_the_version_counter():
    weight = draw(4, grad=True)
    loss = (weight * weight).sum()
    og.optim.SGD([weight], lr=0.5).step([weight], [torch.ones_like(weight)])
    assert_close(weight.detach(), draw(4) - 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_into_is_differentiated_like_a_copy():
    x, weight, target = draw(2, 3, 4, grad=True), draw(4, seed=1, grad=True), torch.zeros_like(X)
    rms_norm.into(target)(x, weight)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (target, native(x, weight))))


def test_a_storage_stays_resizable():
    x = X.clone()
    rms_norm(x, WEIGHT)
    adapter_of(x).to_numpy(x)
    x.untyped_storage().resize_(0)  # as FSDP2 does
    with pytest.raises(og.ArgumentError, match="no memory"):
        rms_norm(x, WEIGHT)


def test_meta_tensors_and_a_default_device():
    x = torch.empty(2, 3, 4, device="meta", requires_grad=True)
    y = dropout(rms_norm(x))
    y.sum().backward()
    assert y.is_meta and y.shape == x.grad.shape == x.shape
    with torch.device("meta"):
        found = rms_norm(X, WEIGHT)
    assert_close(found, native(X, WEIGHT))


def test_a_subclass_is_a_tensor():
    class Tagged(torch.Tensor):
        pass

    assert_close(rms_norm(X.as_subclass(Tagged), WEIGHT).as_subclass(torch.Tensor), native(X, WEIGHT))


def test_refusals():
    @og.op
    def twice(x: Annotated[og.Float, "..."]) -> Annotated[og.Float, "..."]:
        return 2 * x

    with pytest.raises(og.ArgumentError, match="weight is a NumPy array"):
        rms_norm(X, np.ones(4))
    with pytest.raises(og.ArgumentError, match="sparse"):
        twice(X.to_sparse())
    with pytest.raises(og.ArgumentError, match="complex128"):
        twice(torch.complex(X, X))
    with pytest.raises(og.ArgumentError, match="no random key"):
        dropout(X, 0.5, torch.tensor(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint32, torch.bool])
def test_conversions_are_exact(dtype):
    x = (X * 100).abs().to(dtype).transpose(0, 2)
    adapter = adapter_of(x)
    assert torch.equal(adapter.from_numpy(adapter.to_numpy(x), None), x)
    vector = adapter.concatenate([x, x[0, 0, 0]], "float64")
    assert_close(adapter.split(vector, [x.shape, ()]), [x.double(), x[0, 0, 0].double()])
