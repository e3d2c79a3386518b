"""A maximum that only keeps an exponential in range has no gradient, and any other keeps its own."""

from typing import Annotated

import pytest
import torch
from library.against_torch import normal
from torch_twin import assert_matches

import opgen as og

Rows = Annotated[og.Float, "... n"]

FORMULAS = {
    "softmax": (lambda x, top, e, total, log: e / total, True),
    "log_softmax": (lambda x, top, e, total, log: x - top - log(total), True),
    "logsumexp": (lambda x, top, e, total, log: x * (log(total) + top), True),
    "unnormalised": (lambda x, top, e, total, log: e, False),
    "with_an_epsilon": (lambda x, top, e, total, log: e / (total + 0.5), False),
    "squared": (lambda x, top, e, total, log: e * e / total, False),
    "also_returned": (lambda x, top, e, total, log: e / total + top, False),
}


@og.op
def shifted(x: Rows, *, name: og.Comptime[str]) -> Rows:
    top = og.max(x, "n")
    e = og.exp(x - top)
    return FORMULAS[name][0](x, top, e, og.sum(e, "n"), og.log)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_shift(name):
    def twin(x, name):
        top = x.amax(-1, keepdim=True)
        e = (x - top).exp()
        return FORMULAS[name][0](x, top, e, e.sum(-1, keepdim=True), torch.log)

    x = normal((3, 7), "float64")
    with og.config(backend="sim"):
        assert_matches(shifted, twin, x, name=name)
    backward = shifted.specialize(x=x, name=name).ir().graphs["backward"]
    assert any(node.attr == "max" for node in backward.nodes()) != FORMULAS[name][1]
