"""An embedding lookup. Its backward adds rows from all over the batch, with no atomics, so it repeats bit for bit."""

from typing import Annotated

import numpy as np

import opgen as og


@og.op(examples=[{"vocab": 128256, "table": "bfloat16"}])
def embedding(
    table: Annotated[og.Float, "vocab feature"],
    ids: Annotated[og.Int, "..."],
    padding: int | None = None,
) -> Annotated[og.Float, "... feature"]:
    """The rows of `table` at `ids`. The id `padding` gives zeros and learns nothing; one out of range gives NaN."""
    rows = og.gather(table, "vocab", ids)
    return rows if padding is None else og.where(ids == padding, 0, rows)


def main():
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    rows, pullback = embedding.vjp(table, np.array([3, 1, 3, 0]), padding=0)
    print("rows:", rows.tolist())
    print("gradient of the table:", pullback(np.ones_like(rows))["table"].tolist())


if __name__ == "__main__":
    main()
