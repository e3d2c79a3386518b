"""A view whose leading axes do not merge is read where it lies, and gives the bits of its contiguous copy."""

from typing import Annotated

import cupy
import numpy as np
import pytest
import torch
from libraries import assert_same, host, mutable_libraries

import opgen as og
from opgen.runtime import backends
from opgen.runtime.arrays import adapter_of
from opgen.specs.dropout import dropout
from opgen.specs.losses import cross_entropy
from opgen.specs.norms import rms_norm

RNG = np.random.default_rng(0)
BASE, WEIGHT = RNG.standard_normal((5, 43, 3, 4, 24), np.float32), RNG.standard_normal(24, np.float32)
VIEWS = {
    "shifted": lambda a: a.reshape(5, -1, 24)[:, :-1],
    "fused qkv": lambda a: a[:, :, 1],
    "heads before time": lambda a: a.reshape(5, 43, 12, 24).swapaxes(1, 2),
}
Flat = Annotated[og.Float, "..."]


@pytest.fixture
def passed(monkeypatch):
    """The arguments of each launch, on either back end."""
    found = []

    def recording(original):
        def launcher(*bound):
            launch = original(*bound)
            return lambda grid, args, regions: (found.append(args), launch(grid, args, regions))

        return launcher

    for backend in (backends.Cuda, backends.Simulated):
        monkeypatch.setattr(backend, "launcher", recording(backend.launcher))
    return found


def fresh(op):
    """A twin that has bound no plan, so that `passed` sees its launches."""
    return og.op(op.__wrapped__)


def reads(passed, array):
    """Whether a launch since the last question was given this array's own address."""
    found = any(adapter_of(array).memory(array)[0] in args for args in passed)
    passed.clear()
    return found


@mutable_libraries
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_inputs_and_cotangents_are_read_in_place(convert, view, passed):
    op, x, dy, weight = fresh(rms_norm), view(convert(BASE)), view(convert(BASE[::-1].copy())), convert(WEIGHT)
    y, pullback = op.vjp(x, weight)
    assert reads(passed, x)
    gradients = pullback(dy)
    assert reads(list(passed), x) and reads(passed, dy)
    wanted, pullback = op.vjp(convert(host(x).copy()), weight)
    assert_same(y, wanted)
    for name, gradient in pullback(convert(host(dy).copy())).items():
        assert_same(gradients[name], gradient)
    for _ in range(3):  # until it is warm
        passed.clear()
        assert_same(op(x, weight), wanted)
        assert reads(passed, x)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_next_token_loss_under_autograd(backend, passed):
    op = fresh(cross_entropy)

    def loss(logits, labels):
        return op(logits[:, :-1], labels[:, 1:])

    run = torch.compile(loss, backend=backend, fullgraph=True, dynamic=backend == "aot_eager") if backend else loss
    for batch in (5, 3):
        logits = torch.tensor(BASE[:batch, :, 0, 0], requires_grad=True)
        labels = torch.tensor(RNG.integers(0, 24, (batch, 43)))
        found = run(logits, labels)
        assert reads(list(passed), labels[:, 1:]) and reads(passed, logits)
        (gradient,) = torch.autograd.grad(found, logits)
        assert reads(passed, logits)
        wanted = op(logits[:, :-1].contiguous(), labels[:, 1:].contiguous())
        assert_same(found, wanted)
        assert_same(gradient, torch.autograd.grad(wanted, logits)[0])


def test_sizes_and_the_places_of_gaps_share_kernels():
    def function(x):
        return rms_norm._bind((x, WEIGHT), {})[1].function

    one_gap = [BASE[:batch, :, 1] for batch in (1, 2, 5)] + [BASE[:2, :9], BASE[:, 0, :2]]
    assert len({function(x) for x in one_gap}) == 1
    assert function(BASE[:1, :-1]) is function(BASE[:, -1:, :1, :1]) is function(BASE) is not function(one_gap[0])


def test_a_view_draws_as_its_copy_does(passed):
    op, x = fresh(dropout), BASE[:, :, 1]
    found = op(x, 0.5, og.key(3))
    assert reads(passed, x)
    assert_same(found, op(x.copy(), 0.5, og.key(3)))


def test_a_sum_along_the_last_axis_keeps_its_bits():
    @og.op
    def scaled(x: Flat, gain: Annotated[og.Float, ""]) -> Flat:
        return x * gain

    x = RNG.standard_normal((37, 1001), np.float32)[:, 1:]
    gradients = [scaled.vjp(given, WEIGHT[:1].reshape(()))[1](x + 1)["gain"] for given in (x, x.copy())]
    assert_same(*gradients)


def test_a_wide_gradient_keeps_its_bits():
    x = RNG.standard_normal((3, 12, 16392), np.float32)[:, 1:]
    assert_same(*(rms_norm.vjp(given, x[0, 0])[1](x + 1)["weight"] for given in (x, x.copy())))


@pytest.mark.parametrize("convert", [np.array, cupy.asarray])
def test_a_target_may_overlap_a_view(convert):
    x, weight = convert(BASE[:4, :4, 0, 0].copy()), convert(WEIGHT)
    wanted = rms_norm(x.swapaxes(0, 1), weight)
    assert_same(rms_norm.into(x)(x.swapaxes(0, 1), weight), wanted)
