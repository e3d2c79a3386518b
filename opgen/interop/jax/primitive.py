"""The one JAX primitive. Its parameter holds a function, and each rule binds it again with a transformed one."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opgen import options
from opgen.errors import ArgumentError, SpecError
from opgen.interop.jax import buffers as jax_buffers
from opgen.interop.jax.jobs import Job
from opgen.ir import dtypes
from opgen.ir.transforms import Batch, InMemory, Jvp, Vjp
from opgen.runtime import backends
from opgen.runtime.function import Function

MANY_SCALARS = 4  # sets of values, each an XLA executable, before an unjitted op passes its scalars in memory


PRIMITIVE = Primitive("opgen")
PRIMITIVE.multiple_results = True


def _varying(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which a value differs."""
    return aval.manual_axis_type.varying


def _vary(array: Any, axes: frozenset[Any]) -> Any:
    missing = axes - _varying(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def _with_shapes(values: Sequence[Any]) -> list[Any]:
    """JAX hands a rule a 0-d constant as a Python number."""
    return [np.asarray(x, jax.typeof(x).dtype) if isinstance(x, int | float) else x for x in values]


def bind(job: Job, arrays: Sequence[Any]) -> list[Any]:
    """In a `shard_map`, the cast of a replicated input is what sums its gradient over the devices."""
    axes = frozenset().union(*(_varying(jax.typeof(array)) for array in arrays))
    return PRIMITIVE.bind(*(_vary(array, axes) for array in arrays), job=job)


def _results(job: Job, arrays: Sequence[Any]) -> list[Any]:
    ports, shapes = job.function.outputs, job.function.output_shapes([array.shape for array in arrays])
    results = [jax.ShapeDtypeStruct(shape, dtypes.to_numpy(port.dtype)) for port, shape in zip(ports, shapes)]
    for port in job.outputs[len(ports) :]:  # JAX may lack 64 bits
        wide = dtypes.itemsize(port.dtype) == 8
        results.append(
            jax.ShapeDtypeStruct(port.shape + (2,) * wide, dtypes.to_numpy("uint32" if wide else port.dtype))
        )
    return results


@PRIMITIVE.def_abstract_eval
def _abstract(*avals: Any, job: Job) -> list[Any]:
    first = avals[0]
    whole = first.sharding.update(spec=jax.P())
    return [first.update(x.shape, x.dtype, False, sharding=whole) for x in _results(job, avals)]


def on_host(array: Any) -> bool:
    """Whether an array is concrete, and lies whole in the host's memory."""
    if isinstance(array, jax.core.Tracer):
        return False
    if not isinstance(array, jax.Array):
        return jax.default_backend() == "cpu"
    alone = len(array.sharding.device_set) == 1 and not isinstance(array.sharding, jax.NamedSharding)  # on no mesh
    return alone and array.device.platform == "cpu"


@functools.lru_cache(maxsize=1024)
def _jitted(job: Job) -> Any:
    return jax.jit(functools.partial(PRIMITIVE.bind, job=job))


_spellings: dict[Function, set[str]] = {}


def _with_scalars_in_memory(job: Job) -> tuple[Job, list[Any]]:
    values = [np.array([value], "float64" if isinstance(value, float) else "int64") for value in job.scalars]
    stored = tuple((name, value.dtype.name) for name, value in zip(job.function.scalars, values))
    return Job(job.function.transformed(InMemory(stored)), (), job.options), [v.view(np.uint32) for v in values]


@PRIMITIVE.def_impl
def _run(*arrays: Any, job: Job) -> list[Any]:
    arrays = tuple(_with_shapes(arrays))
    if all(map(on_host, arrays)):  # no XLA executable is needed, for any shape or scalar
        outputs = [np.empty(result.shape, result.dtype) for result in _results(job, arrays)]
        jax_buffers.run_on_host(job, None, outputs, *arrays)
        placed = [array.device for array in arrays if isinstance(array, jax.Array) and array.committed]
        return jax.device_put(outputs, placed[0] if placed else None)
    seen = _spellings.setdefault(job.function, set())
    if len(seen) < MANY_SCALARS:
        seen.add(job.spelling)
    if job.scalars and job.spelling not in seen and not job.saved:
        job, words = _with_scalars_in_memory(job)
        arrays = (*arrays, *words)
    with jax.disable_jit(False):
        return _jitted(job)(*arrays)


def _lower(platform: str, context: Any, *operands: Any, job: Job) -> Any:
    def call(*arrays: Any) -> list[Any]:
        callback = functools.partial(jax_buffers.run_on_host if platform == "cpu" else jax_buffers.run_on_device, job)
        outputs = buffer_callback(callback, _results(job, arrays))(*arrays)
        return [_vary(output, _varying(aval)) for output, aval in zip(outputs, context.avals_out)]

    with options.using(job.options):
        # Compiled here, a backward's error is an opgen error, and the thread is not XLA's, which flushes denormals.
        if backends.choose(None if platform == "cpu" else 0) != "reference":
            with contextlib.suppress(*() if job.function.transforms else (SpecError,)):  # in the default backward
                job.compile()
    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[list[Any], list[Any]]:
    primals = _with_shapes(primals)
    function, arrays = job.function, primals[: len(job.function.inputs)]
    wrt = function.reached([n for n in range(len(arrays)) if type(tangents[n]) is not ad.Zero], function.floats)
    forward = job.saving(wrt, [array.shape for array in arrays]) if wrt else job
    results, found = bind(forward, primals), {}
    if wrt:
        derivative, given = job.transformed(Jvp(wrt)), [*arrays, *(tangents[n] for n in wrt)]
        if forward is not job:
            derivative, given = derivative.sharing(forward), given + results[len(function.outputs) :]
        found = dict(zip(function.floats, bind(derivative, given)))
    outputs = results[: len(job.outputs)]
    return outputs, [found.get(n, ad.Zero(jax.typeof(x).to_tangent_aval())) for n, x in enumerate(outputs)]


def gradients(
    job: Job, arrays: Sequence[Any], wrt: Sequence[int], cotangents: dict[int, Any], saved: Sequence[Any] = ()
) -> dict[int, Any]:
    """The gradients by input, from the cotangents by output. A job that is `saving` for `wrt` takes `saved` back."""
    reached = job.function.reached(wrt, tuple(cotangents))
    if not reached:
        return {}
    backward, given = job.transformed(Vjp(reached, tuple(cotangents))), [*arrays, *cotangents.values()]
    if not job.source and job.wrt and reached == job.function.reached(job.wrt, tuple(cotangents)):
        backward, given = backward.sharing(job), [*given, *saved]
    return dict(zip(reached, bind(backward, given)))


def _transpose(cotangents: Sequence[Any], *arrays: Any, job: Job) -> list[Any]:
    arrays = tuple(_with_shapes(arrays))
    linear = [number for number, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    given = {number: cotangent for number, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero}
    source = job.source
    if source and isinstance(last := job.function.transforms[-1], Jvp) and linear[0] >= len(source.function.inputs):
        # The transpose of a function's Jvp is its Vjp.
        count, floats = len(source.function.inputs), source.function.floats
        primal = {number: last.wrt[number - count] for number in linear}
        given, saved = {floats[n]: x for n, x in given.items()}, arrays[len(job.function.inputs) :]
        found = gradients(source.sharing(job), arrays[:count], list(primal.values()), given, saved)
        return [found.get(primal[number]) if number in primal else None for number in range(len(arrays))]
    if not any(isinstance(transform, Jvp | Vjp) for transform in job.function.transforms):
        raise ArgumentError(f"{job!r} is not known to be linear, so JAX cannot transpose it. Use jax.vjp.")
    # A linear function has the same Vjp everywhere.
    anywhere = [jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arrays]
    return list(map(gradients(job, anywhere[: len(job.function.inputs)], linear, given).get, range(len(arrays))))


def _batch(arrays: Sequence[Any], dims: Sequence[int | None], *, job: Job) -> tuple[list[Any], list[Any]]:
    """The mapped axis stays an axis of its own: as more rows, it would be summed into a weight's gradient."""
    pairs = list(zip(_with_shapes(arrays), dims))[: len(job.function.inputs)]
    mapped = tuple(number for number, (_, dim) in enumerate(pairs) if dim is not None)
    moved = [array if dim is None else jnp.moveaxis(array, dim, 0) for array, dim in pairs]
    if not mapped:  # only saved values are, as where a scan's carry makes them so
        outputs = bind(dataclasses.replace(job, wrt=(), saved=()), moved)
        return outputs, [None] * len(outputs)
    outputs = bind(job.transformed(Batch(mapped)), moved)
    # Whatever would read the saved values has the same inputs, so it is mapped too, and drops them.
    unread = [jnp.zeros(x.shape, x.dtype) for x in _results(job, moved)[len(outputs) :]]
    axes = _varying(jax.typeof(outputs[0]))
    return outputs + [_vary(x, axes) for x in unread], [0] * len(outputs) + [None] * len(unread)


ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = _batch
mlir.register_lowering(PRIMITIVE, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(PRIMITIVE, functools.partial(_lower, "cuda"), platform="cuda")
