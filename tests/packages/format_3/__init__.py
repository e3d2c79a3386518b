"""Ops that `opgen generate` wrote. Each runs the .cu files in this folder, and compiles any other signature."""

import typing as _typing

from opgen.packages import Package as _Package

# These declarations are for editors and type checkers. An op itself is made when it is first imported.
if _typing.TYPE_CHECKING:
    from typing import Annotated

    import opgen as og

    # product-float32.cu
    @og.op
    def product(
        x: Annotated[og.Float, "... feature"],
    ) -> Annotated[og.Float, "... feature"]:
        """The op product."""

else:
    _package = _Package(__name__)
    __getattr__, __dir__ = _package.export, _package.names

__all__ = [
    "product",
]
