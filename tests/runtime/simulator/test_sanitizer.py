"""The sanitizer catches each planted fault, and cites its lines."""

import mmap

import numpy as np
import pytest
from runtime.simulator.kernels import PLANTED, aligned, assert_caught, assert_cites, fills, kernel, reads, run

from opgen.errors import CheckError


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_caught(name: str) -> None:
    assert_caught(name)


def test_a_plain_launch_reports_divergence_instead_of_hanging() -> None:
    y = np.zeros(64 * 500, np.float32)
    with pytest.raises(CheckError) as error:
        kernel("divergent_shuffle").launch(500, 64, [0, y.ctypes.data, True])
    assert_cites(error, *PLANTED["divergent_shuffle"])


def test_a_misaligned_vector() -> None:
    with pytest.raises(CheckError) as error:
        run("wide_copy", 1, 32, aligned(np.zeros(130))[2:], aligned(np.zeros(128)))
    assert_cites(error, ["wide"], "misaligned 16-byte load at byte 0 of `x`")


def test_a_store_to_an_input() -> None:
    x, y = np.ones(32, np.float32), np.zeros(32, np.float32)
    with pytest.raises(CheckError) as error:
        kernel("copy").launch_checked(1, 32, [x.ctypes.data, y.ctypes.data, 1, 32], [reads("x", x), reads("y", y)])
    assert_cites(error, ["write"], "of `y` (128 bytes). The buffer is not writable")
    assert not y.any()


def test_overlapping_buffers() -> None:
    x = aligned(np.arange(65))
    run("copy", 2, 32, x[:64], x[:64], 1, 64)
    with pytest.raises(CheckError) as error:
        run("copy", 2, 32, x[1:], x[:64], 1, 64)
    assert_cites(error, ["write", "read"], "racing 4-byte store at byte 4 of `y`")


def test_offsets_past_32_bits() -> None:
    x, y = np.frombuffer(mmap.mmap(-1, 2**32 + 2**20), np.float32), np.zeros(2, np.float32)
    x[2**30 + 1] = 7
    args, whole = [x.ctypes.data, y.ctypes.data, 2**30 + 1, 2], reads("x", x)._replace(writable=True)
    kernel("copy").launch_checked(1, 32, args, [whole, fills("y", y)], profile=True)
    assert y.tolist() == [0, 7]
    with pytest.raises(CheckError, match=f"out-of-bounds 4-byte load at byte {2**32 + 4} of `x`"):
        kernel("copy").launch_checked(1, 32, args, [reads("x", x[: 2**30 + 1]), fills("y", y)])
