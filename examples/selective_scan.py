"""Mamba's selective scan: each channel has a small state, and the input decides how it moves."""

from typing import Annotated

import numpy as np

import opgen as og

Channels = Annotated[og.Float, "batch time channel"]
Selection = Annotated[og.Float, "batch time state"]


@og.op
def selective_scan(
    u: Channels,
    delta: Channels,
    a: Annotated[og.Float, "channel state"],
    b: Selection,
    c: Selection,
    skip: Annotated[og.Float, "channel"],
    lengths: Annotated[og.Int, "batch"] | None = None,
) -> Channels:
    def step(h, now):
        u, delta, b, c = now
        dt = og.softplus(delta)
        h = og.exp(dt * a) * h + dt * u * b
        return h, og.sum(h * c, "state") + skip * u

    return og.scan(step, 0.0, (u, delta, b, c), "time", lengths=lengths)[1]


def main():
    rng = np.random.default_rng(0)
    u, delta = rng.standard_normal((2, 2, 50, 8), np.float32)
    b, c = rng.standard_normal((2, 2, 50, 16), np.float32)
    a = -np.tile(np.arange(1, 17, dtype=np.float32), (8, 1))
    y, pullback = selective_scan.vjp(u, delta, a, b, c, np.ones(8, np.float32))
    print(f"outputs {y.shape}, gradient of a {pullback(np.ones_like(y))['a'].shape}")


if __name__ == "__main__":
    main()
