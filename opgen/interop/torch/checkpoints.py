"""Gives a recomputation the keys of its forward.

PyTorch tells an op nothing about the checkpoint that it runs in, so a draw looks through the call stack. It notes its
key on each checkpoint and autograd Function whose forward it is in, and the note lives as long as that object. There
are three ways back to a key:

- `torch.utils.checkpoint` repeats its forward, so it gets the keys in their order.
- The backward of any other Function, such as a compiled graph's, may repeat a part. It restores PyTorch's generator,
  from which an op's draw takes a ticket, so it gets the key that has the same ticket.
- A recomputation of any other kind finds its ticket among the last draws of the process.

A recomputation whose key cannot be told for certain is refused.
"""

import collections
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from opgen.errors import ArgumentError
from opgen.ir.keys import Key
from opgen.support import forks

REMEMBERED = 1 << 16  # tickets of the whole process

_NOTES = "_opgen_draws"  # an attribute of a checkpoint or of a Function's context
_REPEATED = "_opgen_repeated"  # a local of the call that recomputes: how many draws it has made


class Drawn(NamedTuple):
    key: Key
    ticket: int | None = None  # `Generator.next_key` takes none
    captured: bool = False  # by a CUDA graph


class _Filed(NamedTuple):
    drawn: Drawn | None  # None once two draws that await their backward have had the ticket
    waiting: bool


class _Enclosing(NamedTuple):
    """A call on the stack that runs the forward of `owner`, or its backward."""

    owner: Any
    frame: types.FrameType
    forward: bool

    @property
    def is_checkpoint(self) -> bool:
        return getattr(self.owner, "_forward_cls", type(self.owner)).__module__ == "torch.utils.checkpoint"


_filed: collections.OrderedDict[int, _Filed] = collections.OrderedDict()
_lock = forks.lock()
_drawing = threading.local()


def refusal(cause: str) -> ArgumentError:
    return ArgumentError(
        f"A checkpoint recomputes a random draw, and cannot give it the key of its forward: {cause}. Call "
        "torch.utils.checkpoint.checkpoint with preserve_rng_state=True, or pass an og.key into the checkpoint."
    )


def _checkpoint_in(frame: types.FrameType) -> Any:
    return next((value for value in frame.f_locals.values() if type(value).__name__ == "_CheckpointFrame"), None)


def _context_of(frame: types.FrameType) -> Any:
    """The first argument of a call, if that is an autograd Function's context."""
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return first if isinstance(first, torch.autograd.function.BackwardCFunction) else None


def _enclosing() -> Iterator[_Enclosing]:
    """From the innermost outwards. Reading a frame's locals keeps them alive, so names rule most frames out first."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            if (context := _context_of(frame)) is not None:
                yield _Enclosing(context, frame, forward=True)
        elif module == "torch.autograd.function" and code.co_name.startswith("apply"):
            if (context := _context_of(frame)) is not None:
                yield _Enclosing(context, frame, forward=False)
        elif module == "torch.utils.checkpoint":
            if checkpoint := _checkpoint_in(frame):
                yield _Enclosing(checkpoint, frame, forward=False)
            # While its forward runs, a checkpoint that is not reentrant waits in a generator.
            for waiting in [value for value in frame.f_locals.values() if isinstance(value, types.GeneratorType)]:
                if (suspended := getattr(waiting, "gi_frame", None)) and (checkpoint := _checkpoint_in(suspended)):
                    yield _Enclosing(checkpoint, frame, forward=True)
        frame = frame.f_back


def _next_in_order(call: _Enclosing, ticket: int | None) -> Drawn | None:
    notes, done = getattr(call.owner, _NOTES, ()), call.frame.f_locals.get(_REPEATED, 0)
    if done == len(notes):
        return None
    call.frame.f_locals[_REPEATED] = done + 1
    if (notes[done].ticket is None) != (ticket is None):
        raise refusal("the function draws in another order than it did then")
    return notes[done]


def _with_ticket(call: _Enclosing, ticket: int | None) -> Drawn | None:
    found = {drawn for drawn in getattr(call.owner, _NOTES, ()) if ticket is not None and drawn.ticket == ticket}
    if len(found) > 1:
        raise refusal("PyTorch's generator was rewound during that forward")
    return found.pop() if found else None


def _from_file(ticket: int | None, needed: bool) -> Drawn | None:
    with _lock:
        filed = None if ticket is None else _filed.get(ticket)
        if needed and ticket is not None and filed and filed.drawn is None:
            del _filed[ticket]  # or no later forward could use the ticket
            raise refusal("PyTorch's generator was rewound and drawn from again since then")
    if needed and filed is None:
        raise refusal("there is no record of that draw at this state of PyTorch's generator")
    return filed.drawn if filed else None


def _file(ticket: int, drawn: Drawn) -> None:
    with _lock:
        old = _filed.pop(ticket, None)
        clash = old and old.waiting and old.drawn != drawn
        _filed[ticket] = _Filed(None if clash else drawn, waiting=True)
        if len(_filed) > REMEMBERED:
            _filed.popitem(last=False)


def _settle(drawn: Drawn) -> None:
    """A draw that has been repeated gives way to the next one with its ticket."""
    with _lock:
        if drawn.ticket is not None and _filed.get(drawn.ticket) == _Filed(drawn, waiting=True):
            _filed[drawn.ticket] = _Filed(drawn, waiting=False)


def _may_be_recomputed() -> bool:
    """Only a forward that does not keep its activations is."""
    return not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def repeatable(
    draw: Callable[[], Key], ticket: int | None = None, *, captured: bool = False, differentiated: bool = False
) -> Drawn:
    """A new draw, or in a recomputation the one that it repeats.

    A draw that is `differentiated` during a backward counts as a recomputation, whatever has called it.
    """
    forwards, drawn, unpacking = [], None, False
    for call in _enclosing():
        if call.forward:
            forwards.append(call.owner)
            continue
        drawn = _next_in_order(call, ticket) if call.is_checkpoint else _with_ticket(call, ticket)
        # A Function's backward may do more than recompute, but a checkpoint that unpacks a saved tensor does not.
        unpacking = not isinstance(call.owner, torch.autograd.function.BackwardCFunction)
        if drawn or unpacking:
            break
    in_backward = unpacking or torch._C._current_graph_task_id() >= 0
    if drawn is None and in_backward:
        drawn = _from_file(ticket, needed=unpacking or differentiated)
    if drawn:
        _settle(drawn)
    else:
        _drawing.active = True
        try:
            drawn = Drawn(draw(), ticket, captured)
        finally:
            _drawing.active = False
        if ticket is not None and not in_backward and _may_be_recomputed():
            _file(ticket, drawn)
    for owner in forwards:
        vars(owner).setdefault(_NOTES, []).append(drawn)
    return drawn


def _outside_autograd() -> bool:
    """Known without a search of the stack: a Function's forward turns forward mode off, and a checkpoint has hooks."""
    return torch._C._is_fwd_grad_enabled() and not _may_be_recomputed() and torch._C._current_graph_task_id() < 0


def direct_key(draw: Callable[[], Key]) -> Key:
    """For `Generator.next_key`, unless an op's own draw has come to that."""
    if _outside_autograd() or getattr(_drawing, "active", False):
        return draw()
    return repeatable(draw, differentiated=torch.is_grad_enabled()).key


def skip() -> None:
    """Passes over a draw that a recomputation does not make, because it has kept the key."""
    if call := next((call for call in _enclosing() if not call.forward and call.is_checkpoint), None):
        _next_in_order(call, ticket=0)
