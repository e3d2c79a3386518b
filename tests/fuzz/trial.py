"""What must hold for any spec."""

import contextlib
import itertools
import linecache
from random import Random
from unittest import mock

import numpy as np
from fuzz.spec_writer import SpecWriter

import opgen as og
from opgen.options import Options
from opgen.runtime import steps


def load(source):
    filename = f"<fuzzed {hash(source):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = {}
    exec(compile(source, filename, "exec"), scope)
    return scope["fuzzed"]


def small_seeds(first, count, products=False):
    """A few specs give a whole warp to each of very many short rows, and take minutes."""

    def is_small(seed):
        return all(0 < x.size <= 2000 for x in SpecWriter(Random(seed), products).inputs.values())

    return list(itertools.islice(filter(is_small, itertools.count(first)), count))


def scrambled(array, random):
    """The same values at other strides, or off alignment."""
    order = random.sample(range(array.ndim), array.ndim) if random.random() < 0.3 else list(range(array.ndim))
    moved = array.transpose(order)
    pads = [random.choice((0, 0, 1, 8)) for _ in order]
    room = np.zeros([size + pad for size, pad in zip(moved.shape, pads)], array.dtype)
    view = room[
        (
            *(
                slice(pad, None) if random.random() < 0.8 else slice(size - 1 if size else 0, None if size else 0, -1)
                for size, pad in zip(moved.shape, pads)
            ),
            ...,
        )
    ]
    view[...] = moved
    return view.transpose(np.argsort(order))


def same_bits(left, right):
    return (
        left is right
        or left.tobytes() == right.tobytes()
        or np.array_equal(left.astype(float), right.astype(float), equal_nan=True)
    )


def assert_like_the_reference(compute):
    found = compute()
    with og.config(backend="reference"):
        for ours, theirs in zip(found, compute(), strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
                np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9 * size)


def try_higher_derivatives(op, arguments):
    """A forward derivative is the backward of the backward."""
    assert_like_the_reference(lambda: op.jvp(**arguments, tangents={"x0": np.cos(7 * arguments["x0"])})[1])


def try_some_cotangents(op, arguments):
    def compute():
        (first, *others), pullback = op.vjp(**arguments, wrt=["x0"])
        cotangent = np.cos(np.arange(first.size)).reshape(first.shape)
        return [pullback((cotangent, *[None] * len(others)))["x0"]]

    assert_like_the_reference(compute)


def try_in_place(op, arguments):
    first, *others = op(**arguments)
    if first.shape == arguments["x0"].shape:
        x = arguments["x0"].copy()
        with og.config(sanitize=False), contextlib.suppress(og.ArgumentError):
            found = op.into(x, *[None] * len(others))(**arguments | {"x0": x})
            assert all(map(same_bits, found, (first, *others))), "writing in place changes a result"


def try_spec(random, note=lambda text: None, products=False):
    """With `products`, the spec has a large intermediate, and the workspace holds a few of its rows."""
    writer = SpecWriter(random, products)
    largest = max(writer.volume(variable.axes) for variable in writer.floats)
    workspace = 4 * largest // random.choice((2, 3, 7, 30)) if products else Options.workspace
    arrays = "".join(f"# {name}: {x.dtype}{list(x.shape)}\n" for name, x in writer.inputs.items())
    note(f"{writer.source}{arrays}# workspace: {workspace}\n")
    with og.config(workspace=workspace):
        try_written(writer, random)


def try_written(writer, random):
    op, inputs, key = load(writer.source), writer.inputs, og.key(1)
    has_dot = "og.dot" in writer.source
    invariant = has_dot and random.random() < 0.4
    with og.config(backend="sim", sanitize=True, batch_invariant=invariant):
        try:
            og.check(op, inputs=inputs, scale=0.7)
        except og.CheckError as error:
            if "would prove nothing" not in str(error):  # a require that fails in a row makes each sum over rows NaN
                raise
        op.specialize(**inputs).compile(arch="sm_90")
        if writer.wide:  # float64 leaves a plain tolerance room to tell rounding from a fault
            random.choice((try_higher_derivatives, try_some_cotangents, try_in_place))(op, inputs | {"key": key})
        if has_dot and not invariant:  # the library may add in another order for other strides
            return
        outputs, pullback = op.vjp(**inputs, key=key)
        moved, moved_pullback = op.vjp(**{name: scrambled(x, random) for name, x in inputs.items()}, key=key)
        assert all(map(same_bits, outputs, moved)), "an output depends on the layout of the inputs"
        gradients = pullback(outputs), moved_pullback([scrambled(y, random) for y in outputs])
        assert all(map(same_bits, *(found.values() for found in gradients))), "a gradient depends on a layout"
        if any(each.instead for plan in op.specialize(**inputs).plan.plans().values() for each in plan.launches()):
            with mock.patch.object(steps, "_holds", lambda when, plan: False):
                first, first_pullback = load(writer.source).vjp(**inputs, key=key)
                found = (*first, *first_pullback(outputs).values())
            assert all(map(same_bits, found, (*outputs, *gradients[0].values()))), "the choice of a kernel matters"
    if random.random() < 0.3:  # a plain launch is optimised, and takes any row for aligned
        with og.config(backend="sim", sanitize=False, batch_invariant=invariant):
            plain, plain_pullback = op.vjp(**{name: scrambled(x, random) for name, x in inputs.items()}, key=key)
            found = (*plain, *plain_pullback(outputs).values())
        assert all(map(same_bits, found, (*outputs, *gradients[0].values()))), "the sanitizer changes a result"
