"""Compares an op, and its gradients, with float64 PyTorch. Tolerances come from the dtypes."""

import ml_dtypes
import numpy as np
import torch

import opgen as og

FLOATS = ("float16", "bfloat16", "float32", "float64")
WIDTHS = (1, 31, 33, 768, 4097, 40000)

# Rounding an exponent of 16 moves its exponential by 8 roundings. Sums and approximate instructions add more.
ROUNDINGS = 32


def normal(shape, dtype="float32", scale=1.0, seed=0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def integers(shape, high, dtype="int64", seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def widths_and_dtypes(start=0):
    """Every width with one dtype, in turn from `start`, so that the ops together cover each pair."""
    return [(width, FLOATS[(start + number) % 4]) for number, width in enumerate(WIDTHS)]


def rows_for(width):
    """A prime count of rows that fills several blocks, or a few rows that each fill one."""
    return 131 if width < 64 else 11 if width < 1024 else 3


def wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.name in FLOATS


def to_torch(value):
    if is_float(value):
        return torch.tensor(value.astype(np.float64), requires_grad=True)
    if isinstance(value, np.ndarray):
        return torch.tensor(value if value.dtype == bool else value.astype(np.int64))
    return value


def assert_close(got, want, *, terms=0.0, compute=None, name="the result"):
    """Allows one rounding to `got`'s dtype, and `ROUNDINGS` in the compute dtype.

    The latter are relative to the element plus its row's mean magnitude, and to `terms`, the size of what cancels.
    """
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else np.asarray(want)
    assert got.shape == want.shape, name
    if not is_float(got):
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    stored, computed = ml_dtypes.finfo(got.dtype), np.finfo(compute or wide(got.dtype))
    got, finite = got.astype(np.float64), np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite], err_msg=name)
    if not finite.any():
        return
    size = np.abs(np.where(finite, want, 0))
    typical = size.mean(-1, keepdims=True) if size.ndim else size
    allowed = float(stored.eps) / 2 * size + float(stored.smallest_subnormal) + float(computed.tiny)
    allowed = allowed + ROUNDINGS * float(computed.eps) * (size + typical + terms)
    excess = np.where(finite, np.abs(got - np.where(finite, want, 0)) / allowed, 0)
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    assert excess[worst] <= 1, f"{name} at {worst} is {got[worst]}, not {want[worst]}: {excess[worst]:.3g} tolerances"


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def run(op, *args, cotangent=1.0, **kwargs):
    """The op's only output and its gradients, in the sanitizing simulator."""
    with og.config(sanitize=True):
        output, pullback = op.vjp(*args, **kwargs)
        return output, pullback(np.broadcast_to(np.asarray(cotangent, output.dtype), output.shape))


def assert_matches(op, oracle, *, terms=0.0, sanitize=True, **arguments):
    """Checks each output, and each gradient under random cotangents. Returns them.

    `oracle` takes the op's arguments as float64 tensors. `terms` is as in `assert_close`, for the gradients.
    """
    floats = [name for name, value in arguments.items() if is_float(value)]
    compute = "float64" if any(arguments[name].dtype == "float64" for name in floats) else "float32"
    with og.config(sanitize=sanitize):
        result, pullback = op.vjp(**arguments)
        outputs = as_tuple(result)
        cotangents = [normal(y.shape, y.dtype, seed=99 + i) if is_float(y) else None for i, y in enumerate(outputs)]
        cotangents = [dy if dy is None else np.asarray(dy) for dy in cotangents]
        grads = pullback(tuple(cotangents) if isinstance(result, tuple) else cotangents[0])

    tensors = {name: to_torch(value) for name, value in arguments.items()}
    expected = as_tuple(oracle(**tensors))
    for number, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(got, want, compute=compute, name=f"output {number}")
    sum((y * to_torch(dy)).sum() for y, dy in zip(expected, cotangents) if dy is not None).backward()
    assert list(grads) == floats
    for name in floats:
        if tensors[name].grad is None:
            assert grads[name] is None
        else:
            assert grads[name].dtype == arguments[name].dtype
            assert_close(grads[name], tensors[name].grad, terms=terms, compute=compute, name=f"d{name}")
    return result, grads


def misaligned(array):
    """A copy of `array` that starts one element past an aligned address."""
    shifted = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    shifted[...] = array
    return shifted


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()
