"""Dropout. No mask is stored: the backward draws it again from the key."""

from typing import Annotated

import opgen as og

UNIFORM_STEPS = 2**24  # the values that og.uniform can take
SELU_FLOOR = -1.7580993408473766  # SELU at -inf


def _require_probability(p: float) -> None:
    og.require((p >= 0) & (p <= 1), "p is the probability of dropping an element: pass a number from 0 to 1.")


def _draw_mask(p: float, key: og.Key, axes: tuple[str, ...]) -> og.Tensor:
    """True where an element stays. The threshold is exact in float32, so that every dtype gets the same mask."""
    threshold = og.round(p * UNIFORM_STEPS) / UNIFORM_STEPS
    return og.uniform(key, axes) >= threshold


def _axes_at(x: og.Tensor, dims: int | tuple[int, ...]) -> tuple[str, ...]:
    positions, rank = (dims,) if isinstance(dims, int) else dims, len(x.axes)
    valid = f"positions from {-rank} to {rank - 1}" if rank else "()"
    og.require(all(-rank <= d < rank for d in positions), f"dims={dims}, but x has {rank} axes: pass {valid}, or None.")
    chosen = sorted({d % rank for d in positions})
    og.require(len(chosen) == len(positions), f"dims={dims} names an axis twice: pass each position once.")
    return tuple(x.axes[d] for d in chosen)


@og.op(examples=[{"x": "float32"}, {"x": "bfloat16"}])
def dropout(
    x: Annotated[og.Float, "..."],
    p: float = 0.5,
    key: og.Key | None = None,
    *,
    training: og.Comptime[bool] = True,
    dims: og.Comptime[int | tuple[int, ...] | None] = None,
) -> Annotated[og.Float, "..."]:
    """Zeroes each element with probability `p`, and divides the others by 1 - p.

    The mask varies along the positions in `dims`, by default all, and is shared along the rest.
    """
    _require_probability(p)
    axes = ("...",) if dims is None else _axes_at(x, dims)
    if not training:
        return x
    keep = _draw_mask(p, key, axes)
    scale = og.where(p < 1, 1 / (1 - p), 0)
    return og.where(keep, x * scale, 0)


@og.op(examples=[{"x": "float32"}])
def alpha_dropout(
    x: Annotated[og.Float, "..."],
    p: float = 0.5,
    key: og.Key | None = None,
    *,
    training: og.Comptime[bool] = True,
) -> Annotated[og.Float, "..."]:
    """Dropout for SELU networks: sets elements to SELU's floor, then restores mean 0 and variance 1."""
    _require_probability(p)
    if not training:
        return x
    keep = _draw_mask(p, key, ("...",))
    scale = og.where(p < 1, og.rsqrt((1 - p) * (1 + p * SELU_FLOOR**2)), 0)
    shift = -scale * SELU_FLOOR * p
    return og.where(keep, x, SELU_FLOOR) * scale + shift
