"""JAX arrays and tracers. `primitive` holds the transformations, and `buffers` what runs under XLA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opgen import options
from opgen.errors import ArgumentError
from opgen.interop.jax import primitive
from opgen.interop.jax.jobs import Job
from opgen.ir import dtypes
from opgen.ir.keys import Key
from opgen.runtime.arrays import Adapter, Device, Pullback, Shape, register
from opgen.runtime.function import Function
from opgen.support.scopes import JIT_KEY

_PIECES_PER_CALL = 32  # few enough to compile quickly, and for repeated layers to share the compile


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return dtype.name  # which NumPy works out anew each time


@functools.partial(jax.jit, static_argnums=2)
def _cut(vector: Any, start: int, shapes: tuple[Shape, ...]) -> list[Any]:
    sizes = [math.prod(shape) for shape in shapes]
    pieces = jax.lax.split(jax.lax.dynamic_slice_in_dim(vector, start, sum(sizes)), sizes)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes)]


class _Bits:
    """A traced key's 64 bits, which pass for a 0-d int64 array. JAX may lack that dtype, so it holds two words."""

    def __init__(self, words: Any) -> None:
        self.words = words


def _has(dtype: str) -> bool:
    return jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)) == dtypes.to_numpy(dtype)


def _staging() -> bool:
    """Whether JAX is recording a function that it may run many times, as under jit, scan or checkpoint."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


def _whole(array: Any) -> Any:
    """An array whose type shards it, on every device. XLA cannot split a callback, and does the same for the rest."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


class JaxAdapter(Adapter):
    """A tracer has no device, and JAX checks placement itself, so every array is described as on none."""

    name = "JAX"
    priority = 1
    mutable = False

    @property
    def default_int(self) -> str:  # type: ignore[override]
        return "int64" if jax.config.jax_enable_x64 else "int32"

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        return ("int64", (), None) if type(array) is _Bits else (_dtype_name(array.dtype), array.shape, None)

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        return self.full(shape, 0, dtype, device)

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        return jnp.full(shape, value, dtypes.to_numpy(dtype))

    def copy(self, array: Any) -> Any:
        return jnp.copy(array)

    def reshape(self, array: Any, shape: Shape) -> Any:
        return _whole(array).reshape(shape)

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        if all(map(primitive.on_host, arrays)):  # XLA would compile a program for each shape
            return jnp.asarray(np.concatenate([np.asarray(x).astype(dtypes.to_numpy(dtype)).ravel() for x in arrays]))
        return jnp.concatenate([self.astype(array, dtype).ravel() for array in arrays])

    def split(self, vector: Any, shapes: Sequence[Shape]) -> list[Any]:
        pieces, start = [], 0
        for first in range(0, len(shapes), _PIECES_PER_CALL):
            run = tuple(shapes[first : first + _PIECES_PER_CALL])
            pieces += _cut(vector, start, run)
            start += sum(map(math.prod, run))
        return pieces

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.array(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        return jnp.array(array)

    def number(self, array: Any) -> float | int | None:
        return array.item() if primitive.on_host(array) else None

    def adopt(self, array: Any, owner: Adapter, path: str) -> Any:
        """JAX takes a NumPy array wherever it takes its own, and its transformations pass them on as they are."""
        if not isinstance(array, np.ndarray | np.generic):
            return super().adopt(array, owner, path)
        if not _has(array.dtype.name):
            raise ArgumentError(
                f"{path} is a NumPy array of {array.dtype}, which JAX lacks without x64. Convert it with jnp.asarray."
            )
        return jnp.asarray(array)

    def draw_key(self, arrays: Sequence[Any]) -> Any:
        raise ArgumentError("This op draws random numbers, and JAX arrays need a key: pass key=jax.random.key(seed).")

    def stateful_key(self, draw: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        if _staging():
            raise ArgumentError(
                "Under jit, scan or checkpoint, a key from a Generator or from og.rng would be drawn once, and give "
                "the same numbers on every run. Pass a JAX key as an argument."
            )
        return draw()

    def key_bits(self, array: Any) -> Any:
        typed = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        if not (array.shape == () if typed else array.dtype == np.uint32 and array.ndim == 1):
            raise ArgumentError(
                f"key must be one JAX key, as from jax.random.key(seed), not {array.dtype} of shape {array.shape}."
            )
        words = jax.random.bits(array, (2,), np.uint32)
        return Key(int(np.asarray(words).view(np.uint64)[0])) if primitive.on_host(words) else _Bits(words)

    def _ready(self, function: Function, arrays: Sequence[Any], scalars: Sequence[float]) -> tuple[Job, list[Any]]:
        """Checks now what can be checked: an error inside a callback reaches the caller as a JaxRuntimeError."""
        if options.jit_key(options.current()) != JIT_KEY.settle() and _staging():
            raise ArgumentError(
                "JAX would keep this trace for other options than those in force, since the og.config block was opened "
                "in another thread. Open it in this one, around the jitted call."
            )
        given = [_whole(array.words if type(array) is _Bits else array) for array in arrays]
        for port in function.outputs:
            if not _has(port.dtype):
                raise ArgumentError(f"{function.graph.name} returns {port.dtype}. Turn on jax_enable_x64.")
        function.check([array.shape for array in given], scalars)
        return Job.of(function, scalars), given

    def apply(self, function: Function, arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        return primitive.bind(*self._ready(function, arrays, scalars))

    def vjp(
        self, function: Function, arrays: Sequence[Any], scalars: Sequence[float], wrt: tuple[int, ...]
    ) -> tuple[list[Any], Pullback]:
        job, given = self._ready(function, arrays, scalars)
        if reached := function.reached(wrt, function.floats):
            job = job.saving(reached, [array.shape for array in given])
        results, count = primitive.bind(job, given), len(function.outputs)

        def pullback(cotangents: Sequence[Any]) -> list[Any]:
            present = {number: _whole(x) for number, x in enumerate(cotangents) if x is not None}
            found = primitive.gradients(job, given, wrt, present, results[count:])
            return [found[number] if number in found else jnp.zeros_like(given[number]) for number in wrt]

        return results[:count], pullback


ADAPTER = JaxAdapter()
register(_Bits, ADAPTER)
JIT_KEY.update()  # JAX may have been imported inside a scope


def adapter_for(cls: type) -> Adapter | None:
    return ADAPTER if issubclass(cls, jax.Array | jax.core.Tracer) else None
