"""Times layers of layers.py on the GPU, for gpu_check.py: one with rivals in each direction, and others in both."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from layers import LAYERS, Layer, both_ways

from opgen.bench import timing
from opgen.inspection.cost import seconds_of

_AGREEMENT = 0.05  # of a result's norm; the peers round intermediate values to bfloat16
_COMPILED = ("linear_cross_entropy",)  # compiling the others would take more time than there is
_GPU_ONLY = ("Liger", "torch.compile", "FlexAttention")


def contenders(layer: Layer) -> dict[str, Callable[..., Any]]:
    compiled = torch.compile(layer.eager, dynamic=False) if layer.op.__name__ in _COMPILED else None
    found = {"opgen": layer, **layer.rivals, "PyTorch": layer.eager, "Liger": layer.liger, "torch.compile": compiled}
    return {name: function for name, function in found.items() if function}


def _seconds(layer: Layer, function: Any, tensors: list[Any], stopwatch: timing.Stopwatch) -> dict[str, float]:
    if not layer.rivals:
        return {"both directions": stopwatch.seconds(lambda _: both_ways(function, tensors))}
    wanted, cotangent = [x for x in tensors if x.requires_grad], torch.ones_like(function(*tensors))
    return {
        "forward": stopwatch.seconds(lambda _: function(*tensors)),
        "backward": stopwatch.seconds(lambda y: torch.autograd.grad(y, wanted, cotangent), lambda: function(*tensors)),
    }


def _estimates(layer: Layer, most: int | None) -> dict[str, float]:
    cost = layer.cost(most)
    if not layer.rivals:
        return {"both directions": cost.seconds}
    ways = enumerate(("forward", "backward"))
    return {way: seconds_of([step for step in cost.steps if step.backward == number]) for number, way in ways}


def _show(layer: Layer, contender: str, seconds: dict[str, float]) -> None:
    for direction, time in seconds.items():
        print("TIME", json.dumps([f"{layer.name}, {direction}", contender, time]))


def time_layer(layer: Layer, stopwatch: timing.Stopwatch, rehearsal: bool) -> bool:
    """Whether all that could run agreed."""
    device, most = ("cpu", 8) if rehearsal else ("cuda", None)
    tensors, expected, agreed = layer.draw(device, most), None, True
    for name, function in contenders(layer).items():
        if rehearsal and name in _GPU_ONLY:
            print(f"SKIPPED {name} on {layer.name}: it needs a GPU")
            continue
        try:
            results = [x.detach().flatten()[::7].float() for x in both_ways(function, tensors)]
            expected = expected or results
            if not all((x - y).norm() <= _AGREEMENT * y.norm() for x, y in zip(results, expected, strict=True)):
                raise ArithmeticError("its results differ from the first contender's")
            _show(layer, name, _seconds(layer, function, tensors, stopwatch))
            if function is layer:
                _show(layer, "estimate", _estimates(layer, most))
        except Exception as error:  # the other contenders are still wanted
            skipped = isinstance(error, ModuleNotFoundError | torch.OutOfMemoryError) and name != "opgen"
            if not skipped:
                traceback.print_exc()
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            print(f"{'SKIPPED' if skipped else 'FAILED'} {name} on {layer.name}: {reason}")
            agreed &= skipped
    return agreed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="+", choices=LAYERS)
    parser.add_argument("--rehearse", action="store_true", help="for the stand-in: tiny sizes, on the host")
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("PyTorch has no CUDA device")
    stopwatch = timing.Stopwatch(1 if options.rehearse else 3)
    agreed = [time_layer(LAYERS[name], stopwatch, options.rehearse) for name in options.layers]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
