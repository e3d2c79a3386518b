"""The ops on padded batches, against loops over each sequence in PyTorch."""

import numpy as np
import pytest
import torch
from torch_twin import assert_matches, padded

import opgen as og
from opgen.specs.sequences import linear_scan, sequence_last, sequence_mask, sequence_reverse

LENGTHS = np.array([3, 0, 6, 1], np.int32)


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def draw(time=6, feature=5, seed=0):
    return np.random.default_rng(seed).standard_normal((len(LENGTHS), time, feature))


def masked_in_torch(x, lengths, value=0.0):
    return torch.stack([torch.cat([row[:n], torch.full_like(row[n:], value)]) for row, n in zip(x, lengths)])


def reversed_in_torch(x, lengths):
    return torch.stack([torch.cat([row[:n].flip(0), row[n:]]) for row, n in zip(x, lengths)])


def last_in_torch(x, lengths):
    return torch.stack([row[n - 1] if n else torch.zeros_like(row[0]) for row, n in zip(x, lengths)])


def scanned_in_torch(a, b, *, lengths=None, h0=None, reverse=False):
    states = torch.zeros_like(b)
    for row in range(len(b)):
        h, steps = 0 if h0 is None else h0[row], range(b.shape[1] if lengths is None else lengths[row])
        for t in reversed(steps) if reverse else steps:
            states[row, t] = h = a[row, t] * h + b[row, t]
    return states


def test_mask_replaces_the_padding():
    assert_matches(sequence_mask, masked_in_torch, padded(draw(), LENGTHS), LENGTHS, -2.5)


def test_reverse_turns_each_sequence_and_leaves_its_padding():
    assert_matches(sequence_reverse, reversed_in_torch, draw(), LENGTHS)


def test_last_ignores_the_padding_and_is_zero_for_an_empty_sequence():
    assert_matches(sequence_last, last_in_torch, padded(draw(), LENGTHS), LENGTHS)
    np.testing.assert_array_equal(sequence_last(draw(time=0), 0 * LENGTHS), np.zeros((4, 5)))


@pytest.mark.parametrize("reverse", [False, True])
def test_linear_scan_with_lengths_and_a_start(reverse):
    a, b = (padded(draw(feature=33, seed=seed), LENGTHS) for seed in range(2))
    assert_matches(linear_scan, scanned_in_torch, a, b, lengths=LENGTHS, h0=draw(feature=33)[:, 0], reverse=reverse)


def test_linear_scan_through_a_zero_decay():
    a, b = draw(feature=8).astype(np.float32), draw(feature=8, seed=1).astype(np.float32)
    a[:, 2] = 0
    assert_matches(linear_scan, scanned_in_torch, a, b, tolerance=1e-6)


def test_linear_scan_on_more_rows_than_a_grids_second_dimension_holds():
    h = linear_scan(np.full((65536, 2, 1), 0.5, np.float32), np.ones((65536, 2, 1), np.float32))
    np.testing.assert_array_equal(h[..., 0], np.tile([1, 1.5], (65536, 1)))


def scan_of_itself(x, lengths):
    return linear_scan(x, x, lengths=lengths, h0=x[:, 0], reverse=True)


every_op = pytest.mark.parametrize("op", [sequence_mask, sequence_reverse, sequence_last, scan_of_itself])


@every_op
def test_a_length_outside_the_axis_spoils_its_own_row_only(op):
    result = op(draw(), np.array([-1, 6, 7, 0], np.int32))
    assert np.isnan(result[[0, 2]]).all() and np.isfinite(result[[1, 3]]).all()


@every_op
def test_a_new_length_of_time_compiles_nothing(op):
    op(draw(time=6), LENGTHS)
    before = og.cache_info()
    op(draw(time=19), LENGTHS)
    assert (og.cache_info().compiles, og.cache_info().disk_hits) == (before.compiles, before.disk_hits)


@pytest.mark.parametrize(
    ("op", "twin"),
    [(sequence_mask, masked_in_torch), (sequence_reverse, reversed_in_torch), (sequence_last, last_in_torch)],
)
def test_time_first(op, twin):
    def transposed(x, lengths, time_first):
        y = twin(x.transpose(0, 1), lengths)
        return y.transpose(0, 1) if y.ndim == 3 else y

    for time in (6, 4):  # 4 is the size of the batch too, so only the flag tells the axes apart
        x, lengths = draw(time).swapaxes(0, 1).copy(), np.minimum(LENGTHS, time)
        assert_matches(op, transposed, x, lengths, time_first=True)
        assert_matches(op, twin, draw(time), lengths)
