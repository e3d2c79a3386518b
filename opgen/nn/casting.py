"""What PyTorch's autocast does for its own layers. Ops cast nothing."""

from typing import Any

import torch


def autocast_dtype(x: Any) -> Any:
    """The dtype in which autocast gives `x` to a matrix product."""
    cast = x.is_floating_point() and x.dtype != torch.float64 and not x.is_meta
    return torch.get_autocast_dtype(x.device.type) if cast and torch.is_autocast_enabled(x.device.type) else x.dtype


def autocast(x: Any) -> Any:
    """`x` as autocast gives it to a matrix product."""
    return None if x is None else x.to(autocast_dtype(x))
