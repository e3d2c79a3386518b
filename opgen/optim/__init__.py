"""Optimizers for trees of any library's arrays. Each update is a spec, applied to many tensors per launch."""

from opgen.optim.base import Optimizer
from opgen.optim.methods import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
