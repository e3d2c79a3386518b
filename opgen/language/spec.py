"""A spec's declaration: its parameters and outputs, read once from its annotations."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opgen.errors import ArgumentError, OpgenError, SpecError, suggest
from opgen.language import advice, annotations, tracer
from opgen.language.annotations import RESERVED, Accepts, Returns, TensorType


@dataclass(frozen=True)
class TensorLeaf:
    """An array among a call's arguments, without its data."""

    path: str  # the parameter's name, then the way into a structure
    type: TensorType
    dtype: str
    shape: tuple[int, ...]
    scope: str  # the path of the structure whose axes it shares; "" at the top level


@dataclass(frozen=True)
class ScalarLeaf:
    path: str
    kind: str  # float, int or key


class Spec:
    """A function under `@og.op`."""

    def __init__(
        self,
        function: Callable[..., Any],
        dynamic: Sequence[str],
        scope: dict[str, Any] | None,
        static: Sequence[str] = (),
    ) -> None:
        if not inspect.isfunction(function):
            raise SpecError(f"@og.op goes on a Python function, not on {function!r}. Give options by keyword.")
        self.function = function
        self.name = function.__name__
        self.signature = inspect.signature(function)
        declared = self.signature.parameters.values()
        self._positional = [p.name for p in declared if p.kind is not p.KEYWORD_ONLY]
        self._keywords = {p.name for p in declared if p.kind is not p.POSITIONAL_ONLY}
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self.dynamic, self.static = ((axes,) if isinstance(axes, str) else tuple(axes) for axes in (dynamic, static))
        code = inspect.unwrap(function).__code__
        self.file, self.line = code.co_filename, code.co_firstlineno
        with self.citing():
            hints = annotations.hints(function, scope)
            self.parameters = {name: self._parameter(p, hints) for name, p in self.signature.parameters.items()}
            self.returns: tuple[Returns, ...] = annotations.parse_returns(hints.get("return"))
            self.output_types = [option for shape in self.returns for member in shape.members for option in member]
            self._check_names()

    def _parameter(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> Accepts:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SpecError(f"{name!r} takes any number of arguments. Name each one, or take a list.")
        if name in RESERVED:
            raise SpecError(f"{name!r} is reserved for opgen's own keyword arguments. Rename the parameter.")
        if name not in hints:
            raise SpecError(
                f'parameter {name!r} has no annotation. Use Annotated[og.Float, "... feature"] for a tensor, '
                "float for a run-time scalar, or og.Comptime[bool] for a flag."
            )
        try:
            return annotations.with_default(annotations.parse(hints[name]), parameter.default)
        except SpecError as error:
            raise SpecError(f"parameter {name!r}: {error}") from None

    def _check_names(self) -> None:
        outputs = self.output_types
        tensors = [tensor for accepts in self.parameters.values() for tensor in accepts.tensors]
        axes = [axis for tensor in tensors + outputs for axis in tensor.axes]
        for axis in axes:
            if axis in self.parameters:
                raise SpecError(f"{axis!r} names both an axis and a parameter. Rename one of them.")
        for output in outputs:
            if output.like and output.like not in self.parameters:
                known = suggest(output.like, self.parameters, "parameters")
                raise SpecError(f"og.like({output.like!r}) names no parameter. {known}")
        flags = [name for name, accepts in self.parameters.items() if accepts.flag]
        for name, _ in (pair for tensor in tensors + outputs for pair in tensor.when):
            if name not in flags:
                raise SpecError(f"og.when names {name!r}, which is no flag. {suggest(name, flags, 'flags')}")
        if not any(accepts.structures or accepts.item for accepts in self.parameters.values()):
            for option, chosen in (("dynamic", self.dynamic), ("static", self.static)):
                for axis in chosen:
                    if axis not in axes:
                        raise SpecError(f"{option} names {axis!r}, which is no axis. {suggest(axis, axes, 'axes')}")
        sizes: dict[str, int] = {}
        for axis, size in (pair for tensor in tensors for pair in tensor.sizes):
            if sizes.setdefault(axis, size) != size:
                raise SpecError(f"axis {axis!r} is given the sizes {sizes[axis]} and {size}. Use two names.")
        for axis in self.dynamic:
            if axis in self.static or any(axis in dict(tensor.sizes) for tensor in tensors + outputs):
                fixed = "static" if axis in self.static else "given a size"
                raise SpecError(f"axis {axis!r} is dynamic, and is also {fixed}. Choose one.")

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each parameter's argument or default."""
        values = dict(zip(self._positional, args), **kwargs)  # inspect's own binding takes longer than a launch
        if len(values) == len(args) + len(kwargs) and kwargs.keys() <= self._keywords:
            values = self._defaults | values
            if len(values) == len(self.parameters):
                return values
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in self.parameters]
            if unknown:
                known = suggest(unknown[0], self.parameters, "parameters")
                raise ArgumentError(f"{self.name} has no parameter {unknown[0]!r}. {known}") from None
            raise ArgumentError(f"{self.name}: {error}. Its parameters are {', '.join(self.parameters)}.") from None
        bound.apply_defaults()
        return bound.arguments

    def run(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)
        return self.function(*bound.args, **bound.kwargs)

    @contextlib.contextmanager
    def citing(self) -> Iterator[None]:
        """Puts the spec's file and line on whatever is raised inside. Any foreign exception becomes a SpecError."""
        try:
            yield
        except Exception as error:
            frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            ours = [place for place in frames if tracer.is_users(place[0]) and place[0] != contextlib.__file__]
            own = ours if isinstance(error, OpgenError) else [place for place in ours if place[0] == self.file]
            file, line = (own or ours or [(self.file, self.line)])[-1]
            if not isinstance(error, OpgenError):
                message = f"the spec raised {type(error).__name__}: {error}{advice.for_foreign(error)}"
                raise SpecError(tracer.cite(file, line, message)) from error
            if not str(error).startswith(f"{file}:"):
                error.args = (tracer.cite(file, line, str(error)),)
            raise
