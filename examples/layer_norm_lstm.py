"""A layer-normalised LSTM. `recur` turns the cell into a layer with lengths, both directions and a backward."""

from typing import Annotated, NamedTuple

import numpy as np

import opgen as og
from opgen.specs.recurrent import Inputs, Lengths, Outputs, RNNWeights, recur


class Weights(NamedTuple):
    linear: RNNWeights
    gain: Annotated[og.Float, "gate unit"]
    shift: Annotated[og.Float, "gate unit"]


def normalize(x):
    return (x - og.mean(x, "unit")) * og.rsqrt(og.var(x, "unit") + 1e-5)


def cell(weights, x, h, c):
    gates = og.split(weights.linear.from_input(x) + weights.linear.from_state(h), "gates", gate=4, unit=None)
    i, f, g, o = og.unstack(normalize(gates) * weights.gain + weights.shift, "gate")
    c = og.sigmoid(f) * c + og.sigmoid(i) * og.tanh(g)
    h = og.sigmoid(o) * og.tanh(normalize(c))
    return h, c


@og.op
def layer_norm_lstm(x: Inputs, forward: Weights, backward: Weights | None, lengths: Lengths) -> Outputs:
    return recur(cell, x, forward, backward, lengths=lengths, initial=[None, None])[0]


def main():
    rng = np.random.default_rng(0)

    def weights(feature=8, hidden=16):
        linear = RNNWeights(*(rng.standard_normal((4 * hidden, n), np.float32) for n in (feature, hidden)))
        return Weights(linear, np.ones((4, hidden), np.float32), np.zeros((4, hidden), np.float32))

    x, lengths = rng.standard_normal((3, 10, 8), np.float32), np.array([4, 10, 7])
    y, pullback = layer_norm_lstm.vjp(x, weights(), weights(), lengths)
    gradients = pullback(np.ones_like(y))
    print(f"outputs {y.shape}, gradient of the gains {gradients['forward'].gain.shape}")


if __name__ == "__main__":
    main()
