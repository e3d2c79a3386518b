"""Opens a generated package: gives its ops, which run the .cu files beside them.

Every package's `__init__.py` calls `Package(__name__)`, and every later opgen must open it. So `Package`, the manifest
and the text of `describe` change only under a new `FORMAT`, with the earlier ones still read.
"""

import copy
import dataclasses
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opgen.errors import BackendError, OpgenError, suggest
from opgen.ir.plan import HEADER, INCLUDE, Program
from opgen.language.trace import Trace, trace
from opgen.ops import Op
from opgen.packages.fingerprints import fingerprint
from opgen.runtime.binding import Arguments
from opgen.runtime.describe import describe
from opgen.runtime.function import Function

FORMAT = 2
MANIFEST = "opgen.json"
LIBRARY = "opgen.specs"
UNFINISHED = "unfinished"  # in the manifest while its folder is being written: the old files and the new


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        later = manifest["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BackendError(f"{path} is missing or damaged ({error}). Restore it, or generate a new package.") from None
    if later:
        raise BackendError(f"{folder} has format {manifest['format']}, from a later opgen. Upgrade opgen to use it.")
    return manifest


def specs_package(entry: Mapping[str, Any]) -> str:
    """Where an op's or a class's module is, as a generated package imports it."""
    return LIBRARY if entry["specs"] == LIBRARY else f".{entry['specs']}"


class Package:
    """The generated package that is being imported as `name`."""

    def __init__(self, name: str) -> None:
        self._module = sys.modules[name]
        self.name, self.folder = name, Path(str(self._module.__file__)).absolute().parent
        self._manifest = read_manifest(self.folder)
        if UNFINISHED in self._manifest:
            raise BackendError(f"`opgen generate` did not finish writing {self.folder}. Run it again.")

    def export(self, name: str) -> Any:
        """The package's `__getattr__`: an op or a class, whose spec is imported now."""
        ops, classes = self._manifest["ops"], self._manifest["classes"]
        entry = ops.get(name) or classes.get(name)
        if entry is None:
            raise AttributeError(f"{self.name} has no {name!r}. {suggest(name, [*ops, *classes], 'names')}")
        specs = importlib.util.resolve_name(specs_package(entry), self.name)
        found = getattr(importlib.import_module(f"{specs}.{entry['module']}".rstrip(".")), name)
        if name in ops:
            found = _PackagedOp(found, self, name, specs, entry["kernels"])
        return vars(self._module).setdefault(name, found)

    def names(self) -> list[str]:
        """The package's `__dir__`."""
        return sorted({*vars(self._module), *self._manifest["ops"], *self._manifest["classes"]})


class _PackagedOp(Op[Any]):
    def __init__(self, op: Op[Any], package: Package, name: str, specs: str, kernels: Sequence[Any]) -> None:
        super().__init__(op._spec, op.examples)
        self.__module__, self.__name__, self.__qualname__ = package.name, name, name
        self._folder, self._specs, self._kernels = package.folder, specs, kernels

    def __reduce__(self) -> str:
        return self.__name__

    def _own_function(self, arguments: Arguments, trace: Trace) -> Function | None:
        function = Function(trace.graph, trace.reasons)
        signature = describe(arguments, function, self._specs)
        fitting = [shipped for shipped in self._kernels if shipped["signature"] == signature]
        for shipped in self._made_alike(fitting, arguments, trace):
            if _traces_alike(arguments, trace, shipped["shapes"]) and self._is_current(shipped):
                function.adopt(self._program(shipped), str(self._folder / shipped["source"]))
                return function if self._is_current(shipped) else None  # it may have changed while it was read
        return None

    def _made_alike(self, kernels: Sequence[Any], arguments: Arguments, trace: Trace) -> Iterator[Any]:
        """Those that were made from this call's graph, or by another release of opgen from this call's values.

        Format 1 records neither, and its kernels run as they were shipped.
        """
        graph = trace.graph.digest()
        yield from (shipped for shipped in kernels if shipped.get("graph", graph) == graph)
        if kernels:
            values = fingerprint(arguments, self._specs)
            yield from (shipped for shipped in kernels if shipped.get("values") == values)

    def _is_current(self, shipped: Mapping[str, Any]) -> bool:
        """False if the package has been generated anew since it was imported, and the file is another kernel's."""
        return shipped in read_manifest(self._folder).get("ops", {}).get(self.__name__, {}).get("kernels", ())

    def _program(self, shipped: Mapping[str, Any]) -> Program:
        def read(name: str) -> str:
            path = self._folder / name
            try:
                return path.read_text(encoding="utf-8-sig", errors="replace")
            except OSError as error:
                raise BackendError(f"{path} is missing or damaged ({error}). Generate the package again.") from None

        before, included, after = read(shipped["source"]).partition(INCLUDE)
        if included:  # the file's own lines keep their numbers
            line = before.count("\n") + 1
            before += f'#line 1 "{HEADER}"\n{read(HEADER)}\n#line {line} "{shipped["source"]}"\n'
        try:
            return dataclasses.replace(Program.from_json(read(shipped["plan"])), source=before + after)
        except (ValueError, KeyError, TypeError) as error:
            path = self._folder / shipped["plan"]
            raise BackendError(f"{path} is missing or damaged ({error}). Generate the package again.") from None


def _traces_alike(arguments: Arguments, traced: Trace, shipped_shapes: Sequence[str]) -> bool:
    """Ports do not show how many axes `...` stands for, and a spec may depend on that through `x.axes`."""
    shapes = [tuple(map(int, shape.split())) for shape in shipped_shapes]
    if list(map(len, shapes)) == list(map(len, arguments.shapes)):
        return True
    shipped = copy.copy(arguments)
    shipped.shapes = shapes
    try:
        graph = trace(arguments.spec, *shipped.leaves(), arguments.adapter().default_int).graph
    except OpgenError:
        return False
    return graph.digest() == traced.graph.digest()
