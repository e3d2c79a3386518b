"""What the optimizers share: checking trees, keeping moments, grouping tensors into launches, and saved state."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opgen import random
from opgen.errors import ArgumentError
from opgen.interop import eager
from opgen.ir import dtypes
from opgen.ir.keys import whole_number
from opgen.ops import Op
from opgen.optim import captured, memory
from opgen.runtime import calls
from opgen.runtime.arrays import Adapter, Device, Shape, adapter_of
from opgen.tree.layout import Trainable, take_apart
from opgen.tree.vectors import total

_STATE_VERSION = 1


class Update(NamedTuple):
    """`op(param, grad, *moments, **arguments)` gives the new parameter and the new moments."""

    op: Op[Any]
    moments: tuple[str, ...]
    arguments: dict[str, Any]

    @property
    def rates(self) -> dict[str, float]:
        """The arguments that a kernel can read from memory."""
        return {name: value for name, value in self.arguments.items() if isinstance(value, float)}

    @property
    def kernel(self) -> tuple[Any, ...]:
        return self.op, *(value for value in self.arguments.values() if isinstance(value, bool))


@dataclasses.dataclass
class _State:
    """One trainable's past. Its moments are made when they are first needed."""

    step: int = 0
    moments: dict[str, Any] = dataclasses.field(default_factory=dict)


def _moment_dtype(trainable: Trainable) -> str:
    return "float64" if trainable.dtype == "float64" else "float32"


def _moment_shape(trainable: Trainable) -> Shape:
    """A moment that is updated in place is kept as the vector that its kernel takes."""
    return (math.prod(trainable.shape),) if trainable.adapter.mutable else trainable.shape


class Optimizer:
    """The base of the optimizers. Settings such as `lr` are attributes, and may be changed between steps."""

    lr: float
    _method: ClassVar[str]
    _setting_names: ClassVar[tuple[str, ...]]
    _moment_names: ClassVar[tuple[str, ...]]
    _needs_moments: ClassVar[bool] = True  # every step makes them
    _counters: Mapping[tuple[int, ...], captured.Counters] = {}  # by the trainables of one library and device

    def __init__(self, params: Any) -> None:
        self._settings()
        layout, arrays = take_apart(params, "params")
        if not arrays:
            raise ArgumentError(
                f"params, a {type(params).__name__}, has no float array to train. Pass arrays in dicts, lists, tuples, "
                "dataclasses or NamedTuples."
            )
        self._trainables, _ = memory.local_parts(layout.trainables, arrays)
        self._states = [_State() for _ in arrays]
        self._guard = memory.Guard()

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as plain numbers. Raises if one is invalid."""
        raise NotImplementedError

    def _update(self, settings: Mapping[str, Any], step: int) -> Update:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return self._checked({name: getattr(self, name) for name in self._setting_names})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names and hasattr(self, "_states"):
            self._move_captured_to_devices()
            if self._counters:
                self._write_settings(self._checked({**self._settings(), name: value}), assigned=name)
        super().__setattr__(name, value)

    @functools.cached_property
    def _homes(self) -> list[tuple[int, ...]]:
        """The numbers of the trainables that share a library and a CUDA device."""
        homes: dict[tuple[Adapter, Device], list[int]] = {}
        for number, t in enumerate(self._trainables):
            if t.device is not None:
                homes.setdefault((t.adapter, t.device), []).append(number)
        return list(map(tuple, homes.values()))

    def _move_captured_to_devices(self) -> None:
        for home in self._homes:
            _, adapter, _, _, device = self._trainables[home[0]]
            if recording := captured.recording(adapter, device):
                recording.keep(self)
                if home not in self._counters:
                    assert device is not None
                    steps, rates = [past.step for past in self._states], self._update(self._settings(), 1).rates
                    self._counters = {**self._counters, home: captured.Counters(adapter, device, steps, rates)}

    def _write_settings(self, settings: Mapping[str, Any], assigned: str = "") -> None:
        """Has the graphs that captured a step follow these settings."""
        old, new = self._update(self._settings(), 1), self._update(settings, 1)
        if old.kernel != new.kernel:
            raise ArgumentError(
                "A CUDA graph has captured this optimizer's step, and these settings need another kernel. Make a new "
                "optimizer, give it this one's state_dict(), change the settings, and capture its step."
            )
        changed = {name: value for name, value in new.rates.items() if name == assigned or value != old.rates[name]}
        for home, counters in self._counters.items() if changed else ():
            counters.write_settings(self._trainables[home[0]].adapter, changed)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._setting_names)
        return f"<{type(self).__name__} of {len(self._trainables)} arrays: {settings}>"

    @eager
    def step(self, params: Any, grads: Any) -> Any:
        """The parameters after one step: the same arrays where they are mutable, and new ones where not.

        `grads` is a tree like `params`. A trainable whose gradient is None is left alone, and the gradients of a tied
        one are summed. If the arguments are refused, nothing has changed.
        """
        settings = self._settings()
        layout, whole = take_apart(params, "params")
        trainables, given = memory.local_parts(layout.trainables, whole)
        self._check_same(trainables)
        found = layout.match(grads, "grads", same_home=True)
        _refuse_tracers([*given, *(array for places in found for _, array in places)])
        active = [number for number, places in enumerate(found) if places]
        scattered = self._guard.check(self._trainables, given, active)
        self._move_captured_to_devices()
        counted = {number: counters for home, counters in self._counters.items() for number in home}

        trained = {id(array) for array in given}
        groups: dict[tuple[Any, ...], dict[int, Any]] = {}
        for number in active:
            _, adapter, dtype, _, device = self._trainables[number]
            grad = total([array for _, array in found[number]])
            if given[number] is not whole[number]:
                grad = memory.local_gradient(grad, whole[number])
            if adapter.mutable and id(grad) in trained:  # it would change while it is read
                grad = adapter.copy(grad)
            done = 0 if number in counted else self._states[number].step
            key = (adapter, device, dtype, grad.dtype, counted.get(number), done)
            groups.setdefault(key, {})[number] = grad

        arrays = list(given)
        for (adapter, *_, counters, done), group in groups.items():
            update = self._update(settings, done + 1)
            if adapter.mutable:
                self._apply_in_place(update, arrays, group, scattered, counters)
            else:
                self._apply_to_each(update, arrays, group)
            adapter.written([whole[number] for number in group])
            for number in group:
                self._states[number].step += 1
        if all(new is old for new, old in zip(arrays, given)):
            return params
        return layout.build([kept if new is old else new for new, old, kept in zip(arrays, given, whole)])

    def _check_same(self, trainables: Sequence[Trainable]) -> None:
        if trainables == self._trainables:
            return
        now, then = ({t.path: t for t in found} for found in (trainables, self._trainables))
        path = next(
            (path for path in (*then, *now) if now.get(path) != then.get(path)), trainables[0].path if now else ""
        )

        def shown(t: Trainable | None) -> str:
            return f"{t.home}, {t.dtype} of shape {t.shape}" if t else "absent, frozen or tied to an earlier array"

        raise ArgumentError(
            f"params{path} is {shown(now.get(path))}, but when the optimizer was made it was {shown(then.get(path))}. "
            "Make a new optimizer; load_state_dict carries the state to another library or device."
        )

    def _moments(self, number: int, names: Sequence[str]) -> list[Any]:
        moments, t = self._states[number].moments, self._trainables[number]
        for name in names:
            if name not in moments:
                with captured.uncaptured(t.adapter, t.device):  # or each replay would clear it
                    moments[name] = t.adapter.full(_moment_shape(t), 0.0, _moment_dtype(t), t.device)
        return [moments[name] for name in names]

    def _apply_to_each(self, update: Update, arrays: list[Any], grads: Mapping[int, Any]) -> None:
        for number, grad in grads.items():
            outputs = update.op(arrays[number], grad, *self._moments(number, update.moments), **update.arguments)
            arrays[number], *moments = outputs if update.moments else (outputs,)
            self._states[number].moments.update(zip(update.moments, moments))

    def _apply_in_place(
        self,
        update: Update,
        arrays: list[Any],
        grads: Mapping[int, Any],
        scattered: set[int],
        counters: captured.Counters | None,
    ) -> None:
        """Updates arrays of one library, device and dtype together. Those that are no vector go through a copy."""
        adapter = self._trainables[next(iter(grads))].adapter
        sets, copies = [], {}
        for number, grad in grads.items():
            if memory.read_only(arrays[number]):
                arrays[number] = adapter.copy(arrays[number])
            elif number in scattered:
                copies[number] = adapter.copy(arrays[number])
            flat = (math.prod(self._trainables[number].shape),)
            param = calls.reshaped(adapter, copies.get(number, arrays[number]), flat)
            sets.append([param, calls.reshaped(adapter, grad, flat), *self._moments(number, update.moments)])
        targets, arguments = (0, *range(2, len(sets[0]))), update.arguments
        steps = counters.advance(adapter, list(grads)) if counters else []
        if steps and "step" in arguments:
            arguments = {**arguments, "step": steps[0]}
        if counters and captured.recording(adapter, counters.device):
            arguments = arguments | counters.settings
        call = calls.ready(*update.op._bind(sets[0], arguments), random.key_of)
        in_memory = call.arrays[len(sets[0]) :]
        for vectors, step in zip(sets, steps):
            vectors += [step if scalar is steps[0] else scalar for scalar in in_memory]
        call.function.run_many(adapter, sets, call.scalars, targets)
        for number, copy in copies.items():
            adapter.copy_into(arrays[number], copy)

    @eager
    def state_dict(self) -> dict[str, Any]:
        """The settings, and each trainable's step count and moments: dicts, numbers and NumPy arrays, all copies."""
        for home, counters in self._counters.items():
            steps = counters.read_steps(self._trainables[home[0]].adapter)
            for number in home:
                self._states[number].step = steps[number]
        state = {}
        for t, past in zip(self._trainables, self._states):
            moments = {name: t.adapter.to_numpy(moment).reshape(t.shape) for name, moment in past.moments.items()}
            state[f"params{t.path}"] = {"step": past.step, **moments}
        return {"version": _STATE_VERSION, "optimizer": self._method, "settings": self._settings(), "state": state}

    @eager
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`, settings included, which may come from another library or device.

        If it is refused, nothing has changed.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ArgumentError("load_state_dict takes the dict that an og.optim optimizer's state_dict gave.")
        if (version := whole_number(state["version"], "The state's version", 0)) > _STATE_VERSION:
            raise ArgumentError(
                f"This optimizer state has format version {version}, and this opgen reads up to version "
                f"{_STATE_VERSION}. Upgrade opgen."
            )
        if state.get("optimizer") != self._method:
            raise ArgumentError(f"This is the state of {state.get('optimizer')}, and the optimizer is {self._method}.")
        settings = self._checked(_entries(state.get("settings"), self._setting_names, "The state's settings"))
        entries = _entries(state.get("state"), [f"params{t.path}" for t in self._trainables], "The state's trainables")
        states = [self._read(t, entries[f"params{t.path}"]) for t in self._trainables]
        if self._counters:
            self._write_settings(settings)
        for home, counters in self._counters.items():
            self._load_in_place(home, counters, states)
        self._states = states
        vars(self).update(settings)

    def _load_in_place(self, home: Sequence[int], counters: captured.Counters, states: Sequence[_State]) -> None:
        """A graph holds the addresses of the moments, so `states` take over those arrays."""
        adapter = self._trainables[home[0]].adapter
        with counters.between_replays(adapter):
            counters.write_steps(adapter, [past.step for past in states])
            for number in home:
                loaded, t = states[number].moments, self._trainables[number]
                for name, moment in self._states[number].moments.items():
                    source = loaded[name] if name in loaded else adapter.full((), 0.0, _moment_dtype(t), t.device)
                    adapter.copy_into(moment, source)
                    loaded[name] = moment

    def _read(self, t: Trainable, entry: Any) -> _State:
        what = f"The state of params{t.path}"
        step = whole_number(entry.get("step") if isinstance(entry, Mapping) else None, f"{what}: step", 0)
        names = self._moment_names if len(entry) > 1 or (step and self._needs_moments) else ()
        entry, past = _entries(entry, ("step", *names), f"The entries for params{t.path}"), _State(step)
        for name in names:
            adapter = adapter_of(entry[name])
            try:
                saved = adapter.to_numpy(entry[name]) if adapter else entry[name]
                values = np.asarray(saved, dtypes.to_numpy(_moment_dtype(t)))
            except (TypeError, ValueError):
                raise ArgumentError(f"{what}: {name} is not an array of numbers.") from None
            if values.shape != t.shape and (values.size or 0 not in t.shape):  # nested lists lose an empty shape
                raise ArgumentError(f"{what}: {name} has shape {values.shape}, but the array has shape {t.shape}.")
            past.moments[name] = t.adapter.from_numpy(values.reshape(_moment_shape(t)), t.device)
        return past


def _entries(saved: Any, names: Sequence[str], what: str) -> dict[str, Any]:
    """`saved`, which must have exactly these keys."""
    if not isinstance(saved, Mapping):
        raise ArgumentError(f"{what} must be a dict, not {'missing' if saved is None else type(saved).__name__}.")
    known = set(names)
    for name in itertools.chain(names, saved):
        if (name in known) != (name in saved):
            fault = f"lack {name}" if name in known else f"have {name}, which this optimizer does not"
            raise ArgumentError(f"{what} {fault}.")
    return {name: saved[name] for name in names}


def _refuse_tracers(arrays: Sequence[Any]) -> None:
    """A traced step would run once, freeze its step count, and leave tracers as moments."""
    for cls in set(map(type, arrays)):
        if any(base.__name__ in ("Tracer", "Box") for base in cls.__mro__):
            raise ArgumentError(
                "An optimizer keeps state, so its step cannot run under jit, grad or vmap. Transform the function that "
                "computes the gradients, and call step outside it."
            )
