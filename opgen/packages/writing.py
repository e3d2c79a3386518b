"""The files of a generated package, as bytes that depend only on the specs, the signatures and the compiler."""

import dataclasses
import enum
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgen.emit import cuda
from opgen.emit.launchers import print_launchers
from opgen.emit.package import render_init
from opgen.errors import ArgumentError
from opgen.inspection.signatures import Bound
from opgen.ir.plan import HEADER, Program
from opgen.language import annotations
from opgen.packages.declarations import declare
from opgen.packages.fingerprints import fingerprint, without_address
from opgen.packages.folders import checksum
from opgen.packages.launchers import for_c
from opgen.packages.opening import FORMAT, LIBRARY, MANIFEST, specs_package
from opgen.packages.sources import Folder, Found, library_folder
from opgen.runtime.describe import describe
from opgen.support import containers

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Kernels:
    """An op, compiled at one signature."""

    found: Found
    bound: Bound
    program: Program

    @property
    def signature(self) -> str:
        return describe(self.bound.arguments, self.bound.match.function, self.found.folder.package)

    @property
    def values(self) -> str:
        return fingerprint(self.bound.arguments, self.found.folder.package)


def package_files(
    ops: Sequence[Found], compiled: Sequence[Kernels], output: Path, *, c: bool = False
) -> dict[str, bytes]:
    """A package holds a copy of its specs. Only the library's own, which ships beside them, refers to them.

    With `c`, it has launchers for C too.
    """
    folders = list(dict.fromkeys(found.folder for found in ops))
    copies = {folder: f"_specs{number + 1 if number else ''}" for number, folder in enumerate(folders)}
    classes = _classes(ops)
    files: dict[str, bytes] = {}
    for folder, copy in copies.items():
        if (folder.path.resolve(), output.resolve()) == (library_folder(), library_folder().with_name("generated")):
            copies[folder] = LIBRARY
            continue
        files[f"{copy}/__init__.py"] = b'"""The specs as they were when this package was generated."""\n'
        needed = (found.module for found in ops if found.folder is folder)
        files |= {f"{copy}/{path}": content for path, content in folder.copy(needed).items()}

    entries: dict[str, Any] = {f.name: {"specs": copies[f.folder], "module": f.module, "kernels": []} for f in ops}
    for kernels, stem in zip(compiled, _stems(compiled)):
        source, plan = f"{stem}.cu", f"_plans/{stem}.json"
        files[source] = cuda.without_helpers(kernels.program.source).encode()
        files[plan] = dataclasses.replace(kernels.program, source="").to_json().encode() + b"\n"
        shapes = [" ".join(map(str, shape)) for shape in kernels.bound.arguments.shapes]
        entry = {"signature": kernels.signature, "shapes": shapes, "source": source, "plan": plan}
        entry |= {"values": kernels.values, "graph": kernels.bound.match.trace.graph.digest()}
        entries[kernels.found.name]["kernels"].append(entry)

    if compiled:
        files[HEADER] = cuda.header(kernels.program.source for kernels in compiled).encode()
    if c:
        signatures = [for_c(k.found, k.bound, k.program, f"{stem}.cu") for k, stem in zip(compiled, _stems(compiled))]
        files |= {f"c/{name}": text.encode() for name, text in print_launchers(signatures).items()}
    homes = {name: {"specs": copies[folder], "module": _module(cls)} for name, (cls, folder) in classes.items()}
    known = [cls for cls, _ in classes.values()]
    declared = [declare(f.name, f.op, known, [k["source"] for k in entries[f.name]["kernels"]]) for f in ops]
    modules = {name: f"{specs_package(home)}.{home['module']}".rstrip(".") for name, home in homes.items()}
    files["__init__.py"] = render_init(declared, modules).encode()
    files["py.typed"] = b""
    listed = {name: checksum(files[name]) for name in sorted(files)}
    manifest = {"format": FORMAT, "ops": entries, "classes": homes, "files": listed}
    return {**dict(sorted(files.items())), MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n"}


def _module(cls: type) -> str:
    return cls.__module__.partition(".")[2]


def _classes(ops: Sequence[Found]) -> dict[str, tuple[type, Folder]]:
    """The structures and enums that the ops' files offer, and those that their parameters name."""
    classes: dict[str, tuple[type, Folder]] = {}
    for found in ops:
        module = sys.modules[f"{found.folder.package}.{found.module}".rstrip(".")]
        offered = [value for name, value in vars(module).items() if not name.startswith("_")]
        for cls in (*_named_classes(list(found.op._spec.parameters.values())), *offered):
            if not isinstance(cls, type) or cls.__module__.partition(".")[0] != found.folder.package:
                continue
            wanted = containers.field_names(cls) is not None or issubclass(cls, enum.Enum)
            if not wanted or id(vars(sys.modules[cls.__module__]).get(cls.__name__)) != id(cls):
                continue
            taken = cls.__name__ in (each.name for each in ops)
            if classes.setdefault(cls.__name__, (cls, found.folder))[0] is not cls or taken:
                raise ArgumentError(f"The package would export two things named {cls.__name__!r}. Rename one of them.")
    return dict(sorted(classes.items()))


def _named_classes(pending: list[annotations.Accepts]) -> Iterator[Any]:
    seen = set()
    while pending:
        accepts = pending.pop()
        pending += [accepts.item] if accepts.item else []
        yield from accepts.flag
        for cls in accepts.structures:
            if cls not in seen and containers.field_names(cls) is not None:
                seen.add(cls)
                pending += annotations.fields(cls).values()
                yield cls


def _stems(compiled: Sequence[Kernels]) -> list[str]:
    """File names that spell the signatures. Where that is too long or not unique, a hash of the signature ends it."""
    stems = ["-".join([kernels.found.name, *_words(kernels.bound)]) for kernels in compiled]
    folded = [stem.casefold() for stem in stems]
    texts = [f"{kernels.found.name} {kernels.signature}" for kernels in compiled]
    identities = [f"{text} {each.values}" if texts.count(text) > 1 else text for text, each in zip(texts, compiled)]
    return [
        stem
        if len(stem.encode()) <= _LONGEST_NAME and folded.count(stem.casefold()) == 1
        else f"{stem.encode()[: _LONGEST_NAME - 9].decode(errors='ignore')}-{checksum(identity.encode())[:8]}"
        for stem, identity in zip(stems, identities)
    ]


def _words(bound: Bound) -> Iterator[str]:
    for name, value in bound.brief():
        if value is ... or isinstance(value, bool):
            yield name if value else f"no_{name}"
        else:
            text = re.sub(r"\b_opgen_specs_\d+\.", "", without_address(str(value)))
            plain = re.sub(r"\W+", "_", re.sub(r"(?<!\w)-", "minus", text)).strip("_")
            yield f"{name}{plain}" if type(value) is int and value >= 0 else f"{name}_{plain}"
