"""What an optimizer keeps on a device once a CUDA graph has captured its step.

A replay repeats every kernel argument. So the step counts and the settings move to memory, where the kernels read them.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from opgen import random
from opgen.language import indexing
from opgen.language.annotations import Float64, Int64
from opgen.ops import op
from opgen.runtime import calls, capture, devices
from opgen.runtime.arrays import Adapter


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
