"""Recognizes a call that is like an earlier one, with two dictionary look-ups, and skips what that one worked out.

The first look-up is by the keywords and the arguments' types, which decide what each argument is. The second is by the
options, the flags and the arrays' layouts, which decide all else but the addresses and the scalars. Calls with
containers, with arrays of several libraries, or with an array that has no layout are never recognized. Nor is
one after a change to a value that the spec has read.

A call's `values` are its positional arguments, then its keywords', then the defaults of the other parameters.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opgen import options
from opgen.ir.dtypes import INT64
from opgen.language.trace import DRAW_OFFSET
from opgen.runtime import backends, store
from opgen.runtime.arrays import Adapter
from opgen.runtime.binding import Arguments, is_literal
from opgen.runtime.calls import Call, KeySource, Match, ready
from opgen.runtime.memo import kept
from opgen.runtime.prepared import Prepared, define, remembered


@dataclasses.dataclass(frozen=True, slots=True)
class Form:
    """What each value is, in calls with the same keywords and types."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    widened: tuple[str, ...]  # the float scalars that are given as integers
    # These two take the arguments by position. The key is None for a call that needs every check.
    key: Callable[..., tuple[Any, ...] | None]
    call: Callable[..., Any]  # the results if a `Known` can run the call; else that `Known`, or None if there is none
    known: dict[tuple[Any, ...] | None, "Known"]


@dataclasses.dataclass(slots=True)
class Known:
    """What the calls of one form and one key share. It keeps none of their arrays."""

    form: Form
    arguments: Arguments
    match: Match
    # Takes all the values. Gives the results; or None, with nothing done, if the call needs more.
    run: Callable[..., Any] | None = None
    planned: bool = False
    # By `wrt`, the parameters that get a gradient and the numbers of their arrays.
    selected: dict[Any, tuple[list[str], tuple[int, ...]]] = dataclasses.field(default_factory=dict)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        values = dict(zip(self.form.names, (*args, *kwargs.values(), *self.form.defaults)))
        for name in self.form.widened:
            values[name] = float(values[name])
        return self.arguments.holding(values)

    def plan(self, given: Sequence[Any], call: Call, key_of: KeySource) -> None:
        """Sets `run` after a call that needed only launches: its scalars were numbers, and no reshape made a copy."""
        match, adapter, function = self.match, self.match.adapter, self.match.function
        if self.planned or call.function is not function:
            return
        if runner := function.plain_runner(backends.choose(match.device)):
            if all(adapter.address(x) == adapter.address(view) for x, view in zip(given, call.arrays)):
                scalars = dict(zip(function.scalars, call.scalars))
                prepared = runner.prepared(adapter, match.device, call.arrays, scalars, save=False)
                self.run = self._around(prepared, key_of) if prepared else None
            self.planned = True

    def _around(self, prepared: Prepared, key_of: KeySource) -> Callable[..., Any]:
        """The whole call. Arrays need no reshaping: a view has the same address, and outputs get their final shapes."""
        match, function = self.match, self.match.function
        inputs = {given.path: f"input{number}" for number, given in enumerate(self.arguments.given)}
        scalars = {name: f"scalar{number}" for number, name in enumerate(function.scalars)}
        keys = {name: scalars.get(name, f"key{number}") for number, name in enumerate(match.trace.keys)}
        variables = inputs | {name: variable for name, variable in scalars.items() if name not in keys}
        parameters = {name: variables.get(name, f"value{place}") for place, name in enumerate(self.form.names)}
        arrays, outputs = _tuple(inputs.values()), _tuple(f"array{number}" for number in range(len(function.outputs)))
        lines = []
        if type(match.adapter).watches is not Adapter.watches:
            lines += [f"if adapter.watches({arrays}): return None"]
        lines += prepared.guards
        if keys:
            lines += [f"{key} = key_of({parameters.get(name)}, adapter, {arrays})" for name, key in keys.items()]
            in_memory = " or ".join(f"type({key}) is not int" for key in keys.values())
            lines += [f"if {in_memory}: return with_keys({_tuple(parameters.values())}, {_tuple(keys.values())})"]
        lines += [f"{scalars[DRAW_OFFSET]} = 0"] if DRAW_OFFSET in scalars else []
        lines += [f"{scalars[name]} = float({scalars[name]})" for name in self.form.widened if name in scalars]
        names = {"adapter": match.adapter, "key_of": key_of, "with_keys": self._with_keys, "counters": store.counters}
        if checked := [f"scalar{number}" for number in function.checked_scalars]:  # the sizes have passed already
            lines += remembered("checked", f"check(port_shapes, {_tuple(scalars.values())})", checked, names)
        lines += [*prepared.lines, "counters.memory_hits += 1", f"return {'array0' if match.trace.single else outputs}"]
        names |= {"check": function.check, "port_shapes": match.port_shapes}
        names |= {f"shape{number}": shape for number, shape in enumerate(match.output_shapes)}
        return define(list(parameters.values()), lines, prepared.names | names)

    def _with_keys(self, values: Sequence[Any], keys: Sequence[Any]) -> Any:
        """Finishes a call that has drawn its keys, and found that a kernel must read one from memory."""
        drawn = iter(keys)
        return ready(self.bind(values, {}), self.match, lambda *_: next(drawn)).apply()


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class WarmCalls:
    """The calls that one op has seen."""

    def __init__(self) -> None:
        self.forms: dict[tuple[Any, ...], Form] = {}  # by the keywords, then the arguments' types

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Known | None:
        values = (*args, *kwargs.values())
        form = self.forms.get((*kwargs, *map(type, values)))
        known = None if form is None else form.known.get(form.key(*values))
        return None if known is None or known.match.watch.changed() else known

    def remember(self, args: Sequence[Any], kwargs: dict[str, Any], arguments: Arguments, match: Match) -> Known | None:
        """Makes calls like this one, which has passed every check, known."""
        given, values = [*list(arguments.spec.parameters)[: len(args)], *kwargs], (*args, *kwargs.values())
        form = _form(arguments, match.adapter, given) if _has_layouts(arguments, match.adapter) else None
        if form is None:
            return None
        form = kept(self.forms, (*kwargs, *map(type, values)), form)
        if (key := form.key(*values)) is None:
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
    parameters, arrays = arguments.spec.parameters, {array.path for array in arguments.given}
    names = (*given, *(name for name in parameters if name not in given))
    lines, key, widened = [], ["current().key"], []
    for place, name in enumerate(names):
        value, variable = arguments.values[name], f"value{place}"
        if name in arrays:
            key.append(f"layout({variable})")
        elif name in arguments.scalars and parameters[name].scalar != "key":
            if type(value) not in (float, int):
                return None
            if type(value) is int:
                lines.append(f"if not {INT64[0]} <= {variable} <= {INT64[1]}: return None")
                widened += [name] * (parameters[name].scalar == "float")
        elif name in arguments.flags:
            if type(value) in (bool, int, str) or isinstance(value, enum.Enum):
                key.append(variable)
            elif type(value) in (float, tuple) and is_literal(value):
                key.append(f"repr({variable})")  # -0.0 equals 0.0, and (1,) equals (True,)
            else:
                return None
        elif value is not None and name not in arguments.scalars:
            return None
    variables, known = [f"value{place}" for place in range(len(names))], dict[tuple[Any, ...] | None, Known]()
    scope = {"current": options.current, "layout": adapter.layout, "find": known.get}
    running = [
        f"known = find({_tuple(key)})",
        "if known is None or known.match.watch.changed(): return None",
        "if (run := known.run) is None: return known",
        f"results = run{_tuple(variables)}",
        "return known if results is None else results",
    ]
    key_of, call = (define(variables, [*lines, *end], scope) for end in ([f"return {_tuple(key)}"], running))
    key_of.__defaults__ = call.__defaults__ = defaults = tuple(arguments.values[name] for name in names[len(given) :])
    return Form(names, defaults, tuple(widened), key_of, call, known)
