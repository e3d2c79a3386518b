"""Ops on padded batches of sequences. A length below 0 or beyond "time" makes its sequence NaN."""

from collections.abc import Callable
from typing import Annotated

import opgen as og

Sequences = Annotated[og.Float, "batch time feature"]
EitherOrder = Sequences | Annotated[og.Float, "time batch feature", og.when(time_first=True)]
Rows = Annotated[og.Float, "batch feature"]
Lengths = Annotated[og.Int, "batch"]


def _require_lengths(lengths: og.Tensor) -> None:
    og.require((lengths >= 0) & (lengths <= og.size("time")))


@og.op(examples=[{"x": "float32", "lengths": "int64"}], dynamic=["time"])
def sequence_mask(
    x: EitherOrder, lengths: Lengths, value: float = 0.0, *, time_first: og.Comptime[bool] = False
) -> EitherOrder:
    """`x` with `value` in place of its padding."""
    _require_lengths(lengths)
    masked = og.where(og.arange("time") < lengths, x, value)
    return masked


@og.custom_gradient
def _mirror(x: og.Tensor, lengths: og.Tensor) -> tuple[og.Tensor, Callable[[og.Tensor], tuple[og.Tensor, None]]]:
    """A reversal undoes itself, so its gradient is the same gather and needs no scatter."""
    t = og.arange("time")
    source = og.where(t < lengths, lengths - 1 - t, t)
    return og.gather(x, "time", source), lambda dy: (og.gather(dy, "time", source), None)


@og.op(examples=[{"x": "float32", "lengths": "int64"}], dynamic=["time"])
def sequence_reverse(x: EitherOrder, lengths: Lengths, *, time_first: og.Comptime[bool] = False) -> EitherOrder:
    """Each sequence back to front, with its padding left in place."""
    _require_lengths(lengths)
    mirrored = _mirror(x, lengths)
    return mirrored


@og.op(examples=[{"x": "float32", "lengths": "int64"}], dynamic=["time"])
def sequence_last(x: EitherOrder, lengths: Lengths, *, time_first: og.Comptime[bool] = False) -> Rows:
    """The last element of each sequence, or 0 for an empty one."""
    _require_lengths(lengths)
    last = og.gather(x, "time", lengths - 1, fill=0.0)
    return last


@og.op(examples=[{"a": "float32", "b": "float32", "lengths": "int64"}])
def linear_scan(
    a: Sequences,
    b: Sequences,
    *,
    lengths: Lengths | None = None,
    h0: Rows | None = None,
    reverse: og.Comptime[bool] = False,
) -> Sequences:
    """Every h[t] = a[t] * h[t - 1] + b[t], from `h0` or zeros. With `reverse`, h[t + 1] stands for h[t - 1]."""

    def step(h: og.Tensor, now: tuple[og.Tensor, og.Tensor]) -> tuple[og.Tensor, og.Tensor]:
        decay, drive = now
        h = decay * h + drive
        return h, h

    _, states = og.scan(step, 0.0 if h0 is None else h0, (a, b), "time", lengths=lengths, reverse=reverse)
    return states
