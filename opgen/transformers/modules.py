"""Gives one module another forward, and tells whether a module still does only what its class says."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as torch_module

Forward = Callable[..., Any]  # takes the module, then the call's arguments


def class_of(module: Any) -> type:
    """The module's class, without the one that FSDP2 derives from it."""
    cls = type(module)
    return cls.__bases__[1] if isinstance(module, FSDPModule) else cls


def own_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _run(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The replacement is looked up at each call, so `restore` also works once another library has wrapped this."""
    return getattr(module, "_opgen_forward", own_forward)(module, *args, **kwargs)


def _slot(module: Any) -> str:
    """Where the forward is kept. Under a `device_map`, Accelerate's wrapper has taken its place."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def is_replaced(module: Any) -> bool:
    forward = module.__dict__.get(_slot(module))
    return isinstance(forward, functools.partial) and forward.func is _run


def replace(module: Any, forward: Forward) -> None:
    # A partial follows a copied or a pickled module, and the wrapper keeps the signature that `generate` reads.
    slot = _slot(module)
    setattr(module, slot, functools.update_wrapper(functools.partial(_run, module), getattr(module, slot)))
    module._opgen_forward = forward


def restore(module: Any) -> None:
    module.__dict__.pop("_opgen_forward", None)
    if is_replaced(module):
        if _slot(module) == "forward":
            del module.forward
        else:
            module._old_forward = module._old_forward.__wrapped__


def has_other_forward(module: Any) -> bool:
    """Whether someone else has given this module a forward."""
    forward = module.__dict__.get(_slot(module))
    if forward is None or is_replaced(module):
        return False
    return getattr(forward, "__func__", None) is not type(module).forward


def has_hooks(module: Any) -> bool:
    """Whether a hook would see this module's input or output. FSDP2's only bring the parameters."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )
    return not all(_is_fsdps(hook) for table in tables for hook in table.values())


def _is_fsdps(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def is_plain_float(weight: Any) -> bool:
    """False for a quantised weight, which is a subclass of Tensor or holds integers or float8."""
    weight = weight._local_tensor if isinstance(weight, DTensor) else weight
    plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
    return plain and weight.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
