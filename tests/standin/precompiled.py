"""Kernels that come as machine code inside CuPy and PyTorch, and so cannot be simulated.

NumPy serves the few that opgen cannot do without: Thrust's argsort; PyTorch's fill, which starts every backward pass
and every graph replay; and the `randint` and `^` that redraw a captured key. Any other is refused by name.
"""

import ctypes
import re
from collections.abc import Callable
from ctypes import c_int, c_size_t

import numpy as np

from standin import machine, native
from standin.machine import StandinError
from standin.native import serves
from standin.runtime_api import Word, WordOut

# The element's type, as the kernel's name spells it, and its size.
_FILL = re.compile(r"vectorized_elementwise_kernel.*?11FillFunctorI(\w|N3c10(?:4Half|8BFloat16)E)")
_ITEMSIZES = {"b": 1, "h": 1, "a": 1, "s": 2, "i": 4, "l": 8, "f": 4, "d": 8}
_OFFSET_CALCULATOR_BYTES = 408  # in the functor of a 0-d `randint`, ahead of the output
_ARGSORT = "_Z14thrust_argsortiPmPvS0_RKSt6vectorIlSaIlEElS0_"
_THRUST_DTYPES = "bBhHiIqQefd"  # by CuPy's number for each


def _refuse(kernel: str) -> None:
    """CuPy does not look at the status of these launches, so the thread's next copy fails too."""
    error = StandinError(f"{kernel} is compiled into its library, so the stand-in cannot run it. Use an opgen op.")
    machine.thread.unreported = error
    raise error


@serves("cudaLaunchKernel", "__cudaLaunchKernel")
def _launch(
    stub: Word, grid: Word, grid_z: c_int, block: Word, block_z: c_int, args: WordOut, shared: c_size_t, stream: Word
) -> None:
    name = native.core.standin_kernel_name(Word(stub)).decode()
    if fill := _FILL.search(name):
        work = _fill(args, _ITEMSIZES.get(fill[1], 2))
    elif re.search(r"vectorized_elementwise_kernel.*AUnaryFunctorIlll.*BitwiseXorFunctor", name):
        work = _xor(args)
    elif re.search(r"distribution_elementwise_grid_stride_kernelIm.*random_from_to_kernel", name):
        work = _random_integers(args)
    else:
        _refuse(name)
    machine.submit(stream, work)


def _words(address: int, count: int) -> list[int]:
    return list((Word * count).from_address(address))


def _fill(args: WordOut, itemsize: int) -> Callable[[], object]:
    """The arguments are the count, a functor that holds the value, and the output."""
    count, (out,) = c_int.from_address(args[0]).value, _words(args[2], 1)
    value = np.void(ctypes.string_at(args[1], itemsize))
    return lambda: machine.view(out, value.dtype, (count,), (1,)).fill(value)


def _xor(args: WordOut) -> Callable[[], object]:
    """The arguments are the count, an empty functor with the number after it, and the output and the input."""
    count, (_, number), addresses = c_int.from_address(args[0]).value, _words(args[1], 2), _words(args[2], 2)

    def work() -> None:
        out, given = (machine.view(address, np.uint64, (count,), (1,)) for address in addresses)
        out[...] = given ^ np.uint64(number)

    return work


def _random_integers(args: WordOut) -> Callable[[], object]:
    """The arguments are the count, a PhiloxCudaState, and two functors, of which the second holds the output.

    The numbers follow from the seed and the offset, as PyTorch's do, but are not the same ones.
    """
    (count,), (seed, offset, later, captured) = _words(args[0], 1), _words(args[1], 4)
    (out,) = _words(args[3] + _OFFSET_CALCULATOR_BYTES, 1)

    def work() -> None:
        state = [*_words(seed, 1), _words(offset, 1)[0] + later] if captured & 0xFF else [seed, offset]
        machine.view(out, np.uint64, (count,), (1,))[...] = np.random.SeedSequence(state).generate_state(count, "u8")

    return work


@serves("cudaLaunchKernelExC")
def _launch_configured(configuration: Word, stub: Word) -> None:
    _refuse(native.core.standin_kernel_name(Word(stub)).decode())


@serves(_ARGSORT)
def _argsort(dtype: c_int, order: Word, keys: Word, rows: Word, shape: WordOut, stream: Word) -> None:
    """Sorts along the last axis, stably. `shape` is a std::vector, whose first two words bound its items."""
    *outer, width = np.frombuffer(ctypes.string_at(shape[0], shape[1] - shape[0]), np.int64).tolist()
    layout = (int(np.prod(outer)), width), (width, 1)

    def work() -> None:
        values = machine.view(keys, _THRUST_DTYPES[dtype], *layout)
        machine.view(order, np.int64, *layout)[...] = np.argsort(values, kind="stable")

    machine.submit(stream, work)


@serves(f"{_ARGSORT}b")
def _argsort_of_cupy_14_3(
    dtype: c_int,
    order: Word,
    keys: Word,
    rows: Word,
    shape: WordOut,
    stream: Word,
    pool: Word,
    descending: ctypes.c_bool,
) -> None:
    if descending:
        _refuse("Thrust's descending sort")
    _argsort(dtype, order, keys, rows, shape, stream)


@serves("_Z11thrust_sortiPvPmRKSt6vectorIlSaIlEElS_", "_Z14thrust_lexsortiPmPvmmlS0_")
def _other_sort() -> None:
    _refuse("Thrust's sort")
