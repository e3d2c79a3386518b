"""PyTorch's finite differences against the first and second derivatives of every library op."""

import importlib
import pkgutil

import pytest
import torch

import opgen as og
import opgen.specs
from opgen.specs.dense import LowRank
from opgen.specs.recurrent import RNNWeights

OPS = {
    name: value
    for module in pkgutil.iter_modules(opgen.specs.__path__)
    for name, value in vars(importlib.import_module(f"opgen.specs.{module.name}")).items()
    if isinstance(value, og.Op) and not name.startswith("_") and not name.endswith("_update")  # og.optim's own
}
del OPS["quantize_fp8"]  # its outputs are steps, whose finite differences are 0
IDS, LENGTHS, KEY = torch.tensor([[2, 0], [1, 1]]), torch.tensor([3, 1]), og.key(0)


def recurrent(gates):
    shapes = [(2, 3, 2), (2 * gates, 2), (2 * gates, 2), (2 * gates,)]
    return shapes, lambda op, x, *weights: op(x, RNNWeights(*weights), lengths=LENGTHS)


# The shapes of the float arguments, and the call.
CASES = {
    "router_weights": ([(2, 4)], lambda op, logits: op(logits, IDS, 2.5, renormalize=True)),
    "route": ([(2, 4)], lambda op, logits: op(logits, k=2)),
    "softmax": ([(2, 3)], None),
    "log_softmax": ([(2, 3)], None),
    "logsumexp": ([(2, 3)], None),
    "cross_entropy": ([(3, 4)], lambda op, logits: op(logits, torch.tensor([1, -100, 3]), label_smoothing=0.1)),
    "linear_cross_entropy": ([(2, 2), (4, 2)], lambda op, x, weight: op(x, weight, LENGTHS, softcap=2.0)),
    "packed_moe": ([(2, 2), (2, 2), (3, 4, 2), (3, 2, 2)], lambda op, x, *rest: op(x, IDS, *rest)),
    "moe": ([(2, 2), (2, 2), (3, 2, 2), (3, 2, 2), (3, 2, 2)], lambda op, x, *rest: op(x, IDS, *rest)),
    "attention": ([(1, 2, 3, 2), (1, 1, 2, 2), (1, 1, 2, 2)], lambda op, *qkv: op(*qkv, offset=-1, causal=True)),
    "rms_norm": ([(2, 4), (4,)], None),
    "layer_norm": ([(2, 4), (4,), (4,)], None),
    "add_rms_norm": ([(2, 4), (2, 4), (4,)], None),
    "glu": ([(2, 3), (2, 3)], None),
    "rope": ([(1, 2, 2, 4), (2, 2), (2, 2)], None),
    "dropout": ([(8,)], lambda op, x: op(x, 0.5, KEY)),
    "alpha_dropout": ([(8,)], lambda op, x: op(x, 0.5, KEY)),
    "rnn": recurrent(1),
    "gru": recurrent(3),
    "lstm": recurrent(4),
    "sequence_mask": ([(2, 3, 2)], lambda op, x: op(x, LENGTHS)),
    "sequence_reverse": ([(2, 3, 2)], lambda op, x: op(x, LENGTHS)),
    "sequence_last": ([(2, 3, 2)], lambda op, x: op(x, LENGTHS)),
    "linear_scan": ([(2, 3, 2), (2, 3, 2), (2, 2)], lambda op, a, b, h0: op(a, b, lengths=LENGTHS, h0=h0)),
    "dense": (
        [(2, 3), (2, 3), (2, 2), (2,)],
        lambda op, x, down, up, bias: op(x, LowRank(torch.ones_like(x), down, up), bias, activation="silu"),
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_gradcheck_and_gradgradcheck(name):
    (shapes, call), generator = CASES[name], torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]

    def function(*arrays):
        # One output, since each set of cotangents that is present compiles a backward of its own.
        outputs = call(OPS[name], *arrays) if call else OPS[name](*arrays)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.cat([output.flatten() for output in outputs if output.is_floating_point()])

    def gradients(cotangent, *arrays):
        return torch.cat([x.flatten() for x in torch.autograd.grad(function(*arrays), arrays, cotangent, True, True)])

    assert torch.autograd.gradcheck(function, inputs)
    # This is gradgradcheck, with the gradients joined for the same reason.
    cotangent = torch.randn(function(*inputs).shape, dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(gradients, [cotangent, *inputs])
    with og.config(backend="reference"):
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
