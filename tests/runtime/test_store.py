import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from opgen import options
from opgen.runtime import store


@pytest.fixture(autouse=True)
def folder(tmp_path: Path) -> Iterator[Path]:
    with options.config(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"


def is_stored(key: str) -> bool:
    def refuse() -> bytes:
        raise LookupError(key)

    try:
        store.fetch(key, refuse)
    except LookupError:
        return False
    return True


def start_python(folder: Path, code: str) -> subprocess.Popen[str]:
    """A process that has imported the store, and runs `code` once its input is closed."""
    prelude = "import os, resource, signal, sys; from opgen.runtime import store; sys.stdin.read()\n"
    environment = {**os.environ, "OPGEN_CACHE_DIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", prelude + code], env=environment, stdin=pipe, stdout=pipe, text=True)


def test_digest_tells_part_boundaries_apart() -> None:
    splits = [("ab", "c"), ("a", "bc"), ("abc",), ("abc", ""), ("", "abc"), ("ab\0c",), ("\ud800",), ()]
    assert len({store.digest(*parts) for parts in splits}) == len(splits)


@pytest.mark.parametrize("blob", [b"binary", b""])
def test_second_fetch_is_a_disk_hit(blob: bytes) -> None:
    before = store.cache_info()
    assert store.fetch("any/../text", lambda: blob) == blob
    assert store.fetch("any/../text", lambda: b"rebuilt") == blob
    assert store.cache_info() == store.CacheInfo(before.memory_hits, before.disk_hits + 1, before.compiles + 1)


def test_a_build_may_fetch() -> None:
    assert store.fetch("outer", lambda: store.fetch("inner", lambda: b"text") + b"!") == b"text!"


def test_a_failed_build_stores_nothing() -> None:
    with pytest.raises(ZeroDivisionError):
        store.fetch("key", lambda: bytes(1 // 0))
    assert store.fetch("key", lambda: b"right") == b"right"


@pytest.mark.parametrize("damage", ["empty", "inside the checksum", "truncated", "flipped", "another entry"])
def test_a_damaged_entry_is_rebuilt(folder: Path, damage: str) -> None:
    store.fetch("key", lambda: b"old" * 100)
    (entry,) = folder.glob("*.opgen")
    store.fetch("other", lambda: b"other")
    (other,) = set(folder.glob("*.opgen")) - {entry}
    content = entry.read_bytes()
    damaged = {
        "empty": b"",
        "inside the checksum": content[:9],
        "truncated": content[:-1],
        "flipped": content[:-1] + b"?",
        "another entry": other.read_bytes(),
    }
    entry.write_bytes(damaged[damage])
    assert store.fetch("key", lambda: b"new") == b"new"
    assert store.fetch("key", lambda: b"newer") == b"new"


def test_a_kill_in_the_middle_of_a_write(folder: Path) -> None:
    child = start_python(
        folder,
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "store.fetch('key', lambda: bytes(5000))",
    )
    child.communicate()
    assert child.returncode == -signal.SIGXFSZ
    (left_over,) = folder.iterdir()
    assert left_over.stat().st_size == 1000
    os.utime(left_over, (0, 0))
    assert store.fetch("key", lambda: b"right") == b"right"
    assert not left_over.exists()


def test_a_full_disk(folder: Path) -> None:
    child = start_python(
        folder,
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "print(store.fetch('key', lambda: b'x' * 5000).decode())",
    )
    assert child.communicate()[0].strip() == "x" * 5000
    assert list(folder.iterdir()) == []


def test_an_unwritable_folder(tmp_path: Path) -> None:
    (tmp_path / "file").touch()  # nobody, root included, can make a folder under a file
    with options.config(cache_dir=tmp_path / "file" / "cache"):
        assert store.fetch("key", lambda: b"right") == b"right"
        assert store.usage()[1:] == (0, 0)
        store.clear()


def test_eight_processes_on_a_cold_cache(folder: Path) -> None:
    code = "for i in range(40): assert store.fetch(str(i), lambda: bytes([i]) * 50_000) == bytes([i]) * 50_000"
    children = [start_python(folder, code) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(subprocess.Popen.communicate, children))
    assert [child.returncode for child in children] == [0] * 8
    assert store.usage().entries == 40
    assert all(is_stored(str(i)) for i in range(40))


@pytest.mark.parametrize("cache_size", [0, 1 << 20])
def test_eight_threads_build_once(folder: Path, cache_size: int) -> None:
    together, builds = threading.Barrier(8), []

    def build() -> bytes:
        builds.append(threading.get_ident())
        time.sleep(0.3)
        return b"right"

    def ask(_: int) -> bytes:
        with options.config(cache_dir=folder, cache_size=cache_size):
            together.wait()
            return store.fetch("key", build)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [b"right"] * 8
    assert len(builds) == 1


def test_a_child_forked_during_a_build_does_not_wait_for_it(folder: Path) -> None:
    child = start_python(
        folder,
        "import threading, time\n"
        "building = threading.Event()\n"
        "stall = lambda: building.set() or time.sleep(60)\n"
        "threading.Thread(target=store.fetch, args=('key', stall), daemon=True).start()\n"
        "building.wait()\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(10)\n"
        "    print(store.fetch('key', lambda: b'right').decode())\n"
        "else:\n"
        "    os.wait()",
    )
    assert child.communicate()[0] == "right\n"


def test_the_least_recently_used_go_first() -> None:
    with options.config(cache_size=10_000):
        for number in range(30):
            store.fetch("favourite", lambda: bytes(900))
            store.fetch(str(number), lambda: bytes(900))
            assert store.usage().bytes <= 10_000
            assert is_stored("favourite")
        kept = [number for number in range(30) if is_stored(str(number))]
    assert len(kept) >= 7
    assert kept == list(range(30 - len(kept), 30))


def test_a_blob_over_the_cap_evicts_nothing() -> None:
    with options.config(cache_size=1000):
        store.fetch("small", lambda: b"small")
        assert store.fetch("large", lambda: bytes(2000)) == bytes(2000)
        assert is_stored("small") and not is_stored("large")


@pytest.mark.parametrize("content", [b"", b"odd"])
def test_the_cap_outlives_a_damaged_ledger(folder: Path, content: bytes) -> None:
    for number in range(10):
        store.fetch(str(number), lambda: bytes(900))
    (ledger,) = folder.glob("*ledger")
    ledger.write_bytes(content)
    with options.config(cache_size=5000):
        store.fetch("last", lambda: bytes(900))
    assert store.usage().bytes <= 5000


def test_writes_do_not_scan_the_folder(monkeypatch: pytest.MonkeyPatch) -> None:
    store.fetch("first", lambda: b"")
    monkeypatch.setattr(store, "_scan", lambda *_: pytest.fail("the folder was scanned"))
    for number in range(100):
        store.fetch(str(number), lambda: bytes(100))


def test_only_its_own_files_are_counted_or_removed(folder: Path) -> None:
    folder.mkdir()
    theirs = {folder / name for name in ("notes.txt", "mine.opgen", "0" * 64)}
    for path in theirs:
        path.write_bytes(bytes(5000))
    with options.config(cache_size=1000):
        for number in range(5):
            store.fetch(str(number), lambda: bytes(568))
    assert store.usage() == (folder, 1, 600)
    store.clear()
    assert set(folder.iterdir()) == theirs
