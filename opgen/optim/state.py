"""What an optimizer keeps for each trainable, and the plain data that it is saved as.

Format 1 has step counts and moments. Format 2 adds master copies, and the state of Python floats under "numbers".
"""

import dataclasses
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.ir.keys import whole_number
from opgen.runtime.arrays import Shape, adapter_of
from opgen.tree.layout import Trainable

VERSION = 2
MASTER = "master"  # a half-precision parameter in float32. It is kept as one more moment.

_TORCH_SAVE_PROTOCOL = 2


@dataclasses.dataclass
class State:
    """One trainable's past. Its moments are made when they are first needed."""

    step: int = 0
    moments: dict[str, Any] = dataclasses.field(default_factory=dict)


def has_master(trainable: Trainable) -> bool:
    return dtypes.itemsize(trainable.dtype) < 4


def moment_dtype(trainable: Trainable) -> str:
    return "float64" if trainable.dtype == "float64" else "float32"


def moment_shape(trainable: Trainable) -> Shape:
    """A moment that is updated in place is kept as the vector that its kernel takes."""
    return (math.prod(trainable.shape),) if trainable.adapter.mutable else trainable.shape


class SavedArray(np.ndarray):
    """A NumPy array that `torch.save` writes as a tensor, since `torch.load` refuses NumPy's by default.

    Any other pickle holds a plain NumPy array, so that neither kind of file needs opgen to open.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = np.asarray(self)
        if protocol == _TORCH_SAVE_PROTOCOL and (torch := sys.modules.get("torch")):
            return torch.from_numpy(np.require(plain, requirements=["C", "W"])).__reduce_ex__(protocol)
        return plain.__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array.view(SavedArray)  # NumPy gives a subclass 0-d arrays for scalars


def entry(t: Trainable, past: State) -> dict[str, Any]:
    moments = {name: t.adapter.to_numpy(x).reshape(t.shape).view(SavedArray) for name, x in past.moments.items()}
    return {"step": past.step, **moments}


def saved(method: str, settings: dict[str, Any], arrays: dict[str, Any], numbers: dict[str, Any]) -> dict[str, Any]:
    """A state in the oldest format that holds these entries."""
    version = 2 if numbers or any(MASTER in fields for fields in arrays.values()) else 1
    state = {"version": version, "optimizer": method, "settings": settings, "state": arrays}
    return {**state, "numbers": numbers} if numbers else state


def check_header(state: Any, method: str) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ArgumentError("load_state_dict takes the dict that an og.optim optimizer's state_dict gave.")
    if (version := whole_number(state["version"], "The state's version", 0)) > VERSION:
        raise ArgumentError(
            f"This optimizer state has format version {version}, and this opgen reads up to version {VERSION}. "
            "Upgrade opgen."
        )
    if state.get("optimizer") != method:
        raise ArgumentError(f"This is the state of {state.get('optimizer')}, and the optimizer is {method}.")


def read(t: Trainable, given: Any, moments: Sequence[str], required: bool) -> State:
    """An entry has all of the `moments` or none, and all after a step if they are `required`."""
    what = f"The state of params{t.path}"
    step = whole_number(given.get("step") if isinstance(given, Mapping) else None, f"{what}: step", 0)
    master = [MASTER] if MASTER in given else []
    names = [*moments] if len(given) > 1 + len(master) or (step and required) else []
    fields, past = entries(given, ["step", *names, *master], f"The entries for params{t.path}"), State(step)
    for name in names + master if has_master(t) else names:
        adapter = adapter_of(fields[name])
        try:
            on_host = adapter.to_numpy(fields[name]) if adapter else fields[name]
            values = np.asarray(on_host, dtypes.to_numpy(moment_dtype(t)))
        except (TypeError, ValueError):
            raise ArgumentError(f"{what}: {name} is not an array of numbers.") from None
        if values.shape != t.shape and (values.size or 0 not in t.shape):  # nested lists lose an empty shape
            raise ArgumentError(f"{what}: {name} has shape {values.shape}, but the array has shape {t.shape}.")
        past.moments[name] = t.adapter.from_numpy(values.reshape(moment_shape(t)), t.device)
    return past


def entries(given: Any, names: Sequence[str] | None, what: str) -> dict[str, Any]:
    """`given`, which must be a dict, and have exactly these keys unless they are None."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{what} must be a dict, not {'missing' if given is None else type(given).__name__}.")
    names = list(given) if names is None else names
    known = set(names)
    for name in itertools.chain(names, given):
        if (name in known) != (name in given):
            fault = f"lack {name}" if name in known else f"have {name}, which this optimizer does not"
            raise ArgumentError(f"{what} {fault}.")
    return {name: given[name] for name in names}
