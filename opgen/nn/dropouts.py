"""Dropout layers, each with an optional generator of its own."""

from typing import Any

import torch

from opgen.errors import ArgumentError
from opgen.generated import alpha_dropout, dropout
from opgen.ir.keys import Key
from opgen.random import Generator

_STATE_FIELDS = ("version", "key", "position")


class _Drawing(torch.nn.Module):
    """Adds `rng` to a dropout of PyTorch's. Its state is a tensor in the `state_dict`, so safetensors can store it."""

    rng: Generator | None = None

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rng: int | Key | Generator | None = None) -> None:
        super().__init__(p, inplace)
        self.rng = rng if rng is None or isinstance(rng, Generator) else Generator(rng)

    def _key(self, given: Any) -> Any:
        return self.rng if given is None else given

    def _drop(self, x: Any, key: Any, dims: int | tuple[int, ...] | None) -> Any:
        if not self.training:
            return x
        if self.inplace:  # autograd may keep the op's input, so that must not be the tensor that is overwritten
            return x.copy_(dropout(x.clone(), self.p, self._key(key), dims=dims))
        return dropout(x, self.p, self._key(key), dims=dims)

    def _drop_channels(self, x: Any, key: Any, spatial: int) -> Any:
        if x.ndim - spatial not in (1, 2):
            raise ArgumentError(
                f"{type(self).__name__} takes a batch axis or none, a channel axis and {spatial} more, "
                f"and x has shape {tuple(x.shape)}."
            )
        return self._drop(x, key, tuple(range(x.ndim - spatial)))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.rng is not None:
            state = self.rng.state
            words = torch.tensor([state[name] for name in _STATE_FIELDS], dtype=torch.uint64, device="cpu")
            destination[f"{prefix}rng_state"] = words.view(torch.int64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """With no state to load, as from PyTorch's own module, the generator stays where it is."""
        name = f"{prefix}rng_state"
        if self.rng is not None and name in state_dict:
            words = state_dict.pop(name)
            if words.dtype != torch.int64 or words.shape != (len(_STATE_FIELDS),):
                raise ArgumentError(
                    f"{name} must be the 3 int64 numbers that state_dict gave, and is {words.dtype} of shape "
                    f"{tuple(words.shape)}. Convert only the float tensors of a state_dict."
                )
            self.rng.state = {field: word % 2**64 for field, word in zip(_STATE_FIELDS, words.tolist())}
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Dropout(_Drawing, torch.nn.Dropout):
    """The mask varies along the positions in `dims`, by default all, and is shared along the rest."""

    dims: int | tuple[int, ...] | None = None

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        rng: int | Key | Generator | None = None,
        dims: int | tuple[int, ...] | list[int] | None = None,
    ) -> None:
        super().__init__(p, inplace, rng=rng)
        self.dims = tuple(dims) if isinstance(dims, list) else dims

    def forward(self, x: Any, key: Any = None) -> Any:
        return self._drop(x, key, self.dims)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.dims is None else f", dims={self.dims}")


class AlphaDropout(_Drawing, torch.nn.AlphaDropout):
    def forward(self, x: Any, key: Any = None) -> Any:
        return alpha_dropout(x, self.p, self._key(key)) if self.training else x


class Dropout1d(_Drawing, torch.nn.Dropout1d):
    def forward(self, x: Any, key: Any = None) -> Any:
        return self._drop_channels(x, key, 1)


class Dropout2d(_Drawing, torch.nn.Dropout2d):
    def forward(self, x: Any, key: Any = None) -> Any:
        return self._drop_channels(x, key, 1 if x.ndim == 3 else 2)  # PyTorch reads three axes as a batch too


class Dropout3d(_Drawing, torch.nn.Dropout3d):
    def forward(self, x: Any, key: Any = None) -> Any:
        return self._drop_channels(x, key, 3)
