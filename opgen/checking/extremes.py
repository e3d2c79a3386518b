"""Inputs on which rewritten arithmetic tends to differ from the formula as written. Random draws never hit them."""

from collections.abc import Callable, Iterator, Sequence

import ml_dtypes
import numpy as np

from opgen.ir import dtypes

# From an array of normal draws, its place among the float inputs, and the largest power of two that it may hold.
Recipe = Callable[[np.ndarray, int, float], np.ndarray]


def _pattern(x: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """A number below `count` for each element. Arrays of one shape get the same."""
    return np.random.default_rng(seed).integers(count, size=x.shape)


def _constant_rows(x: np.ndarray, place: int, top: float) -> np.ndarray:
    return np.broadcast_to(1000.1 + 10 * x[..., :1], x.shape) if place == 0 and x.ndim else x


RECIPES: dict[str, Recipe] = {
    "equal operands": lambda x, place, top: np.array([0.1, 0.3, 1.1, 41.0, -0.7])[_pattern(x, 5)],
    "zeros of both signs": lambda x, place, top: np.choose(_pattern(x, 3, place), [0.0, -0.0, x]),
    "infinite masks": lambda x, place, top: np.where(_pattern(x, 3) == 0, -np.inf, x) if place == 0 else x,
    "constant rows": _constant_rows,
    "huge values": lambda x, place, top: x * top**0.3,
    "tiny values": lambda x, place, top: x / top**0.3,
    "values near overflow": lambda x, place, top: x * (top / 16),
    "values near underflow": lambda x, place, top: x / top,
    "huge beside tiny values": lambda x, place, top: x * top ** (0.4 if place % 2 else -0.4),
}


def variations(arrays: Sequence[np.ndarray], compute: str) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each kind of input by name, with `arrays` whose floats are of that kind."""
    floats = [number for number, array in enumerate(arrays) if dtypes.holds_floats(array.dtype.name)]
    for name, recipe in RECIPES.items() if floats else ():
        varied = list(arrays)
        for place, number in enumerate(floats):
            array = arrays[number]
            top = 2.0 ** (min(ml_dtypes.finfo(array.dtype).maxexp, np.finfo(compute).maxexp) - 1)
            with np.errstate(all="ignore"):
                varied[number] = np.array(recipe(array.astype(np.float64), place, top)).astype(array.dtype)
        yield name, varied
