"""Targets that share memory, and arrays that are more than their numbers."""

import itertools
from typing import Annotated

import numpy as np
import pytest
import torch

import opgen as og
from opgen.runtime.overlap import Elements, overlap, overlaps_itself

Flat = Annotated[og.Float, "..."]
X = np.array([[1.0, 2], [3, 4]])


@og.op
def both(x: Flat) -> tuple[Flat, Flat]:
    return x + 1, x * 10


def test_overlap_agrees_with_listing_every_byte():
    rng = np.random.default_rng(0)

    def drawn():
        shape, strides = rng.integers(0, 4, 3).tolist(), rng.integers(-6, 7, 3).tolist()
        elements = Elements(4096 + 2 * int(rng.integers(20)), tuple(shape), tuple(strides), int(rng.choice([2, 4])))
        starts = [elements.address + elements.itemsize * np.dot(index, strides) for index in np.ndindex(*shape)]
        return elements, [start + byte for start in starts for byte in range(elements.itemsize)]

    for (a, of_a), (b, of_b) in itertools.pairwise(drawn() for _ in range(500)):
        assert overlap(a, b) == bool(set(of_a) & set(of_b))
        assert overlaps_itself(a) == (len(set(of_a)) < len(of_a))


@pytest.mark.parametrize("put", [np.array, torch.tensor, lambda x: torch.tensor(x, requires_grad=True) * 1])
def test_targets_may_interleave_and_may_not_overlap(put):
    x, buffer = put(X), put(np.zeros((2, 4)))
    with pytest.raises(og.ArgumentError, match="share memory"):
        both.into(buffer[:, :2], buffer[:, 1:3])(x)
    assert not buffer.any()
    both.into(buffer[:, ::2], buffer[:, 1::2])(x)
    assert buffer.tolist() == [[2, 10, 3, 20], [4, 30, 5, 40]]


def test_a_target_may_not_overlap_itself():
    with pytest.raises(og.ArgumentError, match="overlaps itself"):
        both.into(np.lib.stride_tricks.sliding_window_view(np.zeros(3), 2, writeable=True), None)(X)


def test_a_compiled_function_refuses_targets_that_overlap():
    def fill(x, buffer, start):
        both.into(buffer[:, :2], buffer[:, start : start + 2])(x)

    fast = torch.compile(fill, backend="aot_eager", fullgraph=True)
    x, buffer = torch.tensor(X), torch.zeros(2, 4, dtype=torch.float64)
    fast(x, buffer, 2)
    assert buffer.tolist() == [[2, 3, 10, 20], [4, 5, 30, 40]]
    with pytest.raises((og.ArgumentError, RuntimeError), match="share memory"):
        fast(x, buffer, 1)


def test_masked_elements_are_refused_also_once_a_call_is_warm():
    x = np.ma.array(X, mask=False)
    for _ in range(3):
        assert np.array_equal(both(x)[1], 10 * X)
    _, pullback = both.vjp(X)
    x[0, 0] = np.ma.masked
    for use in (both, lambda x: both.into(x, None)(X), lambda x: pullback((x, None))):
        with pytest.raises(og.ArgumentError, match="masked elements"):
            use(x)


def test_a_subclass_is_refused_if_it_adds_a_meaning(tmp_path):
    class Bare(np.ndarray):
        pass

    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=X.shape)
    mapped[...] = X
    for plain in (X.view(Bare), mapped):
        assert np.array_equal(both(plain)[1], 10 * X)
    lengths = X.view(Bare)
    lengths.unit = "km"
    with pytest.raises(og.ArgumentError, match="its own unit"):
        both(lengths)


def test_a_negated_view_keeps_its_sign():
    x = torch.complex(torch.tensor(X), torch.tensor(X)).conj().imag
    assert x.is_neg() and both(x)[1].tolist() == (-10 * X).tolist()
