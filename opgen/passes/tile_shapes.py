"""Chooses how large the tiles of a kernel on tensor cores are, from the registers and shared memory that they take."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from opgen.ir.nodes import SWEEPS, Axes, Axis, Node, Op, volume
from opgen.passes import terms, tuning

FRAGMENT = 16  # the rows of one mma.sync, and the terms that it sums
WIDEST = 256  # elements of an operand's row
PADDING = 8  # elements after each row in shared memory, as in `load_tile`


class Shape(NamedTuple):
    """Each of the `warps` has `rows` of its own, and all have the same `columns`."""

    warps: int
    rows: int
    columns: int

    @property
    def block_rows(self) -> int:
        return self.warps * self.rows


# A warp with more rows reads less from shared memory for each mma.
_SHAPES = [Shape(warps, *tile) for warps in (4, 2, 1) for tile in ((32, 64), (32, 32), (16, 64), (16, 32), (16, 16))]


class Needs(NamedTuple):
    """The widths of the operands that a block keeps, of those that it streams, and of its sums of products.

    `arrays` counts the values that it holds for each pair at once, `staged` the bytes for each column, and `per_row`
    its other sums.
    """

    kept: Sequence[int]
    streamed: Sequence[int]
    sums: Sequence[int]
    arrays: int
    staged: int = 0
    per_row: int = 0

    def registers(self, shape: Shape) -> int:
        each_row = sum(self.sums) + self.arrays * shape.columns + 8 * self.per_row
        return (shape.rows * each_row + shape.columns * self.staged) // tuning.WARP

    def shared_bytes(self, shape: Shape) -> int:
        kept, streamed = (sum(2 * (padded(width) + PADDING) for width in each) for each in (self.kept, self.streamed))
        return shape.block_rows * kept + 2 * shape.columns * (streamed + self.staged)


def padded(width: int) -> int:
    return -(-width // FRAGMENT) * FRAGMENT


def choose(needs: Needs, rows: Axis, *, alone: bool) -> Shape | None:
    """A kernel that is `alone` cannot be split further, and may have to spill."""
    enough = [shape for shape in _SHAPES if shape.block_rows < 2 * volume([rows])]
    fitting = [shape for shape in enough if needs.shared_bytes(shape) <= tuning.TILE_SHARED_BYTES]
    roomy = [shape for shape in fitting if needs.registers(shape) <= tuning.TILE_REGISTERS]
    return roomy[0] if roomy else min(fitting, key=needs.registers, default=None) if alone else None


def operands(nodes: Iterable[Node]) -> dict[tuple[Node, Axes], None]:
    """What the products among some nodes read from shared memory, each with the axes of one of its rows."""
    products = [node for node in nodes if node.op in (Op.PAIR_DOT, Op.PAIR_PRODUCT)]
    return dict.fromkeys(
        pair
        for node in products
        for pair in ([(arg, node.over) for arg in node.args] if node.op is Op.PAIR_DOT else [(node.args[2], node.into)])
    )


def fits_alone(node: Node, axes: Collection[Axis]) -> bool:
    """Whether a sweep, or a value for each pair, can have a kernel."""
    roots = (node.args[0], *node.args[3:]) if node.op in SWEEPS else (node,)
    pairs = [part for root in roots for part in terms.region(root, axes) if part.op is Op.PAIR_DOT]
    widths = [volume(width) for _, width in operands([*pairs, node])]
    return Needs((), widths, (), 0, 256).shared_bytes(_SHAPES[-1]) <= tuning.TILE_SHARED_BYTES


def can_lay_out(width: Axes) -> bool:
    """Whether the 8 columns of one mma's result lie along the last of these axes, or along the last two."""
    sizes = [1, *(axis.length for axis in width)]
    return sizes[-1] % 8 == 0 or (sizes[-1] == 2 and sizes[-2] % 4 == 0)
