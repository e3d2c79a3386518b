"""`cost()` against what a call does, and the refusal of a plan that cannot fit."""

import inspect
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch
from passes.workloads import CASES, arguments
from usage import usage

import opgen as og
from opgen.interop.numpy import NumPyAdapter


@pytest.mark.parametrize("workspace", [3000, 1 << 20])
@pytest.mark.parametrize("name", ["gated_mlp", "mean_loss", "token_logprobs", "causal", "matrix_state", "kernel_sum"])
def test_the_cost_is_what_a_call_allocates_and_launches(name, workspace):
    op, given = CASES[name][0], [x.numpy() for x in arguments(name, torch.float32)]
    with og.config(workspace=workspace):
        specialized = op.specialize(**dict(zip(op._spec.parameters, given)))
        for backward in (True, False):
            cost = specialized.cost(backward=backward)
            found = usage(op, *given, wrt=None if backward else [])
            assert found[:3] == (cost.peak_bytes, cost.saved_bytes, cost.launches)
            if found.products:  # the others multiply inside their kernels
                assert cost.product_flops == {"float32": sum(found.products)}


@og.op
def third_power(x: Annotated[og.Float, "i feature"], y: Annotated[og.Float, "j feature"]) -> Annotated[og.Float, "i"]:
    scores = og.dot(x, y, "feature")
    return og.sum(og.tanh(scores), "j")


def test_a_plan_that_cannot_fit_is_refused_before_anything_is_allocated(monkeypatch):
    x = np.broadcast_to(np.ones(8, np.float32), (2**22, 8))
    monkeypatch.setattr(NumPyAdapter, "empty", lambda *_: pytest.fail("it allocated"))
    line = inspect.getsourcelines(third_power.__wrapped__)[1] + 2
    with og.config(workspace=2**60):
        for call in (third_power, third_power.vjp):
            with pytest.raises(og.ArgumentError, match=rf"test_memory.py:{line}: .* buffer is \w*scores, of 64 TiB"):
                call(x, x)


def test_a_dense_input_of_an_odd_width_is_not_copied():
    """The kernel that masks the weight may take it as one long row, in vectors that do not divide its own rows."""

    @og.op
    def loss(
        x: Annotated[og.Float, "... a"], weight: Annotated[og.Float, "a b"], labels: Annotated[og.Int, "..."]
    ) -> Annotated[og.Float, ""]:
        logits = og.shift(og.dot(x, weight, "a"), "b", -4, 1.5)
        return og.sum(og.logsumexp(logits, "b") - og.gather(logits, "b", labels), ...)

    given = {"x": np.ones((17, 8), "bfloat16"), "weight": np.ones((8, 7), "bfloat16"), "labels": np.arange(17) % 7}
    with og.config(workspace=272), mock.patch.object(np, "copyto", wraps=np.copyto) as copies:
        assert usage(loss, **given).launches == loss.specialize(**given).cost().launches
    assert (8, 7) not in [call.args[0].shape for call in copies.call_args_list]
