"""Storage dtypes, by name. Values in a graph are only ever bool, int64, float32 or float64."""

import functools

import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")  # read as floats; but like integers, they carry no gradient
NARROW_FLOATS = ("float16", "bfloat16", *FLOAT8S)  # stored only: arithmetic on them is in float32
ALL = (*FLOATS, *FLOAT8S, *INTS, "bool")

ALIASES = {
    "f16": "float16",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
    "double": "float64",
    **dict.fromkeys(("e4m3", "float8e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "float8e5m2"), "float8_e5m2"),
    **{name.replace("uint", "u").replace("int", "i"): name for name in INTS},
}

_ITEMSIZES = {
    **dict.fromkeys(("bool", "int8", "uint8", *FLOAT8S), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
}

INT32 = (-(2**31), 2**31 - 1)
INT64 = (-(2**63), 2**63 - 1)


def is_float(dtype: str) -> bool:
    """Whether a value, or an array that can have a gradient, is a float."""
    return dtype in FLOATS


def holds_floats(dtype: str) -> bool:
    return dtype in FLOATS or dtype in FLOAT8S


def itemsize(dtype: str) -> int:
    return _ITEMSIZES[dtype]


def int_range(dtype: str) -> tuple[int, int]:
    """The values that a stored integer has once it is read. A uint64 from 2^63 up wraps."""
    bits = 8 * itemsize(dtype)
    if bits == 64:
        return INT64
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def widened(dtype: str, compute: str) -> str:
    """The dtype of a stored value once it is read."""
    return compute if holds_floats(dtype) else "int64" if dtype in INTS else dtype


@functools.cache
def to_numpy(dtype: str) -> np.dtype:
    if dtype in ("bfloat16", *FLOAT8S):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype))
    return np.dtype(dtype)


def saturated(array: np.ndarray, dtype: str) -> np.ndarray:
    """Floats as a float8 takes them: finite ones within its range, and an infinity as NaN if it has none."""
    if dtype not in FLOAT8S:
        return array
    largest, infinity = (448, np.nan) if dtype == "float8_e4m3fn" else (57344, array)
    return np.where(np.isinf(array), infinity, np.clip(array, -largest, largest))


def rounded(array: np.ndarray, dtype: str) -> np.ndarray:
    """An array as a kernel stores it."""
    with np.errstate(all="ignore"):
        if dtype in FLOAT8S:  # ml_dtypes neither saturates, nor rounds a float64 only once
            array, (mantissa, least) = saturated(array, dtype), (3, -9) if dtype == "float8_e4m3fn" else (2, -16)
            unit = np.ldexp(1.0, np.maximum(np.frexp(array)[1] - 1 - mantissa, least))
            array = np.asarray(np.rint(array / unit) * unit)
        return array.astype(to_numpy(dtype))


def canonical(dtype: object) -> str | None:
    """Our name for a name, an alias, or a NumPy, PyTorch or JAX dtype; None if we have none."""
    if not isinstance(dtype, str):
        dtype = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    name = ALIASES.get(dtype.lower(), dtype.lower())
    return name if name in ALL else None
