"""`og.grad` against PyTorch's double backward."""

from typing import Annotated

import numpy as np
import pytest
import torch
from graphs import Rows
from torch_twin import assert_matches

import opgen as og

RNG = np.random.default_rng(0)
Weights = Annotated[og.Float, "n"]


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param):
        yield


def torch_grad(f, x, *rest):
    x = x + 0
    return torch.autograd.grad(f(x, *rest).sum(), x, create_graph=True)[0]


def test_only_the_first_argument_is_differentiated():
    @og.op
    def slopes(x: Rows, w: Weights) -> tuple[Rows, Weights, Rows]:
        def f(a, b):
            return og.logsumexp(a * b * x, "n")

        return og.grad(f)(x, x), og.grad(f)(w, x), og.grad(f)(og.full(0.5, "... n"), w)

    def twin(x, w):
        def f(a, b):
            return (a * b * x).logsumexp(-1)

        return torch_grad(f, x, x), torch_grad(f, w, x), torch_grad(f, 0 * x + 0.5, w)

    assert_matches(slopes, twin, RNG.standard_normal((2, 3, 5)), RNG.standard_normal(5))


def test_a_structure_gets_a_structure_and_an_unused_leaf_gets_zeros():
    @og.op
    def both(x: Rows) -> tuple[Rows, Rows]:
        found = og.grad(lambda p: og.prod(p["a"], "n"))({"a": x, "b": x})
        return found["a"], found["b"] + x

    assert_matches(both, lambda x: (torch_grad(lambda a: a.prod(-1), x), x), RNG.standard_normal((3, 4)))


def test_inside_a_step():
    @og.op
    def descend(x: Rows, w: Weights) -> Rows:
        def step(x, _):
            return x - 0.1 * og.grad(lambda x: og.norm(x * w, "n") + og.prod(x, "n"))(x), None

        return og.scan(step, x, None, og.axis("step", 4))[0]

    def twin(x, w):
        for _ in range(4):
            x = x - 0.1 * torch_grad(lambda x: (x * w).norm(dim=-1) + x.prod(-1), x)
        return x

    assert_matches(descend, twin, RNG.standard_normal((3, 4)), RNG.standard_normal(4))


def test_masks_requirements_and_custom_gradients_hold_inside():
    @og.custom_gradient
    def rounded(x):
        return og.round(x), lambda dy: (dy,)

    def f(x):
        og.require(og.all(x < 100, "n"))
        return og.where(x > 0, og.sqrt(x), 3 * rounded(x))

    @og.op
    def slope(x: Rows) -> Rows:
        return og.grad(f)(x)

    y, pullback = slope.vjp(np.array([[4.0, -1.2, 0], [1, 1, 200]]))
    np.testing.assert_array_equal(y, [[0.25, 3, 3], [np.nan] * 3])
    assert pullback(np.ones_like(y))["x"][0].tolist() == [-1 / 32, 0, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: og.grad(x), "grad takes a function"),
        (lambda x: og.grad(og.exp)(og.arange("n")), "first argument to be a float tensor, not int64"),
        (lambda x: og.grad(lambda x: (x, x))(x), "result to be a float tensor, not tuple"),
    ],
)
def test_a_faulty_use_is_refused(body, message):
    @og.op
    def faulty(x: Rows) -> Rows:
        return body(x)

    with pytest.raises(og.SpecError, match=message):
        faulty(np.ones(3))
