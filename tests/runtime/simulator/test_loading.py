"""The simulator builds a text once, or says why it cannot."""

from pathlib import Path

import numpy as np
import pytest
from runtime.simulator.kernels import SOURCE

from opgen import options
from opgen.errors import ArgumentError, BackendError
from opgen.runtime import simulator, store


def test_loading_is_memoised_and_needs_no_cache_folder(tmp_path: Path) -> None:
    text = 'extern "C" __global__ void seven(int* y, float f) { if (threadIdx.x == 0) store(y, f > 1e38f ? 7 : 0); }'
    (tmp_path / "file").touch()
    with options.config(cache_dir=tmp_path / "file" / "cache"):
        module, before, y = simulator.load(text), store.cache_info(), np.zeros(1, np.int32)
        assert simulator.load(text) is module and store.cache_info() == before
    module.kernel("seven").launch(1, 32, [y.ctypes.data, 1e300])
    assert y[0] == 7
    with pytest.raises(ArgumentError, match="Did you mean 'seven'"):
        module.kernel("sevn")
    with pytest.raises(ArgumentError, match="checked=True"):
        module.kernel("seven").launch_checked(1, 32, [0, 0], [])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("misspelt = 1;", r"broken.cu:3:.*misspelt"),
        ("extern __shared__ float tile[];", "broken.cu:3:.* only through dynamic_shared"),
        ("volatile char large[300000]; large[threadIdx.x] = 1;", "frame"),
    ],
)
def test_a_text_that_cannot_be_built(body: str, words: str) -> None:
    with pytest.raises(BackendError, match=words):
        simulator.load(f'/* two\nlines */ extern "C" __global__ void f() {{\n{body}\n}}', filename="broken.cu")


@pytest.mark.parametrize(("variable", "words"), [("PATH", "Install g"), ("CXX", "CXX=.* is not a program")])
def test_no_compiler(monkeypatch: pytest.MonkeyPatch, tmp_path: Path, variable: str, words: str) -> None:
    assert simulator.available()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert not simulator.available()
    with pytest.raises(BackendError, match=words):
        simulator.load(SOURCE)
