"""Softmax and its relatives, along any one axis of an array."""

from typing import Annotated

import opgen as og


def axis_at(x: og.Tensor, position: int) -> str:
    """The axis of `x` at `position`, which counts from the end if it is negative."""
    rank = len(x.axes)
    og.require(-rank <= position < rank, f"axis={position} is out of range: x has {rank} axes.")
    return x.axes[position]


@og.op(examples=[{"x": "bfloat16[8, 4096]"}])  # attention over 4,096 keys
def softmax(x: Annotated[og.Float, "..."], *, axis: og.Comptime[int] = -1) -> Annotated[og.Float, "..."]:
    """`exp(x) / sum(exp(x))` along `axis`."""
    y = og.softmax(x, axis_at(x, axis))
    return y


@og.op(examples=[{"x": "float32[8, 32000]"}])  # the vocabulary of Llama 2
def log_softmax(x: Annotated[og.Float, "..."], *, axis: og.Comptime[int] = -1) -> Annotated[og.Float, "..."]:
    """`x - logsumexp(x)` along `axis`."""
    y = og.log_softmax(x, axis_at(x, axis))
    return y


@og.op(examples=[{"x": "float32[8, 128]"}])  # the z-loss of a router with 128 experts
def logsumexp(x: Annotated[og.Float, "..."], *, axis: og.Comptime[int] = -1) -> Annotated[og.Float, "..."]:
    """`log(sum(exp(x)))` along `axis`, which the result lacks. A row of -inf gives -inf, with gradient 0."""
    y = og.logsumexp(x, axis_at(x, axis))
    return y
