"""What the C launchers of a package need to know of each signature, beside its program."""

import inspect

from opgen.emit.launchers import Scalar, Signature
from opgen.inspection.signatures import Bound
from opgen.ir.plan import Program
from opgen.language.trace import DRAW_OFFSET
from opgen.packages.sources import Found


def for_c(found: Found, bound: Bound, program: Program, source: str) -> Signature:
    function = bound.match.function
    scalars = [_scalar(bound, node.attr, node.dtype) for node in function.graph.scalars]
    requires = [condition for condition, _ in function.check.conditions]
    return Signature(source, str(bound), inspect.getdoc(found.op._spec.function) or "", program, scalars, requires)


def _scalar(bound: Bound, name: str, dtype: str) -> Scalar:
    if name == DRAW_OFFSET:
        return Scalar(name, "int64_t", "0, or where this shard starts along the first input's first axis")
    if name in bound.match.trace.keys:
        return Scalar(name, "uint64_t", "a random key: og.key(seed).bits, or any bits that differ from call to call")
    declared = inspect.signature(bound.arguments.spec.function).parameters.get(name)
    default = declared and isinstance(declared.default, int | float) and f"; the spec's default is {declared.default!r}"
    return Scalar(name, "double" if dtype == "float64" else "int64_t", f"a scalar{default or ''}")
