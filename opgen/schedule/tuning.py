"""The one table of threads, blocks and budgets. Every schedule follows from it and from the signature alone."""

from collections.abc import Sequence

BLOCK = 128
LARGEST_BLOCK = 512  # leaves each thread 128 registers
WIDEST_VECTOR = 8  # elements: 16 bytes of a half-precision array
ELEMENTWISE_VECTORS = 1  # for each thread, where a run-time size makes finding its place costly
MOST_ELEMENTS = 48  # of one value in one thread, in 32-bit words
MOST_ELEMENTS_ALONE = 256  # for a single node, which has no other schedule
REGISTERS = 100  # for the arrays that live across a reduction; addresses and scalars take the rest
SCAN_REGISTERS = 104
SHARED_BYTES = 36 * 1024  # of the 48 KB that need no opt-in; reductions use the rest


def row_threads(elements: int) -> int:
    """For a row in registers. Short rows share a warp, so that shuffles and addressing serve several at once."""
    return -(-elements // 16) if elements <= 128 else max(8, -(-elements // 32))


def looped_threads(static: bool, beside_rows: bool) -> int:
    """For a row that is read in a loop. A run-time length is often short."""
    return 32 if beside_rows else 256 if static else 128


def looped_elements(static: bool) -> int:
    """That a thread takes in each turn of a loop."""
    return 16 if static else 8


def scan_threads(elements: int, carried: int) -> int:
    """A step waits for the one before, so each carried element gets a thread; weights add threads as they need."""
    return 1 if elements <= 32 else max(min(carried, 256), -(-elements // 64))


def geometry(bits_per_row: int, partials: Sequence[int], other_rows: bool) -> tuple[int, int]:
    """The threads of a block, and the most blocks that write partial results of these widths.

    Wide partial results cost traffic, so they come from about one large block for each multiprocessor.
    """
    if not partials:
        return max(BLOCK, 1 << bits_per_row), 0
    if other_rows or sum(partials) > 256:
        return LARGEST_BLOCK, 128
    return max(256, 1 << bits_per_row), 1024
