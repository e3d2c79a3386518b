"""Each benchmarked op as a PyTorch user writes it, and as Liger offers it. They take the op's tensors, in its order."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Twin = Callable[..., Any]


def router_weights(logits, ids):
    return logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(-1, ids.long())


def route(logits):
    best, ids = logits.topk(8)
    return best.softmax(-1, dtype=torch.float32), ids


def add_rms_norm(x, residual, weight):
    hidden = x + residual
    return F.rms_norm(hidden, weight.shape, weight, 1e-6), hidden


def rope(x, cos, sin):
    (real, imag), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([real * cos - imag * sin, real * sin + imag * cos], -1).to(x.dtype)


def adam_update(param, grad, mean, mean_square):
    """The first step, at the default rates."""
    slope = grad.to(mean.dtype)
    mean, mean_square = 0.9 * mean + 0.1 * slope, 0.999 * mean_square + 0.001 * slope * slope
    step = 1e-3 / 0.1 * mean / (mean_square.sqrt() / 0.001**0.5 + 1e-8)
    return (param - step).to(param.dtype), mean, mean_square


EAGER: dict[str, Twin] = {
    "router_weights": router_weights,
    "route": route,
    "softmax": lambda x: x.softmax(-1),
    "dynamic_softmax": lambda x: x.softmax(-1),
    "bias_relu": lambda x, bias: (x + bias).relu(),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 1e-5),
    "add_rms_norm": add_rms_norm,
    "cross_entropy": lambda logits, labels: F.cross_entropy(logits, labels),
    "glu": lambda gate, up: F.silu(gate) * up,
    "rope": rope,
    "dropout": lambda x: F.dropout(x, 0.5),
    "adam_update": adam_update,
}

RECURRENT = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}


def liger(op: str) -> Twin:
    """Raises ImportError where Liger or Triton is missing."""
    from liger_kernel.ops import cross_entropy, fused_add_rms_norm, layer_norm, rms_norm, softmax, swiglu

    return {
        "softmax": softmax.LigerSoftmaxFunction.apply,
        "rms_norm": lambda x, weight: rms_norm.LigerRMSNormFunction.apply(x, weight, 1e-6),
        "layer_norm": lambda *tensors: layer_norm.LigerLayerNormFunction.apply(*tensors, 1e-5),
        "add_rms_norm": lambda *tensors: fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(*tensors, 1e-6),
        "glu": swiglu.LigerSiLUMulFunction.apply,
        "cross_entropy": lambda *tensors: cross_entropy.LigerCrossEntropyFunction.apply(*tensors, None)[0],
    }[op]


def packed(op: str, x: torch.Tensor, *weights_and_lengths: torch.Tensor) -> tuple[Twin, list[torch.Tensor]]:
    """PyTorch's layer on packed sequences, which is cuDNN's on a GPU, and the tensors that get its gradients."""
    *weights, lengths = weights_and_lengths
    layer = RECURRENT[op](x.shape[-1], weights[1].shape[-1], batch_first=True, device=x.device, dtype=x.dtype)
    with torch.no_grad():
        for parameter, weight in zip(layer.parameters(), weights, strict=True):
            parameter.copy_(weight)
    layer.flatten_parameters()
    on_host = lengths.cpu()

    def run(x: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y, state = layer(torch.nn.utils.rnn.pack_padded_sequence(x, on_host, batch_first=True, enforce_sorted=False))
        padded, _ = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])
        return padded, *(state if isinstance(state, tuple) else (state,))

    return run, [x, *layer.parameters(), lengths]
