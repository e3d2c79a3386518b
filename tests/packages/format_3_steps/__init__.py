"""Ops that `opgen generate` wrote. Each runs the .cu files in this folder, and compiles any other signature."""

import typing as _typing

from opgen.packages import Package as _Package

# These declarations are for editors and type checkers. An op itself is made when it is first imported.
if _typing.TYPE_CHECKING:
    from typing import Annotated

    import opgen as og

    from ._specs.steps import Gain, Sign

    # mixed-float32-feature8-Gain-sign_MINUS.cu
    @og.op
    def mixed(
        x: Annotated[og.Float, "... feature"],
        gain: Gain,
        shift: float = 0.0,
        *,
        sign: Sign = Sign.PLUS,
    ) -> Annotated[og.Float, "..."]:
        """A weighted sum of each row."""

    # looked_up-float32-int64-word2000-feature8.cu
    @og.op
    def looked_up(
        table: Annotated[og.Float, "word feature"],
        ids: Annotated[og.Int, "..."],
        weight: Annotated[og.Float, "out feature"],
    ) -> Annotated[og.Float, "... out"]:
        """Its plans have products and a sort."""

    # recurrence-float32-hidden384-source384.cu
    @og.op
    def recurrence(
        x: Annotated[og.Float, "batch time hidden"],
        weight: Annotated[og.Float, "hidden source"],
    ) -> Annotated[og.Float, "batch time hidden"]:
        """Its plans loop over the steps."""

else:
    _package = _Package(__name__)
    __getattr__, __dir__ = _package.export, _package.names

__all__ = [
    "Gain",
    "Sign",
    "looked_up",
    "mixed",
    "recurrence",
]
