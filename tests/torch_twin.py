"""Compares an op with its twin: the same function, written in PyTorch and run in float64."""

import inspect

import numpy as np
import torch

from opgen.support import containers


def leaves(value):
    """Each leaf of a structure, by path."""
    found = {}
    containers.map_leaves(found.setdefault, value, "")
    return found


def map_arrays(function, value):
    return containers.map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, np.ndarray) else leaf, value, "")


def to_torch(value):
    """Floats become float64 leaves that want a gradient. NaN stands for padding, and the twin sees 0 there."""

    def convert(array):
        if array.dtype.kind in "iub":
            return torch.tensor(array if array.dtype == bool else array.astype(np.int64))
        return torch.tensor(np.nan_to_num(array.astype(np.float64)), requires_grad=True)

    return map_arrays(convert, value)


def padded(array, lengths):
    """A copy of a "batch time ..." array with NaN past each length."""
    result = array.copy()
    result[np.arange(array.shape[1]) >= np.asarray(lengths, np.int64)[:, None]] = np.nan
    return result


def assert_close(actual, expected, tolerance=1e-10, what=""):
    """Within `tolerance` of the largest expected magnitude, or of 1."""
    actual, expected = (x.detach().numpy() if torch.is_tensor(x) else np.asarray(x) for x in (actual, expected))
    assert actual.shape == expected.shape, what
    bound = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=bound, equal_nan=False, err_msg=what)


def _several(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_matches(op, twin, *args, tolerance=1e-10, place=np.asarray, **kwargs):
    """Checks every output, and every gradient for random cotangents. `place` moves an array to where the op runs."""

    def check(actual, expected, what):
        assert_close(actual.get() if hasattr(actual, "get") else actual, expected, tolerance, what)

    outputs, pullback = op.vjp(*map_arrays(place, args), **map_arrays(place, kwargs))
    args, kwargs = to_torch(args), to_torch(kwargs)
    wanted = _several(twin(*args, **kwargs))
    for number, (output, expected) in enumerate(zip(_several(outputs), wanted, strict=True)):
        check(output, expected, f"output {number}")

    rng = np.random.default_rng(1)
    cotangents = tuple(rng.standard_normal(output.shape).astype(output.dtype) for output in _several(outputs))
    gradients = leaves(pullback(map_arrays(place, cotangents)))
    torch.autograd.backward(wanted, [cotangent.detach() for cotangent in to_torch(cotangents)])
    for path, leaf in leaves(dict(inspect.signature(op).bind(*args, **kwargs).arguments)).items():
        if getattr(leaf, "grad", None) is None:
            assert gradients.get(path) is None, f"{path} should have no gradient"
        else:
            check(gradients[path], leaf.grad, f"gradient of {path}")
    return outputs
