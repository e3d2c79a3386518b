"""Recognizes a call that is like an earlier one, with two dictionary look-ups, and skips what that one worked out.

The first look-up is by the keywords and the arguments' types, which decide what each argument is. The second is by the
options, the flags and the arrays' layouts, which decide all else but the addresses and the scalars. Calls with
containers, with arrays of several libraries, or with an array that has no layout are never recognized. Nor is
one after a change to a value that the spec has read.

A call's `values` are its positional arguments, then its keywords', then the defaults of the other parameters.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opgen import options
from opgen.ir.dtypes import INT64
from opgen.runtime import store
from opgen.runtime.arrays import Adapter
from opgen.runtime.binding import Arguments, is_literal
from opgen.runtime.bound import BoundPlan, Values
from opgen.runtime.calls import Call, KeySource, Match, ready
from opgen.runtime.memo import kept
from opgen.runtime.runner import all_aligned

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def _picker(places: Sequence[int]) -> Picker:
    """Takes the values at these places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@dataclasses.dataclass(frozen=True, slots=True)
class Form:
    """What each value is, in calls with the same keywords and types."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    widened: tuple[str, ...]  # the float scalars that are given as integers
    layout: Callable[[Any], Any]
    arrays: Picker  # in the order of the function's inputs
    flags: Picker
    spelled: tuple[int, ...]  # the flags that are told apart by their text: -0.0 equals 0.0, and (1,) equals (True,)
    integers: tuple[int, ...]  # the scalars that must fit 64 bits
    known: dict[tuple[Any, ...] | None, "Known"]

    def key(self, values: Sequence[Any]) -> tuple[Any, ...] | None:
        """None for a call that needs every check."""
        for place in self.integers:
            if not INT64[0] <= values[place] <= INT64[1]:
                return None
        key = (options.current().key, *map(self.layout, self.arrays(values)), *self.flags(values))
        return (*key, *[repr(values[place]) for place in self.spelled]) if self.spelled else key


@dataclasses.dataclass(slots=True)
class Known:
    """What the calls of one form and one key share. It keeps none of their arrays."""

    form: Form
    arguments: Arguments
    match: Match
    direct: "Direct | None" = None
    planned: bool = False
    # By `wrt`, the parameters that get a gradient and the numbers of their arrays.
    selected: dict[Any, tuple[list[str], tuple[int, ...]]] = dataclasses.field(default_factory=dict)

    def bind(self, values: Sequence[Any]) -> Arguments:
        named = dict(zip(self.form.names, values))
        for name in self.form.widened:
            named[name] = float(named[name])
        return self.arguments.holding(named)

    def plan(self, given: Sequence[Any], call: Call, key_of: KeySource) -> None:
        """Sets `direct` after a call whose scalars were numbers, and in which no input was copied."""
        match, adapter, function = self.match, self.match.adapter, self.match.function
        if self.planned or call.function is not function or not (runner := function.plain_runner(match.device)):
            return
        addresses = list(map(adapter.address, given))
        if all_aligned(addresses):
            self.planned = True
            if addresses == list(map(adapter.address, call.arrays)):
                bound, _ = runner.prepare(adapter, match.device, call.arrays)
                self.direct = None if bound.copies_inputs else Direct(self, bound, key_of)


class Direct:
    """Goes from a call's values straight to its bound plan. A reshaped input has the same address, so none is made."""

    def __init__(self, known: Known, bound: BoundPlan, key_of: KeySource) -> None:
        match, places = known.match, known.form.names
        self.known, self.key_of, self.match = known, key_of, match
        self.adapter, self.function, self.arrays = match.adapter, match.function, known.form.arrays
        self.bound = bound.with_shapes(match.output_shapes)
        self.results = _picker(bound.results)
        self.watched = type(self.adapter).watches is not Adapter.watches
        self.keys = [(name, places.index(name) if name in places else None) for name in match.trace.keys]
        self.names = [name for name in self.function.scalars if name in places and name not in match.trace.keys]
        self.numbers = _picker([places.index(name) for name in self.names])
        # A key is new at each call. Where a kernel takes it as it is, it goes straight to its slot.
        passed = ((number, name, cast) for number, (name, cast) in bound.host.passed.items())
        self.key_slots = [
            (bound.first_host_value + n, name, cast) for n, name, cast in passed if name in dict(self.keys)
        ]
        self.computes_with_keys = not set(match.trace.keys).isdisjoint(bound.host.operands)
        self._last: tuple[Sequence[Any], dict[str, Any], Values] | None = None

    def _prepared(self, numbers: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any], Values]:
        """These numbers, checked; all the scalars, with 0 for a key; and the plan's values for them."""
        scalars, widened = dict.fromkeys(self.function.scalars, 0), self.known.form.widened
        scalars |= {name: float(x) if name in widened else x for name, x in zip(self.names, numbers)}
        if self.function.checked_scalars:
            self.function.check(self.match.port_shapes, list(scalars.values()))
        self._last = last = numbers, scalars, self.bound.template(scalars)
        return last

    def __call__(self, values: Sequence[Any]) -> Any:
        """The results; or None, with nothing done, if the call needs more."""
        adapter, bound, arrays = self.adapter, self.bound, self.arrays(values)
        if self.watched and (
            adapter.watches(arrays) or (self.function.has_dot and adapter.autocast(self.match.device))
        ):
            return None
        addresses = list(map(adapter.address, arrays))
        if not all_aligned(addresses):
            return None
        numbers, last = self.numbers(values), self._last
        if last is None or (numbers and not all(map(operator.is_, numbers, last[0]))):
            last = self._prepared(numbers)
        scalars, own = last[1], last[2].copy()
        if self.keys:
            keys = {}
            for name, place in self.keys:
                keys[name] = self.key_of(None if place is None else values[place], adapter, arrays)
            if set(map(type, keys.values())) != {int}:  # a kernel must read one from memory
                drawn = iter(keys.values())
                return ready(self.known.bind(values), self.match, lambda *_: next(drawn)).apply()
            scalars = scalars | keys
            if self.computes_with_keys:
                own = bound.template(scalars)
            for slot, name, cast in self.key_slots:
                own[slot] = cast(keys[name])
        owners = [None] * len(own)
        own[: len(arrays)], owners[: len(arrays)] = addresses, arrays
        if bound.resident:
            bound.allocate(bound.resident, own, owners)
        bound.execute(own, owners, scalars)
        store.counters.memory_hits += 1
        return self.results(owners)[0] if self.match.trace.single else tuple(self.results(owners))


class WarmCalls:
    """The calls that one op has seen."""

    def __init__(self) -> None:
        self.forms: dict[tuple[Any, ...], Form] = {}  # by the keywords, then the arguments' types

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Known | None, Sequence[Any]]:
        """What is known of a call, and its values."""
        values = (*args, *kwargs.values()) if kwargs else args
        form = self.forms.get((*kwargs, *map(type, values)))
        if form is None:
            return None, ()
        values += form.defaults
        known = form.known.get(form.key(values))
        return None if known is None or known.match.watch.changed() else known, values

    def remember(self, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments, match: Match) -> Known | None:
        """Makes calls like this one, which has passed every check, known."""
        given, values = [*list(arguments.spec.parameters)[: len(args)], *kwargs], (*args, *kwargs.values())
        form = _form(arguments, match.adapter, given) if _has_layouts(arguments, match.adapter) else None
        if form is None:
            return None
        form = kept(self.forms, (*kwargs, *map(type, values)), form)
        if (key := form.key(values + form.defaults)) is None:
            return None
        form.known.pop(key, None)  # one whose values have changed
        return kept(form.known, key, Known(form, arguments.holding(dict.fromkeys(form.names)), match))


def _has_layouts(arguments: Arguments, adapter: Adapter) -> bool:
    """Whether there are arrays, and each is a parameter, is the adapter's own, and has a layout."""
    return bool(arguments.given) and all(
        given.path in arguments.values and given.adapter is adapter and adapter.layout(array) is not None
        for given, array in zip(arguments.given, arguments.arrays)
    )


def _form(arguments: Arguments, adapter: Adapter, given: Sequence[str]) -> Form | None:
    """The form of a call that gives these parameters, in this order; None if types do not decide one."""
    parameters, arrays = arguments.spec.parameters, [array.path for array in arguments.given]
    names = (*given, *(name for name in parameters if name not in given))
    flags, spelled, integers, widened = [], [], [], []
    for place, name in enumerate(names):
        value = arguments.values[name]
        if name in arrays:
            continue
        if name in arguments.scalars and parameters[name].scalar != "key":
            if type(value) not in (float, int):
                return None
            if type(value) is int:
                integers.append(place)
                widened += [name] * (parameters[name].scalar == "float")
        elif name in arguments.flags:
            if type(value) in (bool, int, str) or isinstance(value, enum.Enum):
                flags.append(place)
            elif type(value) in (float, tuple) and is_literal(value):
                spelled.append(place)
            else:
                return None
        elif value is not None and name not in arguments.scalars:
            return None
    defaults = tuple(arguments.values[name] for name in names[len(given) :])
    pickers = _picker([names.index(name) for name in arrays]), _picker(flags)
    return Form(names, defaults, tuple(widened), adapter.layout, *pickers, tuple(spelled), tuple(integers), {})
