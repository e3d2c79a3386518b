"""A linear layer, whose weight is a matrix or a structure."""

from typing import Any, Self

import numpy as np
import torch

from opgen.errors import ArgumentError
from opgen.generated import dense
from opgen.language.annotations import Accepts, Float
from opgen.language.survey import slots
from opgen.nn.casting import autocast
from opgen.specs.activations import Activation
from opgen.support import containers
from opgen.tree.layout import declared_items, is_fixed

_Held = dict[tuple[int, bool], Any]  # by an array's id and whether it is trained, so that a tied array stays one


def _tensor(array: Any, trained: bool, held: _Held) -> Any:
    """A parameter or a buffer. It shares a tensor's memory, and a Parameter that is trained stays the same object."""
    if (id(array), trained) not in held:
        tensor = array if isinstance(array, torch.Tensor) else torch.tensor(array)
        if trained and tensor.is_floating_point():
            tensor = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor.detach())
        else:
            tensor = tensor.detach()
        held[id(array), trained] = tensor
    return held[id(array), trained]


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _filled(shell: Any, keys: tuple[Any, ...], items: list[Any], others: tuple[tuple[str, Any], ...]) -> Any:
    """`containers.rebuild`, in steps that torch.compile can trace."""
    if isinstance(shell, tuple):
        return tuple.__new__(type(shell), items)
    if isinstance(shell, (list, dict)):
        return items if isinstance(shell, list) else dict(zip(keys, items))
    twin = object.__new__(type(shell))
    for key, item in (*others, *zip(keys, items)):
        object.__setattr__(twin, key, item)
    return twin


class StructuredWeight(torch.nn.Module):
    """A structure's arrays as parameters and buffers, each under its field's name."""

    def __init__(self, structure: Any, accepts: Accepts | None, held: _Held, parents: tuple[Any, ...] = ()) -> None:
        super().__init__()
        containers.check_depth(structure, "weight", parents)
        keys, items = containers.children(structure) or ((), ())
        self._keys, self._sizes = tuple(keys), dict[str, int]()
        self._names: dict[int, str] = {}  # of the items that are held as attributes, by position
        self._cast: list[int] = []  # the positions that take any float dtype, and so follow autocast
        for number, (key, item, declared) in enumerate(zip(keys, items, declared_items(structure, keys, accepts))):
            if containers.children(item) is not None:
                self._hold(number, key, StructuredWeight(item, declared, held, (*parents, structure)))
            elif _is_array(item):
                self._hold(number, key, _tensor(item, not (declared and is_fixed(declared, item)), held))
                if declared and declared.tensor:
                    self._sizes |= dict(zip(declared.tensor.names_for(item.ndim) or (), item.shape))
                    self._cast += [number] * (declared.tensor.kind is Float)
        self._items = tuple(None if number in self._names else item for number, item in enumerate(items))
        self._shell = containers.rebuild(structure, keys, self._items)
        cls: type = type(structure)
        names = (*getattr(structure, "__dict__", ()), *slots(cls))
        self._others = tuple((n, getattr(structure, n)) for n in names if n not in keys and hasattr(structure, n))

    def _hold(self, number: int, key: Any, value: Any) -> None:
        name = str(key).replace(".", "_") or "_"
        while hasattr(self, name):  # a field may be called `half` or `type`, as a method of Module is
            name += "_"
        self._names[number] = name
        if isinstance(value, torch.nn.Module | torch.nn.Parameter):
            setattr(self, name, value)
        else:
            self.register_buffer(name, value)

    def forward(self) -> Any:
        """The structure, with the present parameters and buffers."""
        items = list(self._items)
        for number, name in self._names.items():
            item = getattr(self, name)
            items[number] = item() if callable(item) else autocast(item) if number in self._cast else item
        return _filled(self._shell, self._keys, items, self._others)


class Dense(torch.nn.Linear):
    """`torch.nn.Linear`, with an activation in the kernel that adds the bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = "identity",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    @classmethod
    def from_weight(cls, weight: Any, bias: Any = None, activation: Activation = "identity") -> Self:
        """A layer that holds a matrix, or any structure that `dense` takes, such as `LowRank`.

        A float array becomes a parameter, unless its field is frozen or a scalar. Other arrays become buffers.
        """
        structured = containers.children(weight) is not None and hasattr(weight, "apply")
        if not (structured or (_is_array(weight) and weight.ndim == 2)):
            raise ArgumentError(
                "weight must be a matrix of PyTorch or NumPy, or a dataclass or NamedTuple with an `apply` method."
            )
        if bias is not None and not (_is_array(bias) and bias.ndim == 1):
            raise ArgumentError("bias must be a vector of PyTorch or NumPy, or None.")
        held: _Held = {}
        layer = cls(1, 1, device="meta", activation=activation)
        del layer.weight
        layer.weight = StructuredWeight(weight, None, held) if structured else _tensor(weight, True, held)
        layer.bias = None if bias is None else _tensor(bias, True, held)
        sizes = layer.weight._sizes if structured else dict(zip(("fan_out", "fan_in"), weight.shape))
        layer.in_features, layer.out_features = sizes.get("fan_in"), sizes.get("fan_out")
        return layer

    def reset_parameters(self) -> None:
        if isinstance(self.weight, StructuredWeight):
            raise ArgumentError("A structured weight has no default values. Initialize `parameters()` yourself.")
        super().reset_parameters()

    def forward(self, x: Any) -> Any:
        weight = self.weight() if isinstance(self.weight, StructuredWeight) else autocast(self.weight)
        return dense(autocast(x), weight, autocast(self.bias), activation=self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
