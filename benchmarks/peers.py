"""The other ways to run a case. Each is compared with opgen's results before it is timed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import plain_router

from opgen.bench.cases import Case
from opgen.bench.contenders import Contender
from opgen.ir import dtypes

Arrays = list[np.ndarray]
Builder = Callable[[Case, Arrays, Arrays, int | None], Contender]

_AGREEMENT = 0.05  # of a result's root mean square; peers round intermediate values to bfloat16, or use TF32
_COMPARED = 2**22  # elements of each result, evenly spread


class UnusableError(Exception):
    """A peer gives other results."""


class NoDeviceError(Exception):
    """A peer is installed, but not for CUDA."""


def to_torch(array: np.ndarray, device: int | None = None) -> Any:
    import torch

    tensor = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).view(getattr(torch, array.dtype.name))
    return tensor.reshape(array.shape).to("cpu" if device is None else f"cuda:{device}")


def _to_numpy(tensor: Any) -> np.ndarray:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if narrow else tensor).detach().cpu().numpy().copy()


def _in_torch(choose: Callable[[Any, str, list[Any]], tuple[Callable[..., Any], list[Any]]]) -> Builder:
    """A peer from `choose(twins, op, tensors)`, which gives a function and the tensors to call it on."""

    def build(case: Case, inputs: Arrays, cotangents: Arrays, device: int | None) -> Contender:
        import torch
        import twins

        if device is not None and not torch.cuda.is_available():
            raise NoDeviceError("PyTorch has no CUDA device")
        function, tensors = choose(twins, case.op.__name__, [to_torch(array, device) for array in inputs])
        leaves = [tensors[number].requires_grad_() for number in case.wrt]
        seeds = [to_torch(array, device) for array in cotangents]

        def forward() -> Any:
            result = function(*tensors)
            outputs = result if isinstance(result, tuple) else (result,)
            floats = [outputs[number] for number in case.function.floats]
            return outputs, (lambda: torch.autograd.grad(floats, leaves, seeds)) if leaves else None

        return Contender(forward, _to_numpy)

    return build


def _compiled(twins: Any, op: str, tensors: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    import torch

    if tensors[0].is_cuda:
        import triton  # noqa: F401  (without it, Inductor fails much later)
    torch.compiler.reset()  # past 8 shapes of one function it would run eagerly
    return torch.compile(twins.EAGER[op], fullgraph=True, dynamic=False), tensors


eager = _in_torch(lambda twins, op, tensors: (twins.EAGER[op], tensors))
compiled = _in_torch(_compiled)
liger = _in_torch(lambda twins, op, tensors: (twins.liger(op), tensors))
packed = _in_torch(lambda twins, op, tensors: twins.packed(op, *tensors))

LIGER_OPS = ("softmax", "rms_norm", "layer_norm", "add_rms_norm", "glu", "cross_entropy")


def of(op: str) -> dict[str, Builder]:
    """The peers of an op, by name."""
    if op in ("lstm", "gru"):
        return {"cuDNN": packed}
    found = {"PyTorch": eager, "torch.compile": compiled}
    if op in LIGER_OPS:
        found["Liger"] = liger
    if op == "router_weights":
        found["plain"] = plain_router.contender
    return found


def compare(case: Case, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    """Raises `UnusableError` unless a peer computes what opgen does."""
    if len(results) != len(expected):
        raise UnusableError(f"it gives {len(results)} results, and opgen {len(expected)}")
    for number, (result, wanted) in enumerate(zip(results, expected)):
        if result.shape != wanted.shape:
            raise UnusableError(f"its result {number} has shape {result.shape}, and opgen's {wanted.shape}")
        step = max(wanted.size // _COMPARED, 1) | 1
        got, want = (x.reshape(-1)[::step].astype(np.float64) for x in (result, wanted))
        if not dtypes.is_float(wanted.dtype.name):
            continue  # ids among tied scores
        if case.op.__name__ == "dropout":
            got, want = got * (want != 0), want * (got != 0)  # the masks differ
        elif case.op.__name__ == "route" and number == len(expected) - 1:
            got, want = (np.sort(x.astype(np.float64)[:4096]) for x in (result, wanted))  # ties swap gradients
        if not np.linalg.norm(got - want) <= _AGREEMENT * np.linalg.norm(want):
            raise UnusableError(f"its result {number} differs from opgen's")
