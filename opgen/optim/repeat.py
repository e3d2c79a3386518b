"""A step that is like the one before. It keeps the table of addresses, and looks only at what can have changed.

That is the trees' containers, each array's layout and address, the settings, the options and the stream. Whatever it
does not recognize goes the general way, which has all the checks and their messages.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgen import options
from opgen.optim import captured
from opgen.optim.state import State
from opgen.optim.updates import Update
from opgen.runtime import backends, calls
from opgen.runtime.arrays import Adapter, adapter_of, is_contiguous
from opgen.support import containers
from opgen.tree.layout import Trainable

_PARAM, _GRAD = 0, 1  # their numbers among an update's inputs
_NO_GRADIENTS = (type(None), bool, int, str)  # leaves that cannot be taken for a gradient, whatever their value


class _TooDeep(Exception):
    """A tree that the general way refuses."""


@functools.cache
def _opens(cls: type) -> bool:
    return issubclass(cls, list | tuple | dict) or containers.field_names(cls) is not None


def _walk(items: Sequence[Any], outline: list[Any], leaves: list[Any], depth: int) -> None:
    outline.append(types := list(map(type, items)))
    if not any(map(_opens, set(types))):
        leaves += items
        return
    if depth > containers.MAX_DEPTH:
        raise _TooDeep
    for cls, item in zip(types, items):
        if not _opens(cls):
            leaves.append(item)
        elif issubclass(cls, dict) and containers.field_names(cls) is None:  # sorting its keys would cost the most
            outline.append(list(item))
            _walk(list(item.values()), outline, leaves, depth + 1)
        else:
            _walk((containers.children(item) or ((), ()))[1], outline, leaves, depth + 1)


def _flatten(tree: Any) -> tuple[list[Any], list[Any]]:
    """The classes and the keys throughout a tree, and its leaves. Trees with one outline have their leaves alike."""
    outline: list[Any] = []
    leaves: list[Any] = []
    try:
        _walk([tree], outline, leaves, 0)
    except _TooDeep:
        return [object()], [object()]  # like no other
    return outline, leaves


class _Tree:
    """What a tree must keep: its outline, and the layouts of its arrays. `places` finds those by their ids."""

    def __init__(self, tree: Any, adapter: Adapter) -> None:
        self.adapter, (self.outline, leaves) = adapter, _flatten(tree)
        self.selected = [adapter_of(leaf) is adapter and adapter.layout(leaf) is not None for leaf in leaves]
        self.others = {type(leaf) for leaf, is_array in zip(leaves, self.selected) if not is_array}
        arrays = list(itertools.compress(leaves, self.selected))
        self.places = {id(array): place for place, array in enumerate(arrays)}
        self.count, self.layouts = len(arrays), adapter.layouts(arrays)

    def arrays(self, tree: Any) -> list[Any] | None:
        """Those of a tree that is like this one."""
        outline, leaves = _flatten(tree)
        if outline != self.outline:
            return None
        arrays = list(itertools.compress(leaves, self.selected))
        return arrays if self.adapter.layouts(arrays) == self.layouts else None


class Member(NamedTuple):
    """A trainable that a step has updated, with its arrays in that step."""

    trainable: Trainable
    state: State
    param: Any
    grad: Any


class _Group:
    """Trainables that share their launches. It keeps their moments alive, and no parameter or gradient."""

    def __init__(self, members: Sequence[Member], update: Update, params: _Tree, grads: _Tree) -> None:
        self.first, self.states = members[0].trainable, [member.state for member in members]
        self.adapter, self.device = adapter, device = self.first.adapter, self.first.device
        self.written = [params.places[id(member.param)] for member in members]
        filled = [member for member in members if 0 not in member.trainable.shape]
        self.grads = [grads.places[id(member.grad)] for member in filled]
        self.moments = [[member.state.moments[name] for member in filled] for name in update.moments]
        columns = [[member.param for member in filled], [], *self.moments]
        self.addresses = {number: list(map(adapter.address, column)) for number, column in enumerate(columns)}
        flat = (math.prod(self.first.shape),)
        sample = [calls.reshaped(adapter, array, flat) for array in (members[0].param, members[0].grad)]
        sample += [members[0].state.moments[name] for name in update.moments]
        self.kernel, self.function = update.kernel, update.op._bind(sample, update.arguments)[1].function
        runner = self.function.grouped(backends.choose(device), (_PARAM, *range(2, len(columns))))
        self.alignments = [max(runner.plan.inputs[number].alignment, 1) for number in (_PARAM, _GRAD)]
        self.launch = runner.bind(adapter, device, [math.prod(member.trainable.shape) for member in filled])

    def usable(self, number: int, addresses: Sequence[int]) -> bool:
        return all(addresses) and not functools.reduce(operator.or_, addresses, 0) % self.alignments[number]


class Repeat:
    """Make one with `prepare`."""

    def __init__(self, params: _Tree, grads: _Tree, groups: Sequence[_Group], addresses: list[int]) -> None:
        self._params, self._grads, self._groups, self._options = params, grads, groups, options.current().key
        self._addresses, self._taken = addresses, set(addresses) - {0}

    def step(self, params: Any, grads: Any, update_for: Callable[[int], Update]) -> bool:
        """Makes the step and gives True; or gives False, with nothing done. `update_for` takes the step's number."""
        adapter = self._params.adapter
        arrays, gradients = self._params.arrays(params), self._grads.arrays(grads)
        if arrays is None or gradients is None or options.current().key != self._options:
            return False
        addresses = list(map(adapter.address, gradients))
        if list(map(adapter.address, arrays)) != self._addresses or not self._taken.isdisjoint(addresses):
            return False
        ready: list[tuple[Mapping[int, Sequence[int]], dict[str, float]]] = []
        for group in self._groups:
            done, *others = {state.step for state in group.states}
            update, own = update_for(done + 1).of(group.first), [addresses[place] for place in group.grads]
            if others or update.kernel != group.kernel or not group.usable(_GRAD, own):
                return False
            if captured.recording(adapter, group.device):
                return False
            scalars = {name: update.arguments[name] for name in group.function.scalars}  # the optimizer checks them
            ready.append(({**group.addresses, _GRAD: own}, scalars))
        for group, arguments in zip(self._groups, ready):
            group.launch(*arguments)
            adapter.written([arrays[place] for place in group.written])
            for state in group.states:
                state.step += 1
        return True


def prepare(params: Any, grads: Any, updated: Sequence[tuple[Update, Sequence[Member]]]) -> Repeat | None:
    """After a step with these trees. None unless it took each array of one library as it lies, with one gradient."""
    members = [member for _, group in updated for member in group]
    adapter = members[0].trainable.adapter
    if any(backends.choose(group[0].trainable.device) == "reference" for _, group in updated):
        return None
    trees = of_params, of_grads = _Tree(params, adapter), _Tree(grads, adapter)
    if not (
        of_params.others.issubset((*_NO_GRADIENTS, float))
        and of_grads.others.issubset(_NO_GRADIENTS)
        and of_grads.count == len(of_grads.places) == len(members)
        and of_grads.places.keys() == {id(member.grad) for member in members}
        and all(id(member.param) in of_params.places for member in members)
        and all(tree.layouts is not None for tree in trees)
        and all(is_contiguous(m.trainable.shape, adapter.memory(x)[1]) for m in members for x in (m.param, m.grad))
    ):
        return None
    groups = [_Group(group, update, of_params, of_grads) for update, group in updated]
    if not all(group.usable(_PARAM, group.addresses[_PARAM]) for group in groups):
        return None
    return Repeat(of_params, of_grads, groups, list(map(adapter.address, of_params.arrays(params) or ())))
