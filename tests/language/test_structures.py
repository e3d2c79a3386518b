"""Dataclasses and NamedTuples as parameters: what goes in, and the shape of the gradient that comes back."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
import pytest
import torch
from torch_twin import assert_close, assert_matches, leaves, to_torch

import opgen as og
from opgen.specs.dense import LinearMap, LowRank, Matrix, SumMatrix, dense

Vector = Annotated[og.Float, "feature"]
Rows = Annotated[og.Float, "... feature"]


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


class Stage(Protocol):
    def apply(self, x): ...


class Affine(NamedTuple):
    scale: Vector
    shift: Vector | None = None

    def apply(self, x):
        return x * self.scale if self.shift is None else x * self.scale + self.shift


@dataclass(frozen=True, slots=True)
class Standardize:
    gain: Vector
    center: Annotated[og.Float, "feature", og.Frozen]
    order: Annotated[og.Int, "feature"]
    strength: float = 1.0
    power: og.Comptime[int] = 2
    mode: Literal["on", "off"] = "on"

    def apply(self, x):
        return x if self.mode == "off" else (x - self.center) ** self.power * self.gain * self.strength + self.order


@dataclass
class Branches:
    named: dict[str, Stage]
    chain: tuple[Stage, ...]

    def apply(self, x):
        for stage in self.chain:
            x = stage.apply(x)
        return self.named["left"].apply(x) * self.named["right"].apply(x)


@og.op
def run(x: Rows, stages: list[Stage]) -> Rows:
    for stage in stages:
        x = stage.apply(x)
    return x


def standardize(**changes):
    return Standardize(*draw(4, 4), np.arange(4), **changes)


def test_structures_nest_in_lists_tuples_and_dicts():
    x, *v = draw((3, 4), *[4] * 6)
    stages = [Affine(v[0], v[1]), Branches({"right": Affine(v[2]), "left": Affine(v[3], v[4])}, (Affine(v[5]),))]
    assert_matches(run, run.__wrapped__, x, stages)

    y, pullback = run.vjp(x, stages)
    first, branches = gradient = pullback(y)["stages"]
    assert [type(part) for part in (gradient, first, branches, branches.chain)] == [list, Affine, Branches, tuple]
    assert list(branches.named) == ["right", "left"] and branches.named["right"].shift is None


def test_frozen_integer_and_plain_fields_have_no_gradient():
    x, stage = draw((3, 4))[0], standardize(strength=0.5)
    y, pullback = run.vjp(x, [stage])
    assert_close(y, stage.apply(x))
    (gradient,) = pullback(np.ones_like(y))["stages"]
    assert_close(gradient.gain, 0.5 * ((x - stage.center) ** 2).sum(0))
    assert type(gradient) is Standardize and dataclasses.astuple(gradient)[1:] == (None,) * 5


def test_a_scalar_field_is_read_at_run_time_and_a_flag_when_tracing():
    (x,) = draw((3, 4))
    run(x, [standardize()])
    before = og.cache_info().compiles
    assert_close(run(x, [standardize(strength=-3.0)]), standardize(strength=-3.0).apply(x))
    assert og.cache_info().compiles == before
    assert_close(run(x, [standardize(power=3)]), standardize(power=3).apply(x))


def test_a_field_that_nothing_reads_has_no_gradient():
    y, pullback = run.vjp(*draw((3, 4)), [standardize(mode="off")])
    assert pullback(y)["stages"][0].gain is None


def test_an_array_in_two_fields_gets_a_gradient_in_each():
    x, v = draw((3, 4), 4)
    assert_matches(run, run.__wrapped__, x, [Affine(v, v)])


def test_a_tangent_is_a_structure_too():
    x, scale, shift, tangent = draw((3, 4), 4, 4, 4)
    _, found = run.jvp(x, [Affine(scale, shift)], tangents={"stages": [Affine(tangent, None)]})
    assert_close(found, x * tangent)


@dataclass
class ArrayLike:
    """It has what NumPy asks of an array, and its constructor insists on real ones."""

    a: Matrix
    b: Matrix

    def __post_init__(self):
        self.shape, self.dtype, self.ndim = self.a.shape, self.a.dtype, 2

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("a structure was converted to an array")

    def __dlpack__(self, **options):
        raise AssertionError("a structure was converted to an array")

    def apply(self, x):
        return og.dot(x, self.a * self.b, "fan_in")


def test_a_class_that_looks_like_an_array_is_still_a_structure():
    x, a, b = draw((3, 4), (5, 4), (5, 4))
    assert_matches(dense, lambda x, w: x @ (w.a * w.b).T, x, ArrayLike(a, b))


class Quantized(NamedTuple):
    values: Vector
    step: Annotated[og.Float, ""]

    @og.custom_gradient
    def apply(self, x):
        """Rounding passes the gradient straight through to `values`."""
        rounded = og.round(self.values / self.step) * self.step
        return x * rounded, lambda dy: (Quantized(dy * x, None), dy * rounded)


def test_a_methods_custom_gradient_is_a_structure():
    def straight_through(x, stages):
        ((values, step),) = stages
        return x * (values + (torch.round(values / step) * step - values).detach())

    x, values = draw((3, 4), 4)
    assert_matches(run, straight_through, x, [Quantized(values, np.array(0.25))])


class Layer(NamedTuple):
    weight: Matrix | LinearMap
    bias: Annotated[og.Float, "fan_out"]


@og.op
def squared_error(
    model: dict[str, Layer], x: Annotated[og.Float, "... fan_in"], target: Annotated[og.Float, "..."]
) -> tuple[Annotated[og.Float, ""], Annotated[og.Float, "..."]]:
    for layer in model.values():
        x = og.rename(dense(x, layer.weight, layer.bias, activation="silu"), fan_out="fan_in")
    prediction = og.sum(x, "fan_in")
    return og.mean((prediction - target) ** 2, ...), prediction


def test_a_whole_model_whose_layers_bind_their_own_sizes():
    x, target, w, a, b, base, down, up, *biases = draw(
        (6, 3), 6, (5, 3), (5, 5), (5, 5), (2, 5), (1, 5), (2, 1), 5, 5, 2
    )
    model = dict(zip("zyx", map(Layer, (w, SumMatrix(a, b), LowRank(base, down, up)), biases)))
    (loss, prediction), gradients = og.value_and_grad(squared_error, wrt=["model"])(model, x, target)

    first, second, third = (twin := to_torch(model)).values()
    h = torch.tensor(x)
    matrices = first.weight, second.weight.a + second.weight.b, torch.tensor(base) + third.weight.up @ third.weight.down
    for matrix, layer in zip(matrices, twin.values()):
        h = torch.nn.functional.silu(h @ matrix.T + layer.bias)
    expected = (h.sum(1) - torch.tensor(target)).square().mean()
    expected.backward()

    assert_close(loss, expected)
    assert_close(prediction, h.sum(1))
    assert list(gradients) == ["model"] and gradients["model"]["x"].weight.base is None
    for path, leaf in leaves(twin).items():
        if leaf.grad is not None:
            assert_close(leaves(gradients["model"])[path], leaf.grad, what=path)


def test_sizes_that_happened_to_be_equal_may_differ_in_the_next_call():
    @og.op
    def totals(parts: list[Affine]) -> Annotated[og.Float, ""]:
        return sum(og.mean(part.scale, "feature") for part in parts)

    for sizes in ((3, 3), (3, 5)):
        assert_close(totals([Affine(v) for v in draw(*sizes)]), sum(v.mean() for v in draw(*sizes)))


@dataclass
class Unannotated:
    scale: np.ndarray

    def apply(self, x):
        return x * self.scale


def cycle():
    branches = Branches({}, ())
    branches.named["left"] = branches
    return branches


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Affine(*draw(4, 5)), r"'feature' has size 5 in stages\[0\]\.shift, but 4 in stages\[0\]\.scale"),
        (Affine(*draw(5)), r"'feature' has size 4 in x, but 5 in stages\[0\]\.scale"),
        (Affine(np.arange(4)), r"stages\[0\]\.scale has dtype int64"),
        (Affine(*draw((4, 4))), r"stages\[0\]\.scale has shape \(4, 4\)"),
        (standardize(mode="of"), r"stages\[0\]\.mode must be 'on' or 'off'"),
        (Layer(*draw((4, 4), 4)), r"stages\[0\] must be a Stage"),
        (Unannotated(*draw(4)), r"stages\[0\]\.scale .* no tensor annotation"),
        (cycle(), r"stages\[0\]\.named\['left'\] contains itself"),
    ],
    ids=["sizes within", "sizes between", "dtype", "rank", "flag", "class", "annotation", "cycle"],
)
def test_an_error_gives_the_path_of_the_field(stage, message):
    with pytest.raises(og.ArgumentError, match=message):
        run(np.ones((3, 4)), [stage])
