"""`og.grad`: a reverse sweep while the spec is traced. It gives ordinary nodes, which have a backward too."""

import functools
from collections.abc import Callable
from typing import Any

from opgen.errors import SpecError
from opgen.ir import build, dtypes
from opgen.ir.graph import substitute
from opgen.ir.nodes import Node, Op, walk
from opgen.language import tracer
from opgen.language.control import leaves_of, new_hole, with_leaves
from opgen.language.tensor import Tensor, as_float, lift
from opgen.language.tracer import Tracer, is_dots


def grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a spec: a function that gives the gradient of the sum of `f`'s result by its first argument.

    That argument is a float tensor, or a structure of them. The gradient can be differentiated again.
    """
    if not callable(f):
        raise SpecError("grad takes a function, as in og.grad(energy)(x).")

    @functools.wraps(f, updated=())
    def gradient(x: Any, /, *rest: Any, **kwargs: Any) -> Any:
        from opgen.autodiff.cotangents import Plain  # SymPy takes long to import, and few specs need it to be traced
        from opgen.autodiff.sweep import Sweep

        state = tracer.current()
        given = {path: _float(leaf, f"its first argument{path}") for path, leaf in leaves_of(x).items()}
        marked = {path: _marked(state, tensor) for path, tensor in given.items()}
        earlier = len(state.requires)
        y = _float(f(with_leaves(x, marked), *rest, **kwargs), "its function's result")
        seed = (y.node, build.const(1, state.compute), y.node.axes.union(y.dims))
        sweep = Sweep(Plain(), [seed], [tensor.node for tensor in marked.values()], state.names, state.holes)
        state.holes = sweep.last_hole
        plain = {marked[path].node: tensor.node for path, tensor in given.items()}
        nodes = substitute((sweep.gradient(tensor.node) for tensor in marked.values()), plain, state.names)
        state.requires[earlier:] = [(substitute([ok], plain)[0], reason) for ok, reason in state.requires[earlier:]]
        _note_axes(state, nodes)
        return with_leaves(x, {path: Tensor(node, given[path].dims) for path, node in zip(given, nodes)})

    return gradient


def _float(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor | float) or not dtypes.is_float(lift(value).node.dtype):
        found = value.node.dtype if isinstance(value, Tensor) else type(value).__name__
        raise SpecError(f"og.grad needs {what} to be a float tensor, not {found}.")
    return as_float(value)


def _marked(state: Tracer, x: Tensor) -> Tensor:
    """`x` as a node of its own that has all its axes, so that no use of `x` by another way is differentiated."""
    hole = new_hole(state, state.compute, x.dims + ((state.step,) if state.step else ()))
    return Tensor(build.custom([x.node], [hole], [(x.node, hole)])[0], x.dims)


def _note_axes(state: Tracer, roots: tuple[Node, ...]) -> None:
    """An axis that the sweep sums along joins the signature. One that it copies must keep its original's size."""
    seen = {*state.known, *(axis for pair in state.renames for axis in pair)}
    for node in walk(roots):
        if node.op is Op.REDUCE:
            state.preferred.update(axis for axis in node.over if not is_dots(axis))
        if node.op is Op.RESHAPE and len(node.over) == len(node.into) == 1 and node.into[0] not in seen:
            state.renames.append((node.over[0], node.into[0]))
