"""The cache, as an op's user meets it: across processes and edits, and when its folder is in a bad way."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pytest

import opgen as og
from opgen.runtime import simulator, store

Row = Annotated[og.Float, "... feature"]
X = np.arange(8, dtype=np.float32).reshape(2, 4)

SCRIPT = """
import sys
import numpy as np
from helper import shaped

FACTOR = 3.0

@og.op
def total(x: Row) -> Annotated[og.Float, "..."]:
    return og.sum(FACTOR * shaped(x), "feature")

y, pullback = total.vjp(np.full((2, 4), 2, np.float32))
heavy = {"sympy", "networkx", "jinja2"} & set(sys.modules)
print(y[0], pullback(np.ones(2, np.float32))["x"][0, 0], og.cache_info().compiles, len(heavy))
"""


@pytest.fixture
def script(write):
    write("helper.py", "def shaped(x):\n    return x * x")
    return write("script.py", SCRIPT)


def new_op():
    """An op with nothing in memory, as in a new process."""
    simulator._load.cache_clear()

    @og.op
    def squares(x: Row) -> Annotated[og.Float, "..."]:
        return og.sum(x * x, "feature")

    return squares


def runs_right(op):
    y, pullback = op.vjp(X)
    return y.tolist() == [14, 126] and np.array_equal(pullback(np.ones(2, np.float32))["x"], 2 * X)


def test_a_second_process_compiles_nothing_and_an_edit_never_meets_a_stale_entry(python, script, scratch):
    def run():
        return python("-B", script).stdout.split()

    assert run()[:2] == ["48.0", "12.0"]
    assert run() == ["48.0", "12.0", "0", "0"]
    script.write_text(script.read_text().replace("FACTOR = 3.0", "FACTOR = 5.0"))
    assert run()[:2] == ["80.0", "20.0"]
    (scratch / "helper.py").write_text("def shaped(x):\n    return x + x")
    assert run()[:2] == ["80.0", "10.0"]


def test_a_new_batch_size_or_scalar_compiles_nothing():
    @og.op
    def total(x: Row, gain: float) -> Annotated[og.Float, "..."]:
        return gain * og.sum(x, "feature")

    total(X, 1.0)
    before = og.cache_info()
    assert total(np.ones((3, 5, 4), np.float32), 2.0)[0, 0] == 8
    after = og.cache_info()
    assert (after.compiles, after.disk_hits) == (before.compiles, before.disk_hits)
    assert after.memory_hits > before.memory_hits


@pytest.mark.parametrize("kept", [0.5, 0])
def test_truncated_entries_are_rebuilt(tmp_path, kept):
    with og.config(cache_dir=tmp_path):
        assert runs_right(new_op())
        entries = list(tmp_path.glob("*.opgen"))
        for entry in entries:
            os.truncate(entry, int(entry.stat().st_size * kept))
        before = og.cache_info().compiles
        assert runs_right(new_op())
    assert og.cache_info().compiles >= before + 2


def test_an_unwritable_folder_costs_only_time(tmp_path):
    (tmp_path / "file").touch()  # permissions do not stop root, and a file in the path stops everyone
    with og.config(cache_dir=tmp_path / "file" / "cache"):
        assert runs_right(new_op())


def test_a_full_disk_costs_only_time(tmp_path, monkeypatch):
    real = type(tmp_path).write_bytes

    def write_half(path, content):
        real(path, content[: len(content) // 2])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", write_half)
    with og.config(cache_dir=tmp_path):
        assert runs_right(new_op())
    assert list(tmp_path.iterdir()) == []


def test_the_size_cap_holds(tmp_path):
    with og.config(cache_dir=tmp_path):
        new_op().specialize(feature=4).source  # noqa: B018
        cap = 3 * store.usage().bytes
    with og.config(cache_dir=tmp_path, cache_size=cap):
        for size in range(5, 11):
            assert new_op().specialize(feature=size).source
        assert 0 < store.usage().bytes <= cap


def test_eight_threads_on_a_cold_cache_compile_once(tmp_path):
    assert runs_right(new_op())  # builds the simulator's own runtime
    op, before = new_op(), og.cache_info().compiles

    def run(_):
        with og.config(cache_dir=tmp_path):
            return runs_right(op)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(8)))
    assert og.cache_info().compiles == before + 2  # the text, and its library


@pytest.fixture
def cold(scratch):
    """A cache with none of the script's entries. The simulator's runtime is there, to save eight long builds."""
    with og.config(cache_dir="cold"):
        simulator._runtime.__wrapped__(simulator.host_compiler.require())
    return scratch / "cold"


def test_a_kill_in_the_middle_of_a_write_then_four_processes_at_once(python, script, cold):
    killed = (
        "import os, pathlib, runpy\n"
        "real = pathlib.Path.write_bytes\n"
        "pathlib.Path.write_bytes = lambda path, data: (real(path, data[:100]), os.kill(os.getpid(), 9))\n"
        "runpy.run_path('script.py')"
    )
    python("-c", killed, status=-signal.SIGKILL, OPGEN_CACHE_DIR=cold)
    assert list(cold.glob("*-partial"))
    environment = os.environ | {"OPGEN_CACHE_DIR": str(cold)}
    command = [sys.executable, script]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.communicate()[0].split()[:2] for process in processes] == [["48.0", "12.0"]] * 4
    assert python(script, OPGEN_CACHE_DIR=cold).stdout.split() == ["48.0", "12.0", "0", "0"]
