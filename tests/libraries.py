"""The array libraries, each as a way in from NumPy and a way back."""

import cupy
import jax
import ml_dtypes
import numpy as np
import pytest
import standin
import torch

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def to_torch(array):
    array = np.array(array)
    return torch.tensor(array.view(np.int16)).view(torch.bfloat16) if array.dtype == BFLOAT16 else torch.tensor(array)


CONVERT = {"numpy": np.array, "cupy": cupy.asarray, "torch": to_torch, "jax": jax.numpy.array}

every_library = pytest.mark.parametrize("convert", CONVERT.values(), ids=CONVERT)
mutable_libraries = pytest.mark.parametrize("convert", [np.array, cupy.asarray, to_torch], ids=list(CONVERT)[:3])


def host(array):
    """A NumPy copy."""
    if isinstance(array, cupy.ndarray):
        return standin.to_host(array)
    if isinstance(array, torch.Tensor):
        array = array.detach().clone()
        return array.view(torch.int16).numpy().view(BFLOAT16) if array.dtype == torch.bfloat16 else array.numpy()
    return np.array(array)


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def assert_same(found, wanted):
    found, wanted = host(found), host(wanted)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes(), f"{found} is not {wanted}"
