"""Philox, keys, generators and scopes."""

import copy
import json
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import opgen as og
from opgen.ir import philox
from opgen.specs.dropout import dropout

ONES = np.ones(256, np.float32)

# The philox4x32 lines with 10 rounds in Random123's tests/kat_vectors: counter, key, result.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def words(text):
    return [int(word, 16) for word in text.split()]


def mask(key=None, **flags):
    return dropout(ONES, 0.5, key, **flags).tobytes()


@pytest.mark.parametrize("counter, key, result", KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(counter, key, result):
    assert list(philox.block(words(counter), words(key))) == words(result)
    columns = [np.array(words(text), np.uint64)[:, None] for text in (counter, key)]
    assert np.concatenate(philox.block(*columns)).tolist() == words(result)


def test_derived_keys_are_all_different():
    root, generator = og.key(0), og.Generator(0)
    keys = [
        *map(og.key, range(-50, 50)),
        *root.split(100),
        *map(root.fold, range(100)),
        *(generator.next_key() for _ in range(100)),
        *(child.fold(0) for child in root.split(100)),
    ]
    assert len(set(keys)) == 500


def test_a_key_is_a_value():
    key = og.key(7)
    assert key == og.key(np.int32(7)) == pickle.loads(pickle.dumps(key)) == copy.deepcopy(key)
    assert key.split(5)[:2] == key.split() and key.split(0) == ()
    assert mask(key) == mask(key) != mask(og.key(8))


@pytest.mark.parametrize("make", [og.key, og.key(0).fold, og.key(0).split, og.Generator, og.rng, og.seed])
@pytest.mark.parametrize("bad", [1.5, "0", None, True, 2**64, np.arange(2), np.random.default_rng(0)])
def test_a_bad_seed_is_refused(make, bad):
    with pytest.raises(og.ArgumentError, match="integer"):
        make(bad)


def test_a_negative_count_of_keys_is_refused():
    with pytest.raises(og.ArgumentError, match="n must be a non-negative"):
        og.key(0).split(-1)


@pytest.mark.parametrize(
    "foreign, shown",
    [(np.random.default_rng(0), "numpy.Generator"), (random.Random(0), "random.Random"), (3, "3"), (ONES, "NumPy")],
    ids=["numpy", "python", "seed", "array"],
)
def test_a_foreign_generator_is_refused_with_what_to_pass(foreign, shown):
    with pytest.raises(og.ArgumentError, match=r"og\.key\(seed\), an og\.Generator") as refusal:
        mask(foreign)
    assert shown in str(refusal.value)


def test_a_generator_stands_for_its_next_key():
    given, twin = og.Generator(3), og.Generator(og.key(3))
    masks = [mask(given) for _ in range(3)]
    assert masks == [mask(twin.next_key()) for _ in range(3)]
    assert len(set(masks)) == 3


def test_one_generator_serves_the_host_and_the_device():
    mixed, host = og.Generator(3), og.Generator(3)
    masks = [mask(mixed), dropout(cupy.asarray(ONES), 0.5, mixed).get().tobytes(), mask(mixed)]
    assert masks == [mask(host) for _ in range(3)]


def test_the_state_is_a_snapshot_of_plain_data():
    generator = og.Generator(5)
    generator.next_key()
    state, twins = generator.state, [copy.copy(generator), pickle.loads(pickle.dumps(generator)), og.Generator(6)]
    expected = [generator.next_key() for _ in range(3)]
    assert state != generator.state
    twins[-1].state = json.loads(json.dumps(state))
    for twin in twins:
        assert [twin.next_key() for _ in range(3)] == expected


def test_a_state_of_version_1_gives_the_same_keys_and_masks_in_every_release():
    saved = {"version": 1, "key": 3184548826755332700, "position": 2}
    generator = og.Generator(2024)
    generator.next_key(), generator.next_key()
    assert generator.state == saved
    generator = og.Generator(0)
    generator.state = saved
    assert generator.next_key().bits == 0xEC90E9EF78A59970
    assert np.packbits(dropout(ONES[:64], 0.5, generator) > 0).tobytes().hex() == "027d949ac2c648ab"


@pytest.mark.parametrize(
    "state, message",
    [
        ({"version": 2, "streams": []}, "version 2.*Upgrade opgen"),
        ({"version": 1, "key": 1}, "position"),
        ({"version": 1, "key": 1, "position": -1}, "position"),
        ({"version": "1", "key": 1, "position": 0}, "version"),
        (np.random.default_rng(0).bit_generator.state, "generator.state"),
        (5, "generator.state"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(state, message):
    generator = og.Generator(1)
    with pytest.raises(og.ArgumentError, match=message):
        generator.state = state
    assert generator.state == og.Generator(1).state


def test_the_innermost_scope_serves_calls_without_a_key():
    outer, inner = og.Generator(1), og.Generator(2)
    with og.rng(1) as scoped:
        assert mask() == mask(outer)
        with pytest.raises(ZeroDivisionError), og.rng(og.Generator(2)):
            assert mask() == mask(inner)
            raise ZeroDivisionError
        assert mask() == mask(outer)
    mask()
    assert scoped.state == outer.state


def test_seed_resets_the_default_generator_which_scopes_leave_alone():
    og.seed(9)
    expected = og.Generator(9)
    with og.rng(0):
        mask()
    assert [mask(), mask()] == [mask(expected), mask(expected)]


def test_a_call_that_draws_nothing_consumes_nothing():
    with og.rng(0) as generator:
        mask(training=False)
        mask(generator, training=False)
        _, pullback = dropout.vjp(ONES, 0.5, og.key(0))
        pullback(ONES)
    assert generator.state["position"] == 0


def test_a_forward_and_its_pullback_consume_one_key():
    with og.rng(0) as generator:
        y, pullback = dropout.vjp(ONES)
        mask()
    np.testing.assert_array_equal(pullback(ONES)["x"], y)
    assert generator.state["position"] == 2


def test_threads_that_share_a_generator_get_each_key_once():
    class Slow(og.Generator):
        """Lets the other threads run between the reading of the position and its writing."""

        def __setattr__(self, name, value):
            threading.Event().wait(1e-5)
            super().__setattr__(name, value)

    shared, alone = Slow(0), og.Generator(0)
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda _: shared.next_key(), range(400)))
    assert set(drawn) == {alone.next_key() for _ in range(400)}


def test_threads_keep_their_own_scopes():
    meeting = threading.Barrier(4, timeout=60)

    def work(seed):
        with og.rng(seed):
            return [(meeting.wait(), mask())[1] for _ in range(3)]

    with og.rng(99) as main, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(4)))
        pool.submit(mask).result()
    assert found == [[mask(generator) for _ in range(3)] for generator in map(og.Generator, range(4))]
    assert main.state["position"] == 0


FORKS = """
import os, numpy as np, opgen as og
from opgen.specs.dropout import dropout

def in_both():
    child = os.fork()
    if child:
        os.wait()
    print(dropout(np.ones(64)).tobytes().hex(), flush=True)
    if child == 0:
        os._exit(0)

with og.config(backend="reference"):
    in_both()
    og.seed(0)
    in_both()
"""


def test_processes_draw_differently_until_they_are_seeded():
    child, parent, seeded_child, seeded_parent = subprocess.check_output([sys.executable, "-c", FORKS]).split()
    assert child != parent and seeded_child == seeded_parent


@pytest.mark.parametrize("start", [250, 2**32 - 5, 2**63 - 5, 2**64 - 5])
def test_each_of_a_generators_keys_is_philox_of_its_position(start):
    generator = og.Generator(3)
    root, generator.state = generator.state["key"], generator.state | {"position": start}
    for position in (n % 2**64 for n in range(start, start + 10)):
        low, high, _, _ = philox.block((position % 2**32, position >> 32, 0, 4), (root % 2**32, root >> 32))
        assert generator.next_key().bits == high << 32 | low
