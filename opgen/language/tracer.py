"""The state of one run of a spec: its axes, which of their sizes it used, its requirements and its names.

While a spec runs, every axis has a run-time size written `#n`, where n is its size in this call. So tensors
meet exactly when their sizes agree, and nothing is folded until the trace shows which sizes are comptime.
"""

import contextlib
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType, FrameType

from opgen.errors import SpecError, suggest
from opgen.ir.graph import Names
from opgen.ir.nodes import Axes, Axis, Node, walk
from opgen.language import advice
from opgen.language.annotations import check_axis_name
from opgen.language.origins import Line

MAX_NODES = 10_000
AxisLike = str | EllipsisType | Sequence[str | EllipsisType]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def traced_axis(name: str, size: int) -> Axis:
    return Axis(name, f"#{size}")


def actual_size(axis: Axis) -> int:
    return int(str(axis.size)[1:])


# Every `...` starts with this hidden axis of size 1, so that one row and a batch of rows trace alike.
PHANTOM = traced_axis("...*", 1)


def is_dots(axis: Axis) -> bool:
    return axis.name.startswith("...")


def written(dims: Iterable[Axis]) -> list[str]:
    """The names of the axes, as an annotation has them."""
    return list(dict.fromkeys("..." if is_dots(axis) else axis.name for axis in dims))


class AxisName(str):
    """An item of `x.axes`: a name that also knows its size, where two structures use one name."""

    axis: Axis

    def __new__(cls, axis: Axis) -> "AxisName":
        name = super().__new__(cls, axis.name)
        name.axis = axis
        return name


def is_users(filename: str) -> bool:
    inside = filename.startswith(_PACKAGE)
    return not inside or filename[len(_PACKAGE) :].startswith(("specs", "generated"))


def users_stack_level() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, frame in enumerate(frames, 1) if is_users(frame.f_code.co_filename)), 1)


def cite(filename: str, line: int, message: str) -> str:
    """`message` after the file and line that caused it, and the line's text below."""
    text = linecache.getline(filename, line).strip()
    return f"{filename}:{line}: {message}" + (f"\n    {text}" if text else "")


def too_large() -> SpecError:
    return SpecError(
        f"the graph has over {MAX_NODES:,} nodes. A Python loop is unrolled: use og.scan for a long one, "
        "or split the spec into several ops."
    )


@dataclass
class Frame:
    """The op being traced or inlined: its parameters' axes by name, and the axes that its `...` stands for."""

    named: dict[str, Axis]
    dots: Axes
    made: set[Axis] = field(default_factory=set)  # by this call of it


class _Active(threading.local):
    tracer: "Tracer | None" = None


active = _Active()


def current() -> "Tracer":
    if active.tracer is None:
        raise SpecError("this function works on traced tensors. Call it inside a function under @og.op.")
    return active.tracer


class Tracer:
    def __init__(self, compute: str, frame: Frame, dynamic: Iterable[str]) -> None:
        self.compute = compute
        self.frames = [frame]
        self.dynamic = set(dynamic)
        self.known: dict[Axis, list[str]] = {}  # each axis, and the parameters that have it
        self.preferred: set[Axis] = set()  # reduced, gathered or contracted: comptime unless dynamic
        self.needed: set[Axis] = set()  # the spec used the number itself
        self.scanned: set[Axis] = set()
        self.renames: list[tuple[Axis, Axis]] = []
        self.requires: list[tuple[Node, str]] = []
        self.names: Names = {}
        self.made_at: dict[Node, list[Line]] = {}
        self.outputs: dict[str, Node] = {}
        self.missing: dict[Node, Node] = {}  # each gather of integers, and where an id out of range made it 0
        self.keys: list[Node] = []
        self.draws = 0
        self.holes = 0
        self.step: Axis | None = None  # inside a scan's step, the time axis that its tensors hide
        self.probing = False  # a carry's axes are not known yet: a tensor may lack an axis that is asked for
        self._tensors = 0
        self._lines: dict[FrameType, int] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, active.tracer = active.tracer, self
        self._outside = sys._getframe(2).f_code  # no frame from the one that runs the spec upward holds its names
        try:
            yield
        finally:
            active.tracer = outer
            for frame in self._lines:
                self._read_names(frame)
            self._lines.clear()

    def user_frame(self) -> FrameType:
        frame = sys._getframe(1)
        while frame.f_back and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def note_tensor(self, node: Node) -> None:
        """Counts a new tensor, notes its lines, and on each new line of the spec reads the earlier ones' names."""
        self._tensors += 1
        endless = self._tensors % (MAX_NODES + 1) == 0 and len(walk([node])) > MAX_NODES
        if endless or self._tensors > 10 * MAX_NODES:
            raise too_large()
        frame: FrameType | None = self.user_frame()
        lines = []
        while frame and frame.f_code is not self._outside:
            if is_users(frame.f_code.co_filename):
                lines.append((frame.f_code, frame.f_lineno))
                if self._lines.get(frame) != frame.f_lineno:
                    self._lines[frame] = frame.f_lineno
                    self._read_names(frame)
            frame = frame.f_back
        self.made_at.setdefault(node, lines)

    def _read_names(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            if getattr(type(value), "traced", False) and (value.node.args or value.node.holes) and name.strip("_"):
                self.names.setdefault(value.node, name)

    def new_axis(self, name: object, size: int) -> Axis:
        """An axis whose size the spec itself decides."""
        axis = traced_axis(check_axis_name(name), size)
        self.known.setdefault(axis, [])
        self.needed.add(axis)
        self.frames[-1].made.add(axis)
        return axis

    def is_dynamic(self, axis: Axis) -> bool:
        return ("..." if is_dots(axis) else axis.name) in self.dynamic

    def number(self, axis: Axis) -> int:
        """The size of `axis`, which thereby joins the signature."""
        if self.is_dynamic(axis):
            raise SpecError(
                f"the size of {axis.name!r} is needed while the spec is traced, but the axis is dynamic. "
                "Remove it from `dynamic`, or use og.size in tensor arithmetic only."
            )
        self.needed.add(axis)
        return actual_size(axis)

    def find(self, name: str, dims: Axes | None) -> Axis:
        """The axis that `name` means on a tensor with `dims`, or in the op at large if there is no tensor."""
        if name is Ellipsis or isinstance(name, tuple | list):
            raise SpecError("this needs one axis, and not `...` or a tuple. Name it, or pick it with x.axes[-1].")
        if isinstance(name, int):
            raise SpecError(advice.for_position(name, written(dims or ())))
        if not isinstance(name, str):
            raise SpecError(
                f"an axis is a name, `...` or a tuple of them, not {name!r}. Pick by position with x.axes. To compare "
                "two values, use og.maximum or og.minimum."
            )
        if dims is not None:
            for axis in dims:
                if axis.name == name:
                    return axis
            if not self.probing:
                raise SpecError(f"this tensor has no axis {name!r}. {suggest(name, written(dims), 'axes')}")
        if isinstance(name, AxisName):
            return name.axis
        if name in self.frames[-1].named:
            return self.frames[-1].named[name]
        matches = [axis for axis in self.known if axis.name == name]
        matches = [axis for axis in matches if axis in self.frames[-1].made] or matches
        if not matches:
            raise SpecError(f"there is no axis {name!r}. {suggest(name, written(self.known), 'axes')}")
        if len(matches) > 1 and not self.probing:
            sizes = " and ".join(str(actual_size(axis)) for axis in matches)
            raise SpecError(f"axis {name!r} has sizes {sizes} here. Say whose you mean, with of=x or x.axes.")
        return matches[0]

    def resolve(self, axis: AxisLike, dims: Axes | None, *, consumed: bool = False) -> Axes:
        """The axes that a name, `...` or a tuple means. If they are `consumed`, their sizes join the signature."""
        if isinstance(axis, str) and (not axis or " " in axis):  # as in an annotation
            axis = axis.split()
        several = isinstance(axis, tuple | list)
        dots = tuple(dot for dot in self.frames[-1].dots if dims is None or dot in dims)
        found: list[Axis] = []
        for item in axis if isinstance(axis, tuple | list) else (axis,):
            if item is Ellipsis or (isinstance(item, str) and item == "..."):
                if not dots and not self.frames[-1].dots and len(self.frames) == 1:
                    raise SpecError("`...` means nothing here: no parameter's axes have it.")
                found += dots
            else:
                found.append(self.find(item, dims))
        if len(set(found)) < len(found):
            raise SpecError(f"{axis!r} names an axis twice.")
        every = {dot for dot in self.frames[0].dots if dims is None or dot in dims}
        if several and every - set(found) == {PHANTOM} and len(every) > 1:  # all of x.axes is `...` too
            found.insert(next(place for place, item in enumerate(found) if is_dots(item)), PHANTOM)
        if consumed:
            whole = every <= set(found) and (PHANTOM in found or axis is Ellipsis)
            self.preferred.update(item for item in found if not (whole and is_dots(item)))
        return tuple(found)
