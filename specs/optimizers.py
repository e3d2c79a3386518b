"""One step of each optimizer on one tensor. `og.optim` applies them to many tensors per launch."""

from typing import Annotated, Literal

import opgen as og

__all__: list[str] = []  # they belong to `og.optim`, and are not generated

Parameter = Annotated[og.Float, "..."]
Gradient = Annotated[og.Float, "..."]
Moment = Annotated[og.WideFloat, "..."]
Master = Annotated[og.Float32, "..."]
Half = Literal["float16", "bfloat16"]


def _with_decay(grad: og.Tensor, param: og.Tensor, weight_decay: float) -> og.Tensor:
    """Without decay, an infinite parameter, such as a mask, must not make its gradient NaN."""
    no_decay = weight_decay == 0
    return og.where(no_decay, grad, grad + weight_decay * param)


@og.op(examples=[{"param": "float32"}])
def sgd_update(param: Parameter, grad: Gradient, lr: float = 1e-3, weight_decay: float = 0.0) -> Parameter:
    """The parameter after a step of plain gradient descent."""
    return param - lr * _with_decay(grad, param, weight_decay)


@og.op(examples=[{"param": "float32"}])
def momentum_update(
    param: Parameter,
    grad: Gradient,
    velocity: Moment,
    lr: float = 1e-3,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    *,
    nesterov: og.Comptime[bool] = False,
) -> tuple[Parameter, Annotated[og.WideFloat, "...", og.like("velocity")]]:
    """The parameter and its velocity after a step of gradient descent with momentum."""
    slope = _with_decay(grad, param, weight_decay)
    new_velocity = momentum * velocity + slope
    direction = slope + momentum * new_velocity if nesterov else new_velocity
    new_param = param - lr * direction
    return new_param, new_velocity


@og.op(examples=[{"param": "float32"}, {"param": "bfloat16", "grad": "bfloat16", "decoupled": True}])
def adam_update(
    param: Parameter,
    grad: Gradient,
    mean: Moment,
    mean_square: Moment,
    step: int = 1,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled: og.Comptime[bool] = False,
) -> tuple[
    Parameter,
    Annotated[og.WideFloat, "...", og.like("mean")],
    Annotated[og.WideFloat, "...", og.like("mean_square")],
]:
    """The parameter and its two moments after Adam's step number `step`, from 1. With `decoupled` it is AdamW."""
    og.require(step >= 1, "step counts from 1.")
    slope = grad if decoupled else _with_decay(grad, param, weight_decay)
    shrink = 1 - lr * weight_decay
    decayed = param * shrink if decoupled else param
    rate1, rate2 = 1 - beta1, 1 - beta2
    new_mean = beta1 * mean + rate1 * slope
    new_mean_square = beta2 * mean_square + rate2 * slope * slope
    step_size, debias = lr / (1 - beta1**step), og.rsqrt(1 - beta2**step)
    spread = og.sqrt(new_mean_square) * debias + eps
    new_param = decayed - step_size * new_mean / spread
    return new_param, new_mean, new_mean_square


# A half-precision parameter is too coarse for small steps to add up. So these update a float32 master copy, and the
# parameter is that copy rounded to `dtype`.


def _unrounded(param: og.Tensor, master: og.Tensor, dtype: str) -> og.Tensor:
    """The master copy where it still rounds to the parameter. Elsewhere it is new, or the parameter was overwritten."""
    current = og.cast(master, dtype) == param
    return og.where(current, master, param)


@og.op(examples=[{"param": "bfloat16", "grad": "bfloat16", "dtype": "bfloat16"}])
def half_sgd_update(
    param: Parameter,
    grad: Gradient,
    master: Master,
    lr: float = 1e-3,
    weight_decay: float = 0.0,
    *,
    dtype: og.Comptime[Half],
) -> tuple[Parameter, Master]:
    """`sgd_update`, and the new master copy."""
    stepped = sgd_update(_unrounded(param, master, dtype), grad, lr, weight_decay)
    new_master = og.cast(stepped, "float32")
    return new_master, new_master


@og.op(examples=[{"param": "bfloat16", "grad": "bfloat16", "dtype": "bfloat16"}])
def half_momentum_update(
    param: Parameter,
    grad: Gradient,
    velocity: Moment,
    master: Master,
    lr: float = 1e-3,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    *,
    nesterov: og.Comptime[bool] = False,
    dtype: og.Comptime[Half],
) -> tuple[Parameter, Annotated[og.WideFloat, "...", og.like("velocity")], Master]:
    """`momentum_update`, and the new master copy."""
    start = _unrounded(param, master, dtype)
    stepped, new_velocity = momentum_update(start, grad, velocity, lr, momentum, weight_decay, nesterov=nesterov)
    new_master = og.cast(stepped, "float32")
    return new_master, new_velocity, new_master


@og.op(examples=[{"param": "bfloat16", "grad": "bfloat16", "decoupled": True, "dtype": "bfloat16"}])
def half_adam_update(
    param: Parameter,
    grad: Gradient,
    mean: Moment,
    mean_square: Moment,
    master: Master,
    step: int = 1,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    decoupled: og.Comptime[bool] = False,
    dtype: og.Comptime[Half],
) -> tuple[
    Parameter,
    Annotated[og.WideFloat, "...", og.like("mean")],
    Annotated[og.WideFloat, "...", og.like("mean_square")],
    Master,
]:
    """`adam_update`, and the new master copy."""
    start = _unrounded(param, master, dtype)
    stepped, new_mean, new_mean_square = adam_update(
        start, grad, mean, mean_square, step, lr, beta1, beta2, eps, weight_decay, decoupled=decoupled
    )
    new_master = og.cast(stepped, "float32")
    return new_master, new_mean, new_mean_square, new_master
