"""What scans store of their steps."""

from typing import Annotated

import numpy as np
import pytest
import torch
from torch_twin import assert_matches

import opgen as og

Bodies = Annotated[og.Float, "i xyz=3"]
Steps = Annotated[og.Float, "batch time feature"]


@og.op
def fall(q: Bodies, masses: Annotated[og.Float, "j"]) -> Bodies:
    def step(q, _):
        apart = og.rename(q, i="j") - q
        return q + 0.01 * og.sum(masses * apart * og.rsqrt(og.sum(apart * apart, "xyz") + 1) ** 3, "j"), None

    return og.scan(step, q, None, og.axis("step", 40))[0]


def fallen(q, masses):
    for _ in range(40):
        apart = q[None] - q[:, None]
        q = q + 0.01 * (masses[:, None] * apart * ((apart**2).sum(2, keepdim=True) + 1) ** -1.5).sum(1)
    return q


@og.op
def march(rays: Bodies, centres: Annotated[og.Float, "sphere xyz"]) -> Annotated[og.Float, "i step"]:
    """Its gradient compares each distance with the least, so both must have the same rounding."""

    def step(t, _):
        nearest = og.min(og.sqrt(og.sum((t * rays - centres) ** 2, "xyz")), "sphere")
        return t + 0.1 * nearest, nearest

    return og.scan(step, og.full(1.0, "i"), None, og.axis("step", 40))[1]


def marched(rays, centres):
    t, found = torch.ones(len(rays), 1, dtype=rays.dtype), []
    for _ in range(40):
        found.append(((t * rays)[:, None] - centres).norm(dim=2).amin(1, keepdim=True))
        t = t + 0.1 * found[-1]
    return torch.cat(found, 1)


@og.op
def spike(x: Steps) -> Steps:
    def step(level, x):
        level = 0.9 * level + x
        fired = og.sigmoid(4 * (level - 1))
        return level * (1 - fired), fired

    return og.scan(step, 0.0, x, "time")[1]


@og.op(dynamic=["blob"])
def splat(pixels: Bodies, blobs: Annotated[og.Float, "blob xyz"]) -> Annotated[og.Float, "i xyz"]:
    alpha = 0.5 * og.exp(-og.sum((pixels - blobs) ** 2, "xyz"))
    return og.sum(og.shift(og.cumprod(1 - alpha, "blob"), "blob", 1, fill=1) * alpha * blobs, "blob")


def splatted(pixels, blobs):
    alpha = 0.5 * torch.exp(-(torch.cdist(pixels, blobs) ** 2))
    return (torch.cumprod(1 - alpha, 1) / (1 - alpha) * alpha) @ blobs


@pytest.mark.parametrize(
    ("op", "twin", "shapes"),
    [(fall, fallen, [(20, 3), (20,)]), (march, marched, [(9, 3), (12, 3)]), (splat, splatted, [(21, 3), (17, 3)])],
    ids=["fall", "march", "splat"],
)
def test_it_gives_pytorchs_results(op, twin, shapes):
    rng = np.random.default_rng(0)
    with og.config(workspace=1024):
        assert_matches(op, twin, *map(rng.standard_normal, shapes))


@pytest.mark.parametrize(
    ("op", "arrays", "most"),
    [
        (fall, {"q": "f32[4096, 3]", "masses": "f32[4096]"}, 2**27),  # the pairs of all steps take 2.5 GiB
        (march, {"rays": "f32[1048576, 3]", "centres": "f32[64, 3]"}, 2**31),  # and here 10 GiB
        (spike, {"x": "f32[256, 128, 2048]"}, 2**28),
        (splat, {"pixels": "f32[2073600, 3]", "blobs": "f32[5000, 3]"}, 2**31),
    ],
    ids=["fall", "march", "spike", "splat"],
)
def test_its_memory_is_that_of_its_carries(op, arrays, most):
    assert op.specialize(**arrays).cost().peak_bytes <= most
