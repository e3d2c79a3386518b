"""`@og.op`, and what one can do with the op that it makes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, overload

from opgen import options, random
from opgen.errors import ArgumentError, SpecError
from opgen.ir.transforms import Jvp
from opgen.language import tracer
from opgen.language.calls import inline
from opgen.language.spec import Spec
from opgen.language.trace import Trace
from opgen.runtime import calls, changes, gradients, targets
from opgen.runtime.binding import Arguments
from opgen.runtime.function import Function
from opgen.runtime.warm import Known, WarmCalls
from opgen.support.dynamo import new_handle, uncompiled
from opgen.support.scopes import compiling

if TYPE_CHECKING:
    from opgen.inspection.specialization import Specialization

P = ParamSpec("P")
Example = Mapping[str, Any]

_UNCHANGED = contextlib.nullcontext()


class Op(Generic[P]):
    """A spec, ready to call on arrays or from another spec."""

    __name__: str

    def __init__(self, spec: Spec, examples: Sequence[Example] = ()) -> None:
        if isinstance(examples, Mapping) or not all(isinstance(example, Mapping) for example in examples):
            message = 'examples is a list of signatures, as in examples=[{"feature": 768, "x": "bfloat16"}].'
            raise SpecError(tracer.cite(spec.file, spec.line, message))
        functools.update_wrapper(self, spec.function)
        self._spec, self.examples = spec, tuple(dict(example) for example in examples)
        self._signatures = calls.Signatures(spec, self._own_function)
        self._warm = WarmCalls()
        self._handle = new_handle(self)

    def __repr__(self) -> str:
        return f"<op {self._spec.name}({', '.join(self._spec.parameters)})>"

    def __reduce__(self) -> str:
        return self._spec.function.__qualname__

    def _own_function(self, arguments: Arguments, trace: Trace) -> Function | None:
        """The function of a new signature that has kernels of its own, as one that a package ships does."""
        return None

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, calls.Match]:
        arguments = Arguments(self._spec, self._spec.bind(args, kwargs))
        return arguments, self._signatures.match(arguments)

    def _recall(
        self, known: Known | None, values: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Arguments, calls.Match, Known | None]:
        """Like `_bind`, at once for a call that is known. Any other is remembered, if it can be."""
        if known:
            return known.bind(values), known.match, known
        arguments, match = self._bind(args, kwargs)
        return arguments, match, self._warm.remember(args, kwargs, arguments, match)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        if tracer.active.tracer is not None:
            return inline(self._spec, args, kwargs)
        if compiling():
            from opgen.interop.torch import compile as torch_compile

            return torch_compile.call(self, args, kwargs)
        known, values = self._warm.find(args, kwargs)
        if known and known.direct and (results := known.direct(values)) is not None:
            return results
        arguments, match, known = self._recall(known, values, args, kwargs)
        if match.adapter.sharded:
            return match.adapter.call_sharded(arguments, match)
        call = calls.ready(arguments, match, random.key_of)
        results = call.apply()
        if known:
            known.plan(arguments.arrays, call, random.key_of)
        return results

    def vjp(
        self, /, *args: Any, wrt: Iterable[str] | None = None, **kwargs: Any
    ) -> tuple[Any, Callable[[Any], dict[str, Any]]]:
        """The outputs, and a function from their cotangents to the gradient of each parameter in `wrt`.

        `wrt` defaults to every float tensor. The pullback takes a tuple for several outputs, with None for zero. It
        reads the arguments again, and raises if one that it needs was changed in place.
        """
        if compiling():
            return uncompiled(self.vjp)(*args, wrt=wrt, **kwargs)
        arguments, match, known = self._recall(*self._warm.find(args, kwargs), args, kwargs)
        asked, selected = _hashable(wrt), known.selected if known else {}
        names, numbers = selected.get(asked) or selected.setdefault(asked, gradients.select(arguments, asked))
        call, chosen = calls.ready(arguments, match, random.key_of), options.current()
        outputs, pull = match.adapter.vjp(call.function, call.arrays, call.scalars, numbers)
        shapes = [tuple(output.shape) for output in outputs]
        check = changes.guard(call.function, [*arguments.arrays, *call.arrays[len(arguments.arrays) :]])

        def pulled(cotangents: Any) -> dict[str, Any]:
            with _UNCHANGED if options.current() is chosen else options.using(chosen):
                given = gradients.cotangents(arguments, match, cotangents, shapes)
                check(numbers, given)
                found = pull(given)
            return gradients.assemble(arguments, match, names, dict(zip(numbers, found)))

        def pullback(cotangents: Any) -> dict[str, Any]:  # if it named itself, that cycle would keep the arrays alive
            return (uncompiled(pulled) if compiling() else pulled)(cotangents)

        return call.results(outputs), pullback

    def jvp(self, /, *args: Any, tangents: Mapping[str, Any], **kwargs: Any) -> tuple[Any, Any]:
        """The outputs, and their derivatives along `tangents`, which maps parameters to arrays like their own."""
        if compiling():
            return uncompiled(self.jvp)(*args, tangents=tangents, **kwargs)
        arguments, match = self._bind(args, kwargs)
        given = gradients.tangents(arguments, match, tangents)
        (_, function, arrays, scalars) = call = calls.ready(arguments, match, random.key_of)
        outputs = match.adapter.apply(function, arrays, scalars)
        derivative = function.transformed(Jvp(tuple(given)))
        found = dict(zip(function.floats, match.adapter.apply(derivative, [*arrays, *given.values()], scalars)))
        return call.results(outputs), call.results([found.get(number) for number in range(len(outputs))])

    def into(self, *arrays: Any) -> Callable[P, Any]:
        """The op, writing its outputs into these arrays. None leaves an output to be allocated.

        An input may be a target where no thread still needs what another overwrites; else the call is refused.
        """
        given = arrays[0] if len(arrays) == 1 and isinstance(arrays[0], tuple | list) else arrays

        def write(*args: "P.args", **kwargs: "P.kwargs") -> Any:  # quoted, or torch.compile guards on them
            if compiling():
                from opgen.interop.torch import compile as torch_compile

                return torch_compile.write(self, given, args, kwargs)
            arguments, match = self._bind(args, kwargs)
            targets.check(self._spec.name, match, given)
            return targets.run(calls.ready(arguments, match, random.key_of), given)

        return write

    def specialize(self, /, **signature: Any) -> "Specialization":
        """The op at one signature, to read and to measure: dtypes by parameter, sizes by axis, and flags."""
        from opgen.inspection.specialization import specialize

        return specialize(self, signature)


def _hashable(wrt: Iterable[str] | None) -> Iterable[str] | None:
    return wrt if wrt is None or isinstance(wrt, str) else tuple(wrt)


@overload
def op(function: Callable[P, Any], /) -> Op[P]: ...
@overload
def op(
    *, examples: Sequence[Example] = (), dynamic: Sequence[str] = (), static: Sequence[str] = ()
) -> Callable[[Callable[P, Any]], Op[P]]: ...
def op(
    function: Any = None,
    /,
    *,
    examples: Sequence[Example] = (),
    dynamic: Sequence[str] = (),
    static: Sequence[str] = (),
) -> Any:
    """Makes a spec an op. `examples` are signatures to generate and check.

    The sizes of `dynamic` axes are run-time values, and those of `static` axes are in the signature.
    """
    scope = dict(sys._getframe(1).f_locals)  # for annotations that are strings and name a local class

    def decorate(spec: Callable[P, Any]) -> Op[P]:
        return Op(Spec(spec, dynamic, scope, static), examples)

    return decorate if function is None else decorate(function)


def value_and_grad(op: Op[P], wrt: Iterable[str] | None = None) -> Callable[P, tuple[Any, dict[str, Any]]]:
    """A function that gives the op's outputs, and the gradients of the first one, which must be a single number."""
    if not isinstance(op, Op):
        raise ArgumentError(f"value_and_grad takes an op, not {op!r}. Put the whole loss in a function under @og.op.")
    wrt = _hashable(wrt)

    def call(*args: "P.args", **kwargs: "P.kwargs") -> tuple[Any, dict[str, Any]]:
        outputs, pullback = op.vjp(*args, wrt=wrt, **kwargs)
        first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
        if first.shape:
            raise ArgumentError(
                f"value_and_grad differentiates one number, and the first output of {op.__name__} has shape "
                f"{tuple(first.shape)}. Reduce it in the spec, or use {op.__name__}.vjp."
            )
        return outputs, pullback((1.0, *[None] * len(others)))

    return call
