"""The disk cache: byte blobs by key, shared between threads and processes.

The cache only ever saves time. Whatever goes wrong with the folder or an entry, `fetch` builds the blob instead.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import struct
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opgen import options
from opgen.support import forks

# The folder may hold the user's own files: these names are the only ones that the store writes or removes.
_ENTRY = re.compile(r"[0-9a-f]{64}\.opgen")
_PARTIAL = re.compile(r"[0-9a-f]{32}\.opgen-partial")
_LEDGER = "sizes.opgen-ledger"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_RECORD = struct.Struct("<Q")
_MOST_RECORDS = 1024  # then the folder is counted again, which also corrects for records lost in a race
_TRIM_TO = 0.8  # of the cap, so that a full cache is not scanned on every write
_ABANDONED_AFTER_NS = 3600 * 10**9


@dataclasses.dataclass(slots=True)
class Counters:
    """What this process has looked up. Under the GIL, `+= 1` on a slot cannot be interrupted by another thread."""

    memory_hits: int = 0
    disk_hits: int = 0
    compiles: int = 0


@dataclasses.dataclass(frozen=True)
class CacheInfo:
    memory_hits: int
    disk_hits: int
    compiles: int


class Usage(NamedTuple):
    folder: Path
    entries: int
    bytes: int


class _File(NamedTuple):
    used_ns: int
    size: int
    path: Path


class _Request:
    """One key, for as long as some thread is fetching it."""

    def __init__(self) -> None:
        self.lock = forks.lock()
        self.blob: bytes | None = None


counters = Counters()
_lock = forks.lock()
_requests: weakref.WeakValueDictionary[Path, _Request] = weakref.WeakValueDictionary()


def digest(*parts: str | bytes) -> str:
    """A key for these parts. Each is hashed with its length, so ("ab", "c") and ("a", "bc") differ."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(_RECORD.pack(len(data)))
        state.update(data)
    return state.hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The blob stored under `key`, or else `build()`, which is then stored. Concurrent threads share one build."""
    path = _folder() / f"{digest(key)}.opgen"
    with _lock:
        request = _requests.setdefault(path, _Request())
    with request.lock:
        if request.blob is not None:
            counters.memory_hits += 1
        elif (stored := _read(path)) is not None:
            request.blob = stored
            counters.disk_hits += 1
        else:
            request.blob = build()
            counters.compiles += 1
            with contextlib.suppress(OSError):
                _write(path, request.blob, options.current().cache_size)
        return request.blob


def cache_info() -> CacheInfo:
    """How many look-ups of this process were met from memory, from disk, and by compiling."""
    return CacheInfo(counters.memory_hits, counters.disk_hits, counters.compiles)


def usage() -> Usage:
    """The cache's folder, its number of entries and their size."""
    folder = _folder()
    entries = _scan(folder, _ENTRY)
    return Usage(folder, len(entries), sum(entry.size for entry in entries))


def clear() -> None:
    """Removes the files that the store wrote, and no others."""
    folder = _folder()
    for file in _scan(folder, _ENTRY) + _scan(folder, _PARTIAL):
        _remove(file.path)
    _remove(folder / _LEDGER)


def _folder() -> Path:
    chosen = options.current().cache_dir
    if chosen is not None:
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")  # by the XDG specification, a relative path counts as none
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "opgen")


def _checksum(path: Path, blob: bytes) -> bytes:
    """Covers the name too, so an entry copied over another is not taken for it."""
    return bytes.fromhex(digest(path.name, blob))


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    blob = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(path, blob):
        return None
    _mark_used(path)
    return blob


def _write(path: Path, blob: bytes, cap: int) -> None:
    content = _checksum(path, blob) + blob
    if len(content) > cap:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, content)
    _mark_used(path)
    sizes = _note_size(path.parent, len(content))
    if not 1 < len(sizes) <= _MOST_RECORDS or sum(sizes) > cap:
        _trim(path.parent, cap, keep=path)


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{os.urandom(16).hex()}.opgen-partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except BaseException:
        _remove(partial)
        raise


def _note_size(folder: Path, size: int) -> list[int]:
    """Appends to the ledger and returns its records: the folder's size at the last count, then each write since.

    A ledger that is new or damaged has fewer than two records.
    """
    with open(folder / _LEDGER, "a+b", buffering=0) as ledger:
        ledger.write(_RECORD.pack(size))
        ledger.seek(0)
        records = ledger.read()
    return [] if len(records) % _RECORD.size else [size for (size,) in _RECORD.iter_unpack(records)]


def _trim(folder: Path, cap: int, keep: Path) -> None:
    """Counts the folder, removes the least recently used entries if it is over the cap, and starts a new ledger."""
    for partial in _scan(folder, _PARTIAL):
        if time.time_ns() - partial.used_ns > _ABANDONED_AFTER_NS:
            _remove(partial.path)
    entries = sorted(_scan(folder, _ENTRY))
    total = sum(entry.size for entry in entries)
    target = cap * _TRIM_TO if total > cap else cap
    for entry in entries:
        if total <= target:
            break
        if entry.path != keep:
            _remove(entry.path)
            total -= entry.size
    _replace(folder / _LEDGER, _RECORD.pack(total))


def _scan(folder: Path, pattern: re.Pattern[str]) -> list[_File]:
    found = []
    with contextlib.suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):  # another process may have removed it
                status = (folder / name).stat()
                found.append(_File(status.st_mtime_ns, status.st_size, folder / name))
    return found


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to order entries
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
