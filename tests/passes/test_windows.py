"""Gathers at sliding positions and by several coordinates, against PyTorch's own convolutions, pools and sampling."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_twin import assert_matches

import opgen as og

Images = Annotated[og.Float, "batch channel row column"]
Signals = Annotated[og.Float, "batch time"]
Points = Annotated[og.Float, "batch point"]


@og.op
def blur_twice(x: Images, taps: Annotated[og.Float, "channel i=3 j=3"]) -> Images:
    for dilation in (1, 2):
        rows = og.gather(x, "row", og.arange("row") + dilation * (og.arange("i") - 1), fill=0)
        near = og.gather(rows, "column", og.arange("column") + dilation * (og.arange("j") - 1), fill=0)
        x = og.sum(near * taps, ("i", "j"))
    return x


def blurred_twice(x, taps):
    for dilation in (1, 2):
        x = F.conv2d(x, taps[:, None], padding=dilation, dilation=dilation, groups=len(taps))
    return x


@og.op
def pool(x: Images) -> Annotated[og.Float, "batch channel y z"]:
    y, z = (og.arange(og.axis(new, (og.size(old) + 1) // 2)) for new, old in (("y", "row"), ("z", "column")))
    rows = og.gather(x, "row", 2 * y + og.arange(og.axis("i", 3)) - 1, fill=-math.inf)
    return og.max(og.gather(rows, "column", 2 * z + og.arange(og.axis("j", 3)) - 1, fill=-math.inf), ("i", "j"))


@og.op(dynamic=["time"])
def frames(x: Signals, gains: Annotated[og.Float, "frame"]) -> Annotated[og.Float, "batch frame tap"]:
    return og.gather(x, "time", 30 * og.arange("frame") + og.arange(og.axis("tap", 100)), fill=0) * gains


def framed(x, gains):
    return F.pad(x, (0, 30 * len(gains) + 100)).unfold(1, 100, 30)[:, : len(gains)] * gains[:, None]


@og.op
def smooth_edges(x: Signals) -> Signals:
    """A clip sends several entries to one target, and a fill drops them."""
    near = og.clip(og.arange("time") + og.arange(og.axis("tap", 5)) - 2, 0, og.size("time") - 1)
    return og.mean(og.gather(x, "time", near), "tap")


@og.op
def sample(x: Images, u: Points, v: Points) -> Annotated[og.Float, "batch channel point"]:
    def along(x, axis, at):
        low = og.floor(at)
        below, above = (og.gather(x, axis, og.cast(low, "int64") + step, fill=0) for step in (0, 1))
        return below + (at - low) * (above - below)

    return along(along(x, "row", u), "column", v)


def sampled(x, u, v):
    grid = torch.stack([v / (x.shape[3] - 1), u / (x.shape[2] - 1)], -1) * 2 - 1
    return F.grid_sample(x, grid[:, None], align_corners=True)[:, :, 0]


CASES = {
    "blur_twice": (blur_twice, blurred_twice, [(2, 3, 19, 21), (3, 3, 3)]),
    "pool": (pool, lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 3, 19, 22)]),
    "frames": (frames, framed, [(2, 300), (11,)]),
    "no frames": (frames, framed, [(2, 300), (0,)]),
    "edges": (smooth_edges, lambda x: F.avg_pool1d(F.pad(x, (2, 2), "replicate"), 5, 1), [(2, 300)]),
    "sample": (sample, sampled, [(2, 3, 5, 7), (2, 300), (2, 300)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_pytorchs_results(name):
    (op, twin, shapes), rng = CASES[name], np.random.default_rng(0)
    with og.config(sanitize=True):
        assert_matches(op, twin, *(rng.uniform(-2, 7, shape) for shape in shapes))


@pytest.mark.parametrize(
    ("op", "arrays", "most"),
    [
        (blur_twice, {"x": "f32[64, 128, 56, 56]", "taps": "f32[128, 3, 3]"}, 3 * 2**27),
        (pool, {"x": "f32[64, 128, 56, 56]"}, 2**26),
        (frames, {"x": "f32[64, 160000]", "gains": "f32[5000]"}, 2**22),
    ],
    ids=["blur_twice", "pool", "frames"],
)
def test_the_gradient_of_a_window_sorts_nothing_and_stores_no_taps(op, arrays, most):
    cost = op.specialize(**arrays).cost()
    assert "sort" not in {step.name for step in cost.steps}
    assert cost.peak_bytes < most


def test_a_sample_does_not_visit_whole_rows():
    def instructions(width):
        points = dict.fromkeys("uv", "f32[4, 1000000]")
        return sum(step.instructions for step in sample.specialize(x=f"f32[4, 8, 64, {width}]", **points).cost().steps)

    assert instructions(256) < 1.5 * instructions(16)
    assert instructions(1024) < 1.2e9  # with few entries for each target, most of the work is in the targets' loops
