"""What PyTorch's autocast does for its own layers. Ops cast nothing."""

from typing import Any

import torch


def autocast(x: Any) -> Any:
    """`x` as autocast gives it to a matrix product."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64 or x.is_meta:
        return x
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
