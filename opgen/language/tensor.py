"""A traced tensor: its operators, and how operands broadcast and promote."""

import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opgen.errors import ArgumentError, SpecError
from opgen.ir import build, dtypes
from opgen.ir.evaluate import Evaluator
from opgen.ir.nodes import Axes, Node, Op, walk
from opgen.language import advice, tracer
from opgen.language.tracer import PHANTOM, AxisName, actual_size, written

_SELECTIONS = frozenset({Op.NEG, Op.ABS, Op.STOP, Op.MAXIMUM, Op.MINIMUM, Op.WHERE, Op.GATHER, Op.RESHAPE, Op.WINDOW})


class Tensor:
    """A value inside a spec. It has named axes and no data."""

    __slots__ = ("dims", "node", "tracer")
    __array_ufunc__ = None  # so that a NumPy number on the left hands over to our operators
    traced = True

    def __init__(self, node: Node, dims: Iterable[Any] = ()) -> None:
        self.node = node
        self.dims: Axes = tuple(dims)  # the node may lack some of them: it is constant along those
        self.tracer = tracer.current()
        self.tracer.note_tensor(node)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes in order, with one item for each axis of `...`."""
        return tuple(AxisName(axis) for axis in self.dims if axis != PHANTOM)

    def __repr__(self) -> str:
        return f"Tensor({self.node.dtype}, {' '.join(self.axes)!r})"

    def _is_comptime(self) -> bool:
        return not self.dims and self.node.on_host and all(node.op is not Op.SCALAR for node in walk([self.node]))

    def _now(self, use: str, way_out: str) -> Any:
        """The value, if it is made of sizes and constants; those sizes join the signature."""
        if not self._is_comptime():
            raise SpecError(f"{use} needs a value, but this one is only known when the kernel runs. {way_out}")
        axes = [axis for node in walk([self.node]) for axis in node.over]
        sizes = {str(axis.size): 1 if axis == PHANTOM else self.tracer.number(axis) for axis in axes}
        return Evaluator({}, {}, sizes)([self.node])[0].array.item()

    def _comptime(self) -> Any:
        return self._now("A comptime flag", "Make the parameter that it comes from an og.Comptime.")

    def __bool__(self) -> bool:
        way_out = "Choose per element with og.where(condition, a, b), combine conditions with & | ~, or make "
        return bool(self._now("Python's `if` (or `and`, `or`, `not`)", way_out + "the parameter an og.Comptime."))

    def __index__(self) -> int:
        value = self._now("A Python integer", "Make the parameter an og.Comptime[int].")
        if isinstance(value, float):
            raise SpecError("an integer is needed here, and this is a float. Divide sizes with //.")
        return int(value)

    def __int__(self) -> int:
        return int(self._now("int()", 'Use og.cast(x, "int64").'))

    def __float__(self) -> float:
        return float(self._now("A Python float", "Use opgen's functions, such as og.sqrt for math.sqrt."))

    def __getitem__(self, index: object) -> NoReturn:
        raise SpecError(advice.for_index(index, written(self.dims)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise SpecError("a traced tensor cannot be changed. Make a new one with og.where, og.stack or og.scatter_add.")

    def __iter__(self) -> NoReturn:
        raise SpecError("a traced tensor cannot be iterated. Use og.unstack(x, axis), or og.scan.")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise SpecError("a traced tensor has no data for NumPy. Use opgen's functions, such as og.exp for np.exp.")

    def __array_function__(self, function: Callable[..., Any], *details: object) -> NoReturn:
        raise SpecError(advice.for_function("NumPy", function.__name__))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *details: object, **more: object) -> NoReturn:
        # As a foreign error, it is cited at the spec's line and not at PyTorch's own.
        raise TypeError(advice.for_function("PyTorch", function.__name__))

    def __matmul__(self, other: object) -> NoReturn:
        shared = [name for name in written(self.dims) if isinstance(other, Tensor) and name in other.axes]
        axis = f'"{shared[0]}"' if len(shared) == 1 else "axis"
        raise SpecError(f"`@` does not say which axis to contract. Use og.dot(a, b, {axis}).")

    __rmatmul__ = __matmul__

    def __lshift__(self, other: object) -> NoReturn:
        raise SpecError("a spec has no shifts. For a comptime n, x << n is x * 2**n, and x >> n is x // 2**n.")

    __rshift__ = __rlshift__ = __rrshift__ = __lshift__

    if not TYPE_CHECKING:  # a type checker would take any attribute to exist

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(advice.for_method(name, () if name in self.__slots__ else written(self.dims)))

    def __neg__(self) -> "Tensor":
        return arithmetic(Op.NEG, self)

    def __pos__(self) -> "Tensor":
        return self

    def __abs__(self) -> "Tensor":
        return arithmetic(Op.ABS, self)

    def __invert__(self) -> "Tensor":
        return _bitwise(Op.NOT, self)

    def __add__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.ADD, self, other)

    def __radd__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.ADD, other, self)

    def __sub__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.SUB, self, other)

    def __rsub__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.SUB, other, self)

    def __mul__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.MUL, self, other)

    def __rmul__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.MUL, other, self)

    def __truediv__(self, other: "Value") -> "Tensor":
        return real(Op.DIV, self, other)

    def __rtruediv__(self, other: "Value") -> "Tensor":
        return real(Op.DIV, other, self)

    def __floordiv__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.FLOORDIV, self, other)

    def __rfloordiv__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.FLOORDIV, other, self)

    def __mod__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.MOD, self, other)

    def __rmod__(self, other: "Value") -> "Tensor":
        return arithmetic(Op.MOD, other, self)

    def __pow__(self, other: "Value") -> "Tensor":
        return _power(self, lift(other))

    def __rpow__(self, other: "Value") -> "Tensor":
        return _power(lift(other), self)

    def __and__(self, other: "Value") -> "Tensor":
        return _bitwise(Op.AND, self, other)

    def __or__(self, other: "Value") -> "Tensor":
        return _bitwise(Op.OR, self, other)

    def __xor__(self, other: "Value") -> "Tensor":
        return _bitwise(Op.XOR, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lt__(self, other: "Value") -> "Tensor":
        return _compare(Op.LT, self, other)

    def __le__(self, other: "Value") -> "Tensor":
        return _compare(Op.LE, self, other)

    def __gt__(self, other: "Value") -> "Tensor":
        return _compare(Op.LT, other, self)

    def __ge__(self, other: "Value") -> "Tensor":
        return _compare(Op.LE, other, self)

    def __eq__(self, other: "Value") -> "Tensor":  # type: ignore[override]
        return _compare(Op.EQ, self, other)

    def __ne__(self, other: "Value") -> "Tensor":  # type: ignore[override]
        return ~(self == other)

    def __hash__(self) -> int:
        """A size hashes as its number does, so that `size in {4, 8}` holds when it should."""
        return hash(self._comptime()) if self._is_comptime() else id(self)


Value = Tensor | float | int | bool


def lift(value: Any) -> Tensor:
    """A tensor as it is, and a Python or NumPy number as a constant."""
    if isinstance(value, Tensor):
        if value.tracer is not tracer.current():
            raise SpecError("this tensor was traced for another op or signature. Pass it as an argument.")
        return value
    if isinstance(value, bool | np.bool_):
        return Tensor(build.const(value, "bool"))
    if isinstance(value, numbers.Integral) and dtypes.INT64[0] <= int(value) <= dtypes.INT64[1]:
        return Tensor(build.const(value, "int64"))
    if isinstance(value, numbers.Real):
        return Tensor(build.const(value, "float64"))
    if value is None:
        raise SpecError("None is not a value. If it is an optional parameter, test it first with `is not None`.")
    if isinstance(value, str):
        raise SpecError(f"a number or a tensor is needed here, not {value!r}. Check the order of the arguments.")
    raise SpecError(f"a {type(value).__name__} cannot be used in a spec's math. Pass arrays as parameters.")


def broadcast(*shapes: Axes) -> Axes:
    """The axes of all the shapes, in the order of the longest. Axes of one name must have one size."""
    dims: dict[str, Any] = {}
    for shape in sorted(shapes, key=len, reverse=True):
        for axis in shape:
            other = dims.setdefault(axis.name, axis)
            if other != axis:
                known = tracer.current().known
                sides = [
                    f"{actual_size(a)} in {', '.join(known.get(a, [])) or 'a computed tensor'}" for a in (other, axis)
                ]
                raise ArgumentError(f"axis {axis.name!r} has size {sides[0]}, but {sides[1]}. They must agree.")
    return tuple(dims.values())


def promote(tensors: Iterable[Tensor], at_least: str = "bool") -> list[Node]:
    """The tensors' nodes in one dtype. Floats take the compute dtype, or float64 among scalars alone."""
    tensors = list(tensors)
    present = {tensor.node.dtype for tensor in tensors} | {at_least}
    if present & {"float32", "float64", "float"}:
        scalars = all(tensor.node.on_host and not tensor.dims for tensor in tensors) and "float32" not in present
        dtype = "float64" if scalars else tracer.current().compute
    else:
        dtype = "int64" if "int64" in present else "bool"
    return [build.cast(tensor.node, dtype) for tensor in tensors]


def _pointwise(op: Op, values: Iterable[Value], at_least: str) -> Tensor:
    tensors = [lift(value) for value in values]
    return Tensor(build.apply(op, *promote(tensors, at_least)), broadcast(*(tensor.dims for tensor in tensors)))


def arithmetic(op: Op, *values: Value) -> Tensor:
    """An op on integers or floats. Bools count as integers."""
    return _pointwise(op, values, "int64")


def real(op: Op, *values: Value) -> Tensor:
    """An op whose result is a float."""
    return _pointwise(op, values, "float")


def _compare(op: Op, left: Value, right: Value) -> Tensor:
    """A scalar is first rounded to the dtype of a half-precision tensor, as in PyTorch, so that a sentinel is found."""
    sides = [lift(left), lift(right)]
    for place, (scalar, tensor) in enumerate((sides, sides[::-1])):
        if scalar.node.on_host and not scalar.dims and not tensor.node.on_host and (half := _half(tensor.node)):
            sides[place] = Tensor(build.apply(Op.NARROW, build.cast(scalar.node, "float64"), attr=half))
    return arithmetic(op, *sides)


def _half(node: Node) -> str | None:
    """The half-precision dtype that holds every value of `node`, if it only selects among values of that dtype."""

    def selected(part: Node) -> tuple[Node, ...]:
        if part.op in _SELECTIONS or (part.op is Op.REDUCE and part.attr in ("max", "min", "peak")):
            return tuple(arg for arg in part.args if arg.dtype == part.dtype)
        return ()

    sources = [part for part in walk([node], selected) if not selected(part)]
    stored = {part.attr if part.op is Op.NARROW else build.storage(part) for part in sources if part.op is not Op.CONST}
    if stored not in ({"float16"}, {"bfloat16"}):
        return None
    (half,) = stored
    return half if all(build.apply(Op.NARROW, c, attr=half) is c for c in sources if c.op is Op.CONST) else None


def _bitwise(op: Op, *values: Value) -> Tensor:
    if any(dtypes.is_float(lift(value).node.dtype) for value in values):
        raise SpecError("& | ^ ~ work on conditions and integers, not floats. Put each comparison in parentheses.")
    return _pointwise(op, values, "bool")


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """Whole powers are products, so that they and their gradients are defined for every base."""
    n = exponent.node.attr if exponent.node.op is Op.CONST and not exponent.dims else None
    if n in (0.5, -0.5):
        return real(Op.SQRT if n == 0.5 else Op.RSQRT, base)
    if n is None or not (abs(n) <= 2**31 and n == int(n)):
        if not any(dtypes.is_float(side.node.dtype) for side in (base, exponent)):
            raise SpecError("an integer's power needs a comptime exponent. Make the base a float, as in 2.0 ** n.")
        return real(Op.POW, base, exponent)
    (square,) = promote([base], "float" if n < 0 or isinstance(n, float) else "int64")
    square = build.div(1, square) if n < 0 else square
    result, remaining = build.const(1, square.dtype), abs(int(n))
    while remaining:
        result = build.mul(result, square) if remaining & 1 else result
        square, remaining = build.mul(square, square), remaining >> 1
    return Tensor(result, base.dims)


def as_float(value: Value) -> Tensor:
    """`value` in the compute dtype."""
    tensor = lift(value)
    return Tensor(build.cast(tensor.node, tensor.tracer.compute), tensor.dims)


def as_number(value: Value) -> Tensor:
    """`value` as an integer if it is a bool, and in the compute dtype if it is a float."""
    tensor = lift(value)
    return (
        as_float(tensor)
        if dtypes.is_float(tensor.node.dtype)
        else Tensor(build.cast(tensor.node, "int64"), tensor.dims)
    )


def of_dtype(value: Value, dtype: str, what: str) -> Tensor:
    """`value`, which must be a condition or an integer already."""
    tensor = lift(value)
    if tensor.node.dtype != dtype:
        needed = "a condition, such as x > 0" if dtype == "bool" else 'integers, such as og.cast(x, "int64")'
        raise SpecError(f"{what} must be {needed}, not {tensor.node.dtype}.")
    return tensor


def named(tensor: Tensor, name: str) -> Tensor:
    """Gives a value inside a vocabulary function the name that it has in formulas and CUDA."""
    if tensor.node.args:
        tensor.tracer.names.setdefault(tensor.node, name)
    return tensor
