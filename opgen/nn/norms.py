"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from opgen.errors import ArgumentError
from opgen.generated import layer_norm, rms_norm


def _normalize(op: Any, shape: Sequence[int], x: Any, *parameters: Any, eps: float) -> Any:
    """A norm over several axes is the op over them as one."""
    if tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ArgumentError(f"x has shape {tuple(x.shape)}, which must end in normalized_shape, {tuple(shape)}.")
    if len(shape) == 1:
        return op(x, *parameters, eps=eps)
    flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
    return op(x.flatten(-len(shape)), *flat, eps=eps).reshape(x.shape)


class RMSNorm(torch.nn.RMSNorm):
    """As in PyTorch, `eps=None` is the epsilon of the dtype that the arithmetic runs in."""

    def forward(self, x: Any) -> Any:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return _normalize(rms_norm, self.normalized_shape, x, self.weight, eps=eps)


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, x: Any) -> Any:
        return _normalize(layer_norm, self.normalized_shape, x, self.weight, self.bias, eps=self.eps)
