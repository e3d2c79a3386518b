"""The library's ops at the shapes of real models."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import opgen as og
from opgen.bench.cases import Case
from opgen.specs import activations, dropout, losses, norms, optimizers, recurrent, rope, router, softmax

DTYPES = ("bfloat16", "float32")
TOKENS = 65536
ELEMENTS = 2**26


@dataclass(frozen=True)
class Entry:
    op: Any
    shape: str
    dtype: str
    signature: dict[str, Any] = field(repr=False)
    rows: int
    backward: bool = True

    @property
    def name(self) -> str:
        return self.op.__name__

    def __str__(self) -> str:
        return f"{self.name} {self.shape} {self.dtype}"

    def case(self, rows: int | None = None) -> Case:
        return Case(
            self.op,
            self.signature,
            rows or self.rows,
            backward=self.backward,
            positive=["mean_square", "lengths"],
            frozen=["cos", "sin"],
        )


def _entries(dtype: str) -> Iterator[Entry]:
    def entry(op: Any, shape: object, rows: int, floats: str, backward: bool = True, **signature: Any) -> Entry:
        return Entry(op, str(shape), dtype, dict.fromkeys(floats.split(), dtype) | signature, rows, backward)

    for experts, slots in ((8, 2), (128, 8), (256, 8)):
        flags = {"ids": "int32", "softmax": True, "renormalize": False}
        yield entry(router.router_weights, experts, TOKENS, "logits", expert=experts, slot=slots, **flags)
    yield entry(router.route, 128, TOKENS, "logits", expert=128, k=8)
    for width in (1024, 4096):
        yield entry(softmax.softmax, width, ELEMENTS // width, "", x=f"{dtype}[8, {width}]")
    for width in (768, 4096, 7168, 16384):
        yield entry(norms.rms_norm, width, ELEMENTS // width, "x weight", feature=width)
    for width in (768, 1600, 4096, 16384):
        yield entry(norms.layer_norm, width, ELEMENTS // width, "x weight bias", feature=width)
    yield entry(norms.add_rms_norm, 4096, 16384, "x residual weight", feature=4096)
    for vocab in (32000, 50257, 131072):
        yield entry(losses.cross_entropy, vocab, 2048, "logits", vocab=vocab)
    for width in (4096, 14336):
        yield entry(activations.glu, width, 8192, "gate up", feature=width, activation="silu")
    yield entry(rope.rope, "32x128", 8, "x", time=2048, head=32, dim=128, half=64)
    yield entry(dropout.dropout, "flat", ELEMENTS, "x")
    yield entry(optimizers.adam_update, "flat", ELEMENTS, "param grad", backward=False)
    weights = "x forward.w_ih forward.w_hh forward.b_ih forward.b_hh"
    for op, gates in ((recurrent.lstm, 4), (recurrent.gru, 3)):
        yield entry(op, 64, 256, weights, time=128, feature=64, hidden=64, gates=gates * 64)


Rows = Annotated[og.Float, "... n"]


@og.op
def bias_relu(x: Rows, bias: Annotated[og.Float, "n"]) -> Rows:
    return og.relu(x + bias)


@og.op(dynamic=["n"])
def dynamic_softmax(x: Rows) -> Rows:
    return og.softmax(x, "n")


def run_time_widths() -> list[Entry]:
    """Users' ops whose rows cannot be joined, at an aligned width and at an odd one. Neither is in the signature."""
    return [
        Entry(op, str(width), dtype, dict.fromkeys(floats, dtype) | {"n": width}, TOKENS)
        for op, floats in ((bias_relu, ["x", "bias"]), (dynamic_softmax, ["x"]))
        for dtype in DTYPES
        for width in (1024, 1001)
    ]


def select(patterns: Sequence[str] = ()) -> list[Entry]:
    """The entries in whose "op shape dtype" one of the regular expressions is found; with none, all."""
    by_dtype = [list(_entries(dtype)) for dtype in DTYPES]
    entries = [entry for same in zip(*by_dtype) for entry in same]
    return [e for e in entries if not patterns or any(re.search(pattern, str(e)) for pattern in patterns)]
