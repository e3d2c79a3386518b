"""Brings a package's folder up to date, all or nothing, touching only the files that opgen wrote there."""

import contextlib
import hashlib
import importlib.util
import itertools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from opgen.errors import ArgumentError, BackendError
from opgen.packages import MANIFEST, read_manifest

Files = Mapping[str, bytes]  # by path within the folder, with forward slashes


@dataclass(frozen=True)
class Changes:
    """The paths at which a folder differs from the files that it should hold."""

    missing: tuple[str, ...]
    different: tuple[str, ...]
    unwanted: tuple[str, ...]  # written by an earlier run
    edited: tuple[str, ...]  # of the last two kinds, those that someone changed since
    foreign: tuple[str, ...]  # of the different ones, those that opgen did not write

    def __bool__(self) -> bool:
        return bool(self.missing or self.different or self.unwanted)


def checksum(content: bytes) -> str:
    """Git may change line endings in a checkout, and that is no edit."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _written(folder: Path) -> dict[str, str | None]:
    """What the last run wrote, with each file's checksum."""
    if not (folder / MANIFEST).exists():
        return {}
    listed = read_manifest(folder).get("files")
    if not isinstance(listed, dict):
        raise BackendError(f"{folder / MANIFEST} lists no files. Restore it, or generate into a new folder.")
    inside = {
        name: digest
        for name, digest in listed.items()
        if not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
    }
    return {**inside, MANIFEST: None}


def compare(folder: Path, files: Files) -> Changes:
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"{folder} is a file. Give -o a folder.")
    written = _written(folder)
    paths = {name: folder / name for name in sorted({*files, *written})}
    present = {
        name: checksum(path.read_bytes()) if path.is_file() else ""
        for name, path in paths.items()
        if path.exists() or path.is_symlink()
    }
    different = [name for name in files if name in present and present[name] != checksum(files[name])]
    unwanted = [name for name in present if name not in files and present[name]]
    return Changes(
        missing=tuple(name for name in files if name not in present),
        different=tuple(different),
        unwanted=tuple(unwanted),
        edited=tuple(name for name in different + unwanted if written.get(name) not in (None, present[name])),
        foreign=tuple(name for name in different if name not in written or not present[name]),
    )


def update(folder: Path, files: Files, changes: Changes) -> list[Path]:
    """Writes the files. Each that was edited by hand is kept beside its successor; the result lists those copies."""
    if changes.foreign:
        raise ArgumentError(
            f"{folder / changes.foreign[0]} is in the way, and opgen did not write it. Move it, or give -o a folder of "
            "its own."
        )
    if not changes:
        return []
    folder.mkdir(parents=True, exist_ok=True)
    new = sorted(changes.missing + changes.different, key=lambda name: name == MANIFEST)
    kept = {name: _free_name(folder / name) for name in changes.edited}
    with tempfile.TemporaryDirectory(prefix=".opgen-", dir=folder) as staging:
        old = enumerate(changes.different + changes.unwanted)
        moves = [(folder / name, kept.get(name) or Path(staging, f"old{n}")) for n, name in old if name != MANIFEST]
        for number, name in enumerate(new):
            Path(staging, str(number)).write_bytes(files[name])
            moves.append((Path(staging, str(number)), folder / name))
        _move_all(moves)
    for name in changes.different + changes.unwanted:
        if name.endswith(".py"):  # Python takes a file of the same size and second for the same file
            Path(importlib.util.cache_from_source(str(folder / name))).unlink(missing_ok=True)
    return list(kept.values())


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.edited{number or ''}") for number in itertools.count())
    return next(name for name in names if not name.exists())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Renames files in order, and back again if one fails. Only the last may replace a file."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
