"""Ops on JAX arrays, under each transformation, against the same maths in jax.numpy."""

import os
import subprocess
import sys
import textwrap
import types
from typing import Annotated

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import standin

import opgen as og
from opgen.interop.jax import buffers as jax_buffers
from opgen.interop.jax import primitive as jax_primitive
from opgen.specs.dense import LowRank, dense
from opgen.specs.dropout import dropout
from opgen.specs.losses import cross_entropy
from opgen.specs.norms import rms_norm
from opgen.specs.router import route

RANDOM = np.random.default_rng(0)
X, WEIGHT, ONES = RANDOM.normal(size=(2, 3, 4)), RANDOM.normal(size=4), np.ones(256)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def native(x, weight, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def cubed(norm):
    return lambda x, weight: (norm(x, weight) ** 3).sum()


def assert_close(found, expected, rtol=1e-9):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert isinstance(ours, jax.Array)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol, strict=True)


def tangent(norm):
    return lambda x, weight: jax.jvp(norm, (x, weight), (x * x, weight[::-1]))[1]


def scanned(norm):
    return lambda x, weight: jax.lax.scan(lambda h, row: (norm(h + row, weight), None), x[0], x)[0]


TRANSFORMS = {
    "plain": lambda norm: norm,
    "grad": lambda norm: jax.grad(cubed(norm), (0, 1)),
    "jvp": tangent,
    "vmap": lambda norm: jax.vmap(norm, (1, None)),
    "per-sample gradients": lambda norm: jax.vmap(jax.grad(cubed(norm), (0, 1)), (0, None)),
    "grad of vmap": lambda norm: jax.grad(cubed(jax.vmap(norm, (0, None))), (0, 1)),
    "grad of vmap of jvp": lambda norm: jax.grad(cubed(jax.vmap(tangent(norm), (0, None))), (0, 1)),
    "hessian": lambda norm: jax.hessian(cubed(norm)),
    "checkpoint of scan": lambda norm: jax.grad(cubed(jax.checkpoint(scanned(norm))), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_with_and_without_jit(name):
    args, ours = (jnp.asarray(X), jnp.asarray(WEIGHT)), TRANSFORMS[name](rms_norm)
    expected = jax.jit(TRANSFORMS[name](native))(*args)
    assert_close(jax.jit(ours)(*args), expected)
    assert_close(ours(*args), expected)


def test_a_gradient_binds_the_backward_itself():
    text = str(jax.make_jaxpr(jax.grad(cubed(rms_norm)))(X, WEIGHT))
    assert "job=rms_norm.vjp]" in text and "jvp" not in text


def test_the_backward_reads_saved_values_and_other_transformations_do_not():
    def theirs(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    with jax.enable_x64(False):  # the count of labels may be saved in 64 bits
        logits, labels = jnp.asarray(X, np.float32), jnp.array([1, 0, 3])
        backward = jax.make_jaxpr(jax.grad(cross_entropy))(logits[0], labels).eqns[-1]
        assert len(backward.invars) > 3
        for transform in (
            lambda loss: lambda x: jax.grad(loss)(x[0], labels),
            lambda loss: lambda x: jax.vmap(jax.jit(jax.grad(loss)), (0, None))(x, labels),
            lambda loss: lambda x: jax.jvp(jax.jit(lambda x: jax.grad(loss)(x, labels)), (x[0],), (x[1],)),
        ):
            expected = jax.jit(transform(theirs))(logits)
            assert_close(jax.jit(transform(cross_entropy))(logits), expected, rtol=1e-6)
            assert_close(transform(cross_entropy)(logits), expected, rtol=1e-6)


def test_vjp_and_jvp_methods_under_jit():
    def ours(x, weight):
        y, pullback = rms_norm.vjp(x, weight)
        return tuple(pullback(y).values()), rms_norm.jvp(x, weight, tangents={"x": x * x, "weight": weight[::-1]})[1]

    y, pullback = jax.vjp(native, X, WEIGHT)
    assert_close(jax.jit(ours)(X, WEIGHT), (pullback(y), tangent(native)(X, WEIGHT)))


def test_structures_are_pytrees_and_a_frozen_field_gets_zeros():
    x, matrix = jnp.asarray(X[0, :2, :3]), LowRank(*map(jnp.asarray, (X[1, :2, :3], X[1, 1:, 1:], X[0, 1:, 2:])))
    expected = jax.grad(lambda m: (x @ (jax.lax.stop_gradient(m.base) + m.up @ m.down).T).sum())(matrix)
    with og.config(backend="reference"):
        assert_close(jax.jit(jax.grad(lambda matrix: dense(x, matrix).sum()))(matrix), expected)


def test_an_input_that_no_output_depends_on_gets_zeros():
    logits, bias = jnp.asarray(X), jnp.asarray(WEIGHT)
    with og.config(backend="reference"):
        (weights, _), pullback = route.vjp(logits, bias, k=2)
        assert_close(pullback((weights, None))["bias"], np.zeros(4))
        assert_close(jax.grad(lambda bias: route(logits, bias, k=2)[0].sum())(bias), np.zeros(4))


def test_ids_follow_x64():
    with og.config(backend="reference"):
        for on in (True, False, True):
            with jax.enable_x64(on):
                _, ids = jax.jit(lambda x: route(x, k=2))(X.astype(np.float32))
                assert ids.dtype == (np.int64 if on else np.int32)
                np.testing.assert_array_equal(ids, np.argsort(-X)[..., :2])


def test_bfloat16_empty_arrays_and_numpy_arguments():
    x = jnp.asarray(X, jnp.bfloat16)
    np.testing.assert_array_equal(jax.jit(rms_norm)(x), rms_norm(np.asarray(x)), strict=True)
    assert jax.jit(rms_norm)(X[:0], WEIGHT).shape == (0, 3, 4)
    assert_close(rms_norm(jnp.asarray(X), WEIGHT), native(X, WEIGHT))


def test_a_traced_scalar():
    eps = np.array([0.1, 2.0])
    assert_close(*(jax.jit(jax.vmap(norm, (None, None, 0)))(X, WEIGHT, eps) for norm in (rms_norm, native)))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_a_key_gives_one_mask_everywhere(make_key):
    keys, ones = jax.random.split(make_key(0), 2), jnp.asarray(ONES)
    expected = np.stack([dropout(ONES, 0.5, key) for key in keys])
    assert not np.array_equal(*expected)
    assert_close(dropout(ones, 0.5, keys[0]), expected[0])
    assert_close(jax.jit(jax.grad(lambda x, key: dropout(x, 0.5, key).sum()))(ones, keys[1]), expected[1])
    assert_close(jax.vmap(lambda key: dropout(ones, 0.5, key))(keys), expected)


def test_a_traced_key_keeps_64_bits_without_x64():
    with jax.enable_x64(False), og.config(backend="reference"):
        ones, key = jnp.ones(256), jax.random.key(3)
        assert_close(jax.jit(lambda key: dropout(ones, 0.5, key))(key), dropout(np.asarray(ones), 0.5, key))


def test_a_generator_serves_only_where_it_can_advance():
    ones, generator = jnp.asarray(ONES), og.Generator(0)
    found = jax.grad(lambda x: dropout(x, 0.5, generator).sum())(ones)
    assert_close(found, dropout(ONES, 0.5, og.Generator(0)))
    with pytest.raises(og.ArgumentError, match="drawn once"):
        jax.jit(lambda x: dropout(x, 0.5, generator))(ones)
    with pytest.raises(og.ArgumentError, match="need a key"):
        dropout(ones)


def test_refusals_come_while_tracing():
    @og.op
    def wide(x: Annotated[og.Float, "..."]) -> Annotated[og.Float64, "..."]:
        return x

    with pytest.raises(og.ArgumentError, match="probability"):
        jax.eval_shape(lambda x: dropout(x, 1.5, og.key(0)), ONES)
    with pytest.raises(og.ArgumentError, match="one JAX key"):
        dropout(ONES, 0.5, jax.random.split(jax.random.key(0)))
    with pytest.raises(og.ArgumentError, match="cannot be written"):
        rms_norm.into(jnp.asarray(X))(jnp.asarray(X))
    with pytest.raises(og.ArgumentError, match="linear"):
        jax.linear_transpose(rms_norm, X)(X)
    with jax.enable_x64(False):
        with pytest.raises(og.ArgumentError, match="weight is a NumPy array of float64"):
            rms_norm(jnp.asarray(X), WEIGHT)
        with pytest.raises(og.ArgumentError, match="jax_enable_x64"):
            wide(jnp.ones(2))


def test_an_unjitted_op_off_the_host_compiles_few_executables(monkeypatch):
    monkeypatch.setattr(jax_primitive, "on_host", lambda array: False)
    jax_primitive._jitted.cache_clear()
    with jax.enable_x64(False), og.config(backend="reference"):
        for step in range(12):
            args = (0.1 + step / 17, og.key(step))
            assert_close(dropout(jnp.ones(64), *args), dropout(np.ones(64, np.float32), *args), rtol=0)
    assert jax_primitive._jitted.cache_info().misses <= jax_primitive.MANY_SCALARS + 1


def test_the_cuda_lowering():
    traced = jax.jit(jax.value_and_grad(cubed(rms_norm))).trace(X, WEIGHT)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @xla_buffer_python_gpu_callback(") == 2 and "cpu_callback" not in text


class XlaBuffer:
    """What XLA shows a callback of a device buffer."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = {"shape": array.shape, "data": (array.data.ptr, False), "version": 2}

    def __dlpack_device__(self):
        return 2, self.array.device.id


def test_the_device_callback_launches_on_xlas_device_and_stream(launches):
    key, ones = jax.random.key(1), jnp.ones(256, jnp.bfloat16)
    with og.config(backend="cuda"):
        equation = jax.make_jaxpr(lambda x, key: dropout(x, 0.5, key))(ones, key).eqns[-1]
    job, device = equation.params["job"], cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(device):
        stream, arrays = cupy.cuda.Stream(), (ones, ones, jax.random.bits(key, (2,), np.uint32))
        output, *inputs = (XlaBuffer(cupy.asarray(np.asarray(array))) for array in arrays)
    assert jax_buffers.run_on_device(job, types.SimpleNamespace(stream=stream.ptr), [output], *inputs) is None
    stream.synchronize()
    assert [(launch.device, launch.stream) for launch in launches] == [(device, stream.ptr)]
    np.testing.assert_array_equal(standin.to_host(output.array), dropout(np.asarray(ones), 0.5, key), strict=True)


def test_two_devices():
    script = """
        import jax, numpy as np
        from opgen.specs.norms import rms_norm

        random = np.random.default_rng(0)
        x, weight = random.normal(size=(2, 3, 4)), random.normal(size=4)

        def gradients(norm, x, weight):
            return jax.grad(lambda x, weight: (norm(x, weight) ** 3).sum(), (0, 1))(x, weight)

        def check(found):
            for ours, theirs in zip(found, expected):
                np.testing.assert_allclose(ours, theirs, rtol=1e-9)

        expected = gradients(rms_norm, x, weight)
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
                args = jax.device_put((x, weight), (jax.P("rows"), jax.P()))
                mapped = jax.shard_map(rms_norm, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
                for norm in (mapped, rms_norm):
                    check(jax.jit(gradients, static_argnums=0)(norm, *args))
                    check(gradients(norm, *args))
                program = jax.jit(mapped).lower(*args).compile()
                assert "all-gather" not in program.as_text() and program(*args).sharding.spec[0] == "rows"
        assert rms_norm(jax.device_put(x, jax.devices()[1]), weight).device == jax.devices()[1]
    """
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)


@og.op
def scaled(x: Annotated[og.Float, "n"], gain: Annotated[og.Float, ""]) -> Annotated[og.Float, "n"]:
    return x * gain


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_a_python_float_that_jax_traces(wrap):
    x = jnp.array([3.0, 4.0])
    assert jax.grad(wrap(lambda gain: scaled(x, gain).sum()))(2.0) == 7
    assert jax.grad(wrap(lambda x: scaled(x, jnp.array(2.0)).sum()))(x).tolist() == [2, 2]
    assert jax.vmap(wrap(scaled), (0, None))(x[None], jnp.array(2.0)).tolist() == [[6, 8]]
    dx, deps = jax.grad(wrap(lambda x, eps: rms_norm(x, eps=eps)[0]), (0, 1))(x, 3.5)
    np.testing.assert_allclose([*dx, deps], [1 / 4 - 9 / 128, -12 / 128, -3 / 128])
