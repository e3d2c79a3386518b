"""The one table of threads, blocks and budgets. Every schedule follows from it and from the signature alone."""

from collections.abc import Sequence

# Blocks and threads
WARP = 32
BLOCK = 128
LARGEST_BLOCK = 512  # leaves each thread 128 registers; the arrays in templates/cuda/collectives.cuh are sized for it
MULTIPROCESSORS = 128  # about an H100's
WIDEST_VECTOR = 8  # elements: 16 bytes of a half-precision array
SHORT_AXIS = 16  # indexed by constants, it stays in one thread's registers
MOST_UNTHREADED = 64  # elements, over all such axes
LONGEST_NESTED = 64  # positions of an axis, each with a row of its own, that one block may take for the sake of a sum
MOST_UNSHARED = 8  # independent elements that one row's threads may keep to themselves, where there are few rows

# What a thread and a block can hold
MOST_ELEMENTS = 48  # of one value in one thread, in 32-bit words
MOST_ELEMENTS_ALONE = 256  # for a single node, which has no other schedule
MOST_UNROLLED = 6000  # elements of all values in one thread; more take long to compile, and overflow a fiber's stack
MOST_EARLY_LOADS = 10  # that a kernel issues before anything else, each with registers of its own
MOST_RAGGED = 24  # vector accesses along an axis of run-time size, each of which takes long to compile
MOST_UNROLLED_ROUNDS = 16  # of a top-k
LONGEST_SORTED = 8192  # elements that a block sorts in its registers
SORTED_KEYS = 16  # for each thread, which fills the largest block at that length
LONGEST_SERIAL_SUM = 32  # elements of a static axis whose running sum one thread takes, in the kernel of its neighbours
LONGEST_STEPPED = 100  # nodes; in a longer elementwise kernel, finding the row is a small share already
LONGEST_REPEATED = 24  # nodes of an elementwise kernel that has a copy with no bounds for dense arrays
MOST_REGISTERS = 65536  # of a block
OTHER_REGISTERS = 24  # that addresses and scalars usually take
LEAN_REGISTERS = 92  # in arrays, that a kernel aims for once it has to move sums to shared memory
FEWEST_PARKED = 32  # registers that it then moves; after moving only a few, the assembler still spills
SHARED_BYTES = 36 * 1024  # of the 48 KB that need no opt-in; reductions use the rest
OPT_IN_SHARED_BYTES = 90 * 1024  # of the 99 KB that a block can have on every supported device

# Few long rows
LONGEST_WHOLE_ROW = 65536  # elements that one block reduces; it moves those in about the time of a launch
LONGEST_WHOLE_COLUMN = 2048  # the same for a block that takes 32 or more columns side by side
WIDEST_GROUP = 96  # neighbouring columns that such a reduction may also take; more are a row of their own
LONGEST_RANKED, RANKED_PIECE = 16384, 4096  # of a top-k: what a block's registers hold, and a piece of a longer row
ENOUGH_ROWS = 1024  # to fill the device with a block for each
SMALLEST_PLANE = 65536  # columns of a sum that fill the device with no help from its rows
SHORT_ROW_LANES = 8  # that reduce a short row of run-time length
NARROW_LANES = 4  # the columns that a block sums, where there are few
MOST_SHARED_CARRIES = 3  # of a scan whose steps threads share
LONG_SEQUENCE = 1024  # steps from which a whole block may share a scan
ENOUGH_SEQUENCES = 65536  # threads, with 16 steps in flight from each, that keep the memory busy
CARRIED_ROWS, SMALLEST_SQUARED_CARRY = 4, 64  # of a matrix that a scan carries: for each thread, and its least width
BLOCK_STEPS, BLOCKED_REGISTERS = 8, 140  # for which a backward holds a large carry in registers, and how many of those
STEPS_AHEAD = 16  # whose loads a serial loop issues at once
REGISTERS_AHEAD, INSTRUCTIONS_AHEAD = 96, 1600  # the most that those steps may take
SEGMENT_PIECES = 16, 512  # sorted entries of a scatter that are added up, before they join a long run's sum
LONGEST_SEGMENT = 512  # entries of one row's scatter that need no pieces
BUCKET = 32  # targets that share a run, where a row has at most one entry for so many
ENTRIES_AHEAD = 2  # in a loop over a target's own entries, of which it has few; more would cost every thread registers
SHORT_ROW = 64  # elements of a last axis, below which a thread's vectors run on into the next row
PAIRED_ROWS, SHORTEST_PAIRED = 8, 256  # rows that share a thread's loads from an array of at least so many elements
SHORTEST_SIDE, MOST_PRODUCT_TERMS = 32, 128  # of a reduction over pairs of rows, and what a thread computes at a time
SINGLE_STEPS = 4  # elements that share a thread's work of finding its row, where shifts rule out vectors
CACHED_BYTES = 32 * 1024  # of an array that every row reads again, and that stays in a multiprocessor's cache
LARGEST_SQUARE = 64  # elements that a thread transposes in its registers

# Sums over rows
LONGEST_UNSPREAD = 1024  # static rows that a single stage reduces
WIDEST_UNSPREAD = 64  # elements of a result that leaves the rows of a sequence to one block
WIDEST_PARTIAL = 16384  # a wider result has parallel work enough of its own, and would not fit a multiprocessor
SHORTEST_RUN = 8  # rows that a thread adds to a column's partial sum, to pay for combining and storing it
MOST_TAPS = 64  # entries that each target of a scatter may try, where ids are linear in the entries' positions
LARGEST_STENCIL = 2000  # nodes of a reduction over such taps, when it is written out term by term
WIDEST_HISTOGRAM = 1024  # targets that every row may visit, where a scatter across rows then needs no sort

# Saving, recomputing and copying
WIDEST_RECOMPUTED = 64  # elements of a reduction; saving the statistics of a shorter row would add too much to it
LARGEST_RECORDED = 8  # times a scan's largest carry: a value of its step that is never stored for every step
BUFFER_COST = 4  # bytes for each row, which stand for the instructions that one more saved buffer takes
LONGEST_COPIED = 48  # pointwise nodes in a row; a longer chain that has several users is computed once
LARGEST_PUSHED = 64  # nodes that are computed again at a look-up's indices
MOST_SLICES = 8  # equal parts of an axis that become a factor of it
WIDEST_PAIR_PRODUCT = 4  # the side of a product over pairs that is left to kernels, as three coordinates are
WIDEST_UNCUT = 32 << 20  # bytes of a chunk's one row; above that, an axis of comptime size is cut too
MOST_PAIRED = 12  # tasks that are merged pair by pair, if they do not fit one kernel

# Tensor cores
TILE_REGISTERS = 172  # of a thread, for its sums and one tile's values; fragments and addresses take the rest
TILE_SHARED_BYTES = 99 * 1024  # what a block can have on every supported device
DIAGONAL_TILE = 64  # the side of the tiles that are summed along a diagonal
FEWEST_TILED_ROWS = 4096  # of each operand, so that a sweep along the other's rows has 64 blocks
GROUPED_DEPTH, GROUPED_COLUMNS = 64, 128  # of a grouped product's tiles
MOST_GROUPS = 4096  # with more, most tiles would hold a single entry
LARGEST_UNCHUNKED = 8  # times an op's largest array: an intermediate beside fused products, which rule out chunks


def piece(length: int) -> int:
    """The most elements in a piece of a long row. Up to 16 pieces need no launch to merge them."""
    return max(8192, -(-length // SHORT_AXIS)) if length <= SHORT_AXIS * 16384 else max(8192, -(-length // 1024))


def column_piece(length: int) -> int:
    return max(512, -(-length // 1024))


def registers(block: int, *, resident: bool) -> int:
    """For the arrays that live across a reduction; addresses and scalars take the rest.

    A block that is alone on its multiprocessor, and stays `resident` there, may use all that its threads can have.
    """
    return 192 if resident and block < LARGEST_BLOCK else 100


def crowded(pressure: int, several_warps: bool, streams: int) -> bool:
    """Whether a kernel asks for all the registers that it needs.

    To fit one more block, the assembler would spill a few or compute values twice. It does so where rows take
    `several_warps`, and where an elementwise kernel loads many `streams` of run-time width.
    """
    return (several_warps and pressure >= 64) or streams > 2


def elementwise(vectors: int | None, elements: int, in_rows: bool, repeated: bool) -> tuple[int, int]:
    """How many neighbouring threads interleave, and how many steps of `elements` each takes, along an axis of so many
    `vectors`. In rows of unknown length few interleave, so that a short row leaves few idle. A kernel that
    is `repeated` for dense arrays seldom has a row to find, and so needs fewer steps to share that work.
    """
    if vectors is None:
        return 8 if in_rows else 32, max((32 if in_rows and not repeated else 16) // elements, 1)
    fitting = (steps for steps in (16, 8, 4, 2) if steps * elements <= (32 if in_rows else 16))
    choices = ((lanes, steps) for steps in fitting for lanes in (32, 8))
    return next(((lanes, steps) for lanes, steps in choices if -vectors % (lanes * steps) <= vectors // 8), (1, 1))


def single_elements(loaded: int) -> int:
    """How many a thread takes at a time from a misaligned row, if it loads so many bytes for each.

    3 TB/s, with a microsecond's wait, is about 12 bytes in flight from each thread that an H100 can hold.
    """
    return min(-(-12 // max(loaded, 1)), WIDEST_VECTOR)


def neighbours(in_vectors: bool) -> int:
    """The threads that lie side by side along contiguous rows, so that together they move 128 bytes."""
    return 8 if in_vectors else 32


def row_threads(elements: int, rounds: bool) -> int:
    """For a row in registers. Short rows share a warp, so that shuffles and addressing serve several at once.

    With the many `rounds` of shuffles that a top-k takes, twice as many rows do. Any other thread takes up to 40
    elements, which at a width such as 5,120 leaves none idle.
    """
    if elements <= 128:
        return -(-elements // (32 if rounds else 16))
    return max(-(-elements // (32 if rounds else 40)), 8)


def sorts(keys: int, k: int) -> bool:
    """Whether a thread sorts its keys for a top-k, which costs about as much as going through them in four rounds."""
    return k >= 4 and 1 < keys <= 64


def scatters_through_shared(entries: int, targets: int) -> bool:
    """Few entries are compared with each target instead, and many are sorted: threads add theirs one at a time."""
    return 2 < entries <= 256 and entries * targets > 128 and targets <= 4096


def looped_threads(static: bool, beside_rows: bool) -> int:
    """For a row that is read in a loop. A run-time length is often short."""
    return 32 if beside_rows else 256 if static else 64


def product_rows(nodes: int) -> int:
    """Of a thread's rectangle of pairs. The more work each pair takes, the less it matters how often a load is used."""
    return PAIRED_ROWS if nodes <= 6 else PAIRED_ROWS // 2 if nodes <= 24 else PAIRED_ROWS // 4


def product_threads(length: int) -> int:
    """That share each reduction of a rectangle of pairs. Each has a whole rectangle of sums to combine at the end."""
    return 4 if length <= 1024 else 32


def looped_elements(static: bool, beside_rows: bool) -> int:
    """That a thread takes in each turn of a loop."""
    return 8 if beside_rows and not static else 16


def sequence_threads(arrays: int) -> int:
    """Of a block that shares a scan of so many arrays. Each of half as many threads has twice the registers."""
    return LARGEST_BLOCK if arrays <= 5 else LARGEST_BLOCK // 2


def scan_threads(elements: int, carried: int, share_warps: bool) -> int:
    """A step waits for the one before, so each carried element gets a thread; weights add threads as they need.

    A small carry stays in one thread, or in a few if several sequences can `share_warps`.
    """
    if elements <= 32:
        return max(carried // 4, 1) if share_warps else 1
    return max(min(carried, 256), -(-elements // 64))


def geometry(bits_per_row: int, partials: Sequence[int], other_rows: bool) -> tuple[int, int]:
    """The threads of a block, and the most blocks that write partial results of these widths.

    Wide partial results cost traffic, so they come from about one large block for each multiprocessor.
    """
    if not partials:
        return max(BLOCK, 1 << bits_per_row), 0
    if other_rows or sum(partials) > 256:
        return LARGEST_BLOCK, MULTIPROCESSORS
    return max(256, 1 << bits_per_row), 1024
