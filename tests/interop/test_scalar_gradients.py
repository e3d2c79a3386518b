"""A `float` parameter that a framework differentiates, against the same formula in that framework's own operators."""

from typing import Annotated, NamedTuple

import autograd
import autograd.numpy as anp
import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import opgen as og
import opgen.interop.autograd
from opgen.specs.norms import rms_norm

Flat = Annotated[og.Float, "..."]
X = [0.5, -1.25, 2.0]


class Gate(NamedTuple):
    weight: Flat
    sharpness: float


@og.op
def gated(x: Flat, gate: Gate, rate: float = 0.25) -> Flat:
    og.require(rate < 1, "rate must be below 1.")
    return og.tanh(x * gate.weight * gate.sharpness) / (1 - rate * rate) + og.exp(rate * gate.sharpness)


def ours(x, sharpness, rate):
    return gated(x, Gate(x, sharpness), rate)


def formula(library):
    return lambda x, s, rate: library.tanh(x * x * s) / (1 - rate * rate) + library.exp(rate * s)


def tensors(scalars=torch.float32):
    return torch.tensor(X), torch.tensor(0.7, dtype=scalars), torch.tensor(0.3, dtype=scalars)


def total(f):
    return lambda *args: (f(*args) ** 2).sum()


def backward(f, *args):
    return torch.autograd.grad(total(f)(*(x.requires_grad_() for x in args)), args)


def twice(f, x, sharpness, rate):
    (first,) = torch.autograd.grad(
        total(f)(x, sharpness.requires_grad_(), rate.requires_grad_()), rate, None, True, True
    )
    return torch.autograd.grad(first, (sharpness, rate))


def dual(f, x, sharpness, rate):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(x, sharpness, forward_ad.make_dual(rate, torch.ones_like(rate)))).tangent


def compiled(f, *args):
    torch.compiler.reset()
    return backward(torch.compile(f, backend="aot_eager", fullgraph=True), *args)


def under_another_gradient(f, x, sharpness, rate):
    return backward(lambda rate: func.grad(total(f))(x, sharpness, rate), rate)


WAYS = {
    "backward": backward,
    "twice": twice,
    "dual": dual,
    "compiled": compiled,
    "grad": lambda f, *args: func.grad(total(f), (0, 1, 2))(*args),
    "hessian": lambda f, *args: func.hessian(total(f), 2)(*args),
    "vmap of grad": lambda f, x, s, r: func.vmap(func.grad(total(f), 2), (None, 0, None))(x, s * x, r),
    "grad of vmap": lambda f, x, s, r: func.grad(total(func.vmap(f, (None, 0, None))), (1, 2))(x, s * x, r),
    "under another gradient": under_another_gradient,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_pytorch(way):
    assert_close(way(ours, *tensors()), way(formula(torch), *tensors()), rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_gradient_has_its_scalars_dtype(dtype):
    x, *scalars = tensors(dtype)
    wanted = backward(formula(torch), *(value.double().clone() for value in (x, *scalars)))
    for found, exact in zip(backward(ours, x, *scalars)[1:], wanted[1:]):
        assert_close(found, exact.to(dtype), rtol=1e-5, atol=0)


def test_arithmetic_on_scalars_keeps_float64s_range_in_the_gradient():
    @og.op
    def share(x: Flat, a: float) -> Flat:
        return x * (og.exp(a) / (og.exp(a) + og.exp(200.0)))

    assert_close(backward(lambda a: share(torch.ones(1), a), torch.tensor(200.0)), (torch.tensor(0.25),))


def test_an_op_of_scalars_alone():
    @og.op
    def cube(a: float) -> Annotated[og.Float64, ""]:
        return a * a * a

    a = torch.tensor(2.0, dtype=torch.float64)
    assert func.grad(cube)(a) == 12 and backward(cube, a)[0] == 192
    assert autograd.grad(cube)(2.0) == 12


def test_a_custom_gradient_a_stop_and_a_scan_treat_it_as_a_tensor():
    @og.custom_gradient
    def snapped(x, step):
        return og.round(x / step) * step, lambda dy: (dy, dy * x)

    def body(x, a):
        return og.scan(lambda h, x: (h * a + snapped(x, a) * og.stop_gradient(a), None), a, x, "time")[0]

    @og.op
    def by_scalar(x: Annotated[og.Float, "time"], a: float) -> Annotated[og.Float, ""]:
        return body(x, a)

    @og.op
    def by_tensor(x: Annotated[og.Float, "time"], a: Annotated[og.Float, ""]) -> Annotated[og.Float, ""]:
        return body(x, a)

    assert_close(backward(by_scalar, *tensors()[:2]), backward(by_tensor, *tensors()[:2]))


def test_a_library_ops_epsilon():
    def plain(x, eps):
        return x * torch.rsqrt((x * x).mean() + eps)

    assert_close(backward(lambda x, eps: rms_norm(x, eps=eps), *tensors()[:2]), backward(plain, *tensors()[:2]))


def test_a_requirement_on_a_differentiated_host_scalar_still_raises():
    x, sharpness, _ = tensors()
    for call in (
        lambda: backward(ours, x, sharpness, torch.tensor(2.0)),
        lambda: func.grad(total(ours), 2)(x, sharpness, torch.tensor(2.0)),
        lambda: autograd.grad(total(ours), 2)(np.array(X), 0.7, 2.0),
    ):
        with pytest.raises(og.ArgumentError, match="rate must be below 1"):
            call()


def test_a_scalar_that_is_not_differentiated_takes_the_kernels_of_a_number(monkeypatch):
    x, sharpness, rate = tensors()
    wanted = func.grad(total(ours))(x, sharpness.item(), rate.item())
    monkeypatch.setattr("opgen.runtime.programs.fetch", None)
    assert torch.equal(func.grad(total(ours))(x, sharpness, rate), wanted)
    with torch.no_grad():
        assert torch.equal(ours(x, sharpness, rate.requires_grad_()), ours(x, sharpness, rate.item()))


JAX_WAYS = {
    "grad": lambda f: jax.grad(total(f), (0, 1, 2)),
    "jit": lambda f: jax.jit(jax.grad(total(f), 2)),
    "jvp": lambda f: lambda x, s, r: jax.jvp(lambda r: f(x, s, r), (r,), (1.0,)),
    "vmap": lambda f: lambda x, s, r: jax.vmap(jax.grad(total(f), (1, 2)), (None, 0, None))(x, s * x, r),
    "hessian": lambda f: jax.hessian(total(f), 2),
}


@pytest.mark.parametrize("way", JAX_WAYS.values(), ids=JAX_WAYS)
def test_jax(way):
    found, wanted = (jax.tree.leaves(way(f)(jnp.array(X), 0.7, 0.3)) for f in (ours, formula(jnp)))
    np.testing.assert_allclose(np.hstack(found), np.hstack(wanted), rtol=2e-5)


@pytest.mark.parametrize("convert", [np.array, cupy.asarray], ids=["numpy", "cupy"])
def test_hips_autograd(convert):
    @og.op
    def summed(x: Flat, gate: Gate, rate: float) -> Annotated[og.Float, ""]:
        return og.sum(gated(x, gate, rate), ...)

    def derivatives(f):
        return [autograd.grad(f)(0.3), autograd.grad(autograd.grad(f))(0.3), autograd.make_jvp(f)(0.3)(1.0)[1]]

    x = convert(np.array(X))
    found = derivatives(lambda rate: summed(x, Gate(x, 2 * rate), rate))
    wanted = derivatives(lambda rate: anp.sum(formula(anp)(np.array(X), 2 * rate, rate)))
    np.testing.assert_allclose([value.item() for value in found], wanted, rtol=1e-12)
