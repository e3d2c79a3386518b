"""Recurrent layers that padding cannot change, and `recur`, which makes one from any cell.

Inside a cell, a state's axis is "unit". Outside it is "hidden", which is also the axis that `w_hh` contracts.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import opgen as og

Inputs = Annotated[og.Float, "batch time feature"]
Outputs = Annotated[og.Float, "batch time output"]
State = Annotated[og.Float, "direction batch hidden"]
Lengths = Annotated[og.Int, "batch"]


class RNNWeights(NamedTuple):
    """One direction of one layer, in PyTorch's layout: each gate is `hidden` rows of "gates"."""

    w_ih: Annotated[og.Float, "gates feature"]
    w_hh: Annotated[og.Float, "gates hidden"]
    b_ih: Annotated[og.Float, "gates"] | None = None
    b_hh: Annotated[og.Float, "gates"] | None = None

    @classmethod
    def from_torch(cls, module: Any, layer: int = 0, reverse: bool = False) -> Self:
        """The parameters of a `torch.nn.RNN`, `GRU` or `LSTM`. They are not copied, so gradients reach the module."""
        suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
        if not hasattr(module, f"weight_ih{suffix}"):
            direction = "reverse" if reverse else "forward"
            raise og.ArgumentError(f"this {type(module).__name__} has no {direction} direction in layer {layer}.")
        if getattr(module, "proj_size", 0):
            raise og.ArgumentError("RNNWeights has no projection. Write a cell with one, and run it with recur.")
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return cls(*(getattr(module, name + suffix, None) for name in names))

    def from_input(self, x: og.Tensor) -> og.Tensor:
        """The input's share of the gates. It does not depend on the state, so it leaves the loop."""
        projected = og.dot(x, self.w_ih, "feature")
        return projected if self.b_ih is None else projected + self.b_ih

    def from_state(self, h: og.Tensor) -> og.Tensor:
        """The previous state's share of the gates."""
        previous = og.rename(h, unit="hidden")
        recurrent = og.dot(previous, self.w_hh, "hidden")
        return recurrent if self.b_hh is None else recurrent + self.b_hh

    def split(self, gates: og.Tensor, count: int) -> tuple[og.Tensor, ...]:
        """Each of the `count` gates, along "unit"."""
        rows, hidden = int(og.size("gates", of=self.w_hh)), int(og.size("hidden", of=self.w_hh))
        og.require(rows == count * hidden, f"this cell needs {count} * {hidden} rows in w_hh, which has {rows}.")
        return og.unstack(og.split(gates, "gates", gate=count, unit=None), "gate")


def recur(
    cell: Callable[..., tuple[og.Tensor, ...]],
    x: og.Tensor,
    forward: Any,
    backward: Any = None,
    *,
    lengths: og.Tensor | None = None,
    initial: Sequence[og.Tensor | None] = (None,),
) -> tuple[og.Tensor, ...]:
    """Runs a cell along "time" with the `forward` weights, and from each sequence's end with the `backward` ones.

    `cell(weights, x, *states)` gives a tuple of the next states, of which the first is also its output. `initial` has
    a "direction batch hidden" tensor for each state, or None for zeros. The result is the outputs of the directions
    side by side along "output", then each final state.
    """
    directions = [forward] if backward is None else [forward, backward]

    def by_direction(state: og.Tensor | None) -> Sequence[og.Tensor | float]:
        if state is None:
            return [0.0] * len(directions)
        parts = og.unstack(og.rename(state, hidden="unit"), "direction")
        og.require(len(parts) == len(directions), f"'direction' must have size {len(directions)}, not {len(parts)}.")
        return parts

    def run(weights: Any, start: tuple[og.Tensor | float, ...], reverse: bool) -> tuple[Any, Any]:
        def step(states: tuple[og.Tensor, ...], x: og.Tensor) -> tuple[tuple[og.Tensor, ...], og.Tensor]:
            states = cell(weights, x, *states)
            return states, states[0]

        return og.scan(step, start, x, "time", lengths=lengths, reverse=reverse)

    finals, outputs = zip(*map(run, directions, zip(*map(by_direction, initial)), (False, True)))
    y = og.concat(outputs, "unit", "output")
    return y, *(og.rename(og.stack(state, "direction"), unit="hidden") for state in zip(*finals))


_EXAMPLE = {"feature": 32, "hidden": 64, "lengths": "int64", "forward.b_ih": "float32", "forward.b_hh": "float32"}


@og.op(examples=[_EXAMPLE | {"gates": 64}])
def rnn(
    x: Inputs,
    forward: RNNWeights,
    backward: RNNWeights | None = None,
    *,
    lengths: Lengths | None = None,
    h0: State | None = None,
    activation: og.Comptime[Literal["tanh", "relu"]] = "tanh",
) -> tuple[Outputs, State]:
    """An Elman layer: every output, and the last state."""
    squash = og.tanh if activation == "tanh" else og.relu

    def cell(weights: RNNWeights, x: og.Tensor, h: og.Tensor) -> tuple[og.Tensor]:
        (total,) = weights.split(weights.from_input(x) + weights.from_state(h), 1)
        h = squash(total)
        return (h,)

    y, h = recur(cell, x, forward, backward, lengths=lengths, initial=[h0])
    return y, h


@og.op(examples=[_EXAMPLE | {"gates": 3 * 64}])
def gru(
    x: Inputs,
    forward: RNNWeights,
    backward: RNNWeights | None = None,
    *,
    lengths: Lengths | None = None,
    h0: State | None = None,
    activation: og.Comptime[Literal["tanh", "relu"]] = "tanh",
) -> tuple[Outputs, State]:
    """A gated recurrent layer: every output, and the last state. The reset gate acts after `w_hh`, as in PyTorch."""
    squash = og.tanh if activation == "tanh" else og.relu

    def cell(weights: RNNWeights, x: og.Tensor, h: og.Tensor) -> tuple[og.Tensor]:
        x_reset, x_update, x_new = weights.split(weights.from_input(x), 3)
        h_reset, h_update, h_new = weights.split(weights.from_state(h), 3)
        reset = og.sigmoid(x_reset + h_reset)
        update = og.sigmoid(x_update + h_update)
        candidate = squash(x_new + reset * h_new)
        h = candidate + update * (h - candidate)
        return (h,)

    y, h = recur(cell, x, forward, backward, lengths=lengths, initial=[h0])
    return y, h


@og.op(examples=[_EXAMPLE | {"gates": 4 * 64}])
def lstm(
    x: Inputs,
    forward: RNNWeights,
    backward: RNNWeights | None = None,
    *,
    lengths: Lengths | None = None,
    h0: State | None = None,
    c0: State | None = None,
) -> tuple[Outputs, State, State]:
    """A long short-term memory layer: every output, the last state and the last cell state."""

    def cell(weights: RNNWeights, x: og.Tensor, h: og.Tensor, c: og.Tensor) -> tuple[og.Tensor, og.Tensor]:
        gates = weights.from_input(x) + weights.from_state(h)
        i, f, g, o = weights.split(gates, 4)
        admit, keep, candidate, emit = og.sigmoid(i), og.sigmoid(f), og.tanh(g), og.sigmoid(o)
        c = keep * c + admit * candidate
        h = emit * og.tanh(c)
        return h, c

    y, h, c = recur(cell, x, forward, backward, lengths=lengths, initial=[h0, c0])
    return y, h, c
