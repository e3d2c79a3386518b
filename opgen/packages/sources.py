"""Finds the ops that a command names, and imports their files with the sibling modules that those import.

A folder's modules are imported as one private package, with `import sibling` turned into `from . import sibling`. So
two folders cannot clash, and the same text serves as the copy that a generated package holds.
"""

import ast
import importlib
import importlib.abc
import importlib.machinery
import importlib.resources
import importlib.util
import itertools
import re
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from opgen.errors import ArgumentError, OpgenError, SpecError, suggest
from opgen.language.tracer import cite
from opgen.ops import Op
from opgen.packages.opening import LIBRARY, MANIFEST

_PACKAGE_NUMBERS = itertools.count()
_NEVER_SIBLINGS = frozenset({*sys.stdlib_module_names, "opgen"})


@dataclass(frozen=True)
class Source(importlib.abc.SourceLoader):
    """A module's text, with its imports of siblings made relative. Every line keeps its number."""

    path: Path
    content: bytes
    imports: tuple[str, ...]  # the folder's modules that it needs

    def get_filename(self, fullname: str) -> str:
        return str(self.path)

    def get_data(self, path: str) -> bytes:
        return self.content


class Folder(importlib.abc.MetaPathFinder):
    """Spec files that may import each other. Modules have dotted names within it; "" is its `__init__.py`."""

    def __init__(self, path: Path) -> None:
        self.path, self.package = path, f"_opgen_specs_{next(_PACKAGE_NUMBERS)}"
        self.sources: dict[str, Source] = {}
        root = importlib.machinery.ModuleSpec(self.package, None)
        root.submodule_search_locations = [str(path)]
        sys.modules[self.package] = importlib.util.module_from_spec(root)
        sys.meta_path.insert(0, self)
        sys.path.append(str(path))  # for generated packages, and imports by a computed name

    def _file(self, module: str) -> Path | None:
        base = self.path.joinpath(*module.split("."))
        candidates = [base / "__init__.py", *([base.with_name(f"{base.name}.py")] if module else [])]
        return next((file for file in candidates if file.is_file()), None)

    def _has(self, module: str) -> bool:
        """A generated package in the folder is no sibling: it is imported as it is, like any library."""
        top = module.partition(".")[0]
        return (
            self._file(module) is not None and top not in _NEVER_SIBLINGS and not (self.path / top / MANIFEST).exists()
        )

    def load(self, file: Path) -> tuple[str, ModuleType]:
        """One of the folder's files: its module's name, and the module."""
        name = "" if file.name == "__init__.py" else re.sub(r"\W|^(?=\d)", "_", file.stem)
        while name in self.sources and self.sources[name].path != file:
            name += "_"
        had_init = "" in self.sources
        self._collect(name, file)
        try:
            if "" in self.sources and not had_init:  # it runs only for a spec that imports a name from it
                root = sys.modules[self.package]
                root.__file__, root.__loader__ = str(self.sources[""].path), self.sources[""]
                self.sources[""].exec_module(root)
            return name, importlib.import_module(f"{self.package}.{name}".rstrip("."))
        except SpecError:
            raise
        except (Exception, SystemExit) as error:
            own = {str(source.path) for source in self.sources.values()}
            places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
            place = next((place for place in reversed(places) if place[0] in own), (str(file), 1))
            text = str(error).replace(f"{self.package}.", "")
            message = text if isinstance(error, OpgenError) else f"importing it raised {type(error).__name__}: {text}"
            raise SpecError(cite(*place, message)) from error

    def _collect(self, module: str, file: Path | None) -> None:
        """Reads a module, and all that it imports from the folder, inside functions too."""
        if file and module not in self.sources:
            self.sources[module] = self._read(module, file)
            for other in self.sources[module].imports:
                self._collect(other, self._file(other))

    def _read(self, module: str, path: Path) -> Source:
        try:
            with tokenize.open(path) as file:
                text, encoding = file.read(), file.encoding.removesuffix("-sig")
            tree = ast.parse(text, str(path))
            compile(tree, str(path), "exec", dont_inherit=True)
        except SyntaxError as error:
            raise SpecError(cite(str(path), error.lineno or 1, f"Python cannot read this file: {error.msg}.")) from None
        except (OSError, ValueError) as error:
            raise SpecError(f"{path}: Python cannot read this file: {error}.") from None
        home = module.split(".")[: None if path.name == "__init__.py" else -1] if module else []
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        lines = text.encode().splitlines(keepends=True)  # columns count bytes
        imports: list[str] = []
        for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            if isinstance(node, ast.ImportFrom) and node.level > len(home) + 1:
                advice = "this import leaves the spec's folder. Import that module by its full name."
                raise SpecError(cite(str(path), node.lineno, advice))
            imports += self._needed(node, home)
            if relative := self._relative(node, "." * (len(home) + 1)):
                first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
                line = lines[first][: node.col_offset] + relative.encode() + lines[last][node.end_col_offset :]
                lines[first : last + 1] = [line, *[b"\n"] * (last - first)]
        return Source(path, b"".join(lines).decode().encode(encoding), tuple(imports))

    def _needed(self, node: ast.Import | ast.ImportFrom, home: list[str]) -> Iterator[str]:
        if isinstance(node, ast.Import):
            targets = [alias.name for alias in node.names if self._has(alias.name)]
        else:
            base = [*(home[: len(home) + 1 - node.level] if node.level else []), *filter(None, [node.module])]
            members = [".".join([*base, alias.name]) for alias in node.names]
            targets = [member if self._file(member) else ".".join(base) for member in members]
            targets = [target for target in targets if node.level or self._has(target)]
        for target in targets:
            yield from itertools.accumulate(target.split("."), "{}.{}".format)

    def _relative(self, node: ast.Import | ast.ImportFrom, dots: str) -> str | None:
        """The statement with its siblings imported from the package; None if it names none absolutely."""
        if isinstance(node, ast.ImportFrom):
            if node.level or not any(self._needed(node, [])):
                return None
            return f"from {dots}{node.module} import {', '.join(map(ast.unparse, node.names))}"
        statements = []
        for alias in node.names:
            parent, _, last = alias.name.rpartition(".")
            if not self._has(alias.name):
                statements.append(f"import {ast.unparse(alias)}")
            elif alias.asname or not parent:
                statements.append(f"from {dots}{parent} import {ast.unparse(ast.alias(last, alias.asname))}")
            else:
                statements += [f"from {dots}{parent} import {last} as _", f"from {dots} import {parent.split('.')[0]}"]
        return "; ".join(statements) if any(self._needed(node, [])) else None

    def copy(self, modules: Iterable[str]) -> dict[PurePosixPath, bytes]:
        """The files of a package that holds these modules and all that they import."""
        files, pending = {}, list(modules)
        while pending:
            module = pending.pop()
            if source := self.sources.get(module):
                base = PurePosixPath(*module.split("."))
                path = base / "__init__.py" if source.path.name == "__init__.py" else base.with_suffix(".py")
                if path not in files:
                    files[path] = source.content
                    pending += source.imports
        return files

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, module = fullname.partition(".")
        source = self.sources.get(module) if package == self.package else None
        return importlib.util.spec_from_loader(fullname, source) if source else None


@dataclass(frozen=True, eq=False)
class Found:
    """An op, and the attribute of a folder's module that holds it."""

    name: str
    op: Op[Any]
    folder: Folder
    module: str


def find(targets: Sequence[str]) -> list[Found]:
    """The ops that `targets` name. Each is a library op, a folder, `file.py` or `file.py:name`."""
    folders: dict[Path, Folder] = {}

    def ops_in(file: Path, name: str = "") -> list[Found]:
        if (place := file.parent.resolve()) not in folders:
            folders[place] = Folder(file.parent)
        folder = folders[place]
        module, loaded = folder.load(folder.path / file.name)
        every = {key: value for key, value in vars(loaded).items() if isinstance(value, Op)}
        if name and name not in every:
            raise ArgumentError(f"{file} has no op {name!r}. {suggest(name, every, 'ops')}")
        return [Found(key, every[key], folder, module) for key in ([name] if name else _exported(loaded, every))]

    def ops_under(folder: Path) -> list[Found]:
        return [found for file in sorted(folder.glob("[!_.]*.py")) for found in ops_in(file)]

    chosen: dict[str, Found] = {}
    for target in targets:
        file, _, name = target.rpartition(":")
        path, name = (Path(file), name) if file.lower().endswith(".py") else (Path(target), "")
        path = Path(path).expanduser()
        library = ops_under(library_folder()) if target.isidentifier() and not _holds_specs(path) else []
        found = [each for each in library if each.name == target]
        if not found and not path.exists():
            raise _not_found(path, library)
        if not found and ((path if path.is_dir() else path.parent) / MANIFEST).exists():
            where = "is" if path.is_dir() else "lies in the folder of"
            raise ArgumentError(
                f"{path} {where} a generated package. Name a spec outside it, or import the op and pass it to "
                "og.check, which runs the package's own files."
            )
        found = found or (ops_under(path) if path.is_dir() else ops_in(path, name))
        if not found:
            raise ArgumentError(f"{path} has no op. Put @og.op on a function whose name has no leading underscore.")
        for each in found:
            if (first := chosen.setdefault(each.name, each)).op is not each.op:
                files = " and ".join(str(f.folder.sources[f.module].path) for f in (first, each))
                raise ArgumentError(f"{files} both have an op {each.name!r}. Rename one, or name the ops one by one.")
    return list(chosen.values())


def library_folder() -> Path:
    return Path(str(importlib.resources.files(LIBRARY))).resolve()


def _holds_specs(path: Path) -> bool:
    """A folder that shares a library op's name is often that op's generated package."""
    return any(path.glob("[!_.]*.py"))


def _exported(module: ModuleType, ops: dict[str, Op[Any]]) -> list[str]:
    """The ops in a module's `__all__`, or else the public ones that it does not import."""
    if hasattr(module, "__all__"):
        return [name for name in ops if name in module.__all__]

    def imported(op: Op[Any]) -> bool:
        home = sys.modules.get(op.__module__, module)
        return home is not module and any(value is op for value in vars(home).values())

    return [name for name, op in ops.items() if not name.startswith("_") and not imported(op)]


def _not_found(path: Path, library: Sequence[Found]) -> ArgumentError:
    beside = [str(file) for file in sorted(path.parent.glob("*.py"))]
    if library:
        known = suggest(str(path), [*(found.name for found in library), *beside], "ops and files")
        return ArgumentError(f"There is no library op, file or folder {str(path)!r}. {known}")
    nearest = suggest(str(path), beside, "files").partition("Known")[0]
    return ArgumentError(f"There is no file or folder {path}. {nearest}".rstrip())
