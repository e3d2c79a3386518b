"""Each row op of the library at a real model's shape, for the tests that all of them must pass."""

import dataclasses
import math
from typing import Annotated

import numpy as np
import pytest
from library.against_torch import as_tuple, integers, is_float, normal

import opgen as og
from opgen.specs.activations import glu
from opgen.specs.losses import cross_entropy
from opgen.specs.norms import add_rms_norm, layer_norm, rms_norm
from opgen.specs.rope import rope
from opgen.specs.router import route, router_weights
from opgen.specs.softmax import log_softmax, logsumexp, softmax


@og.op
def rope_of_x(
    x: Annotated[og.Float, "batch time head dim"],
    cos: Annotated[og.Float, "time half", og.Frozen],
    sin: Annotated[og.Float, "time half", og.Frozen],
    *,
    interleaved: og.Comptime[bool] = False,
) -> Annotated[og.Float, "batch time head dim"]:
    """`rope` as models use it, with no gradient for the tables."""
    return rope(x, cos, sin, interleaved=interleaved)


def draw(shape, dtype, seed):
    return normal(shape, dtype, seed=seed) if "float" in dtype else integers(shape, 8, dtype, seed)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    op: og.Op
    rowwise: dict  # for each array that has rows: its dtype, then the shape of one row
    shared: dict = dataclasses.field(default_factory=dict)  # for each other array: its dtype, then its shape
    flags: dict = dataclasses.field(default_factory=dict)
    scalar: str | None = None
    launches: tuple[int, int] = (1, 1)  # at most, forward and backward

    @property
    def width(self):
        return max(math.prod(row) for _, *row in self.rowwise.values())

    def arrays(self, rows):
        shapes = {name: (dtype, rows, *row) for name, (dtype, *row) in self.rowwise.items()} | self.shared
        return {name: draw(shape, dtype, seed) for seed, (name, (dtype, *shape)) in enumerate(shapes.items())}

    def cotangents(self, arrays):
        outputs = as_tuple(self.op(**arrays, **self.flags))
        return [np.asarray(normal(y.shape, y.dtype, seed=7)) if is_float(y) else None for y in outputs]

    def run(self, arrays, cotangents, **scalars):
        """The outputs as a tuple, and the gradients that are not None."""
        outputs, pullback = self.op.vjp(**arrays, **self.flags, **scalars)
        grads = pullback(tuple(cotangents) if isinstance(outputs, tuple) else cotangents[0])
        return as_tuple(outputs), {name: grad for name, grad in grads.items() if grad is not None}


BF16 = "bfloat16"
DEEPSEEK_V3 = {"k": 8, "softmax": False, "renormalize": True, "groups": 8, "top_groups": 4}
TABLES = {"cos": ("float32", 8, 64), "sin": ("float32", 8, 64)}

CASES = {
    "router_weights": Case(router_weights, {"logits": (BF16, 128), "ids": ("int32", 8)}, scalar="scale"),
    "route, Mixtral": Case(route, {"logits": (BF16, 8)}, flags={"k": 2, "renormalize": True}, scalar="scale"),
    "route, Qwen3-MoE": Case(route, {"logits": (BF16, 128)}, flags={"k": 8, "renormalize": True}),
    "route, GPT-OSS": Case(route, {"logits": (BF16, 128)}, flags={"k": 4, "renormalize": True}),
    "route, DeepSeek-V3": Case(route, {"logits": ("float32", 256)}, {"bias": ("float32", 256)}, DEEPSEEK_V3, "scale"),
    "softmax": Case(softmax, {"x": (BF16, 4096)}),
    "log_softmax": Case(log_softmax, {"x": (BF16, 4096)}),
    "logsumexp": Case(logsumexp, {"x": (BF16, 4096)}),
    "cross_entropy, per row": Case(
        cross_entropy, {"logits": (BF16, 50257), "labels": ("int64",)}, {}, {"reduction": "none"}, "label_smoothing"
    ),
    "cross_entropy, mean": Case(
        cross_entropy, {"logits": (BF16, 131072), "labels": ("int64",)}, scalar="label_smoothing", launches=(3, 1)
    ),
    "rms_norm": Case(rms_norm, {"x": (BF16, 4096)}, {"weight": (BF16, 4096)}, scalar="eps", launches=(1, 2)),
    "layer_norm": Case(
        layer_norm, {"x": (BF16, 768)}, {"weight": (BF16, 768), "bias": (BF16, 768)}, scalar="eps", launches=(1, 2)
    ),
    "add_rms_norm": Case(
        add_rms_norm, {"x": (BF16, 4096), "residual": (BF16, 4096)}, {"weight": (BF16, 4096)}, {}, "eps", (1, 2)
    ),
    "glu": Case(glu, {"gate": (BF16, 1536), "up": (BF16, 1536)}),
    "rope": Case(rope_of_x, {"x": (BF16, 8, 8, 128)}, TABLES),
    "rope, interleaved": Case(rope_of_x, {"x": (BF16, 8, 8, 128)}, TABLES, {"interleaved": True}),
}


def each_case(*without):
    chosen = {name: case for name, case in CASES.items() if name not in without}
    return pytest.mark.parametrize("case", chosen.values(), ids=list(chosen))
