"""What an optimizer keeps on a device once a CUDA graph has captured its step.

A replay repeats every kernel argument. So the step counts and the settings move to memory, where the kernels read them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from opgen import random
from opgen.errors import ArgumentError
from opgen.language import indexing
from opgen.language.annotations import Float64, Int64
from opgen.ops import op
from opgen.optim.state import State, moment_dtype
from opgen.optim.updates import Update
from opgen.runtime import calls
from opgen.runtime.arrays import Adapter
from opgen.runtime.cuda import capture, devices
from opgen.tree.layout import Trainable


@op
def count_step(steps: Annotated[Int64, "..."]) -> Annotated[Int64, "..."]:
    return steps + 1


@op
def set_setting(old: Annotated[Float64, ""], value: float) -> Annotated[Float64, ""]:
    return indexing.full(0.0, ()) + value


def recording(adapter: Adapter, device: int | None) -> capture.Capture | None:
    """The capture that is recording this library's current stream, if there is one."""
    return None if device is None else capture.current(device, adapter.stream(device))


@contextlib.contextmanager
def uncaptured(adapter: Adapter, device: int | None) -> Iterator[None]:
    """The library's work inside runs once, now, even during a capture."""
    if device is None or not recording(adapter, device):
        yield
        return
    with capture.aside(device) as stream, adapter.using_stream(device, stream):
        yield


class Counters:
    """The step counts and the settings for one library's arrays on one device.

    There is a count for each of the optimizer's trainables, since two graphs may update different ones.
    """

    def __init__(self, adapter: Adapter, device: int, steps: Sequence[int], settings: Mapping[str, float]) -> None:
        self.device = device
        with uncaptured(adapter, device):
            self._steps = adapter.from_numpy(np.array(steps, np.int64), device)
            self.settings = {name: adapter.from_numpy(np.array(x, np.float64), device) for name, x in settings.items()}

    def advance(self, adapter: Adapter, numbers: Sequence[int]) -> list[Any]:
        """Counts a step of these trainables, and gives each one's count as a 0-d array."""
        sets = [[self._steps[number : number + 1]] for number in numbers]
        call = calls.ready(*count_step._bind(sets[0], {}), random.key_of)
        call.function.run_many(adapter, sets, call.scalars, (0,))
        return [adapter.reshape(count, ()) for (count,) in sets]

    def read_steps(self, adapter: Adapter) -> list[int]:
        with self.between_replays(adapter):
            return adapter.to_numpy(self._steps).tolist()

    def write_steps(self, adapter: Adapter, steps: Sequence[int]) -> None:
        adapter.copy_into(self._steps, adapter.from_numpy(np.array(steps, np.int64), self.device))

    def write_settings(self, adapter: Adapter, settings: Mapping[str, float]) -> None:
        with self.between_replays(adapter):
            for name, value in settings.items():
                set_setting.into(self.settings[name])(self.settings[name], value)

    @contextlib.contextmanager
    def between_replays(self, adapter: Adapter) -> Iterator[None]:
        """A graph may be replayed on any stream, so this waits for all of them. Inside a capture there is no need."""
        if recording(adapter, self.device):
            yield
            return
        devices.synchronize(self.device)
        yield
        devices.synchronize(self.device)


class Captured:
    """One optimizer's `Counters`, for each home on which a graph has captured a step.

    A home is the numbers of the trainables that share a library and a CUDA device.
    """

    def __init__(self, trainables: Sequence[Trainable]) -> None:
        homes: dict[tuple[Adapter, int], list[int]] = {}
        for number, t in enumerate(trainables):
            if t.device is not None:
                homes.setdefault((t.adapter, t.device), []).append(number)
        self._trainables, self._homes = trainables, list(map(tuple, homes.values()))
        self.counters: dict[tuple[int, ...], Counters] = {}

    def _adapter(self, home: Sequence[int]) -> Adapter:
        return self._trainables[home[0]].adapter

    def notice(self, optimizer: object, states: Sequence[State], update: Callable[[], Update]) -> None:
        """Makes counters for each home whose stream is being captured. Its graph then keeps the optimizer alive."""
        for home in self._homes:
            _, adapter, _, _, device = self._trainables[home[0]]
            if device is not None and (graph := recording(adapter, device)):
                graph.keep(optimizer)
                if home not in self.counters:
                    self.counters[home] = Counters(adapter, device, [past.step for past in states], update().rates)

    def follow(self, old: Update, new: Update, assigned: str = "") -> None:
        """Has the graphs follow new settings."""
        if old.kernel != new.kernel:
            raise ArgumentError(
                "A CUDA graph has captured this optimizer's step, and these settings need another kernel. Make a new "
                "optimizer, give it this one's state_dict(), change the settings, and capture its step."
            )
        changed = {name: value for name, value in new.rates.items() if name == assigned or value != old.rates[name]}
        for home, counters in self.counters.items() if changed else ():
            counters.write_settings(self._adapter(home), changed)

    def read_steps(self, states: Sequence[State]) -> None:
        """Brings the step counts of `states` up to date with the replays."""
        for home, counters in self.counters.items():
            steps = counters.read_steps(self._adapter(home))
            for number in home:
                states[number].step = steps[number]

    def load(self, old: Sequence[State], new: Sequence[State]) -> None:
        """A graph holds the addresses of the `old` moments, so the `new` states take over those arrays."""
        for home, counters in self.counters.items():
            adapter = self._adapter(home)
            with counters.between_replays(adapter):
                counters.write_steps(adapter, [past.step for past in new])
                for number in home:
                    loaded, t = new[number].moments, self._trainables[number]
                    for name, moment in old[number].moments.items():
                        source = loaded[name] if name in loaded else adapter.full((), 0.0, moment_dtype(t), t.device)
                        adapter.copy_into(moment, source)
                        loaded[name] = moment
