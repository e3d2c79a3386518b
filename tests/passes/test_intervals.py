"""What is decided for a whole tile must hold for each of its positions."""

import random

import numpy as np
import pytest

from opgen.ir import build
from opgen.ir.evaluate import Evaluator
from opgen.ir.nodes import Axis, Op
from opgen.passes import intervals

ROW, COLUMN, TILE = Axis("row", 24), Axis("column", 24), 4
OFFSET = build.scalar("offset", "int64")


def integer(rng, depth):
    if not depth:
        return rng.choice([build.iota(ROW), build.iota(COLUMN), OFFSET, build.const(rng.randint(-9, 9), "int64")])
    op = rng.choice([Op.ADD, Op.SUB, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD, Op.MAXIMUM, Op.MINIMUM, Op.ABS, Op.NEG])
    return build.apply(op, *(integer(rng, rng.randrange(depth)) for _ in range(1 if op in (Op.ABS, Op.NEG) else 2)))


def condition(rng, depth):
    if not depth:
        return build.apply(rng.choice([Op.LT, Op.LE, Op.EQ]), integer(rng, 3), integer(rng, 1))
    either = build.apply(rng.choice([Op.AND, Op.OR]), condition(rng, depth - 1), condition(rng, 0))
    return rng.choice([either, build.negate(either)])


def by_tile(mask, offset):
    """The truth for all and for any of each tile's positions, and the verdict."""
    tiles = {axis: Axis(f"{axis} tile", axis.length // TILE) for axis in (ROW, COLUMN)}
    firsts = {axis: build.mul(build.iota(tile), TILE) for axis, tile in tiles.items()}
    verdict = intervals.decide(mask, {axis: (x, build.add(x, TILE - 1)) for axis, x in firsts.items()})
    run = Evaluator({}, {"offset": offset}, {})
    truth, *decided = run([mask, *verdict])
    truth = run.spread(truth, (ROW, COLUMN)).reshape(6, TILE, 6, TILE)
    return truth.all((1, 3)), truth.any((1, 3)), *(run.spread(x, tuple(tiles.values())) for x in decided)


@pytest.mark.parametrize("offset", [0, -5, 7, 2**63 - 10, -(2**63) + 3])
def test_a_verdict_is_never_wrong(offset):
    rng, decided = random.Random(offset), 0
    for _ in range(150):
        everywhere, anywhere, always, ever = by_tile(condition(rng, rng.randrange(3)), offset)
        assert (everywhere >= always).all() and (ever >= anywhere).all()
        decided += np.mean(always | ~ever)
    assert decided > 150 / 3  # or "unknown" everywhere would pass


def test_a_window_is_decided_exactly():
    distance = build.sub(build.add(build.iota(ROW), OFFSET), build.iota(COLUMN))
    window = build.all_of([build.apply(Op.LE, 0, distance), build.less(distance, 9)])
    everywhere, anywhere, always, ever = by_tile(window, 3)
    assert (everywhere == always).all() and (anywhere == ever).all() and intervals.is_one_run(window, COLUMN)
