"""One step of an optimizer as a call of a spec."""

from typing import Any, NamedTuple

from opgen.ops import Op
from opgen.optim import state
from opgen.tree.layout import Trainable


class Update(NamedTuple):
    """`op(param, grad, *moments, **arguments)` gives the new parameter and the new moments.

    `half_op` does the same for a half-precision parameter, with its master copy as the last moment.
    """

    op: Op[Any]
    half_op: Op[Any]
    moments: tuple[str, ...]
    arguments: dict[str, Any]

    def of(self, trainable: Trainable) -> "Update":
        """The update for parameters of this one's dtype."""
        if not state.has_master(trainable):
            return self
        arguments = {**self.arguments, "dtype": trainable.dtype}
        return self._replace(op=self.half_op, moments=(*self.moments, state.MASTER), arguments=arguments)

    @property
    def rates(self) -> dict[str, float]:
        """The arguments that a kernel can read from memory."""
        return {name: value for name, value in self.arguments.items() if isinstance(value, float)}

    @property
    def kernel(self) -> tuple[Any, ...]:
        return self.op, *(value for value in self.arguments.values() if isinstance(value, bool))
