from typing import Annotated

import opgen as og

Rows = Annotated[og.Float, "... feature"]


@og.op(examples=[{"x": "float32"}])
def product(x: Rows) -> Rows:
    return 123.0 * x * x
