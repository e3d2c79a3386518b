"""GroupNorm and BatchNorm: statistics over several axes, and over the leading one."""

from typing import Annotated

import numpy as np

import opgen as og


@og.op(examples=[{"channel": 320, "height": 64, "width": 64, "groups": 32, "x": "float16"}])
def group_norm(
    x: Annotated[og.Float, "batch channel height width"],
    weight: Annotated[og.Float, "channel"],
    bias: Annotated[og.Float, "channel"],
    eps: float = 1e-5,
    *,
    groups: og.Comptime[int],
) -> Annotated[og.Float, "batch channel height width"]:
    """Normalises each image's `groups` runs of channels."""
    grouped = og.split(x, "channel", group=groups, member=None)
    within = ("member", "height", "width")
    normed = (grouped - og.mean(grouped, within)) * og.rsqrt(og.var(grouped, within) + eps)
    return og.merge(normed, ("group", "member"), into="channel") * weight + bias


@og.op(examples=[{"height": 56, "width": 56, "x": "float16"}], dynamic=["batch"])
def batch_norm(
    x: Annotated[og.Float, "batch channel height width"],
    weight: Annotated[og.Float, "channel"],
    bias: Annotated[og.Float, "channel"],
    eps: float = 1e-5,
) -> tuple[
    Annotated[og.Float, "batch channel height width"],
    Annotated[og.WideFloat, "channel"],
    Annotated[og.WideFloat, "channel"],
]:
    """Normalises each channel over the batch. Also gives its mean and variance, for the running averages."""
    across = ("batch", "height", "width")
    mean, variance = og.mean(x, across), og.var(x, across)
    y = (x - mean) * og.rsqrt(variance + eps) * weight + bias
    return y, mean, variance


def main():
    x = 5 + 2 * np.random.default_rng(0).standard_normal((4, 8, 6, 6), np.float32)
    weight, bias = np.ones(8, np.float32), np.zeros(8, np.float32)
    y = group_norm(x, weight, bias, groups=2)
    print(f"group_norm: the first group has mean {y[0, :4].mean():.3f} and variance {y[0, :4].var():.3f}")
    y, mean, variance = batch_norm(x, weight, bias)
    print(f"batch_norm: the first channel had mean {mean[0]:.3f} and variance {variance[0]:.3f}")


if __name__ == "__main__":
    main()
