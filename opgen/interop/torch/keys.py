"""Random keys for tensors that stay right when PyTorch recomputes, maps, compiles or replays a call.

Every draw takes a ticket from PyTorch's generator. Without a Generator, the ticket is the key.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import pyfunctorch

from opgen import random
from opgen.interop.torch import checkpoints, dispatch
from opgen.interop.torch.dispatch import LIBRARY
from opgen.interop.torch.memory import MEMORY, META, torch_device
from opgen.ir import dtypes
from opgen.ir.keys import Key
from opgen.runtime.arrays import Device
from opgen.runtime.cuda import capture
from opgen.support import forks

Draw = Callable[[], Key]

_lock = forks.lock()
_operator = threading.local()  # whether `opgen::key` has run
_generators: dict[str, Draw] = {}  # those that compiled graphs draw from


def _random_bits(device: Device) -> Any:
    return torch.randint(*dtypes.INT64, (), dtype=torch.int64, device=torch_device(device))


def _capturing(device: Device) -> bool:
    return device is not None and capture.current(device, MEMORY.stream(device)) is not None


def _ticket(device: Device) -> int:
    """Advances the generator of `device`, with no launch and no wait."""
    if device is None:
        return _random_bits(None).item()
    generator = torch.cuda.default_generators[device]
    with _lock:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)  # it moves by whole Philox blocks
    return Key(generator.initial_seed()).fold(offset).bits


def _draw_now(draw: Draw | None, device: Device, *, mapped: bool = False, differentiated: bool = False) -> Any:
    """In a capture, and where a vmap is `mapped` over the draw, further bits come from PyTorch's generator."""
    captured = _capturing(device)
    ticket = _ticket(None if captured else device)
    drawn = checkpoints.repeatable(
        draw or (lambda: Key(ticket)), ticket, captured=captured, differentiated=differentiated and draw is not None
    )
    if drawn.captured != captured:
        raise checkpoints.refusal("a CUDA graph has captured only one of the two")
    if drawn.ticket != ticket and (captured or mapped):
        raise checkpoints.refusal("under vmap or in a CUDA graph, it must restore PyTorch's generator")
    # A replay repeats every argument, so there the key is in memory, where PyTorch redraws it.
    return _random_bits(device) ^ random.signed(drawn.key) if captured else drawn.key


def _draw_as_operator(draw: Draw | None, device: Device) -> Any:
    _operator.ran = False
    # Two operators with equal arguments would be merged into one draw. A fresh tensor equals no other.
    key = torch.ops.opgen.key.default(torch.empty(0, device=torch_device(device)), _named(draw))
    if not _operator.ran and type(key) is torch.Tensor:  # a selective checkpoint has kept this key
        checkpoints.skip()
    return key


def next_key(draw: Draw | None, arrays: Sequence[Any]) -> Any:
    """A Key or a 0-d int64 tensor, from `draw` or else from PyTorch's generator."""
    device = MEMORY.describe(arrays[0])[2] if arrays else None
    if device == META:
        return Key(0)
    mapped = dispatch.transforms_active() and _varies_under_vmap()
    differentiated = torch.is_grad_enabled() and any(array.requires_grad for array in arrays)
    with torch._C._DisableFuncTorch():
        if dispatch.traced():
            key = _draw_as_operator(draw, device)
        else:
            key = _draw_now(draw, device, mapped=mapped, differentiated=differentiated)
    return _random_bits(device) ^ random.signed(key) if mapped else key


def _varies_under_vmap() -> bool:
    """Whether a vmap asks for different draws, or for none. PyTorch's own draw then does either."""
    levels = pyfunctorch.retrieve_all_functorch_interpreters()
    return any(isinstance(level, pyfunctorch.VmapInterpreter) and level.randomness() != "same" for level in levels)


class Pinned(random.Generator):
    """Stands for a generator that compiled code names, even while it is also the scope's."""

    def __init__(self, generator: random.Generator) -> None:
        self.generator = generator

    def next_key(self) -> Key:
        return self.generator.next_key()


def _named(draw: Draw | None) -> str:
    """The generator, for a graph. A scope's has no name: the graph draws from the scope in which it runs."""
    generator = getattr(draw, "__self__", None)
    if isinstance(generator, Pinned):
        draw = generator.generator.next_key
        generator = generator.generator
    elif draw is None or generator is random.SCOPE.get():
        return ""
    _generators[name := f"generator:{id(generator):x}"] = draw
    return name


def _key(fresh: Any, generator: str) -> Any:
    _operator.ran = True
    scope, device = random.SCOPE.get(), MEMORY.describe(fresh)[2]
    key = _draw_now(_generators[generator] if generator else scope.next_key if scope else None, device)
    return MEMORY.full((), random.signed(key), "int64", device) if isinstance(key, Key) else key


LIBRARY.define("key(Tensor fresh, str generator) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
LIBRARY.impl("key", _key, "CompositeExplicitAutograd")
torch.library.register_fake("opgen::key", lambda fresh, _: fresh.new_empty((), dtype=torch.int64), lib=LIBRARY)
