"""`Dense.from_weight`."""

import copy
import dataclasses
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opgen as og
from opgen import nn
from opgen.specs.dense import LowRank, Matrix, SumMatrix


class Pruned(NamedTuple):
    values: Matrix
    kept: Annotated[og.Bool, "fan_out fan_in"]


@dataclasses.dataclass(frozen=True)
class Mixture:
    parts: list[Pruned]
    half: Annotated[og.Float32, "fan_out"]  # the name of a method of Module, and a dtype that autocast must keep
    gain: float = 2.0

    def apply(self, x):
        matrix = sum(og.where(part.kept, part.values, 0) for part in self.parts)
        return og.dot(x, matrix, "fan_in") * self.half * self.gain


def low_rank():
    torch.manual_seed(0)
    return LowRank(torch.randn(4, 6), torch.randn(2, 6), torch.randn(4, 2))


def mixture():
    torch.manual_seed(0)
    return Mixture([Pruned(torch.randn(4, 6), torch.randn(4, 6) > 0) for _ in range(2)], torch.randn(4))


def test_a_low_rank_weight_trains_as_it_does_in_pytorch():
    weight, bias, x = low_rank(), torch.randn(4), torch.randn(5, 6)
    base, down, up, their_bias = (tensor.double() for tensor in (*weight, bias))
    theirs = [tensor.requires_grad_() for tensor in (down, up, their_bias)]
    layer = nn.Dense.from_weight(weight, bias, "silu").double()
    optimizer = torch.optim.Adam([*layer.parameters(), *theirs], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        layer(x.double()).square().sum().backward()
        torch.nn.functional.silu(x.double() @ (base + up @ down).T + their_bias).square().sum().backward()
        optimizer.step()
    assert_close(dict(layer.named_parameters()), {"bias": their_bias, "weight.down": down, "weight.up": up})
    assert_close(dict(layer.named_buffers()), {"weight.base": base})
    assert (layer.in_features, layer.out_features) == (6, 4)


def test_a_nested_structure_survives_a_copy_and_a_state_dict():
    weight, x = mixture(), torch.randn(5, 6)
    expected = x @ sum(part.values * part.kept for part in weight.parts).T * weight.half * 2
    layer = nn.Dense.from_weight(weight)
    assert sorted(dict(layer.named_parameters())) == ["weight.half_", "weight.parts.0.values", "weight.parts.1.values"]
    assert list(dict(layer.named_buffers())) == ["weight.parts.0.kept", "weight.parts.1.kept"]
    twin = copy.deepcopy(layer).to("meta")
    twin.load_state_dict(layer.state_dict(), assign=True)
    assert_close((layer(x), twin(x)), (expected, expected))


def test_autocast_keeps_a_field_of_one_dtype():
    layer, x = nn.Dense.from_weight(mixture()), torch.randn(5, 6)
    with torch.autocast("cpu", torch.bfloat16):
        weight, y = layer.weight(), layer(x)
    assert (weight.parts[0].values.dtype, weight.half.dtype, y.dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)


@pytest.mark.parametrize("make", [low_rank, mixture])
def test_it_compiles_whole(make):
    torch.compiler.reset()
    layer, x = nn.Dense.from_weight(make()), torch.randn(5, 6)
    results = [call(x) for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True))]
    assert_close(*([y, *torch.autograd.grad(y.sum(), list(layer.parameters()))] for y in results))


def test_a_tied_array_is_one_parameter_and_a_parameter_is_kept():
    matrix, linear = np.ones((4, 6), np.float32), torch.nn.Linear(6, 4)
    layer = nn.Dense.from_weight(SumMatrix(matrix, matrix))
    layer(torch.ones(1, 6)).sum().backward()
    assert_close([parameter.grad for parameter in layer.parameters()], [torch.full((4, 6), 2.0)])
    layer = nn.Dense.from_weight(linear.weight, linear.bias)
    assert layer.weight is linear.weight and layer.bias is linear.bias
    layer = nn.Dense.from_weight(low_rank()._replace(base=linear.weight))
    assert not layer.weight.base.requires_grad and linear.weight.requires_grad


@pytest.mark.parametrize("weight, bias", [([torch.ones(2, 2)], None), (torch.ones(2), None), (torch.ones(2, 2), True)])
def test_what_is_no_weight_or_bias_is_refused(weight, bias):
    with pytest.raises(og.ArgumentError, match="bias must" if bias else "weight must"):
        nn.Dense.from_weight(weight, bias)


def test_only_a_plain_weight_can_be_reset():
    layer = nn.Dense.from_weight(torch.zeros(4, 6))
    layer.reset_parameters()
    assert 0 < layer.weight.abs().max() <= 6**-0.5
    with pytest.raises(og.ArgumentError, match="no default values"):
        nn.Dense.from_weight(low_rank()).reset_parameters()
