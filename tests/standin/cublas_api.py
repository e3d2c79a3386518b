"""cuBLAS's products of matrices, computed by NumPy. CuPy's and PyTorch's own products check its conventions."""

import dataclasses
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_size_t
from typing import NamedTuple

import ml_dtypes
import numpy as np

from standin import machine
from standin.machine import StandinError
from standin.native import serves
from standin.runtime_api import IntOut, Word, WordOut, current_device

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # by cudaDataType
_F32, _F64, _F16, _BF16 = _DTYPES
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TF32_MATH = 3
# The operands' type and the result's, for each compute type.
_SUPPORTED = {
    _COMPUTE_32F: {(_F32, _F32), (_F16, _F16), (_BF16, _BF16), (_F16, _F32), (_BF16, _F32)},
    _COMPUTE_TF32: {(_F32, _F32)},
    _COMPUTE_64F: {(_F64, _F64)},
}


@dataclasses.dataclass
class _Handle:
    device: int
    stream: int = 0
    math_mode: int = 0
    workspace: tuple[int, int] = (0, 0)  # its address and size


class _Matrix(NamedTuple):
    addresses: Sequence[int]  # of each matrix of the batch
    type: int
    leading: int
    transposed: int = 0


_handles: dict[int, _Handle] = {}


@serves("cublasCreate_v2", context=False)
def _create(handle: WordOut) -> None:
    machine.refuse_during_capture("creating a cuBLAS handle")
    handle[0] = number = next(machine.handles)
    _handles[number] = _Handle(current_device())


@serves("cublasDestroy_v2", context=False)
def _destroy(handle: Word) -> None:
    del _handles[handle]


@serves("cublasSetStream_v2", context=False)
def _set_stream(handle: Word, stream: Word) -> None:
    _handles[handle].stream, _handles[handle].workspace = stream, (0, 0)


@serves("cublasSetWorkspace_v2", context=False)
def _set_workspace(handle: Word, address: Word, nbytes: c_size_t) -> None:
    if address % 256:
        raise StandinError("a workspace must be aligned to 256 bytes")
    _handles[handle].workspace = address, nbytes


@serves("cublasSetMathMode", context=False)
def _set_math_mode(handle: Word, mode: c_int) -> None:
    _handles[handle].math_mode = mode


@serves("cublasGetMathMode", context=False)
def _get_math_mode(handle: Word, mode: IntOut) -> None:
    mode[0] = _handles[handle].math_mode


def _multiply(handle: int, sizes: Sequence[int], factors: Sequence[int], matrices: Sequence[_Matrix], compute: int):
    """c = alpha * a @ b + beta * c, where `factors` point to alpha and beta on the host."""
    state, (m, n, k), (a, b, c) = dataclasses.replace(_handles[handle]), sizes, matrices
    if state.device != current_device():
        raise StandinError(f"the handle belongs to device {state.device}, but device {current_device()} is current")
    machine.require_stream_of(state.device, state.stream)
    compute = {_F32: _COMPUTE_32F, _F64: _COMPUTE_64F}.get(compute, compute)  # CuPy 14.3 names it by a data type
    if a.type != b.type or (a.type, c.type) not in _SUPPORTED.get(compute, ()):
        raise StandinError(f"compute type {compute} does not take the types {a.type}, {b.type} and {c.type}", status=15)
    shapes = (m, k), (k, n), (m, n)
    for matrix, shape in zip(matrices, shapes):
        if min(shape) < 0 or matrix.leading < max(shape[bool(matrix.transposed)], 1):
            raise StandinError(
                f"a matrix of shape {shape} cannot have the leading dimension {matrix.leading}", status=7
            )
    real = np.float64 if compute == _COMPUTE_64F else np.float32
    alpha, beta = (np.ctypeslib.as_ctypes_type(real).from_address(address).value for address in factors)
    tf32 = a.type == _F32 and (compute == _COMPUTE_TF32 or state.math_mode & _TF32_MATH == _TF32_MATH)

    def view(matrix: _Matrix, number: int, shape: tuple[int, int]) -> np.ndarray:
        strides = (matrix.leading, 1) if matrix.transposed else (1, matrix.leading)
        return machine.view(matrix.addresses[number], _DTYPES[matrix.type], shape, strides)

    def work() -> None:
        machine.view(state.workspace[0], np.uint8, (state.workspace[1],), (1,))[:4096] = 0xFF
        for number in range(len(c.addresses)):
            left, right, out = (view(matrix, number, shape) for matrix, shape in zip(matrices, shapes))
            left, right = left.astype(real), right.astype(real)
            for operand in (left, right) if tf32 else ():
                operand.view(np.uint32)[...] &= 0xFFFFE000
            with np.errstate(all="ignore"):
                out[...] = alpha * (left @ right) + (beta * out.astype(real) if beta else 0)

    machine.submit(state.stream, work)


def _strided(size: type) -> None:
    # fmt: off
    @serves("cublasGemmStridedBatchedEx" + "_64" * (size is c_int64))
    def multiply(
        handle: Word, trans_a: c_int, trans_b: c_int, m: size, n: size, k: size, alpha: Word,
        a: Word, a_type: c_int, lda: size, a_stride: c_int64,
        b: Word, b_type: c_int, ldb: size, b_stride: c_int64, beta: Word,
        c: Word, c_type: c_int, ldc: size, c_stride: c_int64, batch: size, compute: c_int, algorithm: c_int,
    ) -> None:
        def matrix(address: int, stride: int, kind: int, leading: int, transposed: int = 0) -> _Matrix:
            step = stride * np.dtype(_DTYPES[kind]).itemsize
            return _Matrix([address + number * step for number in range(batch)], kind, leading, transposed)

        operands = matrix(a, a_stride, a_type, lda, trans_a), matrix(b, b_stride, b_type, ldb, trans_b)
        _multiply(handle, (m, n, k), (alpha, beta), (*operands, matrix(c, c_stride, c_type, ldc)), compute)
    # fmt: on


def _plain(letter: str, kind: int, compute: int) -> None:
    # fmt: off
    @serves(f"cublas{letter}gemm_v2")
    def multiply(
        handle: Word, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Word,
        a: Word, lda: c_int, b: Word, ldb: c_int, beta: Word, c: Word, ldc: c_int,
    ) -> None:
        operands = _Matrix([a], kind, lda, trans_a), _Matrix([b], kind, ldb, trans_b)
        _multiply(handle, (m, n, k), (alpha, beta), (*operands, _Matrix([c], kind, ldc)), compute)
    # fmt: on


# fmt: off
@serves("cublasGemmEx")
def _typed(
    handle: Word, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Word,
    a: Word, a_type: c_int, lda: c_int, b: Word, b_type: c_int, ldb: c_int, beta: Word,
    c: Word, c_type: c_int, ldc: c_int, compute: c_int, algorithm: c_int,
) -> None:
    operands = _Matrix([a], a_type, lda, trans_a), _Matrix([b], b_type, ldb, trans_b)
    _multiply(handle, (m, n, k), (alpha, beta), (*operands, _Matrix([c], c_type, ldc)), compute)
# fmt: on


_strided(c_int)
_strided(c_int64)
_plain("S", _F32, _COMPUTE_32F)
_plain("D", _F64, _COMPUTE_64F)
