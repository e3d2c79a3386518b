"""One adapter for each array library, imported on first sight of its arrays."""

import sys
from collections.abc import Callable
from typing import Any


def compiling() -> bool:
    """Whether torch.compile is reading the caller's bytecode. Nothing is imported to find out."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """While `compiling()`: the same function, which torch.compile runs between two graphs and does not read."""
    return sys.modules["torch"].compiler.disable(function, reason="opgen compiles only plain calls of an op")
