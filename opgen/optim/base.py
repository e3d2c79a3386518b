"""What the optimizers share: checking trees, keeping moments, and grouping tensors into launches."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from opgen import options, random
from opgen.errors import ArgumentError
from opgen.optim import captured, memory, repeat
from opgen.optim import state as saving
from opgen.optim.state import State
from opgen.optim.updates import Update
from opgen.runtime import calls
from opgen.support.dynamo import eager
from opgen.tree.layout import Number, Trainable, take_apart
from opgen.tree.vectors import gradient_terms, owner, total

_State = State  # its name in pickled optimizers of format 1


def _as_trainable(path: str) -> Trainable:
    """A Python float is trained as a float64 array on the host."""
    return Trainable(path, owner(np.empty(0)), "float64", (), None)


class Optimizer:
    """The base of the optimizers. Settings such as `lr` are attributes, and may be changed between steps."""

    lr: float
    _method: ClassVar[str]
    _setting_names: ClassVar[tuple[str, ...]]
    _moment_names: ClassVar[tuple[str, ...]]
    _needs_moments: ClassVar[bool] = True  # every step makes them
    _repeat: repeat.Repeat | None = None  # the last step, if the next may be like it

    def __init__(self, params: Any) -> None:
        self._settings()
        layout, arrays = take_apart(params, "params", has_gradients=True)
        if not arrays:
            raise ArgumentError(
                f"params, a {type(params).__name__}, has no float array to train. Pass arrays in dicts, lists, tuples, "
                "dataclasses or NamedTuples."
            )
        self._trainables, _ = memory.local_parts(layout.trainables, arrays)
        self._states = [State() for _ in arrays]
        self._guard = memory.Guard()

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as plain numbers. Raises if one is invalid."""
        raise NotImplementedError

    def _update(self, settings: Mapping[str, Any], step: int) -> Update:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return self._checked({name: getattr(self, name) for name in self._setting_names})

    def _first_update(self) -> Update:
        return self._update(self._settings(), 1)

    @functools.cached_property
    def _captured(self) -> captured.Captured:
        return captured.Captured(self._trainables)

    @functools.cached_property
    def _numbers(self) -> dict[str, State]:
        """By path, the Python floats that have had a gradient other than zero."""
        return {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names and hasattr(self, "_states"):
            self._captured.notice(self, self._states, self._first_update)
            if self._captured.counters:
                settings = self._checked({**self._settings(), name: value})
                self._captured.follow(self._first_update(), self._update(settings, 1), assigned=name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has moments of its own, so it must not take over their addresses."""
        return {name: value for name, value in vars(self).items() if name != "_repeat"}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._setting_names)
        return f"<{type(self).__name__} of {len(self._trainables)} arrays: {settings}>"

    @eager
    def step(self, params: Any, grads: Any) -> Any:
        """The parameters after one step: the same arrays where they are mutable, and new ones where not.

        `grads` is a tree like `params`. A trainable whose gradient is None is left alone, and the gradients of a tied
        one are summed. A Python float is trained once it has had a gradient other than zero. If the arguments are
        refused, nothing has changed.
        """
        settings, last = self._settings(), None if self._captured.counters else self._repeat
        if last and last.step(params, grads, functools.partial(self._update, settings)):
            return params
        layout, whole = take_apart(params, "params", has_gradients=True)
        trainables, given = memory.local_parts(layout.trainables, whole)
        self._check_same(trainables)
        found, numbers = layout.gradients(grads, "grads")
        _refuse_tracers([*given, *(array for places in found for _, array in places), *(n.gradient for n in numbers)])
        numbers = [number for number in numbers if number.gradient.item() or number.path in self._numbers]
        active = [number for number, places in enumerate(found) if places]
        scattered = self._guard.check(self._trainables, given, active)
        self._captured.notice(self, self._states, self._first_update)
        counted = {number: counters for home, counters in self._captured.counters.items() for number in home}

        trained = {id(array) for array in given}
        groups: dict[tuple[Any, ...], dict[int, Any]] = {}
        for number in active:
            _, adapter, dtype, _, device = self._trainables[number]
            grad = total(gradient_terms(whole[number], found[number], "grads"))
            if given[number] is not whole[number]:
                grad = memory.local_gradient(grad, whole[number])
            if adapter.mutable and id(grad) in trained:  # it would change while it is read
                grad = adapter.copy(grad)
            done = 0 if number in counted else self._states[number].step
            key = (adapter, device, dtype, grad.dtype, counted.get(number), done)
            groups.setdefault(key, {})[number] = grad

        self._apply_to_numbers(settings, numbers)
        arrays, updated = list(given), []
        for (adapter, *_, counters, done), group in groups.items():
            update = self._update(settings, done + 1).of(self._trainables[next(iter(group))])
            if adapter.mutable:
                self._apply_in_place(update, arrays, group, scattered, counters)
            else:
                self._apply_to_each(update, arrays, group)
            adapter.written([whole[number] for number in group])
            for number in group:
                self._states[number].step += 1
            members = [repeat.Member(self._trainables[n], self._states[n], whole[n], x) for n, x in group.items()]
            updated.append((update, members))
        self._repeat = None
        if not numbers and all(new is old for new, old in zip(arrays, given)):
            if updated and not counted:
                self._repeat = repeat.prepare(params, grads, updated)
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
                    moments[name] = t.adapter.full(saving.moment_shape(t), 0.0, saving.moment_dtype(t), t.device)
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

    def _apply_to_numbers(self, settings: Mapping[str, Any], numbers: Sequence[Number]) -> None:
        for path, place, gradient in numbers:
            past = self._numbers.setdefault(path, State())
            update = self._update(settings, past.step + 1)
            moments = [past.moments.get(name, np.zeros(1)) for name in update.moments]
            param, grad = np.array([place.value]), np.array([float(gradient.item())])
            with options.config(backend="reference"):  # one number is not worth a kernel
                outputs = update.op(param, grad, *moments, **update.arguments)
            stepped, *moments = outputs if update.moments else (outputs,)
            place.value, past.step = stepped.item(), past.step + 1
            past.moments.update(zip(update.moments, moments))

    @eager
    def state_dict(self) -> dict[str, Any]:
        """The settings, and each trainable's step count and moments: dicts, numbers and NumPy arrays, all copies."""
        self._captured.read_steps(self._states)
        arrays = {f"params{t.path}": saving.entry(t, past) for t, past in zip(self._trainables, self._states)}
        numbers = {f"params{path}": saving.entry(_as_trainable(path), past) for path, past in self._numbers.items()}
        return saving.saved(self._method, self._settings(), arrays, numbers)

    @eager
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`, settings included, which may come from another library or device.

        If it is refused, nothing has changed.
        """
        saving.check_header(state, self._method)
        read = functools.partial(saving.read, moments=self._moment_names, required=self._needs_moments)
        settings = self._checked(saving.entries(state.get("settings"), self._setting_names, "The state's settings"))
        names = [f"params{t.path}" for t in self._trainables]
        entries = saving.entries(state.get("state"), names, "The state's trainables")
        states = [read(t, entries[name]) for t, name in zip(self._trainables, names)]
        numbers = {}
        for name, entry in saving.entries(state.get("numbers", {}), None, "The state's numbers").items():
            path = str(name).removeprefix("params")
            numbers[path] = read(_as_trainable(path), entry)
        if self._captured.counters:
            self._captured.follow(self._first_update(), self._update(settings, 1))
            self._captured.load(self._states, states)
        vars(self).update(settings, _states=states, _numbers=numbers, _repeat=None)


def _refuse_tracers(arrays: Sequence[Any]) -> None:
    """A traced step would run once, freeze its step count, and leave tracers as moments."""
    for cls in set(map(type, arrays)):
        if any(base.__name__ in ("Tracer", "Box") for base in cls.__mro__):
            raise ArgumentError(
                "An optimizer keeps state, so its step cannot run under jit, grad or vmap. Transform the function that "
                "computes the gradients, and call step outside it."
            )
