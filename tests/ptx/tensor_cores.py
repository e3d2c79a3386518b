"""Which lane holds which element in mma.sync and ldmatrix, from CUTLASS's layouts in the package `tensor-layouts`."""

import functools

import numpy as np


def _atom(name: str):
    from tensor_layouts import atoms_nv  # the stand-in also runs where only a user's packages are installed

    return getattr(atoms_nv, name)


def _offsets(layout, values: range) -> np.ndarray:
    return np.array([[layout(lane, value) for value in values] for lane in range(32)])


def fragments(kind: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By lane and value, the offsets in column-major A[m, k], B[n, k] and C[m, n]. `kind` is f16 or bf16."""
    atom = _atom(f"SM80_16x8x16_F32{kind.upper() * 2}F32_TN")
    assert atom.ptx == f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    return _offsets(atom.a_layout, range(8)), _offsets(atom.b_layout, range(4)), _offsets(atom.c_layout, range(4))


def loaded_halves(transposed: bool) -> np.ndarray:
    """By lane and half, what ldmatrix.x4 gives: 8 times the lane that named its row, plus its place in the row."""
    atom, bits = _atom("SM75_U16x8_LDSM_T" if transposed else "SM75_U32x4_LDSM_N"), range(0, 128, 16)
    return np.argsort(_offsets(atom.src_layout_bits, bits).ravel())[_offsets(atom.dst_layout_bits, bits) // 16]


def _braced(*tables: np.ndarray) -> str:
    """An initializer of pairs."""
    return str(np.stack(tables, -1).tolist()).replace("[", "{").replace("]", "}")


@functools.cache
def mma_table(kind: str) -> str:
    a, b, c = fragments(kind)
    holders = [_braced(*divmod(np.argsort(x.ravel()).reshape(16, -1).T, x.shape[1])) for x in (a, b)]
    return f"{{{', '.join(holders)}, {_braced(c % 16, c // 16)}}}"


@functools.cache
def ldmatrix_table(transposed: bool) -> str:
    return _braced(*divmod(loaded_halves(transposed), 8))
