"""The real-gated linear recurrent unit of Griffin and RecurrentGemma: gates around the library's `linear_scan`."""

from typing import Annotated, NamedTuple

import numpy as np

import opgen as og
from opgen.specs.sequences import Lengths, Sequences, linear_scan


class Gate(NamedTuple):
    weight: Annotated[og.Float, "gated feature"]
    bias: Annotated[og.Float, "gated"]

    def opening(self, x):
        return og.rename(og.sigmoid(og.dot(x, self.weight, "feature") + self.bias), gated="feature")


@og.op
def rg_lru(
    x: Sequences, recurrence: Gate, admission: Gate, rate: Annotated[og.Float, "feature"], lengths: Lengths
) -> Sequences:
    log_decay = -8 * og.softplus(rate) * recurrence.opening(x)
    scale = og.sqrt(-og.expm1(2 * log_decay))  # sqrt(1 - decay**2), which stays accurate as the decay nears 1
    return linear_scan(og.exp(log_decay), scale * admission.opening(x) * x, lengths=lengths)


def main():
    rng, width = np.random.default_rng(0), 32
    x, lengths = rng.standard_normal((2, 100, width), np.float32), np.array([100, 60])
    gates = [Gate(rng.standard_normal((width, width), np.float32) / 6, np.zeros(width, np.float32)) for _ in range(2)]
    h, pullback = rg_lru.vjp(x, *gates, np.linspace(-7, -2, width, dtype=np.float32), lengths)
    print(f"states {h.shape}, gradient of the rates {pullback(np.ones_like(h))['rate'].shape}")


if __name__ == "__main__":
    main()
