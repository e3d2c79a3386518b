"""`og.uniform` and `og.normal` in specs: which bits each element gets, on every back end."""

from typing import Annotated

import cupy
import numpy as np
import pytest

import opgen as og
from opgen.ir import keys, philox
from opgen.language.trace import DRAW_OFFSET
from opgen.random import key_of
from opgen.runtime import calls
from opgen.specs.dropout import dropout

Any = Annotated[og.Float, "..."]
Rows = Annotated[og.Float, "row column"]


@og.op
def two_draws(x: Any, key: og.Key | None = None) -> tuple[Any, Any]:
    return og.uniform(key, ...), og.uniform(key, ...)


@og.op
def noisy(x: Any, key: og.Key | None = None) -> Any:
    return x * og.normal(key, ...)


def on_reference(op, x, *args):
    with og.config(backend="reference"):
        return op(x, *args)


def on_host(op, x, *args):
    return op(x, *args)


def on_device(op, x, *args):
    outputs = op(cupy.asarray(x), *args)
    return tuple(y.get() for y in outputs) if isinstance(outputs, tuple) else outputs.get()


everywhere = pytest.mark.parametrize("run", [on_reference, on_host, on_device])


def expected(key, draw, count, start=0):
    """Straight from the block function: element i is the top 24 bits of word i % 4 of block i // 4."""
    halves = (key.bits & 0xFFFFFFFF, key.bits >> 32)
    indices = range(start, start + count)
    return [(philox.block((i // 4 % 2**32, i >> 34, draw, 0), halves)[i % 4] >> 8) / 2**24 for i in indices]


@everywhere
def test_the_first_draw_of_the_zero_key_is_the_published_answer(run):
    first, _ = run(two_draws, np.zeros(4, np.float32), keys.Key(0))
    assert (first * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]


@everywhere
@pytest.mark.parametrize("bits", [0x299F31D0A4093822, 2**64 - 1])
def test_each_element_gets_its_own_word_of_its_draws_blocks(run, bits):
    key = keys.Key(bits)
    for draw, values in enumerate(run(two_draws, np.zeros((7, 43), np.float32), key)):
        assert values.ravel().tolist() == expected(key, draw, 301)


@pytest.mark.parametrize("backend", ["reference", None])
@pytest.mark.parametrize("columns", [5, 8])
def test_a_shard_with_its_offset_draws_as_the_whole_also_past_32_bits(backend, columns):
    @og.op
    def shard(x: Rows, key: og.Key | None = None) -> Rows:
        return og.uniform(key, ("row", "column"))

    key = og.key(1)
    call = calls.ready(*shard._bind((np.zeros((3, columns), np.float32), key), {}), key_of)
    for first_row in (3, 2**35 + 1):
        scalars = [first_row if name == DRAW_OFFSET else x for name, x in zip(call.function.scalars, call.scalars)]
        with og.config(backend=backend):
            (values,) = call.function.run(call.match.adapter, call.arrays, scalars)
        assert values.ravel().tolist() == expected(key, 0, 3 * columns, first_row * columns)


def test_an_op_that_is_inlined_twice_draws_twice():
    @og.op
    def twice(x: Any, key: og.Key | None = None) -> tuple[Any, Any]:
        return dropout(x, 0.5, key), dropout(x, 0.5)

    key = og.key(2)
    for draw, y in enumerate(twice(np.ones(200, np.float32), key)):
        np.testing.assert_array_equal(y > 0, np.array(expected(key, draw, 200)) >= 0.5)


def test_a_spec_without_a_key_parameter_draws_from_the_scope():
    @og.op
    def keyless(x: Any) -> Any:
        return dropout(x)

    x = np.ones(200, np.float32)
    with og.rng(4):
        np.testing.assert_array_equal(keyless(x), dropout(x, 0.5, og.Generator(4)))


@everywhere
def test_normal_is_the_box_muller_transform_of_two_draws(run):
    key = og.key(3)
    u, v = (np.array(expected(key, draw, 1000)) for draw in range(2))
    wanted = np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v)
    # The angle's rounding, up to 2 pi 2^-24 twice over, is scaled by a radius below 5.8.
    np.testing.assert_allclose(run(noisy, np.ones(1000, np.float32), key), wanted, rtol=0, atol=5e-6)


def test_the_backward_redraws_normals_bit_for_bit():
    ones = np.ones(1000, np.float32)
    y, pullback = noisy.vjp(ones, og.key(3))
    np.testing.assert_array_equal(pullback(ones)["x"], y)
