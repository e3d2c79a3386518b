"""Stacked recurrent layers."""

import math
from typing import Any, ClassVar, Literal

import torch

from opgen.errors import ArgumentError
from opgen.generated import RNNWeights, dropout, gru, lstm, rnn
from opgen.nn.casting import autocast


class _Recurrent(torch.nn.Module):
    """Stacked layers. It is no `torch.nn.RNNBase`, since `torch.compile` refuses every subclass of that one's."""

    _GATES: ClassVar[int]
    _STATES: ClassVar[tuple[str, ...]] = ("h0",)
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers) < 1 or not 0 <= dropout <= 1:
            raise ArgumentError("input_size, hidden_size and num_layers must be positive, and dropout from 0 to 1.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        rows, suffixes = self._GATES * hidden_size, ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            features = hidden_size * len(suffixes) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, features), "weight_hh": (rows, hidden_size)}
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for suffix in suffixes:
                for name, shape in shapes.items():
                    parameter = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    self.register_parameter(f"{name}_l{layer}{suffix}", parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: unlike cuDNN, the kernels do not need the weights in one buffer."""

    @property
    def all_weights(self) -> list[list[Any]]:
        """The parameters of each layer and direction."""
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        suffixes = ("", "_reverse") if self.bidirectional else ("",)
        layers = range(self.num_layers)
        return [[getattr(self, f"{name}_l{n}{suffix}") for name in names] for n in layers for suffix in suffixes]

    def extra_repr(self) -> str:
        names = ("num_layers", "bias", "batch_first", "dropout", "bidirectional")
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *(f"{n}={getattr(self, n)}" for n in names)])

    def _layer(self, x: Any, *weights: RNNWeights, **given: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Any, Any]:
        """The last layer's outputs, and every layer's final state. `lengths` takes the place of packing."""
        if not isinstance(x, torch.Tensor) or x.ndim not in (2, 3):
            raise ArgumentError(
                "x must be a tensor of 2 or 3 axes. In place of a PackedSequence, pad and pass lengths."
            )
        directions, batched = (False, True) if self.bidirectional else (False,), x.ndim == 3
        states = [] if hx is None else list(hx) if isinstance(hx, tuple | list) else [hx]
        count = self.num_layers * len(directions)
        if hx is not None and (len(states) != len(self._STATES) or any(len(state) != count for state in states)):
            raise ArgumentError(f"hx must be {' and '.join(self._STATES)}, with a first axis of size {count}.")
        x = autocast(x)
        if not batched:
            x, states = x[None], [state[:, None] for state in states]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        finals = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = dropout(x, self.dropout)
            first = layer * len(directions)
            initial = {name: state[first : first + len(directions)] for name, state in zip(self._STATES, states)}
            weights = [RNNWeights.from_torch(self, layer, reverse) for reverse in directions]
            x, *final = self._layer(x, *weights, lengths=lengths, **initial)
            finals.append(final)
        states = [torch.cat(by_layer) for by_layer in zip(*finals)]
        if not batched:
            x, states = x[0], [state[:, 0] for state in states]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return x, tuple(states) if len(states) > 1 else states[0]


class RNN(_Recurrent):
    _GATES = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity

    def _layer(self, x: Any, *weights: RNNWeights, **given: Any) -> tuple[Any, ...]:
        return rnn(x, *weights, activation=self.nonlinearity, **given)


class GRU(_Recurrent):
    _GATES = 3

    def _layer(self, x: Any, *weights: RNNWeights, **given: Any) -> tuple[Any, ...]:
        return gru(x, *weights, **given)


class LSTM(_Recurrent):
    _GATES = 4
    _STATES = ("h0", "c0")

    def _layer(self, x: Any, *weights: RNNWeights, **given: Any) -> tuple[Any, ...]:
        return lstm(x, *weights, **given)
