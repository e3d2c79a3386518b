"""Brings a package's folder up to date, all or nothing, touching only the files that opgen wrote there."""

import contextlib
import glob
import hashlib
import itertools
import json
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from opgen.errors import ArgumentError, BackendError
from opgen.packages.opening import FORMAT, MANIFEST, UNFINISHED, read_manifest

Files = Mapping[str, bytes]  # by path within the folder, with forward slashes

_STAGING = ".opgen-unfinished-"  # starts the name of a folder that is removed afterwards, or else by the next run
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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


def _written(folder: Path) -> dict[str, list[str]]:
    """What earlier runs wrote, with the checksums that each file may have."""
    if not (folder / MANIFEST).exists():
        return {}
    manifest = read_manifest(folder)
    if not isinstance(manifest.get("files"), dict):
        raise BackendError(f"{folder / MANIFEST} lists no files. Restore it, or generate into a new folder.")
    listed = manifest.get(UNFINISHED) or {name: [digest] for name, digest in manifest["files"].items()}
    inside = {
        name: digests
        for name, digests in listed.items()
        if not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts
    }
    return {**inside, MANIFEST: []}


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
        edited=tuple(name for name in different + unwanted if written.get(name) and present[name] not in written[name]),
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
    kept = {name: _free_name(folder / name) for name in changes.edited}
    folder.mkdir(parents=True, exist_ok=True)
    with _signals_deferred():
        _write(folder, files, changes, kept)
        for left in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(left)
    return list(kept.values())


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP take effect when the block ends. A signal mask would not cover other threads."""
    received: list[int] = []
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in received:
            signal.raise_signal(each)


def _write(folder: Path, files: Files, changes: Changes, kept: Mapping[str, Path]) -> None:
    """Until the last step the manifest says that the work is unfinished, and which files are opgen's."""
    written = _written(folder)
    coming = {name: [*written.get(name, ()), checksum(content)] for name, content in files.items()}
    unfinished = json.dumps({"format": FORMAT, "files": {}, UNFINISHED: written | coming}).encode()
    new = [name for name in changes.missing + changes.different if name != MANIFEST]
    old = [name for name in changes.different + changes.unwanted if name != MANIFEST]
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
        numbers = itertools.count()

        def staged(content: bytes = b"") -> Path:
            (path := Path(staging, str(next(numbers)))).write_bytes(content)
            return path

        manifest, last = folder / MANIFEST, staged(files[MANIFEST])
        earlier = staged(manifest.read_bytes()) if written else None
        moves = [(folder / name, kept.get(name) or staged()) for name in old]
        moves += [(staged(files[name]), folder / name) for name in new]
        staged(unfinished).replace(manifest)
        done = []
        try:
            for path in (folder / name for name in old if name.endswith(".py")):
                for cached in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
                    cached.unlink()  # Python takes a file of the same size and second for the same file
            for source, target in [*moves, (last, manifest)]:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                target.replace(source)
            if earlier:
                earlier.replace(manifest)
            else:
                manifest.unlink()
            raise


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.edited{number or ''}") for number in itertools.count())
    return next(name for name in names if not name.exists())
