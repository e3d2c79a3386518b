"""The simulator runs threads, barriers and warp collectives as CUDA does."""

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from runtime.simulator.kernels import C_TYPES, SOURCE, aligned, assert_caught, fills, kernel, run

from opgen import options
from opgen.errors import ArgumentError, CheckError
from opgen.runtime import simulator
from opgen.runtime.simulator import host_compiler


def check_sums(sums: simulator.Kernel, grid: int, seed: int = 0) -> None:
    x, y = np.random.default_rng(seed).integers(-99, 99, (grid, 1024), np.int32), np.zeros((grid, 1024))
    sums.launch(grid, 1024, [x.ctypes.data, y.ctypes.data])
    assert (y == 1.5 * x.sum(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("grid", [1, 101])
def test_shared_memory_and_barriers(checked: bool, grid: int) -> None:
    check_sums(simulator.load(SOURCE, checked=checked, filename="planted.cu").kernel("sums"), grid)


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize(("operand", "width"), [(5, 32), (37, 32), (3, 8), (9, 8), (1, 1)])
def test_shuffles(dtype: str, operand: int, width: int) -> None:
    x = aligned(np.frombuffer(np.random.default_rng(0).bytes(128 * int(dtype[1])), dtype), dtype)
    y = aligned(np.zeros((128, 2)), dtype)
    run(f"shuffles_{dtype}", 2, 64, x, y, operand, width)
    thread = np.arange(128)
    partner = thread ^ operand % 32
    indexed = thread // width * width + (thread + operand) % width
    flipped = np.where(partner // width > thread // width, thread, partner)
    assert y.tobytes() == x[np.stack([indexed, flipped], axis=1)].tobytes()


@pytest.mark.parametrize("lanes", [32, 16])
def test_votes_matches_and_reductions(lanes: int) -> None:
    x = aligned(np.random.default_rng(0).integers(-2, 4, 128) - np.repeat([0, 9, 0, 1], 32), np.int32)
    y = aligned(np.zeros((128, 8)), np.uint32)
    run("votes", 2, 64, x, y, lanes == 16)
    for thread, found in enumerate(y):
        group = np.arange(lanes) + thread // lanes * lanes
        v, bits = x[group], 1 << group % 32
        votes = [bits[v & 2 != 0].sum(), (v > 2).any(), (v < 3).all(), bits[v == x[thread]].sum()]
        assert found[:6].tolist() == [*votes, int(v.max()) % 2**32, v.view(np.uint32).max()]


def test_arguments_follow_the_real_signature() -> None:
    echo, y, pair = kernel("echo"), aligned(np.zeros(8), np.float64), struct.pack("di4x", 0.25, -7)
    assert (echo.formats, echo.sizes) == ("PiqIfQds", (8, 4, 8, 4, 4, 8, 8, 16))
    values = [y.ctypes.data, -1, -(2**40), 2**32 - 1, 1.5, 2**63, 0.1]
    echo.launch(1, 32, [*values, pair])
    assert y.tolist() == [*values[1:], 0.25, -7]
    y[:] = 0
    packed = [*(struct.pack(code, value) for code, value in zip(echo.formats, values)), pair]
    echo.launch_packed(1, 32, packed)
    assert y.tolist() == [*values[1:], 0.25, -7]
    with pytest.raises(CheckError, match="out-of-bounds 64-byte store"):
        echo.launch_packed(1, 32, packed, [fills("y", y[:7])])
    with pytest.raises(ArgumentError, match=r"Argument 1 of echo .* takes 4 bytes, not 8"):
        echo.launch_packed(1, 32, [packed[0], bytes(8), *packed[2:]])
    with pytest.raises(ArgumentError, match=r"Argument 7 of echo .* takes 16 bytes, not 12"):
        echo.launch(1, 32, [*values, pair[:12]])


@pytest.mark.parametrize(
    ("grid", "block", "args", "words"),
    [
        (1, 32, [0, 0, 1], "takes 4 arguments"),
        (1, 32, [0, 0, 1, 2**31], "Argument 3 of copy"),
        (1, 32, [0, 0, 1.5, 0], "Argument 2 of copy"),
        (0, 32, [0, 0, 1, 0], "grid of copy"),
        (2**31, 32, [0, 0, 1, 0], "grid of copy"),
        (1, 33, [0, 0, 1, 0], "multiple of 32"),
        (1, 256, [0, 0, 1, 0], "up to 128"),
    ],
)
def test_a_bad_launch_is_refused(grid: int, block: int, args: list[int], words: str) -> None:
    with pytest.raises(ArgumentError, match=words):
        kernel("copy").launch(grid, block, args)


def test_large_local_arrays() -> None:
    y = np.zeros(64, np.int32)
    kernel("local_array").launch_checked(1, 64, [y.ctypes.data, 19999], [fills("y", y)])
    assert (y == 19999 + np.arange(64)).all()


def test_several_threads_at_once() -> None:
    def work(seed: int) -> None:
        check_sums(kernel("sums"), 12, seed)
        assert_caught("no_warp_sync")

    kernel("sums")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_a_second_process_compiles_nothing_and_may_fork(tmp_path: Path) -> None:
    with options.config(cache_dir=tmp_path):
        simulator._runtime.cache_clear()
        simulator.Module(host_compiler.require(), SOURCE, False, "planted.cu")
    script = """if True:
        import ctypes, os, signal, sys
        from opgen.runtime import simulator, store
        sums = simulator.load(sys.stdin.read()).kernel("sums")
        def launch():
            x, y = (ctypes.c_int * 40960)(*[2] * 40960), (ctypes.c_double * 40960)()
            sums.launch(40, 1024, [ctypes.addressof(x), ctypes.addressof(y)])
            print(set(y), store.cache_info().compiles, flush=True)
        launch()
        if os.fork():
            os.wait()
        else:
            signal.alarm(20)
            launch()
    """
    environment = {**os.environ, "OPGEN_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], input=SOURCE, env=environment, text=True)
    assert printed == "{3072.0} 0\n" * 2


def test_the_portable_context_switch(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CXX", " ".join([*host_compiler.require().command, "-DSIMT_PORTABLE"]))
    check_sums(kernel("sums"), 20)
    assert_caught("divergent_shuffle")
